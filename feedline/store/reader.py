"""An open dataset, as the kinds of data see it."""

import contextlib
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.config.storage import StorageSettings
from feedline.errors import ConfigError, DataError
from feedline.store.cache import Cache, Remote
from feedline.store.example import BYTES
from feedline.store.fields import Fields
from feedline.store.files import OpenShards
from feedline.store.index import Index
from feedline.store.joined import JoinedIndex, joined_manifest
from feedline.store.manifest import RESTORE_ADVICE, Manifest, read_manifest
from feedline.utils.formatting import nearest
from feedline.utils.url import Location, Url

# Reading a larger index whole would hold up every rank for seconds, so that is left to `feedline verify`.
_LARGEST_INDEX_CHECKED = 256_000_000


class Store:
    """One dataset, or several that are mixed. Kernels may read `files` only inside `holding(rows)`."""

    def __init__(self, *folders: Location, storage: StorageSettings | None = None) -> None:
        self.folders = [each if isinstance(each, Url) else Path(os.path.abspath(each)) for each in folders]
        self.folder = self.folders[0]
        self.storage = storage or StorageSettings()
        self.cache = Cache(self.storage)
        self.manifests = list(map(read_manifest, self.folders))
        self.require_alike("kind of data", lambda manifest: manifest.kind)
        self.require_alike("stored arrays", lambda manifest: manifest.arrays)
        indexes = list(map(self._open_index, self.folders, self.manifests))
        self.manifest = joined_manifest(self.manifests)
        self.index = JoinedIndex(indexes, self.manifests) if len(indexes) > 1 else indexes[0]
        self.fields = Fields(indexes, self.folder)

        self.dataset_of_shard = np.repeat(np.arange(len(folders)), [len(each.shards) for each in self.manifests])
        self._shard_folders = [self.folders[number] for number in self.dataset_of_shard]
        self.is_remote = np.array([isinstance(folder, Url) for folder in self._shard_folders])
        self.any_remote = bool(self.is_remote.any())
        self.local_paths = [
            self.cache.path_of(shard) if isinstance(folder, Url) else folder / shard.name
            for folder, shard in zip(self._shard_folders, self.manifest.shards, strict=True)
        ]
        self._shards = OpenShards(self.local_paths, self.manifest.shards, cached=self.any_remote)
        self.files = self._shards.files

    def _open_index(self, folder: Location, manifest: Manifest) -> Index:
        if isinstance(folder, Url):
            with self.cache.pinned([(folder, manifest.index)]):
                return Index(self.cache.path_of(manifest.index))
        manifest.index.check(folder, checksum=manifest.index.bytes <= _LARGEST_INDEX_CHECKED)
        for shard in manifest.shards:
            shard.check(folder)
        return Index(folder / manifest.index.name)

    def require_alike(self, what: str, value_of: Callable[[Manifest], Any]) -> None:
        first, *others = map(value_of, self.manifests)
        for folder, value in zip(self.folders[1:], others, strict=True):
            if value != first:
                if isinstance(first, dict):  # Show only the entries that differ.
                    keys = [key for key in first | value if first.get(key) != value.get(key)] or list(first | value)
                    first = {key: first.get(key) for key in keys}
                    value = {key: value.get(key) for key in keys}
                raise ConfigError(
                    f"`pipeline.mix`: {folder} and {self.folder} differ in their {what}, {value} against {first}. "
                    "Preprocess them alike."
                )

    def remote(self, shard: int) -> Remote:
        folder = self._shard_folders[shard]
        assert isinstance(folder, Url)
        return folder, self.manifest.shards[shard]

    def holding(self, rows: NDArray[np.int64] | int) -> contextlib.AbstractContextManager[None]:
        """Keep the shards of these rows on this machine until the block ends."""
        if not self.any_remote:
            return contextlib.nullcontext()
        rows = np.atleast_1d(rows)
        shards = set(self.index.numbers("shard")[rows[rows >= 0]].tolist())
        return self.cache.pinned([self.remote(shard) for shard in shards if self.is_remote[shard]])

    def keep_cached(self, rows: NDArray[np.int64] | None = None) -> None:
        """For readers that follow no plan: these rows, or all, stay on this machine while the store lives."""
        if self.any_remote:
            held = contextlib.ExitStack()
            held.enter_context(self.holding(np.arange(len(self.index)) if rows is None else rows))
            weakref.finalize(self, held.close)

    def require_kind(self, kind: str) -> None:
        if self.manifest.kind != kind:
            raise ConfigError(
                f"{self.folder} holds {self.manifest.kind} data, and this call needs {kind} data. Check `dataset`."
            )

    def rows_of(self, *names: str) -> NDArray[np.int64]:
        """The rows of these splits."""
        splits = self.manifest.splits
        for split in (name for name in names if name not in splits):
            match = nearest(str(split), splits)
            advice = (
                f"Did you mean {match!r}?" if match else "Define it under `preprocess.splits` and preprocess again."
            )
            raise ConfigError(
                f"{self.folder} has no examples in a split named {split!r}; it has: {', '.join(splits)}. {advice}"
            )
        in_split = np.array([shard.split in names for shard in self.manifest.shards])
        return np.flatnonzero(in_split[self.index.numbers("shard")])

    def read(self, array: str, row: int, part: range | None = None) -> NDArray[Any]:
        """A fresh copy of one stored array, or of a part of its first axis. Encoded bytes come as uint8."""
        dtype = self.manifest.arrays[array]
        shape = self.index.value(f"{array}_shape", row)
        result = np.empty(shape if part is None else [len(part), *shape[1:]], np.uint8 if dtype == BYTES else dtype)
        shard = self.index.value("shard", row)
        offset = self.index.value(f"{array}_offset", row)
        offset += part.start * result.strides[0] if part else 0
        with self.holding(row):
            self._read_into(result.reshape(-1).view(np.uint8).data, shard, offset)
        return result

    def _read_into(self, unread: memoryview, shard: int, offset: int) -> None:
        # Not `native.read_into`, although kernels use that. Its first call starts numba's runtime, and a process that
        # opens a dataset and reads one example would take 1.5 times as long, with 60 MB more memory.
        kept = int(self.files.descriptors[shard])
        descriptor = kept
        try:
            if kept < 0:
                descriptor = os.open(self.local_paths[shard], os.O_RDONLY)
            while len(unread) and (count := os.preadv(descriptor, [unread], offset)):
                unread = unread[count:]
                offset += count
        except OSError as error:
            raise self.read_error(shard) from error
        finally:
            if descriptor != kept:
                os.close(descriptor)
        if len(unread):
            raise self.read_error(shard)

    def shard_path(self, row: int) -> Location:
        shard = int(self.index.value("shard", row))
        return self._shard_folders[shard] / self.manifest.shards[shard].name

    def check_read(self, outcome: int) -> None:
        """Raise unless a kernel returned ALL_READ."""
        if outcome >= 0:
            raise self.read_error(outcome)

    def read_error(self, shard: int) -> DataError:
        entry = self.manifest.shards[shard]
        folder = self._shard_folders[shard]
        fault = entry.fault(folder) or "could not be read in full; check its permissions and the disk"
        return DataError(f"{folder / entry.name} {fault}. {RESTORE_ADVICE}")
