"""Reads tests/slow.txt, the list of tests that get the marker `slow`."""

import functools

import pytest

from tests.support import ROOT

COLLECTED = pytest.StashKey[list[str]]()


@functools.cache
def read_entries():
    lines = (ROOT / "tests/slow.txt").read_text().splitlines()
    return {line for line in lines if line and not line.startswith("#")}


def names_of(node_id):
    """The entries that match a test: its file, its function, and its own id with the parameters."""
    return node_id.partition("::")[0], node_id.partition("[")[0], node_id


def stale_entries(entries, node_ids):
    """Of a file that was not collected, such as one whose framework is missing, only its existence is checked."""
    collected = {name for node_id in node_ids for name in names_of(node_id)}
    stale = []
    for entry in sorted(set(entries) - collected):
        file = entry.partition("::")[0]
        if file in collected or not (ROOT / file).is_file():
            stale.append(entry)
    return stale
