"""Fetches one x plane of a patch from a box. `matrix` maps patch voxels to the volume's, and a plane is [Y, Z * C].

`spans` holds, for each y, the range of z that lies inside the volume. The rest of the plane becomes zero.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import kernel
from feedline.compiled.floats import number_in
from feedline.compiled.memory import address_of, copy_bytes, prefetch
from feedline.volume.box import Box

Matrix = NDArray[np.float64]
Integers = NDArray[np.int64]


@kernel()
def find_spans(matrix: Matrix, x: int, depth: int, shape: Integers, spans: Integers) -> None:
    for y in range(len(spans)):
        first, last = 0.0, float(depth)
        for axis in range(3):
            start, step = _row_start(matrix, axis, x, y), matrix[axis, 2]
            if abs(step) > 1e-9:
                enters, leaves = (-0.5 - start) / step, (shape[axis] - 0.5 - start) / step
                first, last = max(first, np.ceil(min(enters, leaves))), min(last, np.floor(max(enters, leaves)) + 1)
            elif not -0.5 <= start < shape[axis] - 0.5:
                last = 0.0
        spans[y, 0], spans[y, 1] = (int(first), int(last)) if first < last else (0, 0)


@kernel()
def zero_outside(spans: Integers, channels: int, plane: NDArray[Any]) -> None:
    for y in range(len(spans)):
        for position in range(np.uint64(spans[y, 0] * channels)):
            plane[y, position] = 0
        for position in range(np.uint64(spans[y, 1] * channels), np.uint64(plane.shape[1])):
            plane[y, position] = 0


@kernel()
def copy_plane(box: Box, matrix: Matrix, x: int, spans: Integers, plane: NDArray[Any]) -> None:
    """For a matrix of whole numbers: a shift, with any flips and quarter turns."""
    values, channels, size = box.values, box.channels, plane.itemsize
    x_step, y_step, z_step = _flat_step(box, matrix, 0), _flat_step(box, matrix, 1), _flat_step(box, matrix, 2)
    corner = box.start + _flat_step(box, matrix, 3) + x * x_step
    source_address, plane_address, width = address_of(values), address_of(plane), plane.shape[1]
    for y in range(len(spans)):
        first, last = spans[y, 0], spans[y, 1]
        start = corner + y * y_step
        if z_step == channels:
            source, count = source_address + (start + first * channels) * size, (last - first) * channels * size
            prefetch(source + x_step * size, count)  # The processor does not foresee the jump from row to row.
            copy_bytes(plane_address + (y * width + first * channels) * size, source, count)
        else:
            for channel in range(channels):
                for z in range(first, last):
                    plane[y, np.uint64(z * channels + channel)] = values[np.uint64(start + z * z_step + channel)]


@kernel()
def nearest_plane(box: Box, limits: Integers, matrix: Matrix, x: int, spans: Integers, plane: NDArray[Any]) -> None:
    """For one channel. `limits` [2, 3] holds the box's first and last voxel, which rounding must not pass."""
    values = box.values
    (low_x, low_y, low_z), (high_x, high_y, high_z) = limits[0], limits[1]
    step_x, step_y, step_z = matrix[0, 2], matrix[1, 2], matrix[2, 2]
    for y in range(len(spans)):
        at_x, at_y, at_z = _row_start(matrix, 0, x, y), _row_start(matrix, 1, x, y), _row_start(matrix, 2, x, y)
        for z in range(spans[y, 0], spans[y, 1]):
            voxel = min(max(int(at_x + z * step_x + 0.5), low_x), high_x) * box.x_stride
            voxel += min(max(int(at_y + z * step_y + 0.5), low_y), high_y) * box.y_stride
            voxel += min(max(int(at_z + z * step_z + 0.5), low_z), high_z)
            plane[y, np.uint64(z)] = values[np.uint64(box.start + voxel)]


@kernel()
def linear_plane(
    box: Box, limits: Integers, matrix: Matrix, x: int, spans: Integers, half: bool, plane: NDArray[np.float32]
) -> None:
    """Trilinear. The outer half of a border voxel has that voxel's value."""
    values, channels = box.values, box.channels
    (low_x, low_y, low_z), (high_x, high_y, high_z) = limits[0], limits[1]
    step_x, step_y, step_z = matrix[0, 2], matrix[1, 2], matrix[2, 2]
    for y in range(len(spans)):
        at_x, at_y, at_z = _row_start(matrix, 0, x, y), _row_start(matrix, 1, x, y), _row_start(matrix, 2, x, y)
        for channel in range(channels):
            for z in range(spans[y, 0], spans[y, 1]):
                from_x, to_x, share_x = _neighbours(at_x + z * step_x, low_x, high_x, box.x_stride)
                from_y, to_y, share_y = _neighbours(at_y + z * step_y, low_y, high_y, box.y_stride)
                from_z, to_z, share_z = _neighbours(at_z + z * step_z, low_z, high_z, channels)
                first = box.start + from_x + from_y + from_z + channel
                near = _between(
                    _along_z(values, first, to_z, share_z, half),
                    _along_z(values, first + to_y, to_z, share_z, half),
                    share_y,
                )
                far = _between(
                    _along_z(values, first + to_x, to_z, share_z, half),
                    _along_z(values, first + to_x + to_y, to_z, share_z, half),
                    share_y,
                )
                plane[y, np.uint64(z * channels + channel)] = _between(near, far, share_x)


@kernel()
def reach(matrix: Matrix, size: tuple[int, int, int], shape: Integers) -> tuple[Integers, bool]:
    """The first and last voxel [2, 3] that a patch needs, and whether all of it lies inside the volume."""
    limits, inside = np.empty((2, 3), np.int64), True
    for axis in range(3):
        low = high = matrix[axis, 3]
        for column in range(3):
            low += min(matrix[axis, column] * (size[column] - 1), 0.0)
            high += max(matrix[axis, column] * (size[column] - 1), 0.0)
        inside = inside and low >= 0 and high <= shape[axis] - 1
        limits[0, axis] = min(max(math.floor(low), 0), shape[axis] - 1)
        limits[1, axis] = min(max(math.ceil(high), 0), shape[axis] - 1)
    return limits, inside


@kernel()
def _row_start(matrix: Matrix, axis: int, x: int, y: int) -> float:
    return float(matrix[axis, 0] * x + matrix[axis, 1] * y + matrix[axis, 3])


@kernel()
def _flat_step(box: Box, matrix: Matrix, column: int) -> int:
    return int(matrix[0, column] * box.x_stride + matrix[1, column] * box.y_stride + matrix[2, column] * box.channels)


@kernel()
def _neighbours(position: float, low: int, high: int, stride: int) -> tuple[int, int, np.float32]:
    """The offset of the voxel below, the way from it to the one above, and the share of that one."""
    below = min(max(int(position), low), high)
    return below * stride, stride if below < high else 0, np.float32(max(position - below, 0.0))


@kernel()
def _along_z(values: NDArray[Any], first: int, way: int, share: np.float32, half: bool) -> np.float32:
    return _between(number_in(values[np.uint64(first)], half), number_in(values[np.uint64(first + way)], half), share)


@kernel()
def _between(first: np.float32, second: np.float32, share: np.float32) -> np.float32:
    return first + (second - first) * share
