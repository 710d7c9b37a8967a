"""One job at a time on a dataset, or any number of different parts. Others wait, and then find the work done."""

import contextlib
import logging
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from feedline.errors import FeedlineError
from feedline.preprocess.output.folder import ROUND, Output
from feedline.utils.formatting import printable
from feedline.utils.url import Url

_HEARTBEAT_SECONDS = 5.0
_BEATS_MISSED = 12
_WAITING = "Waiting for another job that is writing %s"
_WAITING_FOR_LISTING = "Waiting for another part that is listing the sources of %s"

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def locked(output: Output) -> Iterator[None]:
    """Hold the dataset, or one part of it, with an empty scratch folder."""
    output.local.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        if output.part:
            with _file_lock(output.local / "lock", output):
                held.enter_context(_file_lock(output.local / f"{output.part}.lock", output))
        else:
            held.enter_context(_file_lock(output.local / "lock", output))
            for path in output.local.glob("part-*.lock"):
                with _file_lock(path, output):
                    pass
        if isinstance(output.folder, Url):
            lease = output.folder / output.lease_name
            held.enter_context(_leased(lease, f"{socket.gethostname()} {output.local}", output))
        if not output.part:
            (output.folder / ROUND).unlink(missing_ok=True)
        shutil.rmtree(output.scratch, ignore_errors=True)
        output.scratch.mkdir(parents=True)
        held.callback(shutil.rmtree, output.scratch, ignore_errors=True)
        yield


def listing_lock(output: Output) -> contextlib.AbstractContextManager[object]:
    """One part lists the sources, while the others wait for its tasks."""
    return _file_lock(output.local / "listing.lock", output, _WAITING_FOR_LISTING)


def other_parts_are_running(output: Output) -> bool:
    try:
        for path in output.local.glob("part-*.lock"):
            if path.stem != output.part:
                with filelock.FileLock(path, timeout=0):
                    pass
    except filelock.Timeout:
        return True
    return False


def _file_lock(path: Path, output: Output, message: str = _WAITING) -> contextlib.AbstractContextManager[object]:
    lock = filelock.FileLock(path)
    try:
        return lock.acquire(timeout=0)
    except filelock.Timeout:
        _log.warning(message, printable(str(output.folder)))
        return lock.acquire()


@contextlib.contextmanager
def _leased(lease: Url, holder: str, output: Output) -> Iterator[None]:
    """Object stores have no locks, so the holder keeps rewriting a file, and one that stops changing is taken over.

    Should two jobs both believe that they hold it, they write the same files with the same bytes.
    """

    def content() -> bytes:
        return f"{holder}\n{uuid.uuid4()}".encode()

    def beat() -> None:
        while not ended.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(FeedlineError, OSError):
                lease.write_bytes(content())

    seen = None
    since = 0.0
    ended = threading.Event()
    while True:
        try:
            current = lease.read_bytes()
        except FileNotFoundError:
            with contextlib.suppress(FileExistsError):
                lease.write_bytes(mine := content(), only_if_new=True)
                if seen is None or _survives(lease, mine):
                    break
            continue
        if current != seen:
            if seen is None:
                _log.warning(_WAITING, printable(str(output.folder)))
            seen = current
            since = time.monotonic()
        # This process has the holder's file lock, so a lease of the same holder was left by a job that died.
        if current.startswith(f"{holder}\n".encode()) or time.monotonic() - since > _BEATS_MISSED * _HEARTBEAT_SECONDS:
            lease.unlink()
        else:
            time.sleep(_HEARTBEAT_SECONDS / 5)
    heartbeat = threading.Thread(target=beat, daemon=True)
    heartbeat.start()
    try:
        yield
    finally:
        ended.set()
        heartbeat.join(_HEARTBEAT_SECONDS)
        with contextlib.suppress(FeedlineError):
            Url(lease.text).unlink()  # Without long retries, since the server may be why the job is ending.


def _survives(lease: Url, content: bytes) -> bool:
    """Another job that found the old lease expired may be just about to delete this one."""
    time.sleep(1)
    with contextlib.suppress(FileNotFoundError):
        return lease.read_bytes() == content
    return False
