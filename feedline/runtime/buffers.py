"""Reused batch buffers. Fresh memory costs a page fault every 4 kB, which halves the rate of a large copy."""

import contextlib
import math
import mmap
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.batch import ArraySpec
from feedline.errors import SetupError
from feedline.utils.formatting import byte_size

Memory = mmap.mmap | memoryview

_HUGE_PAGE = 2 << 20


def new_memory(size: int) -> Memory:
    try:
        buffer = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise SetupError(f"there is no memory for a batch of {byte_size(size)}. Make the batch smaller.") from None
    if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # Kernels built without huge pages refuse the advice.
            buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffer


class BufferPool:
    """A buffer comes back only when nothing refers to its array any more, be it a view or a framework's tensor.

    With none free the pool grows instead of blocking, since the user may keep any number of batches.
    """

    def __init__(self, sizes: Iterable[int], most_free: int, new: Callable[[int], Memory] = new_memory) -> None:
        """`sizes` has the most bytes of each array of a batch. Free buffers are kept for up to `most_free` batches."""
        self._new = new
        rounded = Counter(-(-size // _HUGE_PAGE) * _HUGE_PAGE if size >= _HUGE_PAGE else size for size in sizes)
        self._free = {size: deque[Memory](maxlen=most_free * rounded[size]) for size in sorted(rounded)}
        self._in_use: dict[int, tuple[weakref.ref[Any], Memory]] = {}
        self._returned = deque[weakref.ref[Any]]()

    def allocate(self, spec: ArraySpec) -> NDArray[Any]:
        """An uninitialised, writable, aligned array."""
        count = math.prod(spec.shape)
        size = next((size for size in self._free if size >= count * spec.dtype.itemsize), 0)
        if not size:  # Larger than any array of the batch, as what a transform is given may be.
            return np.empty(spec.shape, spec.dtype)
        self._reclaim()
        try:
            buffer = self._free[size].pop()
        except IndexError:
            buffer = self._new(size)
        # Every view of this array has it as its base, because its own base is not an array.
        array = np.frombuffer(buffer, spec.dtype, count)
        # The callback must run no Python code, or a Ctrl-C that came during the step would be raised in it, and lost.
        reference = weakref.ref(array, self._returned.append)
        self._in_use[id(reference)] = reference, buffer
        return array.reshape(spec.shape)

    def release(self) -> None:
        """Give free buffers back to the system, and those in use once they are dropped."""
        for free in self._free.values():
            free.clear()
        self._in_use.clear()

    def _reclaim(self) -> None:
        with contextlib.suppress(IndexError, KeyError):  # Another thread may empty either first.
            while self._returned:
                _, buffer = self._in_use.pop(id(self._returned.popleft()))
                self._free[len(buffer)].append(buffer)
