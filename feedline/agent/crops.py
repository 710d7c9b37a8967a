"""Cuts the frames that an agent sees. A frame is a pure function of (volume, position, stride)."""

import numpy as np
from numpy.typing import NDArray

from feedline.batch import ArraySpec
from feedline.compiled import kernel
from feedline.compiled.memory import PICKED, address_of, copy_bytes, pick_bytes, prefetch_line, stream_copy
from feedline.compiled.zstd import Bytes
from feedline.config.agent import EnvironmentSettings
from feedline.errors import ConfigError
from feedline.store.files import ALL_READ, ShardFiles
from feedline.store.native import no_leases, release
from feedline.volume.box import Box, StoredArray, Triple, decompress_box, open_box
from feedline.volume.stored import StoredVolumes
from feedline.volume.tiles import Tiles

Views = NDArray[np.int64]
"""[..., 5]: dataset row, x, y, z and stride. The row -1 stands for a frame of zeros."""
Frames = NDArray[np.uint8]

_ZEROS = np.zeros(PICKED, np.uint8)
# The replay keeps positions as int16, and a field reaches up to 4096 voxels past its volume.
_LONGEST_AXIS = 28_000


class Cropper:
    def __init__(self, volumes: StoredVolumes, settings: EnvironmentSettings) -> None:
        self._volumes = volumes
        self._size = settings.crop
        self._channel = settings.channel
        folder = volumes.store.folder
        shapes = volumes.shapes
        if volumes.dtype != np.uint8:
            raise ConfigError(
                f"{folder} stores {volumes.dtype}, and an agent's frames are uint8. "
                "Preprocess with `volume: {intensity: {percentiles: [10, 99]}, dtype: uint8}`."
            )
        if settings.channel >= shapes[:, 3].min():
            raise ConfigError(
                f"{folder}: {volumes.id_of(shapes[:, 3].argmin())!r} has no channel {settings.channel}. "
                "Lower `environment.channel`, which counts from 0."
            )
        if shapes[:, :3].max() > _LONGEST_AXIS:
            raise ConfigError(f"{folder} has an axis of over {_LONGEST_AXIS:,} voxels. Resample or crop the volumes.")
        self.cut(np.empty((0, 5), np.int64), np.empty((0, *self._size), np.uint8))  # Compiles.

    def spec(self, rows: int, frames: int) -> ArraySpec:
        return ArraySpec((rows, frames, *self._size), np.dtype(np.uint8))

    def cut(self, views: Views, out: Frames) -> Frames:
        volumes = self._volumes
        source = (volumes.store.files, volumes.images, volumes.images.tiles, volumes.room_for_tiles())
        flat = np.ascontiguousarray(views).reshape(-1, 5)
        volumes.read_with(_cut, *source, flat, self._channel, out.reshape(-1, *self._size))
        return out


@kernel(release_gil=True)
def _cut(
    files: ShardFiles, stored: StoredArray, tiles: Tiles | None, room: Bytes, views: Views, channel: int, out: Frames
) -> int:
    """Returns ALL_READ, or a row that failed."""
    _, width, height, depth = out.shape
    voxels = width * height * depth
    # A frame is put together in the cache and then streamed out. It has room to slide either way, and to overshoot.
    scratch = np.empty(3 * voxels + 2 * PICKED, np.uint8)
    at = voxels
    leases = no_leases(files)
    failed = ALL_READ
    limits = np.empty((2, 3), np.int64)
    box = Box(scratch[:0], 0, 0, 0, 0)
    opened_until = 0
    for slot in range(len(views)):
        row = views[slot, 0]
        stride = views[slot, 4]
        shape = stored.shapes[max(row, 0)]
        xs = _clip_axis(views[slot, 1], stride, width, shape[0])
        ys = _clip_axis(views[slot, 2], stride, height, shape[1])
        zs = _clip_axis(views[slot, 3], stride, depth, shape[2])
        inside = 0 if row < 0 else xs[2] * ys[2] * zs[2]
        if inside < voxels:
            scratch[at : at + voxels].fill(0)
        if inside:
            if tiles is None:
                _find_limits(views[slot : slot + 1], (width, height, depth), shape, limits)
                box = open_box(files, leases, stored, row, limits, stride, scratch)
            elif slot >= opened_until:  # An agent's frames nearly coincide, so they are decompressed together.
                opened_until = _end_of_nearby(views, slot, width)
                _find_limits(views[slot:opened_until], (width, height, depth), shape, limits)
                box = decompress_box(files, leases, stored, tiles, row, limits, np.empty((0, 5)), room, scratch)
            if len(box.values) == 0:
                failed = row
                break
            first = box.start + xs[0] * box.x_stride + ys[0] * box.y_stride + zs[0] * box.channels + channel
            # With gaps between its voxels, a face takes as long to fetch as a whole frame does with prefetching.
            axis, move = _move(views, slot) if inside == voxels and stride * box.channels == 1 else (-1, 0)
            slid = at + move * (height * depth, depth, 1)[axis]
            if axis >= 0 and 4 * abs(move) <= (width, height, depth)[axis] and 0 <= slid <= 2 * voxels:
                at = slid
                _fill_new_face(box, first, (width, height, depth), axis, move, scratch[at:])
            else:
                target = at + (xs[1] * height + ys[1]) * depth + zs[1]
                _gather(box, first, stride, (xs[2], ys[2], zs[2]), scratch[target:], height * depth, depth)
        stream_copy(scratch[at : at + voxels], out[slot])
    release(leases)
    return failed


