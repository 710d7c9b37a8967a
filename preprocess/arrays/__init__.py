"""Examples that are plain named arrays, from the user's own code."""
