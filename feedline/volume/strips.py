"""Copies a strip of a patch that lies on its volume's grid, and fills what lies outside the volume.

`matrix` maps patch voxels to the volume's. A strip is [rows, Z * C], and starts at (x, y, 0) in the patch. `spans`
holds, for each of its rows, the range of z that lies inside the volume.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Doubles, Integers, kernel
from feedline.compiled.memory import LINE, address_of, array_at, copy_bytes, prefetch_line, stream_line
from feedline.volume.box import Box


@kernel(inner=True, counts_references=False)
def row_start(matrix: Doubles, axis: int, x: int, y: int) -> float:
    return float(matrix[axis, 0] * x + matrix[axis, 1] * y + matrix[axis, 3])


@kernel(inner=True, counts_references=False)
def find_spans(matrix: Doubles, x: int, y: int, depth: int, shape: Integers, spans: Integers) -> None:
    for row in range(len(spans)):
        first = 0.0
        last = float(depth)
        for axis in range(3):
            start = row_start(matrix, axis, x, y + row)
            step = matrix[axis, 2]
            if abs(step) > 1e-9:
                enters = (-0.5 - start) / step
                leaves = (shape[axis] - 0.5 - start) / step
                first = max(first, np.ceil(min(enters, leaves)))
                last = min(last, np.floor(max(enters, leaves)) + 1)
            elif not -0.5 <= start < shape[axis] - 0.5:
                last = 0.0
        spans[row, 0] = int(first) if first < last else 0
        spans[row, 1] = int(last) if first < last else 0


@kernel(inner=True, counts_references=False)
def fill_outside(spans: Integers, channels: int, fills: NDArray[Any], strip: NDArray[Any]) -> None:
    for row in range(len(spans)):
        for position in range(np.uint64(spans[row, 0] * channels)):
            strip[row, position] = fills[position]
        for position in range(np.uint64(spans[row, 1] * channels), np.uint64(len(fills))):
            strip[row, position] = fills[position]


@kernel(inner=True, counts_references=False)
def fill_where(outside: NDArray[np.bool_], channels: int, fills: NDArray[Any], strip: NDArray[Any]) -> None:
    for row in range(len(strip)):
        if channels == 1:  # Vectorised.
            for z in range(len(fills)):
                strip[row, z] = fills[z] if outside[row, z] else strip[row, z]
            continue
        for z in range(outside.shape[1]):
            if outside[row, z]:
                for position in range(z * channels, (z + 1) * channels):
                    strip[row, position] = fills[position]


@kernel(inner=True, counts_references=False)
def pick_channel(strip: NDArray[Any], channel: int, channels: int, out: NDArray[Any]) -> None:
    source = array_at(address_of(strip), strip.size, strip)
    target = array_at(address_of(out), out.size, out)
    # With a constant step, the loop becomes SIMD shuffles.
    if channels == 2:
        _pick_every(source[channel:], 2, target)
    elif channels == 4:
        _pick_every(source[channel:], 4, target)
    else:
        _pick_every(source[channel:], channels, target)


@kernel(inline="always")
def _pick_every(source: NDArray[Any], step: int, target: NDArray[Any]) -> None:
    for position in range(len(target)):
        target[position] = source[np.uint64(position * step)]


@kernel(inner=True, counts_references=False)
def copy_strip(box: Box, matrix: Doubles, x: int, y: int, spans: Integers, strip: NDArray[Any]) -> None:
    """For a matrix of integers: a shift, with any flips and quarter turns. `strip` has the stored dtype."""
    values = box.values
    channels = box.channels
    size = values.itemsize
    x_step = _flat_step(box, matrix, 0)
    y_step = _flat_step(box, matrix, 1)
    z_step = _flat_step(box, matrix, 2)
    corner = box.start + _flat_step(box, matrix, 3) + x * x_step + y * y_step
    for row in range(len(spans)):
        first = spans[row, 0]
        count = spans[row, 1] - first
        start = corner + row * y_step + first * z_step
        target = array_at(
            address_of(strip) + (row * strip.shape[1] + first * channels) * size, count * channels, values
        )
        if abs(z_step) == channels:
            # The processor does not foresee the jump to the next row.
            ahead = address_of(values) + (start + min(z_step, 0) * count + 4 * y_step) * size
            for line in range(0, target.nbytes + LINE, LINE):
                prefetch_line(ahead + line)
        if z_step == channels:
            copy_bytes(address_of(target), address_of(values) + start * size, target.nbytes)
        elif z_step == -1 and channels == 1:
            source = array_at(address_of(values) + (start + 1 - count) * size, count, values)
            for z in range(count):
                target[z] = source[np.uint64(count - 1 - z)]
        else:
            for channel in range(channels):
                for z in range(count):
                    target[np.uint64(z * channels + channel)] = values[np.uint64(start + z * z_step + channel)]


@kernel(inner=True, counts_references=False)
def stream_patch(box: Box, matrix: Doubles, out: NDArray[Any]) -> bool:
    """The quickest way, for a patch inside its volume. False unless its rows are runs of whole cache lines."""
    row_bytes = out.strides[1]
    size = out.itemsize
    if _flat_step(box, matrix, 2) != box.channels or row_bytes % LINE or address_of(out) % LINE:
        return False
    x_step = _flat_step(box, matrix, 0) * size
    y_step = _flat_step(box, matrix, 1) * size
    corner = address_of(box.values) + (box.start + _flat_step(box, matrix, 3)) * size
    target = address_of(out)
    for x in range(out.shape[0]):
        for y in range(out.shape[1]):
            for line in range(0, row_bytes, LINE):
                stream_line(target + line, corner + x * x_step + y * y_step + line)
            target += row_bytes
    return True


@kernel(inner=True, counts_references=False)
def _flat_step(box: Box, matrix: Doubles, column: int) -> int:
    return int(matrix[0, column] * box.x_stride + matrix[1, column] * box.y_stride + matrix[2, column] * box.channels)
