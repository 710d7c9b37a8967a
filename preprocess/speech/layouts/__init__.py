"""One module a corpus layout. Each is a `Layout` of `discover.py`."""
