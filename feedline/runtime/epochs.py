"""The stream of a plan: epoch after epoch, with a position."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from feedline.batch import Allocate, ArraySpec, Assemble, Batch, EnterStage, Feed, GraphSource, Work, common_specs
from feedline.errors import ConfigError
from feedline.metrics.recorder import Origin
from feedline.metrics.stats import CACHE_QUEUE
from feedline.plan.plan import Draw, Plan
from feedline.runtime.backend import Carrier, Tensors
from feedline.runtime.fetch_ahead import SHARDS_AHEAD, FetchAhead
from feedline.runtime.lane import Depths, Supply
from feedline.runtime.loader import Loader
from feedline.runtime.read_ahead import ReadAhead


class Ahead(Protocol):
    """Brings the bytes of the coming steps nearer: from a server to the disk, or from the disk to memory."""

    def make(self, step: int, draw: Draw, assemble: Assemble, allocate: Allocate, enter: EnterStage) -> Batch:
        """Call `assemble`, with this step's shards at hand."""

    def stop(self) -> None: ...


class EpochStream(Loader):
    """Steps count on through all epochs. A stream that is not `resumable` starts every loop at its first batch."""

    steps: int

    def __init__(self, feed: Feed, depths: Depths, split: str, *, resumable: bool) -> None:
        origin = Origin(split, feed.plan.rank, feed.describe()["padding"], functools.partial(_examples_at, feed))
        super().__init__(_with_common(feed.specs, feed.plan), depths, origin)
        self._feed = feed
        self.steps = feed.plan.steps
        self.resumable = resumable
        self.read_ahead = False
        """A backend has taken batches that `position` does not count."""
        self._ahead: Ahead = ReadAhead(feed)
        if feed.store.any_remote:
            self._ahead = FetchAhead(feed, self.meters, depths.host, repeats=resumable)
            self.earlier_queues = {CACHE_QUEUE: SHARDS_AHEAD}
            weakref.finalize(self, self._ahead.stop)
        self.lane(None)

    def supply(self, work: Work) -> Supply:
        feed = self._feed
        plan = self._feed.plan
        deferred = feed.defer(work) if work else None
        specs, assemble, finish = deferred or (feed.specs, feed.assemble, None)
        make = functools.partial(_make_batch, feed, self._ahead, assemble)
        return Supply(make, _with_common(specs, plan), finish, functools.partial(_compile, feed, assemble))

    def loop(self, carrier: Carrier | None = None) -> Iterator[Tensors]:
        steps = self.next_loop()
        try:
            if not self.resumable:
                yield from (self._take(step, carrier) for step in steps)
                return
            while (step := self.position) // self.steps == steps.start // self.steps:
                batch = self._take(step, carrier)
                self.position = step + 1
                self.read_ahead = False
                yield batch
        finally:
            self.meters.pause()

    def next_loop(self) -> range:
        # Without a position, the next whole epoch is the one that the threads have already begun.
        start = self.position if self.resumable else -(-self.reached // self.steps) * self.steps
        return range(start, (start // self.steps + 1) * self.steps)

    def hand_over(self, step: int, loop_start: int, carrier: Carrier | None = None, hidden: bool = False) -> Tensors:
        batch = self._take(step, carrier, hidden)
        last = (step + 1) % self.steps == 0
        # The position moves only at the end, and only if nobody has moved it since this loop began.
        if self.resumable and self.position == loop_start:
            self.read_ahead = not last
            if last:
                self.position = step + 1
        if last:
            self.meters.pause()
        return batch

    def mark(self) -> Callable[[], None]:
        marked = self.position, self.read_ahead

        def go_back() -> None:
            self.position, self.read_ahead = marked

        return go_back

    def graph_source(self) -> GraphSource:
        if self._feed.plan.groups:
            raise ConfigError("in_graph=True has an order of its own. Remove `mix` and `shuffle_window`, or in_graph.")
        return self._feed.graph_source()

    def close(self) -> None:
        self._ahead.stop()
        super().close()


def _with_common(specs: list[dict[str, ArraySpec]], plan: Plan) -> list[dict[str, ArraySpec]]:
    return [own | common_specs(bucket.rows) for own, bucket in zip(specs, plan.buckets, strict=True)]


def _examples_at(feed: Feed, step: int) -> list[dict[str, str]]:
    index = feed.store.index
    rows = feed.rows_in(feed.plan.draw(step)).tolist()
    return [{key: index.value(key, row) for key in ("id", "text") if key in index} for row in rows if row >= 0]


def _compile(feed: Feed, assemble: Assemble, allocate: Allocate) -> None:
    # The second epoch, since the first may be sorted, not shuffled. A grouped order would have to lay that one out.
    draw = feed.plan.draw(0 if feed.plan.groups else feed.plan.steps)
    assemble(draw._replace(rows=np.full_like(draw.rows, -1)), allocate, lambda stage: None)
    feed.compile()


def _make_batch(
    feed: Feed, ahead: Ahead, assemble: Assemble, step: int, allocate: Allocate, enter: EnterStage
) -> Batch:
    enter("plan")
    draw = feed.plan.draw(step)
    batch = ahead.make(step, draw, assemble, allocate, enter)
    batch.setdefault("index", draw.rows)
    batch["weight"] = (draw.rows >= 0).astype(np.float32)
    batch["global_weight"] = np.array(draw.global_count, np.float32)
    return batch
