"""Prefetched, metered batches, as the backends see them."""

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator

from feedline.batch import ArraySpec, GraphSource, Work
from feedline.errors import ConfigError
from feedline.metrics.meters import Meters
from feedline.metrics.recorder import Origin, Recorder
from feedline.metrics.stats import DEVICE_QUEUE, HOST_QUEUE
from feedline.runtime.backend import Carrier, Tensors
from feedline.runtime.lane import Depths, Lane, Supply
from feedline.runtime.prefetch import ClosedError

live_loaders: "weakref.WeakSet[Loader]" = weakref.WeakSet()
"""So that a diagnosis finds a pipeline however it is wrapped."""


class Loader(ABC):
    """Has a lane for each destination that it has been asked for. All but the latest rest."""

    steps: int | None = None
    """In a whole loop, if that is fixed."""
    position = 0
    """The step that the next loop of a resumable stream starts at."""

    def __init__(self, specs: list[dict[str, ArraySpec]], depths: Depths, origin: Origin) -> None:
        self.specs = specs
        self.depths = depths
        self.origin = origin
        self.rank = origin.rank
        self.failure: Exception | None = None
        """The last error that a backend could only pass on as text."""
        self.reached = 0
        """The step after the one last taken."""
        self.meters = Meters({HOST_QUEUE: depths.host})
        self.earlier_queues: dict[str, int] = {}
        """The capacities of those that come before every lane."""
        self._lanes: dict[Hashable, Lane] = {}
        self._current: tuple[Lane | None, bool] = (None, False)
        self._closed = False
        self._recorder: Recorder | None = None
        weakref.finalize(self, _stop, self._lanes)
        live_loaders.add(self)

    @abstractmethod
    def supply(self, work: Work) -> Supply:
        """How to make batches for a carrier that takes over so much of the work."""

    @abstractmethod
    def loop(self, carrier: Carrier | None = None) -> Iterator[Tensors]:
        """One loop, for a consumer that uses each batch as it takes it."""

    @abstractmethod
    def next_loop(self) -> range:
        """The steps of a loop that starts now."""

    @abstractmethod
    def hand_over(self, step: int, loop_start: int, carrier: Carrier | None = None, hidden: bool = False) -> Tensors:
        """A batch for a framework that may be reading ahead of the trainer, if `hidden` into a queue on a device."""

    @abstractmethod
    def mark(self) -> Callable[[], None]:
        """A function that undoes the taking of batches from now on."""

    @property
    def loop_length(self) -> int:
        return self.steps or len(self.next_loop())

    def graph_source(self) -> GraphSource:
        raise ConfigError("a replay changes as it is filled, so it cannot run in a graph. Leave in_graph out.")

    def lane(self, carrier: Carrier | None) -> Lane:
        destination = carrier.destination if carrier else None
        if destination not in self._lanes:
            if self._closed:
                raise ClosedError
            supply = self.supply(carrier.work if carrier else Work.NONE)
            self._lanes.setdefault(destination, Lane(supply, carrier, self.depths, self.meters))
        return self._lanes[destination]

    def record(self, folder: str | os.PathLike[str], name: str | None) -> None:
        self._recorder = Recorder(self, self.meters, self.origin, folder, name)

    def close(self) -> None:
        self._closed = True
        self.meters.pause()
        for lane in list(self._lanes.values()):
            lane.close()
        if self._recorder:
            self._recorder.close()

    def _take(self, step: int, carrier: Carrier | None, hidden: bool = False) -> Tensors:
        lane = self.lane(carrier)
        if (lane, hidden) != self._current:
            previous = self._current[0]
            self._current = (lane, hidden)
            if previous and previous is not lane:
                previous.rest()
            self.meters.set_queues(
                self.earlier_queues | lane.capacities, {DEVICE_QUEUE: self.depths.device} if hidden else {}
            )
        batch = lane.take(step)
        self.reached = step + 1
        return batch


def _stop(lanes: dict[Hashable, Lane]) -> None:
    for lane in list(lanes.values()):
        lane.stop()
