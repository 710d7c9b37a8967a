"""Resamples a strip of a patch that lies off its volume's grid. strips.py says what a strip is."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Doubles, Floats, Integers, kernel
from feedline.compiled.gather import gather, gather_pairs, store_offsets
from feedline.compiled.memory import address_of, prefetch_line
from feedline.compiled.simd import VECTOR_SIZE, Vector, broadcast, clamp, floor, lane_numbers, load_at, store_at
from feedline.volume.box import Box, Triple
from feedline.volume.strips import row_start

_PLANES_AHEAD = 3
_VOXELS_A_PREFETCH = 4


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
    """The scratch arrays of a warp. Rows are longer than Z, since a row's last vector reaches past its end."""

    offsets: NDArray[np.int32]
    fractions: Floats
    blended: Floats
    displacements: Floats
    """[rows, 3, Z] for an elastic warp, and otherwise zeros."""
    outside: NDArray[np.bool_]
    """Exactly [rows, Z], for an elastic warp."""


@kernel(inner=True)
def new_workspace(rows: int, depth: int) -> Workspace:
    length = depth + VECTOR_SIZE
    return Workspace(
        np.empty(length, np.int32),
        np.empty((3, length), np.float32),
        np.empty(length, np.float32),
        np.zeros((rows, 3, length), np.float32),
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
            moves = work.displacements[row, axis, : len(outside)]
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
def nearest_strip(box: Box, view: View, x: int, y: int, spans: Integers, work: Workspace, strip: NDArray[Any]) -> None:
    """For one channel."""
    strides, corner, ahead = _addressing(box, view)
    values = box.values[corner:]
    for row in range(len(spans)):
        first = spans[row, 0]
        count = spans[row, 1] - first
        _locate(strides, view, (x, y + row, first), count, True, work.displacements[row if view.elastic else 0], work)
        target = strip[row, first:]
        for z in range(0, count, _VOXELS_A_PREFETCH):
            prefetch_line(ahead + work.offsets[z] * values.itemsize)
        for z in range(count):
            target[z] = values[np.uint64(work.offsets[z])]


@kernel(inner=True, counts_references=False)
def linear_strip(
    box: Box, view: View, x: int, y: int, spans: Integers, window: Floats, half: bool, work: Workspace, strip: Floats
) -> None:
    """Trilinear, of the values as `window` clips them. The outer half of a border voxel has that voxel's value.

    Up to a vector's length of whatever follows a span is overwritten, so `strip` needs that much room after it.
    """
    values = box.values
    channels = box.channels
    size = values.itemsize
    strides, corner, ahead = _addressing(box, view)
    # The bytes to the next voxel along each axis, unless the box is one voxel thick.
    to_x = size * box.x_stride * (view.limits[1, 0] > view.limits[0, 0])
    to_y = size * box.y_stride * (view.limits[1, 1] > view.limits[0, 1])
    to_z = size * channels * (view.limits[1, 2] > view.limits[0, 2])
    for row in range(len(spans)):
        first = spans[row, 0]
        count = spans[row, 1] - first
        _locate(strides, view, (x, y + row, first), count, False, work.displacements[row if view.elastic else 0], work)
        for channel in range(channels):
            source = address_of(values) + (corner + channel) * size
            target = address_of(strip[row, first:]) if channels == 1 else address_of(work.blended)
            low = broadcast(window[0, channel])
            high = broadcast(window[1, channel])
            clips = window[0, channel] > -np.inf
            for z in range(0, count, VECTOR_SIZE):
                for lane in range(0, VECTOR_SIZE, _VOXELS_A_PREFETCH):
                    prefetch_line(ahead + work.offsets[np.uint64(z + lane)] * size)
                cells = (address_of(work.offsets) + 4 * z, to_z, half, clips, low, high, _fractions(work, 2, z))
                along_y = _fractions(work, 1, z)
                near = _lerp(_along_z(values, source, cells), _along_z(values, source + to_y, cells), along_y)
                far = _lerp(
                    _along_z(values, source + to_x, cells), _along_z(values, source + to_x + to_y, cells), along_y
                )
                store_at(target + 4 * z, _lerp(near, far, _fractions(work, 0, z)))
            if channels > 1:
                for z in range(count):
                    strip[row, np.uint64((first + z) * channels + channel)] = work.blended[z]


@kernel(inner=True, counts_references=False)
def _addressing(box: Box, view: View) -> tuple[Triple, int, int]:
    """The box's strides, where the first voxel within the limits is in `box.values`, and an address to prefetch from.

    That address is the first voxel's, a few planes of the patch ahead: the processor cannot predict a slanted path.
    """
    strides = (box.x_stride, box.y_stride, box.channels)
    corner = box.start
    ahead = 0
    for axis in range(3):
        corner += view.limits[0, axis] * strides[axis]
        ahead += int(np.rint(_PLANES_AHEAD * view.matrix[axis, 0])) * strides[axis]
    return strides, corner, address_of(box.values) + (corner + ahead) * box.values.itemsize


@kernel(inner=True, counts_references=False)
def _locate(
    strides: Triple, view: View, start: Triple, count: int, nearest: bool, moves: Floats, work: Workspace
) -> None:
    """For `count` points along z: the offset of the voxel below each, and how far past it the point is on each axis."""
    along_x = _line(view, 0, start, nearest)
    along_y = _line(view, 1, start, nearest)
    along_z = _line(view, 2, start, nearest)
    steps = lane_numbers() + broadcast(np.float32(start[2]))
    for z in range(0, count, VECTOR_SIZE):
        own_moves = address_of(moves) + 4 * (start[2] + z)
        below_x, past_x = _split(along_x, steps, load_at(own_moves))
        below_y, past_y = _split(along_y, steps, load_at(own_moves + moves.strides[0]))
        below_z, past_z = _split(along_z, steps, load_at(own_moves + 2 * moves.strides[0]))
        store_offsets(address_of(work.offsets) + 4 * z, (below_x, below_y, below_z), strides)
        if not nearest:
            fractions = address_of(work.fractions) + 4 * z
            store_at(fractions, past_x)
            store_at(fractions + work.fractions.strides[0], past_y)
            store_at(fractions + 2 * work.fractions.strides[0], past_z)
        steps = steps + broadcast(VECTOR_SIZE)


@kernel(inner=True, counts_references=False)
def _line(view: View, axis: int, start: Triple, nearest: bool) -> tuple[Vector, Vector, Vector]:
    """Along one axis of the box: where a row's z = 0 lies, its step, and the last voxel that can be below a point."""
    first = row_start(view.matrix, axis, start[0], start[1]) - view.limits[0, axis] + 0.5 * nearest
    top = view.limits[1, axis] - view.limits[0, axis]
    last = top if nearest else max(top - 1, 0)
    return broadcast(np.float32(first)), broadcast(np.float32(view.matrix[axis, 2])), broadcast(np.float32(last))


@kernel(inner=True, counts_references=False)
def _split(line: tuple[Vector, Vector, Vector], steps: Vector, moves: Vector) -> tuple[Vector, Vector]:
    position = line[0] + steps * line[1] + moves
    below = floor(clamp(position, broadcast(0), line[2]))
    return below, clamp(position - below, broadcast(0), broadcast(1))


@kernel(inner=True, counts_references=False)
def _fractions(work: Workspace, axis: int, z: int) -> Vector:
    return load_at(address_of(work.fractions) + axis * work.fractions.strides[0] + 4 * z)


@kernel(inner=True, counts_references=False)
def _along_z(values: NDArray[Any], source: int, cells: tuple[int, int, bool, bool, Vector, Vector, Vector]) -> Vector:
    """Interpolate along one of the four edges that each point's cell has in z. `cells` is what all four share."""
    offsets, to_z, half, clips, low, high, fractions = cells
    if to_z == values.itemsize:
        below, above = gather_pairs(values, source, offsets, half)
    else:
        below = gather(values, source, offsets, half)
        above = gather(values, source + to_z, offsets, half)
    if clips:
        return _lerp(clamp(below, low, high), clamp(above, low, high), fractions)
    return _lerp(below, above, fractions)


@kernel(inner=True, counts_references=False)
def _lerp(first: Vector, second: Vector, fractions: Vector) -> Vector:
    return first + (second - first) * fractions
