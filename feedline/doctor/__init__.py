"""Finds out why a training step is slow."""
