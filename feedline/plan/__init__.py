"""Decides which examples make up each batch. It reads no shard."""
