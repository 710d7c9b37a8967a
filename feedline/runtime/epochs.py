"""The stream of a plan: epoch after epoch, with a position."""

import functools

import numpy as np

from feedline.feed import Allocate, Batch, EnterStage, Feed, common_specs
from feedline.runtime.stream import Stream


class EpochStream(Stream):
    """Steps count on through all epochs. A stream that is not `resumable` starts every loop at its first batch."""

    steps: int

    def __init__(self, feed: Feed, *, resumable: bool, prefetch: int, threads: int) -> None:
        specs = [own | common_specs(bucket.rows) for own, bucket in zip(feed.specs, feed.plan.buckets, strict=True)]
        super().__init__(functools.partial(_make_batch, feed), specs, prefetch=prefetch, threads=threads)
        self.steps, self.resumable = feed.plan.steps, resumable
        self.position = 0
        self.read_ahead = False
        """A backend has taken batches that `position` does not count."""
        self.take = self._prefetcher.take
        # Compiling here, not on the threads, keeps it out of the meters and within reach of Ctrl-C.
        feed.compile(self._pool.allocate)

    def next_loop(self) -> range:
        # Without a position, the next whole epoch is the one that the threads have already begun.
        start = self.position if self.resumable else -(-self._prefetcher.head // self.steps) * self.steps
        return range(start, (start // self.steps + 1) * self.steps)

    def hand_over(self, step: int, loop_start: int) -> Batch:
        batch = self.take(step)
        last = (step + 1) % self.steps == 0
        # The position moves only at the end, and only if nobody has moved it since this loop began.
        if self.resumable and self.position == loop_start:
            self.read_ahead = not last
            if last:
                self.position = step + 1
        if last:
            self.meters.pause()
        return batch


def _make_batch(feed: Feed, step: int, allocate: Allocate, enter: EnterStage) -> Batch:
    enter("plan")
    draw = feed.plan.draw(step)
    batch = feed.assemble(draw, allocate, enter)
    batch.setdefault("index", draw.rows)
    batch["weight"] = (draw.rows >= 0).astype(np.float32)
    batch["global_weight"] = np.array(draw.global_count, np.float32)
    return batch
