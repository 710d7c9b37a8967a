"""A temporary file that takes what would not fit in memory."""

import mmap
import os
import tempfile
import weakref
from functools import cached_property
from typing import Any

from feedline.errors import SetupError
from feedline.utils.descriptors import raise_if_out_of_descriptors

_BUFFER_BYTES = 1 << 18
_mappings = weakref.WeakSet[mmap.mmap]()


class SpillFile:
    """It is made once its buffer is full. It has no name, so nothing is ever left behind."""

    def __init__(self) -> None:
        self._unwritten = bytearray()
        self._written = 0

    @cached_property
    def _descriptor(self) -> int:
        descriptor, name = tempfile.mkstemp(prefix="feedline-")
        os.unlink(name)
        weakref.finalize(self, os.close, descriptor).atexit = False
        return descriptor

    @property
    def size(self) -> int:
        return self._written + len(self._unwritten)

    def append(self, data: Any) -> None:
        """Takes any contiguous buffer."""
        self._unwritten += memoryview(data)
        if len(self._unwritten) >= _BUFFER_BYTES:
            self._flush()

    def read(self, start: int, stop: int) -> bytes | bytearray:
        """What one call of `append` added. Several threads may read at once."""
        if start >= self._written:
            return self._unwritten[start - self._written : stop - self._written]
        return os.pread(self._descriptor, stop - start, start)

    def mapped(self) -> mmap.mmap | bytes:
        """All of it. The pages that are read count as this process's memory until `release_pages`."""
        if not self._written:
            return bytes(self._unwritten)
        self._flush()
        mapping = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        _mappings.add(mapping)
        return mapping

    def _flush(self) -> None:
        try:
            with open(self._descriptor, "ab", closefd=False) as file:
                file.write(self._unwritten)
        except OSError as error:
            raise_if_out_of_descriptors(error, "open a temporary file")
            raise spill_error(error.strerror) from None
        self._written += len(self._unwritten)
        self._unwritten.clear()


def release_pages() -> None:
    """Leave the mapped pages of all such files to the page cache."""
    for mapping in list(_mappings):
        mapping.madvise(mmap.MADV_DONTNEED)


def spill_error(cause: object) -> SetupError:
    return SetupError(
        f"cannot keep the list of examples in the temporary folder ({cause}). "
        "Set TMPDIR to a folder on a disk with more room."
    )
