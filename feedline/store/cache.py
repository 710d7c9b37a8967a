"""Local copies of remote files, within a byte limit, shared by all processes on a machine.

File locks do all the coordination, so a process that dies leaves nothing held:

- a shared lock on a file pins it while it is read, and eviction needs an exclusive one;
- a shared lock on `NAME.wanted` asks that it be evicted last;
- an exclusive lock on `NAME.part` belongs to whoever downloads it.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from feedline.config.storage import StorageSettings
from feedline.errors import ConfigError, DataError, SetupError, os_errors_explained
from feedline.store.manifest import RESTORE_ADVICE, StoredFile
from feedline.utils.formatting import byte_size
from feedline.utils.url import Url

Remote = tuple[Url, StoredFile]

_OWN_NAME = re.compile(r"[0-9a-f]{64}(\.part)?")
# A server that is starting may deny a file for a moment.
_PAUSES_AFTER_A_BAD_COPY = (0.2, 1.0, 3.0)


class Cache:
    def __init__(self, settings: StorageSettings) -> None:
        self.folder = settings.cache / "files"
        self.limit = settings.cache_size
        self._retry_seconds = settings.retry_seconds

    def path_of(self, file: StoredFile) -> Path:
        return self.folder / file.sha256

    @contextlib.contextmanager
    def pinned(self, remotes: Sequence[Remote]) -> Iterator[None]:
        """Fetch any of these files that the cache lacks, and keep all from eviction until the block ends."""
        with contextlib.ExitStack() as pins:
            advice = "Point `storage.cache` at a local disk with room, or lower `storage.cache_size`."
            with os_errors_explained(f"use the cache in {self.folder}", advice):
                if not self._pin_all(remotes, pins):
                    pins.close()
                    # One at a time, or two could each hold half of what they need and leave no room for the rest.
                    with self._locked("turn"):
                        self._fetch_and_pin(remotes, pins)
            yield

    def discard(self, file: StoredFile) -> None:
        """Remove a damaged copy, even if it is pinned, so that the next `pinned` fetches it again."""
        with os_errors_explained(f"remove the damaged {self.path_of(file)}", "Remove it, or change `storage.cache`."):
            self.path_of(file).unlink(missing_ok=True)

    def mark_wanted(self, file: StoredFile) -> int:
        """Ask that the file be evicted last. Returns a descriptor; closing it withdraws the request."""
        self.folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path_of(file).with_suffix(".wanted"), os.O_RDWR | os.O_CREAT, 0o666)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return descriptor

    def fetch(self, folder: Url, file: StoredFile, *, urgent: bool) -> bool:
        """False if there is no room. Only an `urgent` fetch evicts files that are marked `.wanted`."""
        path = self.path_of(file)
        part = path.with_suffix(".part")
        while True:
            with contextlib.ExitStack() as stack:
                with self._locked("lock"):
                    if path.exists():
                        return True
                    descriptor = os.open(part, os.O_RDWR | os.O_CREAT, 0o666)
                    stack.callback(os.close, descriptor)
                    if acquired := _try_lock(descriptor):
                        os.ftruncate(descriptor, 0)
                        if not self._make_room(file.bytes, urgent):
                            part.unlink()
                            return False
                        os.ftruncate(descriptor, file.bytes)  # So that others count it in full.
                if not acquired:
                    fcntl.flock(descriptor, fcntl.LOCK_SH)
                    continue
                try:
                    self._download(folder.with_retry_seconds(self._retry_seconds) / file.name, file, descriptor)
                except BaseException:
                    part.unlink()
                    raise
                with self._locked("lock"):
                    part.rename(path)
                return True

    def _pin_all(self, remotes: Sequence[Remote], pins: contextlib.ExitStack) -> bool:
        for _, file in remotes:
            try:
                descriptor = os.open(self.path_of(file), os.O_RDONLY)
            except FileNotFoundError:
                return False
            pins.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if not (status := os.fstat(descriptor)).st_nlink:  # It was evicted before the lock was granted.
                return False
            if status.st_size != file.bytes:
                self.path_of(file).unlink(missing_ok=True)
                return False
            with contextlib.suppress(PermissionError):  # Another user fetched it.
                os.utime(descriptor)
        return True

    def _fetch_and_pin(self, remotes: Sequence[Remote], pins: contextlib.ExitStack) -> None:
        if (needed := sum(file.bytes for _, file in remotes)) > self.limit:
            raise ConfigError(
                f"{byte_size(needed)} of {remotes[0][0]} are needed at once, and `storage.cache_size` is "
                f"{byte_size(self.limit)}. Raise it, or for a pipeline set a smaller `pipeline.shuffle_window`."
            )
        # What is there comes first, so that it is not evicted for the rest.
        for folder, file in sorted(remotes, key=lambda remote: not self.path_of(remote[1]).exists()):
            deadline = time.monotonic() + self._retry_seconds
            while not self._pin_all([(folder, file)], pins):
                if not self.fetch(folder, file, urgent=True):
                    if time.monotonic() > deadline:
                        raise SetupError(f"{self.folder} is full of files that are in use. Raise `storage.cache_size`.")
                    time.sleep(0.01)

    def _download(self, url: Url, file: StoredFile, descriptor: int) -> None:
        for pause in (*_PAUSES_AFTER_A_BAD_COPY, None):
            digest = hashlib.sha256()
            fault = "is damaged: its checksum does not match"
            try:
                with open(descriptor, "r+b", closefd=False) as target:
                    target.seek(0)
                    for chunk in url.chunks(file.bytes):
                        digest.update(chunk)
                        target.write(chunk)
            except FileNotFoundError:
                fault = "is missing"
            if digest.hexdigest() == file.sha256:
                return os.fsync(descriptor)
            if pause is None or pause > self._retry_seconds:
                raise DataError(f"{url} {fault}. {RESTORE_ADVICE}")
            time.sleep(pause)

    def _make_room(self, size: int, urgent: bool) -> bool:
        entries = {path: path.stat() for path in self.folder.iterdir() if _OWN_NAME.fullmatch(path.name)}
        excess = sum(status.st_size for status in entries.values()) + size - self.limit
        if excess <= 0:
            return True
        oldest_first = sorted(entries, key=lambda path: entries[path].st_mtime_ns)
        wanted = {path for path in oldest_first if path.suffix != ".part" and _is_locked(path.with_suffix(".wanted"))}
        # Of the wanted files, the one fetched last is needed last.
        last_resort = [path for path in reversed(oldest_first) if urgent and path in wanted]
        for path in [path for path in oldest_first if path not in wanted] + last_resort:
            if excess > 0 and _evict(path):
                excess -= entries[path].st_size
                if path not in wanted and path.suffix != ".part":
                    _evict(path.with_suffix(".wanted"))
        return excess <= 0

    @contextlib.contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / name).open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_locked(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return not _try_lock(file.fileno())
    return False


def _evict(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        if not _try_lock(file.fileno()):
            return False
        path.unlink()
    return True
