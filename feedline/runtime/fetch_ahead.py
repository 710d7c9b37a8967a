"""Fills the cache along the plan, so that a batch finds its shards there."""

import contextlib
import functools
import os
import threading
import weakref

import numpy as np

from feedline.batch import Allocate, Batch, Collator, EnterStage
from feedline.config.pipeline import PipelineSettings
from feedline.errors import FeedlineError, warn
from feedline.metrics.meters import Meters
from feedline.metrics.stats import CACHE_QUEUE, FETCH_STAGE
from feedline.plan.plan import BatchIndices
from feedline.runtime.shard_use import most_bytes_at_once, shard_lifetimes
from feedline.store.locks import HeldLock
from feedline.utils.formatting import byte_size

SHARDS_AHEAD = 8
_THREADS = 4
# Each mark is a lock, and the kernel searches those of all ranks one by one.
_MOST_MARKED = 2048
_PAUSE = 0.05


class FetchAhead:
    """Failures are left for the batch that needs the shard, which tries again and reports them."""

    def __init__(self, collator: Collator, meters: Meters, settings: PipelineSettings, *, repeats: bool) -> None:
        """Only a split that `repeats` is fetched past its end."""
        self._store = collator.store
        self._meters = meters
        self._in_flight = settings.prefetch
        self._steps = collator.plan.steps
        self._lifetimes = functools.lru_cache(3)(shard_lifetimes(collator, windowed=bool(settings.shuffle_window)))
        self._epochs = 2 if repeats else 1
        self._sizes = collator.store.files.sizes * collator.store.is_remote
        self._stopped = False
        self._cache_renewals = 0
        self._reset()
        _instances.add(self)
        needed = most_bytes_at_once(self._lifetimes(0), self._sizes)
        if needed > self._store.cache.limit:
            advice = ", or set a `pipeline.shuffle_window` that fits" if collator.plan.order.shuffle else ""
            warn(
                f"{collator.store.folder}: this order works on {byte_size(needed)} of shards at a time, and "
                f"`storage.cache_size` is {byte_size(self._store.cache.limit)}, so shards will be fetched again "
                f"and again. Raise it{advice}."
            )

    def _reset(self) -> None:
        """Also for a forked child, which has neither the threads nor the marks of its parent."""
        self._changed = threading.Condition()
        self._valid = range(0)
        """The steps for which the lists below hold. Empty until the first step, which starts the threads."""
        self._live: list[int] = []
        self._next: list[int] = []
        self._fitting: set[int] = set()
        self._to_fetch: list[int] = []
        self._ready: set[int] = set()
        self._claimed: set[int] = set()
        self._marks: dict[int, HeldLock] = {}

    def collate(
        self, collator: Collator, step: int, indices: BatchIndices, allocate: Allocate, enter: EnterStage
    ) -> Batch:
        """Make the batch once its shards are on this machine."""
        self._notice_deletion()
        self._reach(step)
        enter(FETCH_STAGE)
        with self._store.holding(collator.dataset_rows(indices.items)):
            return collator.collate(indices, allocate, enter)

    def _notice_deletion(self) -> None:
        """If the cache's folder was deleted, what was ready is to be fetched again."""
        if (renewals := self._store.cache.renew()) == self._cache_renewals:
            return
        with self._changed:
            self._cache_renewals = renewals
            self._to_fetch = [shard for shard in dict.fromkeys([*self._live, *self._next]) if shard in self._fitting]
            self._ready = set()
            self._report()
            self._changed.notify_all()

    def _reach(self, step: int) -> None:
        if step in self._valid:
            return
        with self._changed:
            if self._stopped or step in self._valid:
                return
            for _ in range(0 if self._valid else _THREADS):
                threading.Thread(target=self._work, name="feedline-fetch", daemon=True).start()
            self._look_from(step)
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._mark([])
            self._changed.notify_all()

    def _look_from(self, step: int) -> None:
        oldest = max(step - self._in_flight, 0)
        parts = [
            (shards, first + epoch * self._steps, stop + epoch * self._steps)
            for epoch in range(oldest // self._steps, step // self._steps + self._epochs)
            for shards, first, stop in [self._lifetimes(epoch)]
        ]
        shards, first, stop = map(np.concatenate, zip(*parts, strict=True))
        needed = (stop > oldest) & (self._sizes[shards] > 0)
        live = needed & (first <= step)
        self._live = shards[live].tolist()
        self._next = shards[needed & ~live][:SHARDS_AHEAD].tolist()
        changes = [*(stop[live] + self._in_flight), *first[needed & ~live][:1], (step // self._steps + 1) * self._steps]
        self._valid = range(oldest, int(min(changes)))

        # What only a batch still in flight may need is kept, but not fetched anew.
        passing = set(self._live) - set(shards[needed & (stop > step)].tolist())
        self._live = [shard for shard in self._live if shard not in passing]
        order = list(dict.fromkeys([*(passing & self._marks.keys()), *self._live, *self._next]))
        fitting = order[: np.searchsorted(self._sizes[order].cumsum(), self._store.cache.limit, "right")]
        self._ready = {shard for shard in self._ready if shard in self._marks or len(fitting) > _MOST_MARKED}
        self._fitting = set(fitting)
        self._ready &= self._fitting
        self._to_fetch = [shard for shard in fitting if shard not in self._ready and shard not in passing]
        self._mark(fitting[:_MOST_MARKED])
        self._report()

    def _mark(self, shards: list[int]) -> None:
        for shard in self._marks.keys() - set(shards):
            self._marks.pop(shard).release()
        with contextlib.suppress(OSError):
            for shard in set(shards) - self._marks.keys():
                self._marks[shard] = self._store.cache.mark_wanted(self._store.manifest.shards[shard])

    def _report(self) -> None:
        waiting = [number for number, shard in enumerate(self._next) if shard not in self._ready]
        depth = min(waiting, default=SHARDS_AHEAD) if self._ready.issuperset(self._live) else 0
        self._meters.set_depth(CACHE_QUEUE, depth)

    def _work(self) -> None:
        while (shard := self._claim()) is not None:
            fetched = False
            failed = False
            try:
                fetched = self._store.cache.fetch(*self._store.remote(shard), urgent=False)
            except (FeedlineError, OSError):
                failed = True
            with self._changed:
                if not (fetched or failed):  # There is no room until another rank moves on.
                    self._changed.wait(_PAUSE)
                elif shard in self._to_fetch:
                    self._to_fetch.remove(shard)
                    self._ready |= {shard} if fetched else set()
                    self._report()
                self._claimed.discard(shard)

    def _claim(self) -> int | None:
        with self._changed:
            while not self._stopped:
                if (shard := next((each for each in self._to_fetch if each not in self._claimed), None)) is not None:
                    self._claimed.add(shard)
                    return shard
                self._changed.wait()
        return None


_instances: weakref.WeakSet[FetchAhead] = weakref.WeakSet()


def _reset_all() -> None:
    for each in _instances:
        each._reset()


os.register_at_fork(after_in_child=_reset_all)
