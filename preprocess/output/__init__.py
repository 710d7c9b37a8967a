"""Writes the dataset: splits, shards, the index and the summary."""
