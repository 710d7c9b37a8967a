"""Decompresses the tiles of a volume that was stored with `compress`. docs/format.md describes them.

These kernels see only bytes, so that they are compiled once for all dtypes.
"""

from typing import NamedTuple

import numpy as np

from feedline.compiled import Doubles, Integers, kernel
from feedline.compiled.memory import address_of, array_at
from feedline.compiled.zstd import Bytes, Zstd, decompress, free_context, new_context
from feedline.store.files import ShardFiles
from feedline.store.index import ByteRanges
from feedline.store.native import read_into

DICTIONARY_SIZE = 1 << 16

# More than Zstandard adds to what it cannot compress.
_FRAME_OVERHEAD = 1024
# Interpolation reaches one voxel further than a patch does, and its positions are rounded to float32.
_REACH = 1.5


class Tiles(NamedTuple):
    bounds: ByteRanges
    """Where each row's offsets of frames lie."""
    size: Integers
    """Of a tile, along X, Y and Z."""
    zstd: Zstd


@kernel(inner=True)
def tile_limits(tiles: Tiles, shape: Integers, limits: Integers) -> Integers:
    """Widen `limits`, a first and a last voxel [2, 3], to whole tiles."""
    widened = np.empty((2, 3), np.int64)
    for axis in range(3):
        size = tiles.size[axis]
        widened[0, axis] = limits[0, axis] // size * size
        widened[1, axis] = min((limits[1, axis] // size + 1) * size, shape[axis]) - 1
    return widened


@kernel(release_gil=True)
def read_tiles(
    files: ShardFiles,
    frames: ByteRanges,
    tiles: Tiles,
    row: int,
    shape: Integers,
    limits: Integers,
    region: Doubles,
    out: Bytes,
) -> bool:
    """Fill `out`, the bytes of the voxels within `limits`, which are those of whole tiles. False if that fails.

    Each row (x, y, z, low, high) of `region` says that low <= (x, y, z) · voxel <= high for every point that is wanted.
    A tile with no such point is skipped.
    """
    size = tiles.size
    counts = (-(-shape[0] // size[0]), -(-shape[1] // size[1]), -(-shape[2] // size[2]))
    extent = (limits[1, 0] + 1 - limits[0, 0], limits[1, 1] + 1 - limits[0, 1], limits[1, 2] + 1 - limits[0, 2])
    channels = shape[3]
    itemsize = len(out) // (extent[0] * extent[1] * extent[2] * channels)
    tile_values = min(size[0], shape[0]) * min(size[1], shape[1]) * min(size[2], shape[2]) * channels
    unpacked = np.empty(max(tile_values, DICTIONARY_SIZE) * itemsize, np.uint8)
    packed = np.empty(len(unpacked) + len(unpacked) // 128 + _FRAME_OVERHEAD, np.uint8)
    dictionary = np.empty(DICTIONARY_SIZE * itemsize, np.uint8)
    bounds = np.empty(counts[0] * counts[1] * counts[2] + 2, np.int64)
    if not read_into(bounds, files, frames.shard[row], tiles.bounds.offset[row]):
        return False

    context = new_context(tiles.zstd.create)
    written = decompress(tiles.zstd, context, _frame(files, frames, row, bounds[:2], packed), unpacked)
    intact = 0 <= written <= len(dictionary)
    entries = written // itemsize if intact else 0
    _unshuffle(unpacked, (1, 1, entries), itemsize, address_of(dictionary), 0, 0)
    width = itemsize if entries == 0 else 1 if entries <= 256 else 2

    y_stride = extent[2] * channels * itemsize
    x_stride = extent[1] * y_stride
    for x in range(limits[0, 0], limits[1, 0] + 1, size[0]):
        for y in range(limits[0, 1], limits[1, 1] + 1, size[1]):
            for z in range(limits[0, 2], limits[1, 2] + 1, size[2]):
                own = (min(size[0], shape[0] - x), min(size[1], shape[1] - y), min(size[2], shape[2] - z))
                if not intact or not _touches(region, (x, y, z), own):
                    continue
                number = 1 + (x // size[0] * counts[1] + y // size[1]) * counts[2] + z // size[2]
                frame = _frame(files, frames, row, bounds[number : number + 2], packed)
                rows = (own[0], own[1], own[2] * channels)
                intact = decompress(tiles.zstd, context, frame, unpacked) == rows[0] * rows[1] * rows[2] * width
                target = address_of(out) + (x - limits[0, 0]) * x_stride + (y - limits[0, 1]) * y_stride
                target += (z - limits[0, 2]) * channels * itemsize
                if intact and entries:
                    _look_up(unpacked, rows, width, dictionary, target, x_stride, y_stride)
                elif intact:
                    _unshuffle(unpacked, rows, itemsize, target, x_stride, y_stride)
    free_context(tiles.zstd.free, context)
    return intact


@kernel(inner=True)
def read_frame(files: ShardFiles, frames: ByteRanges, zstd: Zstd, row: int, itemsize: int, out: Bytes) -> bool:
    """For an array that is a single frame."""
    packed = np.empty(frames.size[row], np.uint8)
    unpacked = np.empty(len(out), np.uint8)
    if not read_into(packed, files, frames.shard[row], frames.offset[row]):
        return False
    context = new_context(zstd.create)
    intact = decompress(zstd, context, packed, unpacked) == len(out)
    free_context(zstd.free, context)
    _unshuffle(unpacked, (1, 1, len(out) // itemsize), itemsize, address_of(out), 0, 0)
    return intact


@kernel(inner=True)
def _frame(files: ShardFiles, frames: ByteRanges, row: int, bounds: Integers, room: Bytes) -> Bytes:
    """Empty if it cannot be read."""
    is_sound = 0 <= bounds[0] <= bounds[1] <= frames.size[row] and bounds[1] - bounds[0] <= len(room)
    frame = room[: bounds[1] - bounds[0] if is_sound else 0]
    return frame if read_into(frame, files, frames.shard[row], frames.offset[row] + bounds[0]) else room[:0]


@kernel(inner=True, counts_references=False)
def _touches(region: Doubles, corner: tuple[int, int, int], size: tuple[int, int, int]) -> bool:
    for limit in range(len(region)):
        middle = 0.0
        reach = 0.0
        for axis in range(3):
            middle += region[limit, axis] * (corner[axis] + (size[axis] - 1) / 2)
            reach += abs(region[limit, axis]) * ((size[axis] - 1) / 2 + _REACH)
        if middle + reach < region[limit, 3] or middle - reach > region[limit, 4]:
            return False
    return True


@kernel(inner=True)
def _unshuffle(
    runs: Bytes, rows: tuple[int, int, int], itemsize: int, target: int, x_stride: int, y_stride: int
) -> None:
    """Join each value's bytes, and write rows[0] by rows[1] rows of rows[2] values to the address `target`."""
    if itemsize == 1:
        _join_bytes(runs, rows, np.empty(0, np.uint8), target, x_stride, y_stride)
    elif itemsize == 2:
        _join_bytes(runs, rows, np.empty(0, np.uint16), target, x_stride, y_stride)
    else:
        _join_bytes(runs, rows, np.empty(0, np.uint32), target, x_stride, y_stride)


@kernel(inner=True, counts_references=False)
def _join_bytes(
    runs: Bytes, rows: tuple[int, int, int], like: Bytes, target: int, x_stride: int, y_stride: int
) -> None:
    run = np.uint64(rows[0] * rows[1] * rows[2])
    for x in range(rows[0]):
        for y in range(rows[1]):
            out = array_at(target + x * x_stride + y * y_stride, rows[2], like)
            first = np.uint64((x * rows[1] + y) * rows[2])
            for z in range(np.uint64(rows[2])):
                at = first + z
                value = np.uint32(runs[at])
                if not isinstance(out[z], np.uint8):
                    value |= np.uint32(runs[at + run]) << np.uint32(8)
                if isinstance(out[z], np.uint32):
                    value |= np.uint32(runs[at + run + run]) << np.uint32(16)
                    value |= np.uint32(runs[at + run + run + run]) << np.uint32(24)
                out[z] = value


@kernel(inner=True)
def _look_up(
    runs: Bytes, rows: tuple[int, int, int], width: int, dictionary: Bytes, target: int, x_stride: int, y_stride: int
) -> None:
    """Like `_unshuffle`, for places in the dictionary that are `width` bytes wide."""
    if len(dictionary) == 2 * DICTIONARY_SIZE:
        _copy_entries(runs, rows, width, dictionary.view(np.uint16), target, x_stride, y_stride)
    elif len(dictionary) == 4 * DICTIONARY_SIZE:
        _copy_entries(runs, rows, width, dictionary.view(np.uint32), target, x_stride, y_stride)


@kernel(inner=True, counts_references=False)
def _copy_entries(
    runs: Bytes, rows: tuple[int, int, int], width: int, entries: Bytes, target: int, x_stride: int, y_stride: int
) -> None:
    run = np.uint64(rows[0] * rows[1] * rows[2])
    for x in range(rows[0]):
        for y in range(rows[1]):
            out = array_at(target + x * x_stride + y * y_stride, rows[2], entries)
            first = np.uint64((x * rows[1] + y) * rows[2])
            if width == 1:
                for z in range(np.uint64(rows[2])):
                    out[z] = entries[runs[first + z]]
            else:
                for z in range(np.uint64(rows[2])):
                    out[z] = entries[np.uint64(runs[first + z]) | np.uint64(runs[first + z + run]) << np.uint64(8)]
