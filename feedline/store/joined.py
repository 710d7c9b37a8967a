"""Several datasets as one: their rows follow one another, and so do their shards."""

import bisect
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.store.index import Index, Ragged
from feedline.store.manifest import Manifest


class JoinedIndex(Index):
    """Columns are joined when they are first asked for, so that text is never copied."""

    def __init__(self, parts: Sequence[Index], manifests: Sequence[Manifest]) -> None:
        self.parts = list(parts)
        self.first_rows = [0, *accumulate(map(len, parts))]
        self._first_shards = [0, *accumulate(len(manifest.shards) for manifest in manifests)]
        self._joined: dict[str, Any] = {}

    def __len__(self) -> int:
        return self.first_rows[-1]

    def __contains__(self, column: str) -> bool:
        return any(column in part for part in self.parts)

    def value(self, column: str, row: int) -> Any:
        number = self._part_of(row)
        part = self.parts[number]
        value: Any = part.value(column, row - self.first_rows[number]) if column in part else ""
        return value + self._first_shards[number] if column == "shard" else value

    def numbers(self, column: str) -> NDArray[np.int64]:
        if column not in self._joined:
            pieces = [part.numbers(column) for part in self.parts]
            if column == "shard":
                pieces = [piece + first for piece, first in zip(pieces, self._first_shards, strict=False)]
            self._joined[column] = np.concatenate(pieces)
        return np.asarray(self._joined[column])

    def ragged(self, column: str) -> Ragged:
        if column not in self._joined:
            pieces = [part.ragged(column) for part in self.parts]
            starts = accumulate((len(piece.values) for piece in pieces), initial=0)
            bounds = [piece.bounds[1:] + start for piece, start in zip(pieces, starts, strict=False)]
            self._joined[column] = Ragged(np.concatenate([[0], *bounds]), np.concatenate([p.values for p in pieces]))
        return Ragged(*self._joined[column])

    def release_pages(self) -> None:
        for part in self.parts:
            part.release_pages()

    def find(self, example_id: str, beside: int | None = None) -> int | None:
        for number in range(len(self.parts)) if beside is None else [self._part_of(beside)]:
            if (row := self.parts[number].find(example_id)) is not None:
                return row + self.first_rows[number]
        return None

    def _part_of(self, row: int) -> int:
        return bisect.bisect_right(self.first_rows, row) - 1


def joined_manifest(manifests: Sequence[Manifest]) -> Manifest:
    """Settings, vocabulary and statistics are the first one's."""
    together = {
        "shards": [shard for manifest in manifests for shard in manifest.shards],
        "splits": dict(sum((Counter(manifest.splits) for manifest in manifests), Counter())),
        "fingerprint": "+".join(manifest.fingerprint for manifest in manifests),
        "rejected": sum(manifest.rejected for manifest in manifests),
    }
    return manifests[0].model_copy(update=together)
