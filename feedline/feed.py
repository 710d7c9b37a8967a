"""What a kind of data hands to the runtime."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from feedline.plan.plan import Draw, Plan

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


class Feed(Protocol):
    """Makes the batches of one split for one rank."""

    plan: Plan
    specs: list[dict[str, ArraySpec]]
    """The arrays that `assemble` returns, for each bucket."""
    only_copies: bool
    """Stored bytes go into batches as they are, so memory, not the processor, sets the rate."""

    def describe(self) -> dict[str, Any]:
        """Facts for `feedline inspect`: at least `steps` and `padding`."""

    def compile(self, allocate: Allocate) -> None:
        """Load or compile every kernel that the plan and `assemble` will use, without reading a shard."""

    def assemble(self, draw: Draw, allocate: Allocate, enter: EnterStage) -> Batch:
        """A pure function of `draw`, called from several threads at once.

        A feed whose plan deals parts of examples, not rows of the dataset, also returns `index`.
        """
