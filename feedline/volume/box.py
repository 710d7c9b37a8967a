"""Gives a kernel the voxels of one box of a stored volume."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Doubles, Integers, kernel
from feedline.compiled.memory import address_of, array_at
from feedline.compiled.zstd import Bytes
from feedline.store.files import ShardFiles
from feedline.store.native import Leases, mapped_address, read_into
from feedline.store.ranges import CheckedRanges
from feedline.volume.tiles import Tiles, read_tiles

Triple = tuple[int, int, int]


class StoredArray(NamedTuple):
    places: CheckedRanges
    shapes: NDArray[np.int64]
    """[rows, 4]"""
    tiles: Tiles | None
    """If it is compressed. Kernels are compiled apart for the two cases."""


class Box(NamedTuple):
    """Voxel (x, y, z) starts at `values[start + x * x_stride + y * y_stride + z * channels]`."""

    values: NDArray[Any]
    """Empty if the shard could not be read."""
    start: int
    x_stride: int
    y_stride: int
    channels: int


@kernel(inner=True)
def open_box(
    files: ShardFiles, leases: Leases, stored: StoredArray, row: int, limits: Integers, x_step: int, like: NDArray[Any]
) -> Box:
    """Makes every `x_step`-th plane within `limits` readable: in place if the shard is mapped, else as a copy.

    `limits` [2, 3] are the first and the last voxel.
    """
    shape = stored.shapes[row]
    y_stride = shape[2] * shape[3]
    plane = shape[1] * y_stride
    first_x = limits[0, 0]
    first_y = limits[0, 1]
    start = (first_x * plane + first_y * y_stride) * like.itemsize
    stop = (limits[1, 0] * plane + (limits[1, 1] + 1) * y_stride) * like.itemsize
    address = mapped_address(files, leases, stored.places, row, start, stop - start)
    if address:
        return Box(array_at(address - start, shape[0] * plane, like), 0, plane, y_stride, shape[3])

    x_stride = (limits[1, 1] + 1 - first_y) * y_stride
    values = np.empty((limits[1, 0] + 1 - first_x) * x_stride, like.dtype)
    for x in range(first_x, limits[1, 0] + 1, x_step):
        part = values[(x - first_x) * x_stride :][:x_stride]
        if not read_into(part, files, leases, stored.places, row, (x * plane + first_y * y_stride) * like.itemsize):
            return Box(values[:0], 0, 0, 0, 0)
    return Box(values, -first_x * x_stride - first_y * y_stride, x_stride, y_stride, shape[3])


@kernel(inner=True)
def decompress_box(
    files: ShardFiles,
    leases: Leases,
    stored: StoredArray,
    tiles: Tiles,
    row: int,
    limits: Integers,
    region: Doubles,
    room: Bytes,
    like: NDArray[Any],
) -> Box:
    """Like `open_box`, for the tiles that touch `region`. The result lies in `room` if it fits."""
    shape = stored.shapes[row]
    y_stride = (limits[1, 2] + 1 - limits[0, 2]) * shape[3]
    x_stride = (limits[1, 1] + 1 - limits[0, 1]) * y_stride
    count = (limits[1, 0] + 1 - limits[0, 0]) * x_stride
    fits = count * like.itemsize <= len(room)
    values = array_at(address_of(room), count, like) if fits else np.empty(count, like.dtype)
    if not read_tiles(files, leases, stored.places, tiles, row, shape, limits, region, values.view(np.uint8)):
        return Box(values[:0], 0, 0, 0, 0)
    start = -limits[0, 0] * x_stride - limits[0, 1] * y_stride - limits[0, 2] * shape[3]
    return Box(values, start, x_stride, y_stride, shape[3])
