"""Copies stored arrays into the rows of a batch, as they are."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Integers, kernel
from feedline.store.files import ALL_READ, ShardFiles
from feedline.store.native import no_leases, read_into, release, stream_mapped
from feedline.store.ranges import CheckedRanges


@kernel(release_gil=True)
def gather_as_stored(files: ShardFiles, ranges: CheckedRanges, rows: Integers, out: NDArray[Any]) -> int:
    """Copy each row into `out`, and zero the rest. Returns ALL_READ, or a shard that failed."""
    leases = no_leases(files)
    failed = ALL_READ
    for slot, row in enumerate(rows):
        count = ranges.size[row] // out.itemsize if row >= 0 else 0
        target = out[slot, :count]
        if len(target) and not (
            stream_mapped(target, files, leases, ranges, row) or read_into(target, files, leases, ranges, row, 0)
        ):
            failed = ranges.shard[row]
        zero(out[slot, len(target) :])
    release(leases)
    return failed


@kernel()
def zero(target: NDArray[Any]) -> None:
    for position in range(len(target)):
        target[position] = 0


@kernel()
def gather_lengths(lengths: Integers, rows: Integers) -> NDArray[np.int32]:
    # cuDNN's RNN asserts on a row of length 0, so a filler row has one step of zeros.
    out = np.ones(len(rows), np.int32)
    for slot, row in enumerate(rows):
        if row >= 0:
            out[slot] = lengths[row]
    return out
