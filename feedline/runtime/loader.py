"""`Loader`: a collator's batches, epoch after epoch, prefetched through metered queues."""

import functools
import math
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator

import loky
import numpy as np

from feedline.batch import Batch, Collator, DeviceStage, EnterStage, Tensors, common_specs
from feedline.config.pipeline import PipelineSettings
from feedline.config.splits import TRAIN
from feedline.errors import ConfigError
from feedline.metrics.meters import Meters
from feedline.metrics.recorder import Origin, stop_recording
from feedline.metrics.stats import CACHE_QUEUE, DEVICE_QUEUE, HOST_QUEUE, TRANSFER_STAGE
from feedline.runtime.backend import Backend
from feedline.runtime.buffers import BufferPool, new_memory
from feedline.runtime.fetch_ahead import SHARDS_AHEAD, FetchAhead
from feedline.runtime.position import Loop, Position
from feedline.runtime.prefetch import ClosedError, Prefetcher
from feedline.runtime.ranks import RankLookup
from feedline.runtime.read_ahead import ReadAhead

# Beyond the queues: the batch in use, the one before it, and a few that a framework frees late.
_BUFFERS_IN_USE = 4
_IDS_SHOWN = 3

live_loaders: "weakref.WeakSet[Loader]" = weakref.WeakSet()
"""So that a diagnosis finds a pipeline however it is wrapped."""


