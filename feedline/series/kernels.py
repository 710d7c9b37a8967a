"""Cuts windows out of stored series."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Doubles, Floats, Integers, kernel
from feedline.compiled.memory import array_at
from feedline.store.files import ALL_READ, ShardFiles
from feedline.store.native import mapped_address, no_leases, read_into, release
from feedline.store.ranges import CheckedRanges

# The rows of `runs`: its first window's number, its example, the example before that, and its first window's start.
FIRST, EXAMPLE, BEFORE, START = range(4)


class Pick(NamedTuple):
    """The values of a window that go into one array, flattened, as positions in the window's own rows."""

    places: NDArray[np.uint32]
    center: Doubles
    """[1, positions], or with a scaling for each series [series, columns]."""
    scale: Doubles
    consecutive: bool
    """Whether the positions are consecutive."""


@kernel()
def locate(runs: Integers, stride: int, numbers: Integers) -> tuple[Integers, NDArray[np.int32], Integers]:
    """Each window's example, its start there, and the example that holds its lead-in rows. -1 stands for none."""
    rows = np.full(len(numbers), -1)
    before = np.full(len(numbers), -1)
    starts = np.zeros(len(numbers), np.int32)
    for slot, number in enumerate(numbers):
        if number >= 0:
            run = np.searchsorted(runs[FIRST], number, side="right") - 1
            starts[slot] = runs[START, run] + (number - runs[FIRST, run]) * stride
            rows[slot] = runs[EXAMPLE, run]
            before[slot] = runs[BEFORE, run] if starts[slot] < 0 else -1
    return rows, starts, before


@kernel(release_gil=True)
def cut_windows(
    files: ShardFiles,
    ranges: CheckedRanges,
    located: tuple[Integers, NDArray[np.int32], Integers],
    series: NDArray[np.int32],
    shape: tuple[int, int],
    picks: tuple[Pick, ...],
    outs: tuple[Floats, ...],
) -> int:
    """Returns ALL_READ, or a shard that failed.

    `series` has the scaling of each example, and is empty if all share one. `shape` is a window's rows and columns.
    """
    rows, starts, before = located
    span, width = shape
    scratch = np.empty(span * width)
    leases = no_leases(files)
    failed = ALL_READ
    for slot, row in enumerate(rows):
        if row < 0:
            for out in outs:
                out[slot] = 0
            continue
        start = int(starts[slot]) * width
        window = scratch
        offset = 8 * max(start, 0)
        if start < 0:  # Its first rows are the last ones of the preceding split.
            other = before[slot]
            if not read_into(scratch[:-start], files, leases, ranges, other, ranges.size[other] + 8 * start):
                failed = ranges.shard[other]
        address = mapped_address(files, leases, ranges, row, offset, scratch.nbytes) if start >= 0 else 0
        if address:
            window = array_at(address, len(scratch), scratch)
        elif not read_into(scratch[max(-start, 0) :], files, leases, ranges, row, offset):
            failed = ranges.shard[row]
        scaling = series[row] if len(series) else 0
        _scale(window, picks[0], scaling, outs[0][slot])
        _scale(window, picks[1], scaling, outs[1][slot])
        if outs[2].size:
            _scale(window, picks[2], scaling, outs[2][slot])
    release(leases)
    return failed


@kernel(inner=True)
def _scale(window: Doubles, pick: Pick, scaling: int, target: Floats) -> None:
    places = pick.places
    center = pick.center[scaling]
    scale = pick.scale[scaling]
    if len(center) < len(target):
        for first in range(0, len(target), len(center)):
            for column in range(len(center)):
                target[first + column] = (window[places[first + column]] - center[column]) * scale[column]
    elif pick.consecutive:
        values = window[places[0] :]
        for position in range(len(target)):
            target[position] = (values[position] - center[position]) * scale[position]
    else:
        for position in range(len(target)):
            target[position] = (window[places[position]] - center[position]) * scale[position]
