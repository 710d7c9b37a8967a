"""An open dataset, as the kinds of data see it."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ConfigError, DataError
from feedline.store.example import BYTES
from feedline.store.files import OpenShards
from feedline.store.index import Index, read_table
from feedline.store.manifest import RESTORE_ADVICE, read_manifest
from feedline.wording import nearest


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = Path(os.path.abspath(folder))
        self.manifest = read_manifest(self.folder)
        self.manifest.index.check(self.folder, checksum=True)
        self.index = Index(read_table(self.folder / self.manifest.index.name))
        for shard in self.manifest.shards:
            shard.check(self.folder)
        self._shards = OpenShards(self.folder, self.manifest.shards)
        self.files = self._shards.files

    def require_kind(self, kind: str) -> None:
        if self.manifest.kind != kind:
            raise ConfigError(
                f"{self.folder} holds {self.manifest.kind} data, and this call needs {kind} data. Check `dataset`."
            )

    def rows_of(self, split: str) -> NDArray[np.int64]:
        splits = self.manifest.splits
        if split not in splits:
            match = nearest(str(split), splits)
            advice = (
                f"Did you mean {match!r}?" if match else "Define it under `preprocess.splits` and preprocess again."
            )
            raise ConfigError(
                f"{self.folder} has no examples in a split named {split!r}; it has: {', '.join(splits)}. {advice}"
            )
        in_split = np.array([shard.split == split for shard in self.manifest.shards])
        return np.flatnonzero(in_split[self.index.numbers("shard")])

    def read(self, array: str, row: int, part: range | None = None) -> NDArray[Any]:
        """A fresh copy of one stored array, or of a part of its first axis. Encoded bytes come as uint8."""
        dtype, shape = self.manifest.arrays[array], self.index.value(f"{array}_shape", row)
        result = np.empty(shape if part is None else [len(part), *shape[1:]], np.uint8 if dtype == BYTES else dtype)
        shard, offset = self.index.value("shard", row), self.index.value(f"{array}_offset", row)
        offset += part.start * result.strides[0] if part else 0
        kept = int(self.files.descriptors[shard])
        descriptor = kept if kept >= 0 else self._open(shard)
        unread = result.reshape(-1).view(np.uint8).data
        try:
            while len(unread) and (count := os.preadv(descriptor, [unread], offset)):
                unread, offset = unread[count:], offset + count
        except OSError as error:
            raise self.read_error(shard) from error
        finally:
            if kept < 0:
                os.close(descriptor)
        if len(unread):
            raise self.read_error(shard)
        return result

    def shard_path(self, row: int) -> Path:
        return self.folder / self.manifest.shards[int(self.index.value("shard", row))].name

    def check_read(self, outcome: int) -> None:
        """Raise unless a kernel returned ALL_READ."""
        if outcome >= 0:
            raise self.read_error(outcome)

    def read_error(self, shard: int) -> DataError:
        entry = self.manifest.shards[shard]
        fault = entry.fault(self.folder) or "could not be read in full; check its permissions and the disk"
        return DataError(f"{self.folder / entry.name} {fault}. {RESTORE_ADVICE}")

    def _open(self, shard: int) -> int:
        try:
            return os.open(self.folder / self.manifest.shards[shard].name, os.O_RDONLY)
        except OSError as error:
            raise self.read_error(shard) from error