class Loader:
    """Steps count on through all epochs. Only the train split is `resumable`; others start each loop anew.

    Each backend that it is asked for gets a host queue and a device queue, and all but the latest backend's are idle.
    No thread refers to the loader, so dropping it stops them.
    """

    def __init__(
        self, collator: Collator, settings: PipelineSettings, split: str, ranks: RankLookup | None = None
    ) -> None:
        plan = collator.plan
        self.collator = collator
        self.settings = settings
        self.rank = plan.rank
        self._ranks = ranks
        self.resumable = split == TRAIN
        self.steps: int | None = plan.steps
        """In a whole loop, if that is fixed."""
        self.specs = [own | common_specs(bucket.rows) for own, bucket in zip(collator.specs, plan.buckets, strict=True)]
        # Copying on every core gains little, and makes the consumer queue for one.
        cores = max(loky.cpu_count() - 1, 1) if collator.only_copies else loky.cpu_count()
        self.threads = settings.threads or min(settings.prefetch, cores)

        self.progress = Position()
        """Only a resumable loader's moves."""
        self.reached = 0
        """The step after the one last taken."""
        self.failure: Exception | None = None
        """The last error that a framework could only pass on as text."""

        self.meters = Meters({HOST_QUEUE: settings.prefetch})
        self.origin = Origin(split, plan.rank, collator.describe()["padding"], functools.partial(_examples, collator))
        self._ahead = self._make_read_ahead()
        self._queues: dict[Hashable, list[Prefetcher]] = {}
        """For each backend's destination, with the consumer's queue first."""
        self._pools: list[BufferPool] = []
        self._latest: tuple[list[Prefetcher], bool] = ([], False)
        self.closed = False
        self._taking = threading.Lock()
        self._stop = weakref.finalize(self, _stop, self._queues, self._ahead)
        live_loaders.add(self)
        self.queues_for(None)

    @property
    def loop_length(self) -> int:
        return self.steps or len(self.next_loop())

    @property
    def position(self) -> int:
        """The step to save. While a tf.data iterator is in use, this is ahead of the start of `next_loop`."""
        return self.progress.step

    @property
    def position_lags(self) -> bool:
        """A framework has read batches, and `position` may not be the number that it has passed on."""
        return self.progress.lags

    def loop(self, backend: Backend | None = None) -> Iterator[Tensors]:
        """One loop, for a consumer that uses each batch as it takes it. Threads share a resumable loader's epoch."""
        self.progress.warn_of_skipped()
        steps = self.next_loop()
        try:
            if not self.resumable:
                yield from (self._take(step, backend) for step in steps)
                return
            while (batch := self._take_next(steps, backend)) is not None:
                yield batch
        finally:
            self.meters.pause()

    def next_loop(self) -> range:
        """The steps of a loop that starts now."""
        try:
            if self._ranks:  # A pipeline replaces its loader, but a framework's dataset has the old shapes built in.
                self._ranks.refuse_if_outdated("this dataset or iterator")
        except ConfigError as error:
            self.failure = error
            raise
        steps = self.loop_length
        # Without a position, the next whole epoch is the one that the threads have already begun.
        start = self.progress.start if self.resumable else -(-self.reached // steps) * steps
        return range(start, (start // steps + 1) * steps)

    def take_ahead(self, step: int, loop: Loop, backend: Backend | None = None, hidden: bool = False) -> Tensors:
        """A batch for a framework that may be ahead of the trainer; if `hidden`, in a device queue of its own."""
        batch = self._take(step, backend, hidden)
        if self.resumable:
            self.progress.read(loop, step)
        if step + 1 == loop.steps.stop:
            self.meters.pause()
        return batch

    def mark(self) -> Callable[[], None]:
        """A function that undoes the taking of batches from now on."""
        start = self.progress.start
        return functools.partial(self.seek, start, lags=self.position_lags or self.position != start)

    def seek(self, position: int, *, lags: bool = False) -> None:
        self.progress.seek(position, lags=lags)

    def queues_for(self, backend: Backend | None) -> list[Prefetcher]:
        """Without a backend there is only a host queue. Threads start when the first batch is asked for."""
        destination = backend.destination if backend else None
        if destination not in self._queues:
            if self.closed:
                raise ClosedError
            self._queues.setdefault(destination, self._make_queues(backend))
        return self._queues[destination]

    def close(self) -> None:
        self.closed = True
        self.meters.pause()
        self._stop()
        for queues in list(self._queues.values()):
            for queue in queues:
                queue.join()
        for pool in self._pools:
            pool.release()
        stop_recording(self.meters)

    def _make_read_ahead(self) -> ReadAhead | FetchAhead:
        if self.collator.store.any_remote:
            return FetchAhead(self.collator, self.meters, self.settings, repeats=self.resumable)
        return ReadAhead()

    def _make_queues(self, backend: Backend | None) -> list[Prefetcher]:
        settings = self.settings
        collator = self.collator
        if backend and backend.runs_device_stage:
            collator = collator.for_device(spectrograms=backend.computes_spectrograms)
        sizes = (
            max(math.prod(specs[key].shape) * specs[key].dtype.itemsize for specs in collator.specs)
            for key in collator.specs[0]
        )
        most_free = settings.prefetch + (settings.device_prefetch if backend else 0) + _BUFFERS_IN_USE
        pool = BufferPool(sizes, most_free, backend.new_memory if backend else new_memory)
        self._pools.append(pool)
        # Compiling here, not on the threads, keeps it out of the meters and within reach of Ctrl-C.
        collator.compile(pool.allocate)
        make = functools.partial(_make_batch, collator, self._ahead, pool)
        queue = functools.partial(
            Prefetcher,
            meters=self.meters,
            stall_seconds=settings.stall_seconds,
            describe=functools.partial(_describe_batch, self.origin),
        )
        host = queue(make, HOST_QUEUE, settings.prefetch, self.threads, last=backend is None)
        if backend is None:
            return [host]
        transfer = functools.partial(_transfer, host, backend, collator.device_stage)
        return [queue(transfer, DEVICE_QUEUE, settings.device_prefetch, 1, last=True, upstream=host), host]

    def _take_next(self, steps: range, backend: Backend | None) -> Tensors | None:
        with self._taking:
            step = self.progress.start
            if step // self.loop_length != steps.start // self.loop_length:
                return None
            self.progress.enter(None)
            batch = self._take(step, backend)
            self.progress.seek(step + 1)
            return batch

    def _take(self, step: int, backend: Backend | None, hidden: bool = False) -> Tensors:
        queues = self.queues_for(backend)
        if (queues, hidden) != self._latest:
            self._switch_to(queues, hidden)
        batch = queues[0].take(step)
        if backend:
            batch = backend.receive(batch)
        self.reached = step + 1
        return batch

    def _switch_to(self, queues: list[Prefetcher], hidden: bool) -> None:
        for queue in self._latest[0]:
            if queue not in queues:
                queue.rest()
        self._latest = (queues, hidden)
        cache = {CACHE_QUEUE: SHARDS_AHEAD} if isinstance(self._ahead, FetchAhead) else {}
        host = {HOST_QUEUE: self.settings.prefetch}
        device = {DEVICE_QUEUE: self.settings.device_prefetch}
        self.meters.set_queues(cache | host | (device if len(queues) > 1 else {}), device if hidden else {})


def _make_batch(
    collator: Collator, ahead: ReadAhead | FetchAhead, pool: BufferPool, step: int, enter: EnterStage
) -> Batch:
    enter(collator.first_stage)
    indices = collator.plan.indices(step)
    batch = ahead.collate(collator, step, indices, pool.allocate, enter)
    longest = collator.longest(collator.plan.indices(step, of_all_ranks=True)) if collator.trimmed else {}
    for key, lengths in collator.trimmed.items():
        width = max(longest[lengths], int(batch[lengths].max()), 1)  # A transform may have lengthened a row.
        batch[key] = np.ascontiguousarray(batch[key][:, :width])
    if "index" not in batch:
        batch["index"] = collator.dataset_rows(indices.items)
    batch.setdefault("weight", (indices.items >= 0).astype(np.float32))
    batch["global_weight"] = np.array(indices.global_count, np.float32)
    if (rows := collator.plan.rows_at(indices)) < len(indices.items):
        return {key: array[:rows] if array.shape[:1] == indices.items.shape else array for key, array in batch.items()}
    return batch


def _transfer(host: Prefetcher, backend: Backend, stage: DeviceStage | None, step: int, enter: EnterStage) -> Tensors:
    batch = host.take(step)
    enter(TRANSFER_STAGE)
    return backend.transfer(batch, stage)


def _examples(collator: Collator, step: int) -> list[dict[str, str]]:
    index = collator.store.index
    rows = collator.dataset_rows(collator.plan.indices(step).items).tolist()
    return [{key: index.value(key, row) for key in ("id", "text") if key in index} for row in rows if row >= 0]


def _describe_batch(origin: Origin, step: int) -> str:
    examples = origin.examples_at(step) if origin.examples_at else []
    ids = [repr(example["id"]) for example in examples[:_IDS_SHOWN]]
    return f"the batch of {', '.join(ids)}{' and more' if len(examples) > _IDS_SHOWN else ''}" if ids else "a batch"


def _stop(queues_by_destination: dict[Hashable, list[Prefetcher]], ahead: ReadAhead | FetchAhead) -> None:
    ahead.stop()
    for queues in list(queues_by_destination.values()):
        for queue in queues:
            queue.stop()


def _renew_locks() -> None:
    """A forked child inherits a lock, but not the thread that holds it."""
    for loader in live_loaders:
        loader._taking = threading.Lock()
        loader.progress.after_fork()


os.register_at_fork(after_in_child=_renew_locks)
