"""An open dataset, as the kinds of data see it."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.config.storage import StorageSettings
from feedline.errors import ConfigError, DataError
from feedline.store.cache import Cache, Remote
from feedline.store.example import BYTES
from feedline.store.fields import Fields
from feedline.store.files import ALL_READ, OpenShards
from feedline.store.joined import JoinedIndex, joined_manifest
from feedline.store.manifest import Manifest, read_manifest
from feedline.store.opening import open_index
from feedline.store.python_reads import PythonReader
from feedline.store.ranges import CheckedRanges, checked_ranges
from feedline.store.recovery import Recovery, pruned_error
from feedline.utils.formatting import nearest
from feedline.utils.url import Location, Url


class Store:
    """One dataset, or several that are mixed. Call a kernel through `read_with`, inside `holding(rows)`."""

    def __init__(self, *folders: Location, storage: StorageSettings | None = None) -> None:
        self.folders = [each if isinstance(each, Url) else Path(os.path.abspath(each)) for each in folders]
        self.folder = self.folders[0]
        self.storage = storage or StorageSettings()
        self.cache = Cache(self.storage)
        self.manifests = list(map(read_manifest, self.folders))
        self.require_alike("kind of data", lambda manifest: manifest.kind)
        self.require_alike("stored arrays", lambda manifest: manifest.arrays)
        indexes = [
            open_index(folder, manifest, self.cache, checksums=self.storage.checksums)
            for folder, manifest in zip(self.folders, self.manifests, strict=True)
        ]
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
        self._checked_indexes = indexes if self.storage.checksums else []
        self._python_reader = PythonReader(self.local_paths, self.files)
        self._ranges: dict[tuple[str, bool], CheckedRanges] = {}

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
        return self._pinned([self.remote(shard) for shard in shards if self.is_remote[shard]])

    @contextlib.contextmanager
    def _pinned(self, remotes: list[Remote]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self.cache.pinned(remotes))
            except DataError as error:
                raise pruned_error(remotes) or error from None
            yield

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
        self.read_bytes(result.reshape(-1).view(np.uint8), array, row, part.start * result.strides[0] if part else 0)
        return result

    def read_bytes(self, target: NDArray[np.uint8], array: str, row: int, start: int) -> None:
        """Fill `target` from byte `start` of one stored array."""
        ranges = self.ranges(array, for_kernels=False)
        read_into = self._python_reader.read_into
        with self.holding(row):
            self.read_with(lambda: ALL_READ if read_into(target, ranges, row, start) else int(ranges.shard[row]))

    def ranges(self, array: str, *, for_kernels: bool = True) -> CheckedRanges:
        """All readers of one store share them, and so what has been checked."""
        key = (array, for_kernels)
        if key not in self._ranges:
            self._ranges[key] = checked_ranges(self.index.byte_ranges(array), array, self._checked_indexes)
        return self._ranges[key]

    def read_with(self, read: Callable[..., int], *arguments: Any) -> None:
        """Call `read` until it returns ALL_READ, and not a shard that failed. Raises if that cannot be repaired."""
        if (shard := read(*arguments)) == ALL_READ:
            return
        with Recovery(self.cache, self.storage.retry_seconds) as recovery:
            while shard != ALL_READ:
                recovery.recover(self._shard_folders[shard], self.manifest.shards[shard])
                shard = read(*arguments)

    def shard_path(self, row: int) -> Location:
        shard = int(self.index.value("shard", row))
        return self._shard_folders[shard] / self.manifest.shards[shard].name
