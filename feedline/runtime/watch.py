"""Meters around any loader, such as a torch DataLoader."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Generic, Self, TypeVar

from feedline.batch import EnterStage
from feedline.errors import ConfigError
from feedline.metrics.meters import Meters
from feedline.metrics.recorder import Origin, Recorder, stop_recording
from feedline.metrics.stats import HOST_QUEUE, LOADER_STAGE, Stats
from feedline.runtime.prefetch import Prefetcher
from feedline.runtime.ranks import resolve_rank

Item = TypeVar("Item")


def watch(loader: Iterable[Item], *, prefetch: int = 0) -> "Watched[Item]":
    """Measure how long a training loop waits for any loader.

    Args:
        loader: Anything to loop over, such as a `DataLoader`, a `tf.data.Dataset` or a generator.
        prefetch: How many batches to load ahead on a thread, up to 1024. With 0 the loop itself calls the loader.

    Returns:
        A `Watched`. Loop over it instead of the loader, and read its `stats()`.

    Raises:
        ConfigError: `loader` cannot be looped over, or `prefetch` is out of range.

    Example:
        >>> batches = feedline.watch(loader)
        >>> for batch in batches:
        ...     model.train_on_batch(*batch)
        >>> print(batches.stats())
    """
    return Watched(loader, prefetch)


class Watched(Generic[Item]):
    """A loader with meters, as `feedline.watch` returns it. It gives the loader's items unchanged.

    Example:
        >>> with feedline.watch(loader, prefetch=4).record("runs/first") as batches:
        ...     for batch in batches:
        ...         model.train_on_batch(*batch)
    """

    def __init__(self, loader: Iterable[Item], prefetch: int) -> None:
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise ConfigError(f"watch takes something to loop over, not {type(loader).__name__}; call it if need be")
        if not isinstance(prefetch, int) or not 0 <= prefetch <= 1024:
            raise ConfigError(f"watch: prefetch is {prefetch!r}; give a number of batches up to 1024, or 0")
        self._loader = loader
        self._prefetch = prefetch
        self._meters = Meters({HOST_QUEUE: prefetch or 1})
        if not prefetch:
            self._meters.set_queues({}, hidden={HOST_QUEUE: 1})
        self._timer = self._meters.stage_timer()

    def __len__(self) -> int:
        """The loader's length.

        Raises:
            TypeError: The loader has none.
        """
        if not isinstance(self._loader, Sized):
            raise TypeError(f"the watched {type(self._loader).__name__} has no len()")
        return len(self._loader)

    def __bool__(self) -> bool:
        """Always true, also for a loader that is empty or has no length."""
        return True

    def __iter__(self) -> Iterator[Item]:
        """Loop once over the loader."""
        # `chain` starts the loader only at the first `next`, which counts as waiting, and never closes a generator.
        items = itertools.chain(self._loader)
        try:
            yield from self._prefetched(items) if self._prefetch else self._direct(items)
        finally:
            self._meters.pause()

    def stats(self) -> Stats:
        """Read the meters.

        Returns:
            The reading so far. A loader's own queue cannot be seen, so without `prefetch` its depth is an estimate.
        """
        return self._meters.read()

    def record(self, folder: str | os.PathLike[str], *, name: str | None = None) -> Self:
        """Write the meters to a folder while the loop runs, for `feedline report`, Perfetto and Prometheus.

        Args:
            folder: The run's folder, which is created if need be.
            name: The stem of the files, instead of `loader`.

        Returns:
            This object.

        Raises:
            ConfigError: `name` is not a plain file name, or this is being recorded already.
            SetupError: The folder cannot be written.
        """
        Recorder(self, self._meters, Origin("loader", resolve_rank(None, None)), folder, name)
        return self

    def close(self) -> None:
        """End the recording now. The loader is left as it is."""
        stop_recording(self._meters)

    def __enter__(self) -> Self:
        """Return this object, and call `close` when the block ends."""
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _direct(self, items: Iterator[Item]) -> Iterator[Item]:
        while True:
            self._meters.requested()
            self._meters.set_waiting(True)
            self._timer.enter(LOADER_STAGE)
            try:
                item = next(items)
            except StopIteration:
                return
            finally:
                self._timer.enter(None)
                self._meters.set_waiting(False)
            self._timer.finish()
            self._meters.delivered(self._timer.batches - 1)
            yield item

    def _prefetched(self, items: Iterator[Item]) -> Iterator[Item]:
        def make(step: int, enter: EnterStage) -> dict[str, Any]:
            enter(LOADER_STAGE)
            return {"item": next(items)}

        queue = Prefetcher(make, HOST_QUEUE, self._prefetch, 1, self._meters, last=True)
        try:
            for step in itertools.count():
                yield queue.take(step)["item"]
        except StopIteration:  # `take` raises what `make` raised.
            return
        finally:
            queue.stop()
            queue.join()  # So that the loader is not in use when its owner goes on.
