"""Fetches one x plane of a patch from a box. `matrix` maps patch voxels to the volume's, and a plane is [Y, Z * C].

`spans` holds, for each y, the range of z that lies inside the volume. The rest of the plane becomes zero.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Doubles, Floats, Integers, kernel
from feedline.compiled.floats import to_float32
from feedline.compiled.memory import LINE, address_of, copy_bytes, fence, prefetch_line, stream_line
from feedline.volume.box import Box, Triple

_PLANES_AHEAD = 3


@kernel(inner=True)
def find_spans(matrix: Doubles, x: int, depth: int, shape: Integers, spans: Integers) -> None:
    for y in range(len(spans)):
        first = 0.0
        last = float(depth)
        for axis in range(3):
            start = _row_start(matrix, axis, x, y)
            step = matrix[axis, 2]
            if abs(step) > 1e-9:
                enters = (-0.5 - start) / step
                leaves = (shape[axis] - 0.5 - start) / step
                first = max(first, np.ceil(min(enters, leaves)))
                last = min(last, np.floor(max(enters, leaves)) + 1)
            elif not -0.5 <= start < shape[axis] - 0.5:
                last = 0.0
        spans[y, 0] = int(first) if first < last else 0
        spans[y, 1] = int(last) if first < last else 0


@kernel(inner=True)
def zero_outside(spans: Integers, channels: int, plane: NDArray[Any]) -> None:
    for y in range(len(spans)):
        for position in range(np.uint64(spans[y, 0] * channels)):
            plane[y, position] = 0
        for position in range(np.uint64(spans[y, 1] * channels), np.uint64(plane.shape[1])):
            plane[y, position] = 0


@kernel(inner=True)
def copy_plane(box: Box, matrix: Doubles, x: int, spans: Integers, plane: NDArray[Any]) -> None:
    """For a matrix of integers: a shift, with any flips and quarter turns."""
    values = box.values
    channels = box.channels
    size = plane.itemsize
    x_step = _flat_step(box, matrix, 0)
    y_step = _flat_step(box, matrix, 1)
    z_step = _flat_step(box, matrix, 2)
    corner = box.start + _flat_step(box, matrix, 3) + x * x_step
    source_address = address_of(values)
    plane_address = address_of(plane)
    width = plane.shape[1]
    for y in range(len(spans)):
        first = spans[y, 0]
        last = spans[y, 1]
        start = corner + y * y_step
        if z_step == channels:
            source = source_address + (start + first * channels) * size
            count = (last - first) * channels * size
            copy_bytes(plane_address + (y * width + first * channels) * size, source, count)
        else:
            for channel in range(channels):
                for z in range(first, last):
                    plane[y, np.uint64(z * channels + channel)] = values[np.uint64(start + z * z_step + channel)]


@kernel(inner=True)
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
    fence()
    return True


@kernel(inner=True)
def nearest_plane(box: Box, limits: Integers, matrix: Doubles, x: int, spans: Integers, plane: NDArray[Any]) -> None:
    """For one channel. `limits` [2, 3] holds the box's first and last voxel, which rounding must not pass."""
    values = box.values
    strides, corner, ahead = _addressing(box, limits, matrix)
    offsets = np.empty(plane.shape[1], np.int32)
    fractions = np.empty(plane.shape[1], np.float32)
    for y in range(len(spans)):
        offsets.fill(0)
        for axis in range(3):
            start = _row_start(matrix, axis, x, y) - limits[0, axis]
            top = limits[1, axis] - limits[0, axis]
            _locate(start + 0.5, matrix[axis, 2], top, strides[axis], offsets, fractions)
        for z in range(np.uint64(spans[y, 0]), np.uint64(spans[y, 1])):
            prefetch_line(ahead + offsets[z] * values.itemsize)
            plane[y, z] = values[np.uint64(corner + offsets[z])]


@kernel(inner=True)
def linear_plane(
    box: Box, limits: Integers, matrix: Doubles, x: int, spans: Integers, half: bool, plane: Floats
) -> None:
    """Trilinear. The outer half of a border voxel has that voxel's value."""
    values = box.values
    channels = box.channels
    strides, corner, ahead = _addressing(box, limits, matrix)
    # The distance to the next voxel along each axis, unless the box is one voxel thick.
    to_x = box.x_stride * (limits[1, 0] > limits[0, 0])
    to_y = box.y_stride * (limits[1, 1] > limits[0, 1])
    to_z = channels * (limits[1, 2] > limits[0, 2])
    depth = plane.shape[1] // channels
    offsets = np.empty(depth, np.int32)
    fractions = np.empty((3, depth), np.float32)
    corners = np.empty((4, 2 * depth), values.dtype)
    blended = np.empty(depth, np.float32)
    for y in range(len(spans)):
        offsets.fill(0)
        for axis in range(3):
            start = _row_start(matrix, axis, x, y) - limits[0, axis]
            top = limits[1, axis] - limits[0, axis]
            _locate(start, matrix[axis, 2], max(top - 1, 0), strides[axis], offsets, fractions[axis])
        for channel in range(channels):
            # Fetching apart from the arithmetic lets many loads wait at once, and the arithmetic be vectorised.
            _fetch_corners(values, offsets, corner + channel, (to_x, to_y, to_z), ahead, corners)
            if channels == 1:
                _blend(corners, fractions, half, plane[y])
                continue
            _blend(corners, fractions, half, blended)
            for z in range(depth):
                plane[y, np.uint64(z * channels + channel)] = blended[z]


