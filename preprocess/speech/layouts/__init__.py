"""One module for each layout of a speech corpus.

Each has `MARKER`, which says in a message what it is recognised by, `recognises(source, files)`, and
`discover(source, files, found)`, which adds the utterances to `found`.
"""
