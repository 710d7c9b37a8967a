"""The replay's stream. The trainer's thread draws coordinates a few batches ahead, and other threads cut the crops."""

import functools
import math
import threading
from collections.abc import Callable, Iterator

import numpy as np

from feedline.agent.crops import Cropper
from feedline.agent.memory import Memory
from feedline.batch import Allocate, ArraySpec, Batch, EnterStage, Work, common_specs
from feedline.errors import ConfigError
from feedline.metrics.recorder import Origin
from feedline.plan.plan import Rank
from feedline.runtime.backend import Carrier, Tensors
from feedline.runtime.lane import Depths, Supply
from feedline.runtime.loader import Loader


class ReplayLoader(Loader):
    def __init__(self, memory: Memory, cropper: Cropper, depths: Depths, rank: Rank) -> None:
        # As far ahead without a device queue as with one, so that every backend gets the same batches.
        self.memory = memory
        self._ahead = depths.host + depths.device
        self.lock = threading.RLock()
        """tf.data takes batches on a thread of its own."""
        self.updates = 0
        self._ticket = 0  # The queue's own count, which a restored replay does not turn back.
        self._drawn: dict[int, Batch] = {}
        kinds = {"action": np.int32, "reward": np.float32, "discount": np.float32, "transition": np.int64}
        specs = {
            "frames": cropper.spec(memory.rows, memory.ring.frames),
            **{key: ArraySpec((memory.rows,), np.dtype(kind)) for key, kind in kinds.items()},
            **common_specs(memory.rows),
        }
        self._supply = Supply(functools.partial(_cut_frames, cropper, self._drawn, specs["frames"]), [specs])
        super().__init__([specs], depths, Origin("replay", rank))

    def supply(self, work: Work) -> Supply:
        return self._supply  # Frames stay uint8; the model widens them.

    @property
    def due(self) -> int:
        settings = self.memory.settings
        beyond_warmup = self.memory.ring.ready.stop - settings.warmup
        return max(math.floor(beyond_warmup / settings.steps_per_update + 1e-9) + 1 - self.updates, 0)

    @property
    def drawn(self) -> list[Batch]:
        """The coordinates of the next batches."""
        return list(self._drawn.values())

    def restart(self, updates: int, drawn: list[Batch]) -> None:
        with self.lock:
            self.updates = updates
            self._ticket += self._ahead + 1  # Past all that the threads have begun.
            self._drawn.clear()
            self._drawn.update(enumerate(drawn, self._ticket))

    def take(self, carrier: Carrier | None = None, hidden: bool = False) -> Tensors:
        with self.lock:
            if not self.memory.ring.ready:
                raise ConfigError("the replay holds no whole transition yet; step the environment and add() first")
            # The threads start on the furthest of these as soon as this one is taken.
            for ahead in range(len(self._drawn), self._ahead + 1):
                self._drawn[self._ticket + ahead] = self.memory.draw(self.updates + ahead)
            batch = self._take(self._ticket, carrier, hidden)
            del self._drawn[self._ticket]
            self._ticket = self._ticket + 1
            self.updates = self.updates + 1
            return batch

    def loop(self, carrier: Carrier | None = None) -> Iterator[Tensors]:
        try:
            while self.due:
                yield self.take(carrier)
        finally:
            self.meters.pause()

    def mark(self) -> Callable[[], None]:
        return functools.partial(self.restart, self.updates, self.drawn)

    def next_loop(self) -> range:
        return range(self.updates, self.updates + self.due)

    def hand_over(self, step: int, loop_start: int, carrier: Carrier | None = None, hidden: bool = False) -> Tensors:
        batch = self.take(carrier, hidden)
        if not self.due:
            self.meters.pause()
        return batch


def _cut_frames(
    cropper: Cropper, drawn: dict[int, Batch], spec: ArraySpec, ticket: int, allocate: Allocate, enter: EnterStage
) -> Batch:
    enter("crop")
    batch = dict(drawn[ticket])
    return {"frames": cropper.cut(batch.pop("views"), allocate(spec)), **batch}
