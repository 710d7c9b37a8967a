"""Prefetched, metered batches, as the backends see them."""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable

from feedline.feed import Allocate, ArraySpec, Batch, EnterStage
from feedline.metrics.meters import Meters
from feedline.runtime.pool import BufferPool
from feedline.runtime.prefetch import HOST_QUEUE, Prefetcher

# Beyond the queue: the batch in use, the one before it, and a few that a framework frees late.
_BUFFERS_IN_USE = 4

Make = Callable[[int, Allocate, EnterStage], Batch]
"""The batch of a step. It must not refer to the stream, or the threads would keep that alive."""


class Stream(ABC):
    steps: int | None = None
    """In a whole loop, if that is fixed."""

    def __init__(self, make: Make, specs: list[dict[str, ArraySpec]], *, prefetch: int, threads: int) -> None:
        self.specs = specs
        self.failure: Exception | None = None
        """The last error that a backend could only pass on as text."""
        sizes = (max(math.prod(each[key].shape) * each[key].dtype.itemsize for each in specs) for key in specs[0])
        self._pool = pool = BufferPool(sizes, prefetch + _BUFFERS_IN_USE)
        self.meters = Meters({HOST_QUEUE: prefetch})
        self._prefetcher = Prefetcher(
            lambda step, enter: make(step, pool.allocate, enter), prefetch, threads, self.meters
        )
        weakref.finalize(self, self._prefetcher.stop)

    @abstractmethod
    def next_loop(self) -> range:
        """The steps of a loop that starts now."""

    @abstractmethod
    def hand_over(self, step: int, loop_start: int) -> Batch:
        """A batch for a backend, which may be reading ahead of the trainer."""

    def close(self) -> None:
        self.meters.pause()
        self._prefetcher.stop()
        self._prefetcher.join()
        self._pool.release()
