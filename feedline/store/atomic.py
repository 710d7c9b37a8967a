"""Files that appear whole or not at all."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def commit(draft: Path, final: Path) -> None:
    """Rename a finished file into place, so that even a power cut leaves the old file or the whole new one."""
    _sync(draft)
    os.replace(draft, final)
    _sync(final.parent)


@contextlib.contextmanager
def draft_for(final: Path) -> Iterator[Path]:
    """A hidden file beside `final`, with the same suffixes. It is committed if the block ends without an error."""
    draft = final.with_name(f".{os.getpid()}.{final.name}")
    try:
        yield draft
        commit(draft, final)
    finally:
        draft.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
