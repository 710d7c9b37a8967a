"""Examples that are plain named arrays."""