@kernel(inner=True, counts_references=False)
def _find_limits(views: Views, size: Triple, shape: NDArray[np.int64], limits: NDArray[np.int64]) -> None:
    """The first and the last voxel [2, 3] that any of these frames of one volume shows."""
    for axis in range(3):
        limits[0, axis] = shape[axis]
        limits[1, axis] = 0
        for view in range(len(views)):
            first, _, count = _clip_axis(views[view, 1 + axis], views[view, 4], size[axis], shape[axis])
            if count:
                limits[0, axis] = min(limits[0, axis], first)
                limits[1, axis] = max(limits[1, axis], first + (count - 1) * views[view, 4])


@kernel(inner=True, counts_references=False)
def _end_of_nearby(views: Views, slot: int, width: int) -> int:
    """The first slot after this one whose frame is of another volume, or lies more than a frame's width away."""
    for later in range(slot + 1, len(views)):
        for axis in range(1, 4):
            if (
                views[later, 0] != views[slot, 0]
                or abs(views[later, axis] - views[slot, axis]) > width * views[slot, 4]
            ):
                return later
    return len(views)


@kernel(inner=True)
def _move(views: Views, slot: int) -> tuple[int, int]:
    """For a stride of 1: the one axis along which a frame is the frame before it, moved, and how far. Else -1."""
    if slot == 0 or views[slot - 1, 0] != views[slot, 0] or views[slot - 1, 4] != 1:
        return -1, 0
    axis = 0
    move = 0
    for each in range(3):
        gap = views[slot, 1 + each] - views[slot - 1, 1 + each]
        if gap and move:
            return -1, 0
        if gap:
            axis = each
            move = gap
    return axis, move


@kernel(inner=True)
def _fill_new_face(box: Box, first: int, size: Triple, axis: int, move: int, frame: Frames) -> None:
    """A moved frame is the last one's bytes from another start, but for the face that it has moved into."""
    face = (size[axis] - move, size[axis]) if move >= 0 else (0, -move)
    width, height, depth = size
    xs = face if axis == 0 else (0, width)
    ys = face if axis == 1 else (0, height)
    values = box.values
    for x in range(xs[0], xs[1]):
        source = first + x * box.x_stride
        target = x * height * depth
        if axis == 2:
            for z in range(face[0], face[1]):
                for y in range(height):
                    frame[np.uint64(target + y * depth + z)] = values[np.uint64(source + y * box.y_stride + z)]
        else:
            for y in range(ys[0], ys[1]):
                copy_bytes(
                    address_of(frame) + target + y * depth, address_of(values) + source + y * box.y_stride, depth
                )


@kernel(inner=True)
def _clip_axis(centre: int, stride: int, size: int, length: int) -> Triple:
    """Along one axis: the first voxel of the volume that the frame shows, its place in the frame, and their number."""
    start = centre - size // 2 * stride
    skipped = max(-(start // stride), 0)
    return start + skipped * stride, skipped, max(min((length - 1 - start) // stride + 1, size) - skipped, 0)


@kernel(inner=True)
def _gather(box: Box, first: int, stride: int, counts: Triple, target: Frames, plane: int, depth: int) -> None:
    values = box.values
    step = stride * box.channels
    count = counts[2]
    x_step = box.x_stride * stride
    y_step = box.y_stride * stride
    read_by_shuffles = -(-count // PICKED) * PICKED * step
    for x in range(counts[0]):
        start = first + x * x_step
        # Shuffles read a little past a row's end, which at the very end of the volume they may not.
        simd_rows = counts[1] if start + (counts[1] - 1) * y_step + read_by_shuffles <= len(values) else 0
        rows = (address_of(target) + x * plane, depth, address_of(values) + start, y_step, simd_rows, count, x_step)
        if step == 1:
            _pick_rows(rows, 1)
        elif step == 2:
            _pick_rows(rows, 2)
        elif step == 3:
            _pick_rows(rows, 3)
        else:
            simd_rows = 0
        for y in range(simd_rows, counts[1]):
            for z in range(count):
                target[np.uint64(x * plane + y * depth + z)] = values[np.uint64(start + y * y_step + z * step)]


@kernel(inline="always")
def _pick_rows(rows: tuple[int, int, int, int, int, int, int], step: int) -> None:
    """Inlined, so that `step` is a constant."""
    target, target_step, source, source_step, row_count, count, ahead = rows
    for _ in range(row_count):
        for z in range(0, count, PICKED):
            prefetch_line(source + ahead + z * step)
            pick_bytes(target + z, source + z * step, step)
        prefetch_line(source + ahead + count * step)
        pick_bytes(target + count, address_of(_ZEROS), 1)  # Wipes the overshoot.
        target += target_step
        source += source_step
