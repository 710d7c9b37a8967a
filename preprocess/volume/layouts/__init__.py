"""One module for each layout of a collection of volumes.

Each has `recognises(root, files)`, and `cases(source, files, found)`, which lists the cases and rejects bad files.
"""
