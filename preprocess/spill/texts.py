"""Millions of short texts, without a Python object for each."""

from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

# Arrow's own allocator would keep what these temporary arrays free, where NumPy cannot use it.
_POOL = pa.system_memory_pool()


class TextColumn:
    """A text takes 8 bytes and its length."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._bytes = bytearray()
        self._bounds = array("q", [0])
        for text in texts:
            self.append(text)

    def append(self, text: str) -> None:
        self._bytes += text.encode(errors="surrogatepass")  # This sorts as the text does.
        self._bounds.append(len(self._bytes))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, row: int) -> str:
        return self._bytes[self._bounds[row] : self._bounds[row + 1]].decode(errors="surrogatepass")

    def order(self) -> NDArray[np.int64]:
        """The rows in the order of their texts. Equal ones stay in the order in which they were added."""
        buffers = [None, pa.py_buffer(self._bounds), pa.py_buffer(self._bytes)]
        texts = pa.Array.from_buffers(pa.large_binary(), len(self), buffers)
        return np.asarray(pc.sort_indices(texts, memory_pool=_POOL)).view(np.int64)

    def sorted(self) -> Iterator[str]:
        return map(self.__getitem__, self.order().data)


def hash_of(key: Any) -> int:
    """For comparing large sets in 8 bytes a member. It holds only within this process."""
    # Python hashes a text's bytes in memory, and "no" has those of one Chinese character. Quotes tell them apart.
    return hash(repr(key))


def hashes_of(keys: Iterable[Any]) -> NDArray[np.int64]:
    return np.fromiter(map(hash_of, keys), np.int64)


def is_among(values: NDArray[Any], others: NDArray[Any]) -> NDArray[np.bool_]:
    """As `np.isin`, in a third of its memory."""
    if not len(others):
        return np.zeros(len(values), bool)
    others = np.sort(others)
    found: NDArray[np.bool_] = others.take(np.searchsorted(others, values), mode="clip") == values
    return found


def is_repeated(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Whether each value occurs more than once."""
    ordered = np.sort(values)
    return is_among(values, ordered[1:][ordered[1:] == ordered[:-1]])
