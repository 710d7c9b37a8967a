"""Keeps a cache's folder within its limit, by evicting the least recently used files.

Listing the folder for each download would take quadratic time. So the bytes in use are kept in a file that all
processes update, and each process evicts from its last listing. That total errs only upwards, as after a crash, and
the next listing corrects it.
"""

import contextlib
import ctypes
import os
import re
import sys
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

from feedline.store.cache_locks import CacheLocks
from feedline.store.locks import open_for_all_users

_COMPLETE = re.compile(r"[0-9a-f]{64}")
# Earlier releases left `.wanted` files, and parts without a middle name.
_TEMPORARY = re.compile(r"([0-9a-f]{64})(?:\.wanted|(?:\.[0-9a-f]+)?\.part)")
_TOTAL_BYTES = 8
# A listing serves one reservation for this many files in it, which is then what a reservation costs on average.
_FILES_PER_RESERVATION = 16
_UTIME_OMIT = (1 << 30) - 2 if sys.platform == "linux" else -2
_libc = ctypes.CDLL(None)


class _CachedFile(NamedTuple):
    last_used: int
    name: str
    size: int


class CacheSpace:
    def __init__(self, folder: Path, limit: int, locks: CacheLocks) -> None:
        self._folder = folder
        self._limit = limit
        self._locks = locks
        self._total_path = folder / "usage"
        self._oldest_first: deque[_CachedFile] = deque()
        self._reservations_left = 0

    def reserve(self, name: str, size: int, part: Path, *, urgent: bool) -> bool:
        """Make room for a download, and create `part` with its size. Only an `urgent` one evicts wanted files."""
        with self._locks.space(), open(open_for_all_users(self._total_path), "r+b", buffering=0) as record:
            stored = record.read(_TOTAL_BYTES)
            total = int.from_bytes(stored)
            most = self._limit - size
            is_known = len(stored) == _TOTAL_BYTES and self._reservations_left > 0
            if not is_known or (total := self._evict_down_to(most, total, urgent=False)) > most:
                total = self._evict_down_to(most, self._list(name), urgent=urgent)
            self._reservations_left -= 1
            fits = total <= most
            os.pwrite(record.fileno(), (total + size * fits).to_bytes(_TOTAL_BYTES), 0)
            if fits:
                with part.open("xb") as file:
                    file.truncate(size)  # So that a listing counts it in full.
            return fits

    def take_place_of(self, path: Path, size: int, part: Path) -> None:
        """Remove a file, and give its room to a download before anyone else can take it."""
        with self._locks.space():
            self.remove(path)
            with part.open("xb") as file:
                file.truncate(size)

    def commit(self, part: Path, path: Path) -> None:
        with self._locks.space():  # A listing could miss a file that is being renamed.
            part.rename(path)

    def remove(self, path: Path) -> None:
        """Remove a file whether or not it is pinned."""
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            os.truncate(self._total_path, 0)  # The next reservation counts again.

    def _list(self, reserving: str) -> int:
        """Note the files and their ages, and remove what dead processes left. Returns the bytes in use."""
        files = []
        total = 0
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    if temporary := _TEMPORARY.fullmatch(entry.name):
                        abandoned = temporary[1] == reserving or not self._locks.is_downloading(temporary[1])
                        if not (abandoned and _unlink(Path(entry))):
                            total += entry.stat().st_size
                    elif _COMPLETE.fullmatch(entry.name):
                        status = entry.stat()
                        files.append(_CachedFile(status.st_atime_ns, entry.name, status.st_size))
        self._oldest_first = deque(sorted(files))
        self._reservations_left = len(files) // _FILES_PER_RESERVATION
        return total + sum(file.size for file in files)

    def _evict_down_to(self, most: int, total: int, *, urgent: bool) -> int:
        """Returns the bytes in use afterwards."""
        wanted = []
        while total > most and self._oldest_first:
            file = self._oldest_first.popleft()
            if self._locks.is_wanted(file.name):
                wanted.append(file)
            else:
                total -= self._evict(file)
        while urgent and total > most and wanted:
            total -= self._evict(wanted.pop())  # The one fetched last is needed last.
        return total

    def _evict(self, file: _CachedFile) -> int:
        """Returns the bytes freed. A file that is pinned, or was used since it was listed, stays."""
        path = self._folder / file.name
        if lock := self._locks.try_evicting(file.name):
            with lock, contextlib.suppress(FileNotFoundError):
                if path.stat().st_atime_ns == file.last_used and _unlink(path):
                    return file.size
        return 0


def record_use(path: Path) -> None:
    """Set the atime, unless the file is another user's.

    `os.utime` always sets the mtime too. A new one would have readers check every block again, and the old one could
    hide a write that has just begun.
    """
    times = (ctypes.c_long * 4)(*divmod(time.time_ns(), 10**9), 0, _UTIME_OMIT)
    _libc.utimensat(0, os.fsencode(path.absolute()), times, 0)


def _unlink(path: Path) -> bool:
    try:
        path.unlink()
    except PermissionError:  # It is another user's, in a sticky folder.
        return False
    return True
