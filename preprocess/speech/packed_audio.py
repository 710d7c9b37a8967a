"""Reads and decodes audio that lies inside a pack."""

import contextlib
import io
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.errors import BadFile
from feedline.preprocess.sources.packs import open_pack
from feedline.preprocess.sources.tf_examples import numbers_in
from feedline.preprocess.speech.utterances import BLOCK_BYTES, Packed

# The last example of a block runs on past its end.
_OVERHANG_BYTES = BLOCK_BYTES // 4


class Block(NamedTuple):
    """Part of a gzipped pack, decompressed once for all the examples that start in it."""

    offset: int = 0
    data: bytes = b""


def read_block(path: Path, cell: Packed) -> Block:
    if not cell.is_gzipped:
        return Block()
    offset = cell.offset - cell.offset % BLOCK_BYTES
    parts = []
    # The pack may be cut after this block's examples. If one of them is affected, `read_bytes` names it.
    with contextlib.suppress(BadFile), open_pack(path) as stream:
        stream.seek(offset)
        left = BLOCK_BYTES + _OVERHANG_BYTES
        while part := stream.read1(left):  # type: ignore[attr-defined]
            parts.append(part)
            left -= len(part)
    return Block(offset, b"".join(parts))


def read_bytes(path: Path, cell: Packed, block: Block) -> bytes:
    start = cell.offset - block.offset
    if 0 <= start <= len(block.data) - cell.size:
        return block.data[start : start + cell.size]
    with open_pack(path) as stream:
        stream.seek(cell.offset)
        data = stream.read(cell.size)
    if len(data) < cell.size:
        raise BadFile(path, f"ends before {cell.name} does; if it was changed while the job ran, run that again")
    return data


def samples_in(data: bytes, encoding: str, name: str) -> NDArray[Any]:
    """Whole numbers are taken as 16-bit samples, since TFRecord has no narrower type than int64."""
    try:
        if encoding == "npy":
            samples = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        else:
            samples = numbers_in(data, encoding) if encoding.endswith("_list") else np.frombuffer(data, encoding)
    except ValueError as error:
        raise BadFile(name, f"holds no array of numbers ({error!s:.100}); write it again") from None
    if samples.dtype.kind != "i" or samples.itemsize == 1:
        return samples
    if not np.array_equal(narrow := samples.astype(np.int16), samples):
        raise BadFile(name, "holds whole numbers beyond 16 bits, whose full scale is unknown; store floats in ±1")
    return narrow
