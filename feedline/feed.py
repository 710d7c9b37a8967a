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


Allocate = Callable[[ArraySpec], NDArray[Any]]
"""Gives an uninitialised array from the buffer pool. For large arrays only: each one takes a whole buffer."""

EnterStage = Callable[[str], None]
"""Charges the time from now on to the named stage."""


class Feed(Protocol):
    """Makes the batches of one split for one rank."""

    plan: Plan
    specs: list[dict[str, ArraySpec]]
    """The arrays that `assemble` returns, for each bucket."""
    left_out: dict[str, int]
    """Examples of the split that the plan does not serve, by cause."""
    only_copies: bool
    """Stored bytes go into batches as they are, so memory, not the processor, sets the rate."""

    def compile(self, allocate: Allocate) -> None:
        """Load or compile every kernel that the plan and `assemble` will use, without reading a shard."""

    def assemble(self, draw: Draw, allocate: Allocate, enter: EnterStage) -> Batch:
        """A pure function of `draw`, called from several threads at once."""
