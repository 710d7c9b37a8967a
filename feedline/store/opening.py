"""What is checked when a dataset is opened: its index, its shards' sizes and marks, and that its manifest fits them."""

import contextlib
import mmap
import os
from collections import Counter
from pathlib import Path

from feedline.errors import DataError, os_errors_explained, warn
from feedline.store.atomic import sha256_of
from feedline.store.cache import Cache
from feedline.store.index import Index
from feedline.store.manifest import MANIFEST, RESTORE_ADVICE, Manifest, StoredFile
from feedline.store.snapshot import snapshot
from feedline.utils.url import Location, Url

DAMAGE_MARKS = ".feedline/damaged"
"""The folder in which `feedline verify` leaves an empty file named after each damaged one."""
# With `storage.checksums: false`, a larger index is neither read whole nor copied.
_LARGEST_ALWAYS_CHECKED = 256_000_000
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def open_index(folder: Location, manifest: Manifest, cache: Cache, *, checksums: bool) -> Index:
    if isinstance(folder, Url):
        index = _fetched_index(folder, manifest.index, cache, checksums)
    else:
        manifest.index.check(folder)
        index = _checked_index(folder / manifest.index.name, manifest.index, checksums)
        _check_shards(folder, manifest, checksums)
    if index is None:
        raise DataError(f"{folder / manifest.index.name} is damaged: its checksum does not match. {RESTORE_ADVICE}")
    if not _fits(manifest, index):
        raise DataError(f"{folder / MANIFEST} is damaged: it does not fit the index. {RESTORE_ADVICE}")
    return index


def _fetched_index(folder: Url, file: StoredFile, cache: Cache, checksums: bool) -> Index | None:
    copy = cache.path_of(file)
    with cache.pinned([(folder, file)]):
        if (index := _checked_index(copy, file, checksums)) is not None:
            return index
    cache.discard(file)
    warn(f"{copy}, the cached copy of {folder / file.name}, is damaged, and is fetched again.")
    with cache.pinned([(folder, file)]):
        return _checked_index(copy, file, checksums)


def _checked_index(path: Path, file: StoredFile, checksums: bool) -> Index | None:
    """None if it is damaged."""
    advice = "Check its permissions and the free memory. With `storage.checksums: false`, a large index is not copied."
    with os_errors_explained(f"read {path} into memory", advice):
        if not checksums and file.bytes > _LARGEST_ALWAYS_CHECKED:
            return Index(path)
        if file.bytes > _memory_bytes() // 2:  # Unlike a mapped file, a copy cannot be paged out.
            return Index(path) if sha256_of(path) == file.sha256 else None
        content = snapshot(path, file)
    return None if content is None else Index(content)


def _memory_bytes() -> int:
    """The machine's, or the container's if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def _check_shards(folder: Path, manifest: Manifest, checksums: bool) -> None:
    marked = set[str]()
    with contextlib.suppress(OSError):
        marked.update(os.listdir(folder / DAMAGE_MARKS) if checksums else ())
    for shard in manifest.shards:
        # A marked shard may have been copied again since.
        shard.check(folder, checksum=shard.name in marked)


def _fits(manifest: Manifest, index: Index) -> bool:
    """For a manifest that has no checksum of its own."""
    splits: Counter[str] = Counter()
    for shard in manifest.shards:
        splits[shard.split] += shard.examples
    has_arrays = all(f"{array}_offset" in index for array in manifest.arrays)
    return has_arrays and splits == manifest.splits and splits.total() == len(index)
