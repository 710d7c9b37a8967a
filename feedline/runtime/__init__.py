"""Streams of batches, their prefetch threads and their buffers."""
