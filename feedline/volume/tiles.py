"""Decompresses the tiles of a volume that was stored with `compress`. docs/format.md describes them.

These kernels see only bytes, so that they are compiled once for all dtypes.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Doubles, Integers, kernel
from feedline.compiled.memory import LINE, address_of, array_at, copy_bytes
from feedline.compiled.zstd import Bytes, Zstd, decompress, free_context, new_context
from feedline.store.files import ShardFiles
from feedline.store.native import Leases, read_into
from feedline.store.ranges import CheckedRanges

DICTIONARY_SIZE = 1 << 16

# More than Zstandard adds to what it cannot compress.
_FRAME_OVERHEAD = 1024
# Interpolation reaches one voxel further than a patch does, and its positions are rounded to float32.
_REACH = 1.5
_LIKE_UINT16 = np.empty(0, np.uint16)


class Tiles(NamedTuple):
    bounds: CheckedRanges
    """Where each row's offsets of frames lie."""
    size: Integers
    """Of a tile, along X, Y and Z."""
    zstd: Zstd


class _Tile(NamedTuple):
    runs: Bytes
    """The first byte of every value, then the second, and so on."""
    width: int
    """The bytes of a value, or of its place in the dictionary."""
    corner: tuple[int, int, int]
    size: tuple[int, int, int]
    channels: int
    itemsize: int