@kernel(inner=True, counts_references=False)
def _fetch_corners(
    values: NDArray[Any], offsets: NDArray[np.int32], start: int, steps: Triple, ahead: int, out: NDArray[Any]
) -> None:
    """Fetch the cell around each point: `out` has a row for each of its edges along z, with both ends side by side."""
    to_x, to_y, to_z = steps
    size = values.itemsize
    for z in range(len(offsets)):
        prefetch_line(ahead + offsets[z] * size)
        near = start + offsets[z]
        for edge in range(4):
            first = near + (edge >> 1) * to_x + (edge & 1) * to_y
            below = values[np.uint64(first)]
            above = values[np.uint64(first + to_z)]
            out[edge, np.uint64(2 * z)] = below
            out[edge, np.uint64(2 * z + 1)] = above


@kernel(inner=True, counts_references=False)
def _blend(corners: NDArray[Any], fractions: Floats, half: bool, out: Floats) -> None:
    for z in range(len(out)):
        along_y = fractions[1, z]
        along_z = fractions[2, z]
        near = _lerp(_along_z(corners, 0, z, along_z, half), _along_z(corners, 1, z, along_z, half), along_y)
        far = _lerp(_along_z(corners, 2, z, along_z, half), _along_z(corners, 3, z, along_z, half), along_y)
        out[z] = _lerp(near, far, fractions[0, z])


@kernel(inner=True)
def bounding_box(matrix: Doubles, size: Triple, shape: Integers) -> tuple[Integers, bool]:
    """The first and last voxel [2, 3] that a patch needs, and whether all of it lies inside the volume."""
    limits = np.empty((2, 3), np.int64)
    inside = True
    for axis in range(3):
        low = matrix[axis, 3]
        high = matrix[axis, 3]
        for column in range(3):
            low += min(matrix[axis, column] * (size[column] - 1), 0.0)
            high += max(matrix[axis, column] * (size[column] - 1), 0.0)
        inside = inside and low >= 0 and high <= shape[axis] - 1
        limits[0, axis] = min(max(math.floor(low), 0), shape[axis] - 1)
        limits[1, axis] = min(max(math.ceil(high), 0), shape[axis] - 1)
    return limits, inside


@kernel(inner=True, counts_references=False)
def _row_start(matrix: Doubles, axis: int, x: int, y: int) -> float:
    return float(matrix[axis, 0] * x + matrix[axis, 1] * y + matrix[axis, 3])


@kernel(inner=True)
def _flat_step(box: Box, matrix: Doubles, column: int) -> int:
    return int(matrix[0, column] * box.x_stride + matrix[1, column] * box.y_stride + matrix[2, column] * box.channels)


@kernel(inner=True)
def _addressing(box: Box, limits: Integers, matrix: Doubles) -> tuple[Triple, int, int]:
    """The box's strides, the position of its first voxel in `box.values`, and the address to prefetch from.

    That address is the first voxel's, a few planes of the patch ahead: the processor cannot predict a slanted path.
    """
    strides = (box.x_stride, box.y_stride, box.channels)
    corner = box.start
    ahead = 0
    for axis in range(3):
        corner += limits[0, axis] * strides[axis]
        ahead += int(np.rint(_PLANES_AHEAD * matrix[axis, 0])) * strides[axis]
    return strides, corner, address_of(box.values) + (corner + ahead) * box.values.itemsize


@kernel(inner=True, counts_references=False)
def _locate(start: float, step: float, top: int, stride: int, offsets: NDArray[np.int32], fractions: Floats) -> None:
    """For one axis and a whole row: add the offset of the voxel below each point, and note how far past it that is.

    All in 32 bits and with no branch, so that the loop is vectorised.
    """
    first = np.float32(start)
    increment = np.float32(step)
    last = np.float32(top)
    zero = np.float32(0)
    one = np.float32(1)
    for z in range(len(offsets)):
        position = first + np.float32(np.int32(z)) * increment
        below = np.floor(position if position < last else last)
        below = below if below > zero else zero
        offsets[z] += np.int32(below) * np.int32(stride)
        fraction = position - below if position - below < one else one
        fractions[z] = fraction if fraction > zero else zero


@kernel(inner=True, counts_references=False)
def _along_z(corners: NDArray[Any], edge: int, z: int, fraction: np.float32, half: bool) -> np.float32:
    below = corners[edge, np.uint64(2 * z)]
    above = corners[edge, np.uint64(2 * z + 1)]
    return _lerp(to_float32(below, half), to_float32(above, half), fraction)


@kernel(inner=True)
def _lerp(first: np.float32, second: np.float32, fraction: np.float32) -> np.float32:
    return first + (second - first) * fraction
