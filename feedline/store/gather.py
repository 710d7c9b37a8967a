"""Copies stored arrays into the rows of a batch, as they are."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Integers, kernel
from feedline.compiled.memory import array_at, stream_copy
from feedline.store.files import ShardFiles
from feedline.store.index import ByteRanges
from feedline.store.native import ALL_READ, mapped_address, no_leases, read_into, release


@kernel(release_gil=True)
def gather_as_stored(files: ShardFiles, ranges: ByteRanges, rows: Integers, out: NDArray[Any]) -> int:
    """Copy each row into `out`, and zero the rest. Returns ALL_READ, or a shard that failed."""
    leases = no_leases(files)
    failed = ALL_READ
    for slot, row in enumerate(rows):
        count = ranges.size[row] // out.itemsize if row >= 0 else 0
        target = out[slot, :count]
        if len(target):
            shard = ranges.shard[row]
            offset = ranges.offset[row]
            address = mapped_address(files, leases, shard, offset, target.nbytes)
            if address:
                stream_copy(array_at(address, len(target), target), target)
            elif not read_into(target, files, shard, offset):
                failed = shard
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
