"""The parts of `compare.py`. A module `with_NAME` holds one library's contenders; only their processes import it."""
