"""A pipeline's batches and position, as the backends see them."""

import weakref

from feedline.feed import Feed
from feedline.metrics.meters import Meters
from feedline.runtime.batches import BatchMaker
from feedline.runtime.prefetch import HOST_QUEUE, Prefetcher

# Beyond the queue: the batch in use, the one before it, and a few that a framework frees late.
_BUFFERS_IN_USE = 4


class Stream:
    """Steps count on through all epochs. A stream that is not `resumable` starts every loop at its first batch."""

    def __init__(self, feed: Feed, *, resumable: bool, prefetch: int, threads: int) -> None:
        self.steps, self.resumable = feed.plan.steps, resumable
        self.position = 0
        self.read_ahead = False
        """A backend has taken batches that `position` does not count."""
        self.failure: Exception | None = None
        """The last error that a backend could only pass on as text."""
        self._maker = BatchMaker(feed, prefetch + _BUFFERS_IN_USE)
        self.specs = self._maker.specs
        # Compiling here, not on the threads, keeps it out of the meters and within reach of Ctrl-C.
        feed.compile(self._maker.pool.allocate)
        self.meters = Meters({HOST_QUEUE: prefetch})
        self._prefetcher = Prefetcher(self._maker, prefetch, threads, self.meters)
        self.take = self._prefetcher.take
        weakref.finalize(self, self._prefetcher.stop)

    def next_loop(self) -> range:
        """The steps from here to the end of the epoch."""
        # Without a position, the next whole epoch is the one that the threads have already begun.
        start = self.position if self.resumable else -(-self._prefetcher.head // self.steps) * self.steps
        return range(start, (start // self.steps + 1) * self.steps)

    def close(self) -> None:
        self.meters.pause()
        self._prefetcher.stop()
        self._prefetcher.join()
        self._maker.pool.release()
