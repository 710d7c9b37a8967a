"""The base of collators that add to another collator's batches, for any kind of data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.batch import Allocate, Collator
from feedline.plan.plan import BatchIndices
from feedline.store.index import ByteRanges


class CollatorWrapper(Collator):
    def __init__(self, inner: Collator) -> None:
        self.inner = inner
        self.store = inner.store
        self.plan = inner.plan
        self.trimmed = inner.trimmed
        self.pad_values = inner.pad_values

    def longest(self, indices: BatchIndices) -> Mapping[str, int]:
        return self.inner.longest(indices)

    def dataset_rows(self, items: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.inner.dataset_rows(items)

    def byte_ranges(self, indices: BatchIndices) -> ByteRanges:
        return self.inner.byte_ranges(indices)

    def compile(self, allocate: Allocate) -> None:
        self.inner.compile(allocate)

    def describe(self) -> dict[str, Any]:
        return self.inner.describe()
