"""The checksums in the index: a CRC-32C for each block of each stored array. Nothing here needs numba."""

import hashlib
from collections.abc import Iterable
from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.store.example import Payload
from feedline.store.manifest import StoredFile

CHECKSUM_PREFIX = "crc32c:"
# Part of the format. A crop reads at most two blocks more than it needs, and a block fits in the processor's cache.
BLOCK_BYTES = 1 << 16
ALWAYS_CHECK = 255
"""The last version that `versions.py` gives a shard. Its blocks are then checked at every read."""
RECENT_SECONDS = 3
"""A file whose mtime is so near gets that version for now. A write sets the mtime before it has changed any byte."""


def block_checksums(payload: Payload) -> NDArray[np.uint32]:
    """One for every BLOCK_BYTES of the array as it is stored, and one for the rest."""
    # An array, since older versions of google_crc32c take no memoryview.
    raw = np.frombuffer(payload, np.uint8) if isinstance(payload, bytes) else payload.ravel().view(np.uint8)
    starts = range(0, len(raw), BLOCK_BYTES)
    return np.array([google_crc32c.value(raw[start : start + BLOCK_BYTES]) for start in starts], np.uint32)


def checksum_column(rows: list[NDArray[np.uint32]]) -> Any:
    return pa.array(rows, pa.large_list(pa.uint32()))


def checksum_names(arrays: Iterable[str]) -> list[str]:
    return [CHECKSUM_PREFIX + array for array in arrays]


def without_checksums(table: Any) -> Any:
    return table.drop_columns([name for name in table.column_names if name.startswith(CHECKSUM_PREFIX)])


def checksums_from_shard(content: bytes, shard: StoredFile, rows: Any, arrays: Iterable[str]) -> dict[str, Any] | None:
    """The checksum columns for a shard's `rows` of the index. None if `content` is not what was written."""
    if hashlib.sha256(content).hexdigest() != shard.sha256:
        return None
    raw = np.frombuffer(content, np.uint8)
    columns = {}
    for array in arrays:
        places = zip(rows[f"{array}_offset"].to_pylist(), rows[f"{array}_bytes"].to_pylist(), strict=True)
        checksums = [block_checksums(raw[offset : offset + size]) for offset, size in places]
        columns[CHECKSUM_PREFIX + array] = checksum_column(checksums)
    return columns
