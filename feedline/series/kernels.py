"""Cuts windows out of stored series."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import kernel
from feedline.compiled.memory import array_at
from feedline.store.files import ShardFiles
from feedline.store.index import ByteRanges
from feedline.store.native import ALL_READ, mapped_address, no_leases, read_into, release

Rows = NDArray[np.int64]
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]

# The rows of `runs`: its first window's number, its example, the example before that, and its first window's start.
FIRST, EXAMPLE, BEFORE, START = range(4)


class Pick(NamedTuple):
    """The values of a window that go into one array, flattened, as places in the window's own rows."""

    places: NDArray[np.uint32]
    center: Doubles
    scale: Doubles
    whole: bool
    """The places follow one another."""


@kernel()
def locate(runs: Rows, stride: int, numbers: Rows) -> tuple[Rows, NDArray[np.int32], Rows]:
    """Each window's example, its start there, and the example that it leads in from. -1 stands for none."""
    rows = np.full(len(numbers), -1)
    before = np.full(len(numbers), -1)
    starts = np.zeros(len(numbers), np.int32)
    for slot, number in enumerate(numbers):
        if number >= 0:
            run = 0
            last = runs.shape[1] - 1
            while run < last:
                middle = (run + last + 1) // 2
                run, last = (middle, last) if runs[FIRST, middle] <= number else (run, middle - 1)
            starts[slot] = runs[START, run] + (number - runs[FIRST, run]) * stride
            rows[slot] = runs[EXAMPLE, run]
            before[slot] = runs[BEFORE, run] if starts[slot] < 0 else -1
    return rows, starts, before


@kernel(release_gil=True)
def cut_windows(
    files: ShardFiles,
    places: ByteRanges,
    located: tuple[Rows, NDArray[np.int32], Rows],
    shape: tuple[int, int],
    picks: tuple[Pick, Pick],
    outs: tuple[Floats, Floats],
) -> int:
    """`shape` is a window's rows and columns. Returns ALL_READ, or a shard that failed."""
    (rows, starts, before) = located
    (span, width) = shape
    scratch = np.empty(span * width)
    leases = no_leases(files)
    failed = ALL_READ
    for slot, row in enumerate(rows):
        if row < 0:
            outs[0][slot] = 0
            outs[1][slot] = 0
            continue
        shard = places.shard[row]
        start = int(starts[slot]) * width
        window = scratch
        offset = places.offset[row] + 8 * max(start, 0)
        if start < 0:  # It leads in from the end of the split before.
            other = before[slot]
            end = places.offset[other] + places.size[other]
            if not read_into(scratch[:-start], files, places.shard[other], end + 8 * start):
                failed = places.shard[other]
        address = mapped_address(files, leases, shard, offset, scratch.nbytes) if start >= 0 else 0
        if address:
            window = array_at(address, len(scratch), scratch)
        elif not read_into(scratch[max(-start, 0) :], files, shard, offset):
            failed = shard
        _scale(window, picks[0], outs[0][slot])
        _scale(window, picks[1], outs[1][slot])
    release(leases)
    return failed


@kernel(inner=True)
def _scale(window: Doubles, pick: Pick, target: Floats) -> None:
    places = pick.places
    center = pick.center
    scale = pick.scale
    if pick.whole:
        values = window[places[0] :]
        for position in range(len(target)):
            target[position] = (values[position] - center[position]) * scale[position]
    else:
        for position in range(len(target)):
            target[position] = (window[places[position]] - center[position]) * scale[position]
