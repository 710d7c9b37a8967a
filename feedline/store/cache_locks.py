"""What each lock of a cache means. A process that dies leaves none of them held."""

from collections.abc import Callable
from pathlib import Path

from feedline.store.locks import HeldLock, lock_file

# The kernel searches a file's locks one by one, so tens of thousands of pins are spread over several files.
_PIN_FILES = 8
_TURN = 0
_SPACE = 1


class CacheLocks:
    """Files are named by their SHA-256."""

    def __init__(self, folder: Path) -> None:
        self._pins = [lock_file(folder / f"pins-{number}.lock") for number in range(_PIN_FILES)]
        self._wanted = lock_file(folder / "wanted.lock")
        self._changes = lock_file(folder / "changes.lock")

    def pin(self, name: str) -> HeldLock:
        """Keeps the file from eviction. It need not be there yet."""
        return self._pins[_slot(name) % _PIN_FILES].acquire(_slot(name), exclusive=False)

    def try_evicting(self, name: str) -> HeldLock | None:
        """None if the file is pinned."""
        return self._pins[_slot(name) % _PIN_FILES].try_acquire(_slot(name), exclusive=True)

    def want(self, name: str) -> HeldLock:
        """Asks that the file be evicted last."""
        return self._wanted.acquire(_slot(name), exclusive=False)

    def is_wanted(self, name: str) -> bool:
        return _is_refused(self._wanted.try_acquire(_slot(name), exclusive=True))

    def downloading(self, name: str, check: Callable[[], None]) -> HeldLock:
        return self._changes.acquire(_slot(name), exclusive=True, check=check)

    def is_downloading(self, name: str) -> bool:
        return _is_refused(self._changes.try_acquire(_slot(name), exclusive=True))

    def turn(self, check: Callable[[], None]) -> HeldLock:
        """For collecting several files that are needed at once."""
        return self._changes.acquire(_TURN, exclusive=True, check=check)

    def space(self) -> HeldLock:
        """For counting, reserving and freeing bytes."""
        return self._changes.acquire(_SPACE, exclusive=True)

    def renew(self) -> int:
        """Take this process's locks again if their files were deleted. The result grows whenever they were."""
        return sum(file.renew() for file in (*self._pins, self._wanted, self._changes))


def _slot(name: str) -> int:
    """60 bits of the checksum: too many to collide, and few enough for a file offset."""
    return _SPACE + 1 + int(name[:15], 16)


def _is_refused(lock: HeldLock | None) -> bool:
    if lock:
        lock.release()
    return lock is None
