"""Gives a kernel the voxels of one box of a stored volume."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import kernel
from feedline.compiled.memory import array_at
from feedline.store.files import ShardFiles
from feedline.store.index import ByteRanges
from feedline.store.native import Leases, mapped_address, read_into

Triple = tuple[int, int, int]


class StoredArray(NamedTuple):
    places: ByteRanges
    shapes: NDArray[np.int64]
    """[rows, 4]"""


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
    files: ShardFiles,
    leases: Leases,
    stored: StoredArray,
    row: int,
    xs: Triple,
    ys: tuple[int, int],
    like: NDArray[Any],
) -> Box:
    """Makes `range(*xs)` by `range(*ys)` readable along all of z: in place if the shard is mapped, else as a copy."""
    shard = stored.places.shard[row]
    offset = stored.places.offset[row]
    shape = stored.shapes[row]
    y_stride = shape[2] * shape[3]
    plane = shape[1] * y_stride
    address = mapped_address(files, leases, shard, offset, shape[0] * plane * like.itemsize)
    if address:
        return Box(array_at(address, shape[0] * plane, like), 0, plane, y_stride, shape[3])

    x_stride = (ys[1] - ys[0]) * y_stride
    values = np.empty((xs[1] - xs[0]) * x_stride, like.dtype)
    for x in range(xs[0], xs[1], xs[2]):
        part = values[(x - xs[0]) * x_stride :][:x_stride]
        if not read_into(part, files, shard, offset + (x * plane + ys[0] * y_stride) * like.itemsize):
            return Box(values[:0], 0, 0, 0, 0)
    return Box(values, -xs[0] * x_stride - ys[0] * y_stride, x_stride, y_stride, shape[3])
