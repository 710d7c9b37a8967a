"""Local copies of remote files, within a byte limit, shared by all processes on a machine.

A file is named by its SHA-256, and gets that name only once it is complete and checked. The folder may be deleted at
any time, and is then made and filled again.
"""

import contextlib
import errno
import functools
import hashlib
import os
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from feedline.config.storage import StorageSettings
from feedline.errors import ConfigError, DataError, SetupError, os_errors_explained
from feedline.store.atomic import sha256_of
from feedline.store.cache_locks import CacheLocks
from feedline.store.cache_space import CacheSpace, record_use
from feedline.store.locks import GONE, HeldLock
from feedline.store.manifest import RESTORE_ADVICE, StoredFile
from feedline.utils.descriptors import raise_if_out_of_descriptors
from feedline.utils.formatting import byte_size
from feedline.utils.retries import NoAnswer
from feedline.utils.url import Url

Remote = tuple[Url, StoredFile]

# A server that is starting may deny a file for a moment.
_PAUSES_AFTER_A_BAD_COPY = (0.2, 1.0, 3.0)
_PAUSES_AFTER_A_DELETION = (0.0, 0.05, 0.2, 1.0, 3.0)
_PAUSE_WHEN_FULL = 0.01


class Cache:
    def __init__(self, settings: StorageSettings) -> None:
        self.folder = settings.cache / "files"
        self.limit = settings.cache_size
        self._retry_seconds = settings.retry_seconds
        self._locks = CacheLocks(self.folder)
        self._space = CacheSpace(self.folder, self.limit, self._locks)
        self._outages: dict[Url, tuple[float, str]] = {}
        """For each remote folder, when a download last ran out of retries, and its message."""

    def path_of(self, file: StoredFile) -> Path:
        return self.folder / file.sha256

    @contextlib.contextmanager
    def pinned(self, remotes: Sequence[Remote]) -> Iterator[None]:
        """Fetch any of these files that the cache lacks, and keep all from eviction until the block ends."""
        began = time.monotonic()
        with contextlib.ExitStack() as pins:
            with self._errors_explained():
                self._pin(remotes, pins)
                if missing := self._missing(remotes):
                    self._locks.renew()
                    check = functools.partial(self._check_outages, {folder for folder, _ in missing}, began)
                    # A repair must not send the file's other readers to the turn, whose holder may wait for their pins.
                    for _, file in missing:
                        self._locks.downloading(file.sha256, check).release()
                    if self._missing(missing):
                        pins.close()
                        # One at a time, or two could each hold half of what they need and leave no room for the rest.
                        with self._locks.turn(check):
                            self._pin(remotes, pins)
                            self._fetch_missing(remotes, began)
            yield

    def discard(self, file: StoredFile) -> None:
        """Remove a damaged copy, even if it is pinned, so that the next `pinned` fetches it again."""
        with os_errors_explained(f"remove the damaged {self.path_of(file)}", "Remove it, or change `storage.cache`."):
            self._space.remove(self.path_of(file))

    def repair(self, folder: Url, file: StoredFile) -> bool:
        """Fetch a copy again if it is there and damaged, and say whether it was.

        This needs no turn and no room. The caller has pins, for which the holder of the turn may be waiting.
        """
        path = self.path_of(file)
        part = path.with_suffix(f".{uuid.uuid4().hex}.part")
        check = functools.partial(self._check_outages, [folder], time.monotonic())
        with self._errors_explained(f"replace the damaged {path}"), self._locks.downloading(file.sha256, check):
            try:
                if _is_sound(path, file):  # Another thread or rank was quicker.
                    return False
                self._space.take_place_of(path, file.bytes, part)
                self._download_and_commit(folder, file, part)
            except OSError as error:
                if error.errno not in GONE:
                    raise
                return False
            finally:
                part.unlink(missing_ok=True)
        return True

    def mark_wanted(self, file: StoredFile) -> HeldLock:
        """Ask that the file be evicted last, until the result is released."""
        return self._locks.want(file.sha256)

    def renew(self) -> int:
        """If the folder was deleted, take this process's pins and marks again. The result grows whenever it was."""
        with self._errors_explained():
            return self._locks.renew()

    def fetch(self, folder: Url, file: StoredFile, *, urgent: bool) -> bool:
        """False if there is no room. Only an `urgent` fetch evicts files that are marked as wanted."""
        return self._fetch(folder, file, urgent, time.monotonic())

    @contextlib.contextmanager
    def _errors_explained(self, action: str = "") -> Iterator[None]:
        action = action or f"use the cache in {self.folder}"
        advice = "Point `storage.cache` at a disk with room that you may write to, or lower `storage.cache_size`."
        with os_errors_explained(action, advice):
            try:
                yield
            except OSError as error:
                raise_if_out_of_descriptors(error, action)
                raise

    def _check_outages(self, folders: Iterable[Url], since: float) -> None:
        """Threads that queue for a silent server would otherwise each wait for `retry_seconds` in turn."""
        for folder in folders:
            if (outage := self._outages.get(folder)) and outage[0] > since:
                raise NoAnswer(outage[1])

    def _pin(self, remotes: Sequence[Remote], pins: contextlib.ExitStack) -> None:
        for _, file in remotes:
            pins.callback(self._locks.pin(file.sha256).release)

    def _missing(self, remotes: Sequence[Remote]) -> list[Remote]:
        """The others count as just used."""
        missing = []
        for folder, file in remotes:
            if self._has(file):
                record_use(self.path_of(file))
            else:
                missing.append((folder, file))
        return missing

    def _has(self, file: StoredFile) -> bool:
        try:
            return self.path_of(file).stat().st_size == file.bytes
        except OSError as error:
            if error.errno in GONE:
                return False
            raise

    def _fetch_missing(self, remotes: Sequence[Remote], began: float) -> None:
        if (needed := sum(file.bytes for _, file in remotes)) > self.limit:
            raise ConfigError(
                f"{byte_size(needed)} of {remotes[0][0]} are needed at once, and `storage.cache_size` is "
                f"{byte_size(self.limit)}. Raise it, or for a pipeline set a smaller `pipeline.shuffle_window`."
            )
        while missing := self._missing(remotes):  # More than once only if files are deleted meanwhile.
            for folder, file in missing:
                deadline = time.monotonic() + self._retry_seconds
                while not self._fetch(folder, file, True, began):
                    if time.monotonic() > deadline:
                        raise SetupError(f"{self.folder} is full of files that are in use. Raise `storage.cache_size`.")
                    time.sleep(_PAUSE_WHEN_FULL)

    def _fetch(self, folder: Url, file: StoredFile, urgent: bool, began: float) -> bool:
        for pause in _PAUSES_AFTER_A_DELETION:
            try:
                return self._fetch_once(folder, file, urgent, began)
            except OSError as error:
                if error.errno not in GONE:
                    raise
            time.sleep(pause)
            self._locks.renew()
        return self._fetch_once(folder, file, urgent, began)

    def _fetch_once(self, folder: Url, file: StoredFile, urgent: bool, began: float) -> bool:
        path = self.path_of(file)
        with self._locks.downloading(file.sha256, lambda: self._check_outages([folder], began)):
            if self._has(file):
                return True
            self._check_outages([folder], began)
            if path.exists():
                self._space.remove(path)
            # A name of its own, since the lock does not exclude a download that began before the folder was deleted.
            part = path.with_suffix(f".{uuid.uuid4().hex}.part")
            try:
                if not self._space.reserve(file.sha256, file.bytes, part, urgent=urgent):
                    return False
                self._download_and_commit(folder, file, part)
            except BaseException:
                self._space.remove(part)
                raise
            return True

    def _download_and_commit(self, folder: Url, file: StoredFile, part: Path) -> None:
        try:
            self._download(folder.with_retry_seconds(self._retry_seconds) / file.name, file, part)
        except NoAnswer as error:
            self._outages[folder] = (time.monotonic(), str(error))
            raise
        self._space.commit(part, self.path_of(file))

    def _download(self, url: Url, file: StoredFile, part: Path) -> None:
        for pause in (*_PAUSES_AFTER_A_BAD_COPY, None):
            digest = hashlib.sha256()
            fault = "is damaged: its checksum does not match"
            with part.open("r+b") as target:
                try:
                    for chunk in url.chunks(file.bytes):
                        digest.update(chunk)
                        target.write(chunk)
                except FileNotFoundError:
                    fault = "is missing"
                if digest.hexdigest() == file.sha256:
                    if target.tell() != file.bytes:
                        raise DataError(f"{url} does not have the size that its manifest gives. {RESTORE_ADVICE}")
                    target.truncate()  # An earlier, bad copy may have been longer.
                    target.flush()
                    return os.fsync(target.fileno())
            if pause is None or pause > self._retry_seconds:
                raise DataError(f"{url} {fault}. {RESTORE_ADVICE}")
            time.sleep(pause)


def _is_sound(copy: Path, file: StoredFile) -> bool:
    """A copy that the disk cannot read counts as damaged."""
    try:
        return sha256_of(copy) == file.sha256
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return False
