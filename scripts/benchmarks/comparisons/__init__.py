"""The parts of `compare.py`. A module named `with_NAME` holds one peer, and only that peer's process imports it."""