@kernel(release_gil=True)
def read_tiles(
    files: ShardFiles,
    leases: Leases,
    frames: CheckedRanges,
    tiles: Tiles,
    row: int,
    shape: Integers,
    limits: Integers,
    region: Doubles,
    out: Bytes,
) -> bool:
    """Fill `out` with the bytes of the voxels within `limits`, a first and a last voxel [2, 3]. False if that fails.

    Each row (x, y, z, low, high) of `region` says that low <= (x, y, z) · voxel <= high for every point that is wanted.
    A tile with no such point is skipped.
    """
    size = tiles.size
    counts = (-(-shape[0] // size[0]), -(-shape[1] // size[1]), -(-shape[2] // size[2]))
    extent = (limits[1, 0] + 1 - limits[0, 0], limits[1, 1] + 1 - limits[0, 1], limits[1, 2] + 1 - limits[0, 2])
    voxel_bytes = len(out) // (extent[0] * extent[1] * extent[2])
    itemsize = voxel_bytes // shape[3]
    plane_bytes = min(size[1], shape[1]) * min(size[2], shape[2]) * voxel_bytes
    unpacked = np.empty(max(min(size[0], shape[0]) * plane_bytes, DICTIONARY_SIZE * itemsize), np.uint8)
    packed = np.empty(len(unpacked) + len(unpacked) // 128 + _FRAME_OVERHEAD, np.uint8)
    plane = np.empty(plane_bytes, np.uint8)
    dictionary = np.empty(DICTIONARY_SIZE, np.uint32)
    bounds = np.empty(counts[0] * counts[1] * counts[2] + 2, np.int64)
    if not read_into(bounds, files, leases, tiles.bounds, row, 0):
        return False

    context = new_context(tiles.zstd.create)
    written = decompress(tiles.zstd, context, _frame(files, leases, frames, row, bounds[:2], packed), unpacked)
    intact = written == 0 or (0 < written <= dictionary.nbytes and itemsize == dictionary.itemsize)
    entries = written // dictionary.itemsize if intact else 0
    _join_bytes(unpacked, entries, dictionary[:entries])
    width = itemsize if entries == 0 else 1 if entries <= 256 else 2

    for x in range(limits[0, 0] // size[0] * size[0], limits[1, 0] + 1, size[0]):
        for y in range(limits[0, 1] // size[1] * size[1], limits[1, 1] + 1, size[1]):
            for z in range(limits[0, 2] // size[2] * size[2], limits[1, 2] + 1, size[2]):
                own = (min(size[0], shape[0] - x), min(size[1], shape[1] - y), min(size[2], shape[2] - z))
                if not intact or not _touches(region, (x, y, z), own):
                    continue
                number = 1 + (x // size[0] * counts[1] + y // size[1]) * counts[2] + z // size[2]
                frame = _frame(files, leases, frames, row, bounds[number : number + 2], packed)
                written = decompress(tiles.zstd, context, frame, unpacked)
                intact = written == own[0] * own[1] * own[2] * shape[3] * width
                if intact:
                    tile = _Tile(unpacked[:written], width, (x, y, z), own, shape[3], itemsize)
                    _copy_tile(tile, dictionary[: DICTIONARY_SIZE if entries else 0], limits, plane, out)
    free_context(tiles.zstd.free, context)
    return intact


@kernel(inner=True)
def read_frame(
    files: ShardFiles, leases: Leases, frames: CheckedRanges, zstd: Zstd, row: int, out: NDArray[np.uint32]
) -> bool:
    """For an array that is a single frame."""
    packed = np.empty(frames.size[row], np.uint8)
    unpacked = np.empty(out.nbytes, np.uint8)
    if not read_into(packed, files, leases, frames, row, 0):
        return False
    context = new_context(zstd.create)
    intact = decompress(zstd, context, packed, unpacked) == out.nbytes
    free_context(zstd.free, context)
    _join_bytes(unpacked, len(out), out)
    return intact


@kernel(inner=True)
def _frame(files: ShardFiles, leases: Leases, frames: CheckedRanges, row: int, bounds: Integers, room: Bytes) -> Bytes:
    """Empty if it cannot be read."""
    is_sound = 0 <= bounds[0] <= bounds[1] <= frames.size[row] and bounds[1] - bounds[0] <= len(room)
    frame = room[: bounds[1] - bounds[0] if is_sound else 0]
    return frame if read_into(frame, files, leases, frames, row, bounds[0]) else room[:0]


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


@kernel(inner=True, counts_references=False)
def _copy_tile(tile: _Tile, dictionary: NDArray[np.uint32], limits: Integers, plane: Bytes, out: Bytes) -> None:
    """The part within `limits`. Its rows are too short for SIMD, so those of an x plane are decoded together."""
    first_x, last_x = _overlap(tile, limits, 0)
    first_y, last_y = _overlap(tile, limits, 1)
    first_z, last_z = _overlap(tile, limits, 2)
    voxel_bytes = tile.channels * tile.itemsize
    y_stride = (limits[1, 2] + 1 - limits[0, 2]) * voxel_bytes
    x_stride = (limits[1, 1] + 1 - limits[0, 1]) * y_stride
    row_values = tile.size[2] * tile.channels
    count = (last_y - first_y) * row_values
    run = len(tile.runs) // tile.width
    for x in range(first_x, last_x):
        runs = tile.runs[(x * tile.size[1] + first_y) * row_values :]
        source = address_of(plane)
        if len(dictionary):
            _look_up(runs, run, tile.width, dictionary, array_at(source, count, dictionary))
        elif tile.itemsize == 4:
            _join_bytes(runs, run, array_at(source, count, dictionary))
        elif tile.itemsize == 2:
            _join_bytes(runs, run, array_at(source, count, _LIKE_UINT16))
        else:
            source = address_of(runs)
        source += first_z * voxel_bytes
        target = address_of(out) + (tile.corner[0] + x - limits[0, 0]) * x_stride
        target += (tile.corner[1] + first_y - limits[0, 1]) * y_stride
        target += (tile.corner[2] + first_z - limits[0, 2]) * voxel_bytes
        for y in range(last_y - first_y):
            _copy_row(target + y * y_stride, source + y * row_values * tile.itemsize, (last_z - first_z) * voxel_bytes)


@kernel(inner=True, counts_references=False)
def _overlap(tile: _Tile, limits: Integers, axis: int) -> tuple[int, int]:
    return max(limits[0, axis] - tile.corner[axis], 0), min(limits[1, axis] + 1 - tile.corner[axis], tile.size[axis])


@kernel(inner=True)
def _copy_row(target: int, source: int, count: int) -> None:
    if count % LINE:
        copy_bytes(target, source, count)
        return
    for done in range(0, count, LINE):  # Of a constant size, and so without a call.
        copy_bytes(target + done, source + done, LINE)


@kernel(inner=True, counts_references=False)
def _join_bytes(runs: Bytes, run: int, out: NDArray[Any]) -> None:
    """Undo the shuffle, for values of two or four bytes. Each byte of a value lies `run` after the one before it."""
    step = np.uint64(run)
    for at in range(np.uint64(len(out))):
        value = np.uint32(runs[at]) | np.uint32(runs[at + step]) << np.uint32(8)
        if isinstance(out[at], np.uint32):
            value |= np.uint32(runs[at + step + step]) << np.uint32(16)
            value |= np.uint32(runs[at + step + step + step]) << np.uint32(24)
        out[at] = value


@kernel(inner=True, counts_references=False)
def _look_up(runs: Bytes, run: int, width: int, dictionary: NDArray[np.uint32], out: NDArray[np.uint32]) -> None:
    # The places first, since that loop is vectorised.
    if width == 1:
        for at in range(len(out)):
            out[at] = runs[at]
    else:
        for at in range(len(out)):
            out[at] = np.uint32(runs[at]) | np.uint32(runs[np.uint64(at + run)]) << np.uint32(8)
    for at in range(len(out)):
        out[at] = dictionary[out[at]]
