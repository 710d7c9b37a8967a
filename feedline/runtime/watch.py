"""The meters around someone else's loader."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Generic, Self, TypeVar

from feedline.batch import EnterStage
from feedline.errors import ConfigError
from feedline.metrics.meters import Meters
from feedline.metrics.recorder import Origin, Recorder
from feedline.metrics.stats import HOST_QUEUE, LOADER_STAGE, Stats
from feedline.runtime.prefetch import Prefetcher
from feedline.runtime.ranks import resolve_rank

Item = TypeVar("Item")

_END: Any = object()


def watch(loader: Iterable[Item], *, prefetch: int = 0) -> "Watched[Item]":
    """Loop over the result instead of the loader, and read its `stats()`. `prefetch` runs the loader on a thread."""
    return Watched(loader, prefetch)


class Watched(Generic[Item]):
    def __init__(self, loader: Iterable[Item], prefetch: int) -> None:
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise ConfigError(f"watch takes something to loop over, not {type(loader).__name__}; call it if need be")
        if not isinstance(prefetch, int) or not 0 <= prefetch <= 1024:
            raise ConfigError(f"watch: prefetch is {prefetch!r}; give a number of batches up to 1024, or 0")
        self._loader = loader
        self._prefetch = prefetch
        self._meters = Meters({HOST_QUEUE: prefetch or 1})
        self._recorder: Recorder | None = None
        if not prefetch:
            self._meters.set_queues({}, hidden={HOST_QUEUE: 1})
        self._timer = self._meters.stage_timer()

    def __len__(self) -> int:
        if not isinstance(self._loader, Sized):
            raise TypeError(f"the watched {type(self._loader).__name__} has no len()")
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Item]:
        try:
            yield from self._ahead() if self._prefetch else self._in_step()
        finally:
            self._meters.pause()

    def stats(self) -> Stats:
        """As a pipeline's. The loader's own queue is hidden, so without `prefetch` its depth is an estimate."""
        return self._meters.read()

    def record(self, folder: str | os.PathLike[str], *, name: str | None = None) -> Self:
        """As a pipeline's."""
        self._recorder = Recorder(self, self._meters, Origin("loader", resolve_rank(None, None)), folder, name)
        return self

    def close(self) -> None:
        """End the recording now. The loader is left as it is."""
        if self._recorder:
            self._recorder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _in_step(self) -> Iterator[Item]:
        meters = self._meters
        items = _lazily(self._loader)
        while True:
            meters.requested()
            meters.set_waiting(True)
            self._timer.enter(LOADER_STAGE)
            try:
                item = next(items, _END)
            finally:
                self._timer.enter(None)
                meters.set_waiting(False)
            if item is _END:
                return
            self._timer.finish()
            meters.delivered(self._timer.batches - 1)
            yield item

    def _ahead(self) -> Iterator[Item]:
        items = _lazily(self._loader)

        def make(step: int, enter: EnterStage) -> dict[str, Any]:
            enter(LOADER_STAGE)
            if (item := next(items, _END)) is _END:
                raise _Ended
            return {"item": item}

        queue = Prefetcher(make, HOST_QUEUE, self._prefetch, 1, self._meters, last=True)
        try:
            for step in itertools.count():
                yield queue.take(step)["item"]
        except _Ended:
            return
        finally:
            queue.stop()
            queue.join()  # So that the loader is not in use when its owner goes on.


class _Ended(Exception):
    pass


def _lazily(loader: Iterable[Item]) -> Iterator[Item]:
    """Starting a loop counts as waiting. Unlike `yield from`, this does not close the caller's generator."""
    return itertools.chain(loader)
