"""What a kind of data hands to the runtime."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ConfigError
from feedline.plan.plan import Draw, Plan
from feedline.store.index import ByteRanges
from feedline.store.reader import Store

Batch = dict[str, NDArray[Any]]


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def common_specs(rows: int) -> dict[str, ArraySpec]:
    """The keys that every batch has."""
    weight = np.dtype(np.float32)
    return {
        "index": ArraySpec((rows,), np.dtype(np.int64)),
        "weight": ArraySpec((rows,), weight),
        "global_weight": ArraySpec((), weight),
    }


Allocate = Callable[[ArraySpec], NDArray[Any]]
"""Gives an uninitialised array from the buffer pool. For large arrays only: each one takes a whole buffer."""

EnterStage = Callable[[str], None]
"""Charges the time from now on to the named stage."""

Assemble = Callable[[Draw, Allocate, EnterStage], Batch]


class Work(enum.IntEnum):
    """What a backend can do on its device."""

    NONE = 0
    ARITHMETIC = 1
    SPECTRA = 2


class Ops(Protocol):
    """What a `Finish` may use beside the operators +, - and *, which broadcast."""

    def cast(self, array: Any, dtype: np.dtype[Any]) -> Any: ...

    def constant(self, array: NDArray[np.float32]) -> Any: ...


class Finish(NamedTuple):
    """The last steps of one array, written once for every framework. It replaces `inputs` with `key`."""

    key: str
    inputs: tuple[str, ...]
    compute: Callable[[Any, dict[str, Any]], Any]
    """Takes `Ops`, and the inputs by name."""

    def apply(self, batch: dict[str, Any], compute: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
        others = {key: value for key, value in batch.items() if key not in self.inputs}
        return {self.key: compute({key: batch[key] for key in self.inputs}), **others}


class Deferred(NamedTuple):
    """Batches in the form that is cheapest to send, and what the device must do with them."""

    specs: list[dict[str, ArraySpec]]
    assemble: Assemble
    finish: Finish


class GraphSource(Protocol):
    """Turns TFRecords into rows of a batch with TensorFlow's own operations."""

    store: Store
    plan: Plan
    buckets: NDArray[np.int64]
    """Of each row of the dataset; -1 for those that the plan leaves out."""
    item_bytes: int
    """The mean size of an item, which sizes the shuffle buffer."""
    filler: dict[str, Any]
    """The values in a filler row that are not zero."""

    def items(self, record: Any, row: Any) -> Any:
        """A dataset with an item for each row of a batch that this record gives. Every rank does this."""

    def decode(self, item: Any, row: Any) -> dict[str, Any]:
        """One row of a batch, not yet padded. Only the rank that gets the item does this."""


class Feed(Protocol):
    """Makes the batches of one split for one rank."""

    store: Store
    plan: Plan
    specs: list[dict[str, ArraySpec]]
    """The arrays that `assemble` returns, for each bucket."""
    padded: dict[str, str]
    """The arrays whose rows end in padding, each with the key of their true lengths."""
    only_copies: bool
    """Stored bytes go into batches as they are, so memory, not the processor, sets the rate."""

    def describe(self) -> dict[str, Any]:
        """Facts for `feedline inspect`: at least `steps` and `padding`."""

    def compile(self) -> None:
        """Load or compile the kernels that a batch of filler rows does not reach, without reading a shard."""

    def assemble(self, draw: Draw, allocate: Allocate, enter: EnterStage) -> Batch:
        """A pure function of `draw`, called from several threads at once.

        A feed whose plan deals parts of examples, not rows of the dataset, also returns `index`.
        """

    def rows_in(self, draw: Draw) -> NDArray[np.int64]:
        """The batch's `index`, without reading a shard."""

    def spans(self, draw: Draw) -> ByteRanges:
        """About the bytes that `assemble` will read."""

    def defer(self, work: Work) -> Deferred | None:
        """None if such a device has nothing to take over."""

    def graph_source(self) -> GraphSource: ...


class HostFeed(ABC):
    """A `Feed` that by default reads whole examples, and leaves nothing to a device or a graph."""

    store: Store
    plan: Plan
    specs: list[dict[str, ArraySpec]]
    padded: dict[str, str]
    only_copies = False
    not_in_graph: str

    def describe(self) -> dict[str, Any]:
        return self.plan.describe()

    def compile(self) -> None:  # noqa: B027
        """Filler rows reach every kernel."""

    @abstractmethod
    def assemble(self, draw: Draw, allocate: Allocate, enter: EnterStage) -> Batch: ...

    def rows_in(self, draw: Draw) -> NDArray[np.int64]:
        return draw.rows

    def spans(self, draw: Draw) -> ByteRanges:
        return self.store.index.spans(self.store.manifest.arrays, self.rows_in(draw))

    def defer(self, work: Work) -> Deferred | None:
        return None

    def graph_source(self) -> GraphSource:
        raise ConfigError(f"in_graph=True cannot serve {self.not_in_graph}. Leave in_graph out.")
