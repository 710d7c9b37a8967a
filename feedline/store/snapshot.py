"""A checked copy of an index in memory, which nothing that later happens to the file can change.

A mapping of the file itself would follow every write to it, and kill the process with SIGBUS once it is truncated, as
`cp` does first. On Linux, the copy of a large index is a sealed memfd. The processes of one user find it among each
other's descriptors, so a machine makes and holds it once, and the system frees it when the last of them ends.
"""

import contextlib
import fcntl
import glob
import hashlib
import mmap
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from feedline.store.manifest import StoredFile

# Below this, looking for another process's copy takes longer than making one.
SMALLEST_SHARED = 16_000_000
_CHUNK_BYTES = 8 << 20
# Only a process that was stopped holds the lock for so long.
_LOCK_SECONDS = 300


def snapshot(path: Path, file: StoredFile) -> bytes | mmap.mmap | None:
    """The content of `path`, or None if it does not have the SHA-256 of `file`."""
    if file.bytes >= SMALLEST_SHARED and hasattr(os, "memfd_create"):
        name = f"feedline-{file.sha256}"
        with _one_process_at_a_time(), contextlib.suppress(OSError):  # A sandbox may forbid it.
            return _find_shared(name, file) or _make_shared(name, path, file)
    content = path.read_bytes()
    return content if hashlib.sha256(content).hexdigest() == file.sha256 else None


@contextlib.contextmanager
def _one_process_at_a_time() -> Iterator[None]:
    """Ranks start together, and would each make a copy. That is all that happens if the lock cannot be had."""
    import filelock  # Slow to import, and a small index does not need it.

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            path = Path(tempfile.gettempdir(), f"feedline-index-{os.geteuid()}.lock")
            stack.enter_context(filelock.FileLock(path, timeout=_LOCK_SECONDS))
        yield


def _seals() -> int:
    return fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE


def _find_shared(name: str, file: StoredFile) -> mmap.mmap | None:
    wanted = f"/memfd:{name} (deleted)"
    for process in glob.iglob("/proc/[0-9]*"):
        links: list[str] = []
        with contextlib.suppress(OSError):  # Processes end, and descriptors close, at any time.
            links = glob.glob(f"{process}/fd/*") if os.stat(process).st_uid == os.geteuid() else []
        for link in links:
            with contextlib.suppress(OSError):
                if os.readlink(link) != wanted:
                    continue
                with open(link, "rb") as found:
                    descriptor = found.fileno()
                    # Only a copy that passed its check is sealed.
                    is_sealed = fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & _seals() == _seals()
                    if is_sealed and os.readlink(f"/proc/self/fd/{descriptor}") == wanted:
                        return _mapped(descriptor, file)
    return None


def _make_shared(name: str, path: Path, file: StoredFile) -> mmap.mmap | None:
    digest = hashlib.sha256()
    with (
        open(os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "wb") as copy,
        path.open("rb") as source,
        ThreadPoolExecutor(1) as hasher,
    ):
        # Hashing takes about as long as reading and writing, so it runs beside them, on the buffer before.
        buffers = [memoryview(bytearray(_CHUNK_BYTES)) for _ in range(2)]
        hashing = hasher.submit(digest.update, b"")
        while count := source.readinto(buffers[0]):
            hashing.result()
            hashing = hasher.submit(digest.update, buffers[0][:count])
            copy.write(buffers[0][:count])
            buffers.reverse()
        hashing.result()
        copy.flush()
        if digest.hexdigest() != file.sha256 or copy.tell() != file.bytes:
            return None
        fcntl.fcntl(copy, fcntl.F_ADD_SEALS, _seals())
        return _mapped(copy.fileno(), file)


def _mapped(descriptor: int, file: StoredFile) -> mmap.mmap:
    """It keeps a duplicate of the descriptor, which others can find. Before Linux 6.7, the seal bars MAP_SHARED."""
    return mmap.mmap(descriptor, file.bytes, mmap.MAP_PRIVATE, mmap.PROT_READ)
