"""Containers for a corpus of millions of examples, which keep most of what they hold in temporary files."""
