"""Reused batch buffers. Fresh memory costs a page fault every 4 kB, which halves the rate of a large copy."""

import contextlib
import math
import mmap
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.feed import ArraySpec

_HUGE_PAGE = 2 << 20


class BufferPool:
    """A buffer comes back only when nothing refers to its array any more, be it a view or a framework's tensor.

    With none free the pool grows instead of blocking, since the user may keep any number of batches.
    """

    def __init__(self, buffer_bytes: int, most_free: int) -> None:
        huge = buffer_bytes >= _HUGE_PAGE
        self._buffer_bytes = -(-buffer_bytes // _HUGE_PAGE) * _HUGE_PAGE if huge else buffer_bytes
        self._free: deque[mmap.mmap] = deque(maxlen=most_free)

    def allocate(self, spec: ArraySpec) -> NDArray[Any]:
        """An uninitialised, writable, page-aligned array."""
        try:
            buffer = self._free.pop()
        except IndexError:
            buffer = self._new_buffer()
        # Every view of this array has it as its base, because its own base is not an array.
        lease = np.frombuffer(buffer, spec.dtype, math.prod(spec.shape))
        weakref.finalize(lease, self._free.append, buffer).atexit = False
        return lease.reshape(spec.shape)

    def release(self) -> None:
        """Give free buffers back to the system, and those in use once they are dropped."""
        self._free.clear()
        self._free = deque(maxlen=0)

    def _new_buffer(self) -> mmap.mmap:
        buffer = mmap.mmap(-1, self._buffer_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        if self._buffer_bytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):  # Kernels built without huge pages refuse the advice.
                buffer.madvise(mmap.MADV_HUGEPAGE)
        return buffer
