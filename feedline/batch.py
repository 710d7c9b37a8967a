"""`Collator` turns stored examples into a batch of arrays, and `DeviceStage` finishes that batch on a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from feedline.plan.plan import BatchIndices, Plan
from feedline.store.index import ByteRanges
from feedline.store.reader import Store

Batch = dict[str, NDArray[Any]]
Tensors = dict[str, Any]
"""A batch in any framework."""


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


Allocate = Callable[[ArraySpec], NDArray[Any]]
"""Gives an uninitialised array from the buffer pool. For large arrays only: each one takes a whole buffer."""

EnterStage = Callable[[str], None]
"""Tells the meters that the time from now on belongs to the named stage."""


def common_specs(rows: int) -> dict[str, ArraySpec]:
    """The keys that every batch has."""
    return {
        "index": ArraySpec((rows,), np.dtype(np.int64)),
        "weight": ArraySpec((rows,), np.dtype(np.float32)),
        "global_weight": ArraySpec((), np.dtype(np.float32)),
    }


Ops = Any
"""A framework's `cast(array, dtype)` and `constant(array)`, which a device stage may use beside +, - and *.

TensorFlow's and DALI's also have `spectrogram`, `mel_filter_bank` and `log`.
"""


class DeviceStage(NamedTuple):
    """The last steps of one array, written once for every framework, so that the array can travel in its stored type.

    `compute` is given `Ops` and the arrays named in `inputs`, and its result replaces them under the name `key`.
    """

    key: str
    inputs: tuple[str, ...]
    compute: Callable[[Ops, Tensors], Any]

    def apply(self, ops: Ops, batch: Tensors) -> Tensors:
        others = {key: value for key, value in batch.items() if key not in self.inputs}
        return {self.key: self.compute(ops, {key: batch[key] for key in self.inputs}), **others}


class Collator(ABC):
    """Makes one rank's batches of a split. A subclass sets `store`, `plan` and `specs`, and writes `collate`."""

    store: Store
    plan: Plan
    specs: list[dict[str, ArraySpec]]
    """The arrays that `collate` returns, for each of the plan's buckets."""
    padded: Mapping[str, str] = {}
    """The arrays whose rows end in padding, each with the key of their true lengths."""
    trimmed: Mapping[str, str] = {}
    """The same for those that the loader cuts to the global batch's longest row, and so are narrower than `specs`."""
    pad_values: Mapping[str, int] = {}
    """What the padding and the filler rows of an array hold, if that is not 0."""
    first_stage = "plan"
    """What the meters call the time before `collate`."""
    only_copies = False
    """Stored bytes go into batches as they are, so memory, not the processor, sets the rate."""
    not_in_graph: Sequence[str] = ()
    """The settings in use that a TensorFlow graph cannot carry out."""
    device_stage: DeviceStage | None = None
    """What is left to do to these batches. Only the result of `for_device` has one."""

    @abstractmethod
    def collate(self, indices: BatchIndices, allocate: Allocate, enter: EnterStage) -> Batch:
        """A pure function of `indices`, called from several threads at once. The loader adds the common keys."""

    def for_device(self, *, spectrograms: bool) -> "Collator":
        """A collator whose batches are cheaper to send to an accelerator, which may be able to compute spectrograms."""
        return self

    def longest(self, indices: BatchIndices) -> Mapping[str, int]:
        """For each key of lengths in `trimmed`, the largest among these items. It reads no shard."""
        return {}

    def dataset_rows(self, items: NDArray[np.int64]) -> NDArray[np.int64]:
        """The example behind each of the plan's items. They differ where an item is a patch or a window."""
        return items

    def byte_ranges(self, indices: BatchIndices) -> ByteRanges:
        """Roughly the bytes that `collate` will read."""
        return self.store.index.byte_ranges_of(self.store.manifest.arrays, self.dataset_rows(indices.items))

    def compile(self, allocate: Allocate) -> None:
        """Load or compile the kernels, without reading a shard: a batch of filler rows reaches them."""
        # The second epoch, since the first may be sorted, not shuffled. A grouped order would have to lay that one out.
        indices = self.plan.indices(0 if self.plan.groups or self.plan.shard_groups else self.plan.steps)
        self.collate(indices._replace(items=np.full_like(indices.items, -1)), allocate, lambda stage: None)

    def describe(self) -> dict[str, Any]:
        """Facts for `feedline inspect`: at least `steps` and `padding`."""
        return self.plan.describe()


class GraphDecoder(Protocol):
    """Turns TFRecords into rows of a batch with TensorFlow's own operations."""

    item_bytes: int
    """The mean size of an item, which sizes the shuffle buffer."""
    filler: dict[str, Any]
    """The values in a filler row that are not zero."""

    def items(self, record: Any, row: Any) -> Any:
        """A dataset with an item for each row of a batch that this record gives. Every rank does this."""

    def decode(self, item: Any, row: Any) -> Tensors:
        """One row of a batch, not yet padded. Only the rank that gets the item does this."""
