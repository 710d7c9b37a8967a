"""The pipeline, its prefetch threads and its buffers."""
