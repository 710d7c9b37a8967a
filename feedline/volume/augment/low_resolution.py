"""Shrinks a patch by nearest neighbour and enlarges it again linearly, in place, without making the small patch."""

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Floats, kernel

Taps = tuple[NDArray[np.uint32], NDArray[np.uint32], Floats]
"""For each voxel along an axis: the two kept voxels that it lies between, and how far it is towards the second."""


@kernel(inner=True)
def lower_resolution(patch: Floats, scales: tuple[float, float, float]) -> None:
    width, height, depth = patch.shape
    lows, highs, fractions = _taps(width, scales[0])
    along_y = _taps(height, scales[1])
    along_z = _taps(depth, scales[2])
    rows = np.empty((height, depth), np.float32)
    first = np.empty((height, depth), np.float32)
    second = np.empty((height, depth), np.float32)
    # A kept plane is still unchanged when it is first needed. Only the last is read again, and then has no weight.
    _resample_plane(patch[lows[0]], along_y, along_z, rows, second)
    for x in range(width):
        if x == 0 or lows[x] != lows[x - 1]:
            first, second = second, first
            _resample_plane(patch[highs[x]], along_y, along_z, rows, second)
        _blend(first.reshape(-1), second.reshape(-1), fractions[x], patch[x].reshape(-1))


@kernel(inner=True)
def _taps(length: int, scale: float) -> Taps:
    """Voxels are cells, as in torch's `nearest-exact` and its linear modes without `align_corners`."""
    kept = max(int(np.rint(length * scale)), 1)
    lows = np.empty(length, np.uint32)
    highs = np.empty(length, np.uint32)
    fractions = np.empty(length, np.float32)
    for voxel in range(length):
        position = max((voxel + 0.5) * kept / length - 0.5, 0)
        below = int(position)
        lows[voxel] = (2 * below + 1) * length // (2 * kept)
        highs[voxel] = (2 * min(below + 1, kept - 1) + 1) * length // (2 * kept)
        fractions[voxel] = position - below if below + 1 < kept else 0
    return lows, highs, fractions


@kernel(inner=True, counts_references=False)
def _resample_plane(plane: Floats, along_y: Taps, along_z: Taps, rows: Floats, out: Floats) -> None:
    lows, highs, fractions = along_y
    _resample_row(plane[lows[0]], along_z, rows[lows[0]])
    for y in range(len(out)):
        if y == 0 or highs[y] != highs[y - 1]:
            _resample_row(plane[highs[y]], along_z, rows[highs[y]])
        _blend(rows[lows[y]], rows[highs[y]], fractions[y], out[y])


@kernel(inner=True, counts_references=False)
def _resample_row(row: Floats, taps: Taps, out: Floats) -> None:
    lows, highs, fractions = taps
    for z in range(len(out)):
        low = row[lows[z]]
        out[z] = low + (row[highs[z]] - low) * fractions[z]


@kernel(inner=True, counts_references=False)
def _blend(first: Floats, second: Floats, fraction: np.float32, out: Floats) -> None:
    for position in range(len(out)):
        out[position] = first[position] + (second[position] - first[position]) * fraction
