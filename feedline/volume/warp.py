"""Resamples a strip of a patch that lies off its volume's grid. strips.py says what a strip is."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Doubles, Floats, Integers, kernel
from feedline.compiled.floats import to_float32
from feedline.compiled.memory import address_of, copy_bytes, prefetch_line
from feedline.volume.box import Box, Triple
from feedline.volume.intensity import clipped
from feedline.volume.strips import row_start

_PLANES_AHEAD = 3


class View(NamedTuple):
    """How one patch lies in its volume."""

    matrix: Doubles
    limits: Integers
    """[2, 3]: the first and last voxel that can be read, which rounding must not pass."""
    shape: Integers
    """Of the volume."""
    inside: bool
    on_grid: bool
    elastic: bool


class Spline(NamedTuple):
    """The elastic warps of a batch."""

    controls: Floats
    """[rows, 3, points, points, points]: how far each control point moves along each axis of the volume."""
    along_x: Floats
    along_y: Floats
    along_z: Floats
    """[points, Z]: each control point's weight at each voxel."""


class Workspace(NamedTuple):
    offsets: NDArray[np.int32]
    fractions: Floats
    corners: NDArray[Any]
    blended: Floats
    displacements: Floats
    """[rows, 3, Z] for an elastic warp, and otherwise zeros."""
    outside: NDArray[np.bool_]
    """[rows, Z], for an elastic warp."""


@kernel(inner=True)
def new_workspace(rows: int, depth: int, like: NDArray[Any]) -> Workspace:
    return Workspace(
        np.empty(depth, np.int32),
        np.empty((3, depth), np.float32),
        np.empty((4, 2 * depth), like.dtype),
        np.empty(depth, np.float32),
        np.zeros((rows, 3, depth), np.float32),
        np.empty((rows, depth), np.bool_),
    )


@kernel(inner=True)
def displace_strip(spline: Spline, slot: int, view: View, x: int, y: int, rows: int, work: Workspace) -> None:
    """Set the workspace's `displacements` and `outside`. The spline is summed up one axis at a time."""
    controls = spline.controls[slot]
    points = controls.shape[1]
    in_plane = np.zeros((3, points, spline.along_z.shape[1]), np.float32)
    for axis in range(3):
        for j in range(points):
            for k in range(points):
                move = np.float32(0)
                for i in range(points):
                    move += spline.along_x[i, x] * controls[axis, i, j, k]
                _add_scaled(spline.along_z[k], move, in_plane[axis, j])
    _displace_rows(in_plane, spline.along_y, view, x, y, rows, work)


@kernel(inner=True, counts_references=False)
def _displace_rows(in_plane: Floats, along_y: Floats, view: View, x: int, y: int, rows: int, work: Workspace) -> None:
    for row in range(rows):
        outside = work.outside[row]
        outside.fill(False)
        for axis in range(3):
            moves = work.displacements[row, axis]
            moves.fill(0)
            for j in range(len(along_y)):
                if along_y[j, y + row]:
                    _add_scaled(in_plane[axis, j], along_y[j, y + row], moves)
            first = np.float32(row_start(view.matrix, axis, x, y + row))
            increment = np.float32(view.matrix[axis, 2])
            end = np.float32(view.shape[axis] - 0.5)
            for z in range(len(moves)):
                position = first + np.float32(np.int32(z)) * increment + moves[z]
                outside[z] |= (position < np.float32(-0.5)) | (position >= end)


@kernel(inner=True, counts_references=False)
def _add_scaled(values: Floats, weight: np.float32, out: Floats) -> None:
    for position in range(len(out)):
        out[position] += weight * values[position]


@kernel(inner=True, counts_references=False)
def nearest_strip(box: Box, view: View, x: int, y: int, work: Workspace, strip: NDArray[Any]) -> None:
    """For one channel."""
    values = box.values
    offsets = work.offsets
    corner, ahead = _addressing(box, view)
    for row in range(len(strip)):
        _locate(box, view, x, y + row, True, work.displacements[row if view.elastic else 0], offsets, work.fractions)
        target = strip[row]
        for z in range(len(target)):
            target[z] = values[np.uint64(corner + offsets[z])]
        for z in range(0, len(target), 2):
            prefetch_line(ahead + offsets[z] * values.itemsize)


@kernel(inner=True, counts_references=False)
def linear_strip(
    box: Box, view: View, x: int, y: int, window: Floats, half: bool, work: Workspace, strip: Floats
) -> None:
    """Trilinear, of the values as `window` clips them. The outer half of a border voxel has that voxel's value."""
    channels = box.channels
    limits = view.limits
    corner, ahead = _addressing(box, view)
    # The distance to the next voxel along each axis, unless the box is one voxel thick.
    to_x = box.x_stride * (limits[1, 0] > limits[0, 0])
    to_y = box.y_stride * (limits[1, 1] > limits[0, 1])
    to_z = channels * (limits[1, 2] > limits[0, 2])
    blended = work.blended
    for row in range(len(strip)):
        moves = work.displacements[row if view.elastic else 0]
        _locate(box, view, x, y + row, False, moves, work.offsets, work.fractions)
        for channel in range(channels):
            # Fetching apart from the arithmetic lets many loads wait at once, and the arithmetic be vectorised.
            _fetch_corners(box.values, work.offsets, corner + channel, (to_x, to_y, to_z), ahead, work.corners)
            target = strip[row] if channels == 1 else blended
            _blend(work.corners, work.fractions, half, window[0, channel], window[1, channel], target)
            if channels > 1:
                for z in range(len(blended)):
                    strip[row, np.uint64(z * channels + channel)] = blended[z]


