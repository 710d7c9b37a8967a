"""Turns a volume into Zstandard frames, one for each tile. docs/format.md describes the result."""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa
import zstandard
from numpy.typing import NDArray

from feedline.store.example import Payload
from feedline.volume.tiles import DICTIONARY_SIZE

# Scans have few repeats to find, so higher levels save under 3%, and decompress no faster.
_LEVEL = 1
_SAMPLED_VOXELS = 4 * DICTIONARY_SIZE


def compressed(arrays: dict[str, Payload], tile: tuple[int, int, int]) -> dict[str, Payload]:
    """An example's arrays, with each large one replaced by those that hold it compressed."""
    compressor = zstandard.ZstdCompressor(_LEVEL, write_checksum=True)
    result: dict[str, Payload] = {}
    for name, array in arrays.items():
        assert not isinstance(array, bytes)
        if name in ("image", "label", "target"):
            frames = _tile_frames(compressor, array, tile) if array.size else []
            result[f"{name}_tiles"] = b"".join(frames)
            result[f"{name}_bounds"] = np.cumsum([0, *map(len, frames)], dtype=np.int64)
            result[f"{name}_shape"] = np.array(array.shape, np.int64)
        elif name == "foreground":
            result["foreground_frame"] = _frame(compressor, array) if array.size else b""
        else:
            result[name] = array
    return result


def _tile_frames(compressor: zstandard.ZstdCompressor, voxels: NDArray[Any], tile: tuple[int, int, int]) -> list[bytes]:
    dictionary, codes = _dictionary_encoded(voxels)
    spans = [[slice(at, at + size) for at in range(0, length, size)] for length, size in zip(voxels.shape, tile)]  # noqa: B905
    return [_frame(compressor, dictionary), *(_frame(compressor, codes[box]) for box in itertools.product(*spans))]


def _dictionary_encoded(voxels: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The distinct values, and each voxel's place among them. If that saves nothing, no values and the voxels.

    A scanner's whole numbers stay few when they are scaled to floats, but their bytes then look like noise.
    """
    unchanged = np.empty(0, voxels.dtype), voxels
    if voxels.itemsize < 4:
        return unchanged
    # By their bits, which keeps -0.0 apart from 0.0.
    bits = voxels.reshape(-1).view(np.uint32)
    if len(pa.array(bits[:: bits.size // _SAMPLED_VOXELS + 1]).unique()) > DICTIONARY_SIZE:
        return unchanged
    encoded = pa.array(bits).dictionary_encode()
    if len(encoded.dictionary) > DICTIONARY_SIZE:
        return unchanged
    # In order, so that similar values have the same upper byte.
    values = encoded.dictionary.to_numpy().view(voxels.dtype)
    order = np.argsort(values, kind="stable")
    places = np.argsort(order).astype(np.uint8 if len(values) <= 256 else np.uint16)
    return values[order], places.take(encoded.indices.to_numpy()).reshape(voxels.shape)


def _frame(compressor: zstandard.ZstdCompressor, values: NDArray[Any]) -> bytes:
    """Shuffled: the first byte of every value, then the second, and so on. Each run gets a Huffman table of its own."""
    runs = np.ascontiguousarray(values).reshape(-1).view(np.uint8).reshape(-1, values.itemsize).T
    stream = compressor.compressobj(size=runs.size)
    blocks = [stream.compress(run.tobytes()) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for run in runs]
    return b"".join([*blocks, stream.flush()])
