"""Where a stored array lies, together with the checksums that its bytes must have."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.store.checksums import CHECKSUM_PREFIX
from feedline.store.index import ByteRanges, Index


class CheckedRanges(NamedTuple):
    """One array of every row. Whatever reads a shard takes these, so that no read can skip its check."""

    shard: NDArray[np.int64]
    offset: NDArray[np.int64]
    size: NDArray[np.int64]
    first_block: NDArray[np.int64]
    """Where each row's blocks start in the two arrays below. -1 if the row has no checksums, and empty if none has."""
    checksums: NDArray[np.uint32]
    checked: NDArray[np.uint8]
    """The version of its shard in which each block was found intact, or 0."""

    def of_rows(self, rows: NDArray[np.int64], wanted: NDArray[np.bool_]) -> "CheckedRanges":
        """With the size 0 where a row is not `wanted`."""
        first_block = _read_only(self.first_block[rows]) if len(self.first_block) else self.first_block
        places = (self.shard[rows], self.offset[rows], self.size[rows] * wanted)
        return CheckedRanges(*places, first_block, self.checksums, self.checked)


def checked_ranges(places: ByteRanges, array: str, indexes: Sequence[Index]) -> CheckedRanges:
    """`indexes` are those of the datasets whose rows `places` holds. Give none to check nothing."""
    column = CHECKSUM_PREFIX + array
    first_block = np.empty(0, np.int64)
    checksums = np.empty(0, np.uint32)
    if len(indexes) == 1 and column in indexes[0]:  # Nothing is copied.
        first_block, checksums = indexes[0].ragged(column)
    elif any(column in index for index in indexes):
        for index in indexes:
            starts = np.full(len(index), -1)
            if column in index:
                bounds, values = index.ragged(column)
                starts = bounds[:-1] + len(checksums)
                checksums = np.concatenate([checksums, values])
            first_block = np.concatenate([first_block, starts])
    return CheckedRanges(*places, _read_only(first_block), _read_only(checksums), np.zeros(len(checksums), np.uint8))


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    """As the index's own columns are. Numba would compile every kernel again for arrays that can be written."""
    array.flags.writeable = False
    return array
