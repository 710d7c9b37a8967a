"""Finds the examples: in folders, archives, URLs, tables and Python sources."""
