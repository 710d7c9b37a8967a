"""Shared and exclusive locks between the threads and processes that use a cache. One descriptor serves any number.

Each lock is a POSIX record lock on one byte of an empty file. Unlike `flock`, such a lock belongs to the process: a
forked child does not inherit it, and NFS treats it as a local disk does. The price is that the kernel cannot tell the
threads of a process apart, and drops all its locks when it closes any descriptor of the file. So a process has one
`LockFile` for each path, which counts the holders, and nothing else may open that file.
"""

import contextlib
import errno
import fcntl
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

GONE = (errno.ENOENT, errno.ESTALE)
"""What a deleted file gives. The second is from NFS."""

_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)
_FIRST_PAUSE = 0.0005
_LONGEST_PAUSE = 0.02
_OPEN_ATTEMPTS = 5


@dataclass
class _Holders:
    exclusive: bool
    count: int = 1


class HeldLock:
    """Released by `release`, or at the end of a `with` block. In a forked child it holds nothing."""

    def __init__(self, file: "LockFile", slot: int) -> None:
        self._file = file
        self._slot = slot
        self._process: int | None = os.getpid()

    def release(self) -> None:
        if self._process == os.getpid():
            self._process = None
            self._file.release(self._slot)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class LockFile:
    """Get one from `lock_file`. The file is open only while one of its locks is held."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._renewals = 0
        self.forget()

    def forget(self) -> None:
        """For a forked child, which has neither its parent's locks nor the thread that may hold the condition."""
        # Re-entrant, since the garbage collector may release a lock in the middle of any method.
        self._changed = threading.Condition(threading.RLock())
        self._held: dict[int, _Holders] = {}
        self._close()

    def acquire(self, slot: int, *, exclusive: bool, check: Callable[[], None] = lambda: None) -> HeldLock:
        """Wait for the lock. `check` is called meanwhile, and may raise to give up."""
        # It polls. A blocking call would report deadlocks that are none, since it takes all threads for one holder,
        # and it would go on waiting for a file that has been deleted.
        pause = _FIRST_PAUSE
        with self._changed:
            while not (held := self.try_acquire(slot, exclusive=exclusive)):
                check()
                self._changed.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            return held

    def try_acquire(self, slot: int, *, exclusive: bool) -> HeldLock | None:
        with self._changed:
            self.renew()
            if holders := self._held.get(slot):
                if exclusive or holders.exclusive:
                    return None
                holders.count += 1
                if self._held.get(slot) is holders:  # Unless a finalizer has just released it.
                    return HeldLock(self, slot)
            self._held[slot] = _Holders(exclusive)
            granted = False
            try:
                granted = self._lock(slot, exclusive)
            finally:
                if not granted:
                    self._drop(slot)
            return HeldLock(self, slot) if granted else None

    def release(self, slot: int) -> None:
        with self._changed:
            self._held[slot].count -= 1
            if not self._held[slot].count:
                self._drop(slot)
                self._changed.notify_all()

    def renew(self) -> int:
        """If the file was deleted, make it again and take the same locks. Returns how often that has happened."""
        with self._changed:
            if self._descriptor is not None and not self._is_in_place(self._descriptor):
                self._close()
                self._renewals += 1
                for slot, holders in list(self._held.items()):
                    # If another process was quicker, the worst outcome is that a file is fetched twice.
                    if slot in self._held:
                        self._lock(slot, holders.exclusive)
            return self._renewals

    def _is_in_place(self, descriptor: int) -> bool:
        try:
            return os.path.samestat(os.fstat(descriptor), os.stat(self._path))
        except OSError as error:
            if error.errno in GONE:
                return False
            raise

    def _lock(self, slot: int, exclusive: bool) -> bool:
        if self._descriptor is None:
            try:
                self._descriptor = open_for_all_users(self._path)
            except OSError as error:
                if exclusive or error.errno not in _READ_ONLY:
                    raise
                # Who may only read a cache can still use what it holds.
                if not self._path.exists():
                    return True
                self._descriptor = os.open(self._path, os.O_RDONLY)
        try:
            fcntl.lockf(self._descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB, 1, slot)
        except (BlockingIOError, PermissionError):  # POSIX allows either.
            return False
        return True

    def _drop(self, slot: int) -> None:
        del self._held[slot]
        if not self._held:
            self._close()
        elif self._descriptor is not None:
            with contextlib.suppress(OSError):  # The file may be gone, and its locks with it.
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, slot)

    def _close(self) -> None:
        if (descriptor := self._descriptor) is not None:
            self._descriptor = None
            with contextlib.suppress(OSError):
                os.close(descriptor)


_files: dict[Path, LockFile] = {}


def lock_file(path: Path) -> LockFile:
    path = Path(os.path.realpath(path))
    return _files.setdefault(path, LockFile(path))


def open_for_all_users(path: Path) -> int:
    """Open a file for reading and writing. It is made if need be, writable by anyone who can enter its folder."""
    attempts = 0
    while True:
        try:
            # Without O_CREAT first, which Linux refuses for another user's file in a sticky folder.
            with contextlib.suppress(FileNotFoundError):
                return os.open(path, os.O_RDWR)
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        except (FileExistsError, FileNotFoundError, PermissionError) as error:
            # Another process may be deleting the folder, or making the file and yet to set its mode.
            attempts += 1
            if attempts == _OPEN_ATTEMPTS or (error.errno in _READ_ONLY and not os.access(path.parent, os.W_OK)):
                raise
            time.sleep(attempts * _LONGEST_PAUSE)
        else:
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                os.fchmod(descriptor, 0o666)
            return descriptor


def _forget_all() -> None:
    for file in _files.values():
        file.forget()


os.register_at_fork(after_in_child=_forget_all)