@kernel(inner=True, counts_references=False)
def _addressing(box: Box, view: View) -> tuple[int, int]:
    """The position of the first voxel within the limits in `box.values`, and the address to prefetch from.

    That address is the first voxel's, a few planes of the patch ahead: the processor cannot predict a slanted path.
    """
    strides = (box.x_stride, box.y_stride, box.channels)
    corner = box.start
    ahead = 0
    for axis in range(3):
        corner += view.limits[0, axis] * strides[axis]
        ahead += int(np.rint(_PLANES_AHEAD * view.matrix[axis, 0])) * strides[axis]
    return corner, address_of(box.values) + (corner + ahead) * box.values.itemsize


@kernel(inline="always")
def _locate(
    box: Box, view: View, x: int, y: int, nearest: bool, moves: Floats, offsets: NDArray[np.int32], fractions: Floats
) -> None:
    """For a whole row: the offset of the voxel below each point, and how far past it the point is along each axis.

    All in 32 bits and with no branch, so that the loop is vectorised.
    """
    along_x = _line(view, 0, x, y, nearest)
    along_y = _line(view, 1, x, y, nearest)
    along_z = _line(view, 2, x, y, nearest)
    for z in range(len(offsets)):
        step = np.float32(np.int32(z))
        below_x, past_x = _split(along_x, step, moves[0, z])
        below_y, past_y = _split(along_y, step, moves[1, z])
        below_z, past_z = _split(along_z, step, moves[2, z])
        offsets[z] = (
            below_x * np.int32(box.x_stride) + below_y * np.int32(box.y_stride) + below_z * np.int32(box.channels)
        )
        if not nearest:
            fractions[0, z] = past_x
            fractions[1, z] = past_y
            fractions[2, z] = past_z


@kernel(inner=True, counts_references=False)
def _line(view: View, axis: int, x: int, y: int, nearest: bool) -> tuple[np.float32, np.float32, np.float32]:
    """Along one axis of the box: where a row starts, its step, and the last voxel that can be below a point."""
    start = row_start(view.matrix, axis, x, y) - view.limits[0, axis]
    top = view.limits[1, axis] - view.limits[0, axis]
    last = top if nearest else max(top - 1, 0)
    return np.float32(start + 0.5 * nearest), np.float32(view.matrix[axis, 2]), np.float32(last)


@kernel(inner=True)
def _split(
    line: tuple[np.float32, np.float32, np.float32], step: np.float32, move: np.float32
) -> tuple[np.int32, np.float32]:
    first, increment, last = line
    position = first + step * increment + move
    below = np.floor(clipped(position, np.float32(0), last))
    return np.int32(below), clipped(position - below, np.float32(0), np.float32(1))


@kernel(inner=True, counts_references=False)
def _fetch_corners(
    values: NDArray[Any], offsets: NDArray[np.int32], start: int, steps: Triple, ahead: int, out: NDArray[Any]
) -> None:
    """Fetch the cell around each point: `out` has a row for each of its edges along z, with both ends side by side."""
    to_x, to_y, to_z = steps
    size = values.itemsize
    if to_z == 1:  # Both ends come with one load.
        source = address_of(values) + start * size
        target = address_of(out)
        for z in range(len(offsets)):
            near = offsets[z] * size
            prefetch_line(ahead + near)
            for edge in range(4):
                first = source + near + ((edge >> 1) * to_x + (edge & 1) * to_y) * size
                _copy_pair(target + edge * out.strides[0] + 2 * z * size, first, values)
        return
    for z in range(len(offsets)):
        prefetch_line(ahead + offsets[z] * size)
        for edge in range(4):
            first = start + offsets[z] + (edge >> 1) * to_x + (edge & 1) * to_y
            below = values[np.uint64(first)]
            above = values[np.uint64(first + to_z)]
            out[edge, np.uint64(2 * z)] = below
            out[edge, np.uint64(2 * z + 1)] = above


@kernel(inner=True, counts_references=False)
def _copy_pair(target: int, source: int, like: NDArray[Any]) -> None:
    # `itemsize` is no constant to the compiler, but the result of `isinstance` is.
    copy_bytes(target, source, 8 if isinstance(like[0], np.float32) else 2 if isinstance(like[0], np.uint8) else 4)


@kernel(inner=True, counts_references=False)
def _blend(
    corners: NDArray[Any], fractions: Floats, half: bool, low: np.float32, high: np.float32, out: Floats
) -> None:
    for z in range(len(out)):
        along_y = fractions[1, z]
        edge = (z, fractions[2, z], half, low, high)
        near = _lerp(_along_z(corners, 0, *edge), _along_z(corners, 1, *edge), along_y)
        far = _lerp(_along_z(corners, 2, *edge), _along_z(corners, 3, *edge), along_y)
        out[z] = _lerp(near, far, fractions[0, z])


@kernel(inner=True, counts_references=False)
def _along_z(
    corners: NDArray[Any], edge: int, z: int, fraction: np.float32, half: bool, low: np.float32, high: np.float32
) -> np.float32:
    below = clipped(to_float32(corners[edge, np.uint64(2 * z)], half), low, high)
    above = clipped(to_float32(corners[edge, np.uint64(2 * z + 1)], half), low, high)
    return _lerp(below, above, fraction)


@kernel(inner=True)
def _lerp(first: np.float32, second: np.float32, fraction: np.float32) -> np.float32:
    return first + (second - first) * fraction
