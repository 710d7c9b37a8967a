"""What a replay holds, and which of it goes into each batch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.agent.priorities import SumTree
from feedline.agent.ring import Ring
from feedline.batch import Batch
from feedline.config.agent import EnvironmentSettings, ReplaySettings
from feedline.errors import ConfigError
from feedline.plan.order import REPLAY, uniforms
from feedline.plan.plan import Rank

# Keeps a transition with no error within reach.
_LEAST_PRIORITY = 1e-6


class Memory:
    def __init__(self, settings: ReplaySettings, environment: EnvironmentSettings, seed: int, rank: Rank) -> None:
        self.settings = settings
        self._seed = seed
        self.ring = Ring(settings.capacity, environment.agents, environment.history, settings.n_step)
        self.tree = SumTree(self.ring.capacity) if settings.prioritized else None
        self.top_weight = 1.0
        """The highest so far, which new transitions get."""
        if settings.batch_size < rank.world_size:
            raise ConfigError(
                f"a batch of {settings.batch_size} cannot be shared among {rank.world_size} ranks. "
                f"Raise `replay.batch_size` to at least {rank.world_size}."
            )
        self.rows = -(-settings.batch_size // rank.world_size)
        self._places = np.arange(rank.number, settings.batch_size, rank.world_size)

    def add(self, step: NDArray[Any]) -> None:
        before = self.ring.ready.stop
        self.ring.add(step)
        if self.tree:
            slots = np.arange(before, self.ring.ready.stop) % self.ring.capacity
            self.tree.set(slots, np.full(len(slots), self.top_weight))

    def set_priorities(self, numbers: NDArray[np.int64], errors: NDArray[np.float64]) -> None:
        ready = self.ring.ready
        kept = (numbers >= ready.start) & (numbers < ready.stop)  # Others are fillers, or have been overwritten.
        if self.tree and self.settings.prioritized and kept.any():
            weights = (np.abs(errors[kept]) + _LEAST_PRIORITY) ** self.settings.prioritized.alpha
            self.tree.set(numbers[kept] % self.ring.capacity, weights)
            self.top_weight = max(self.top_weight, float(weights.max()))

    def draw(self, update: int) -> Batch:
        """A batch with `views` in the place of its frames."""
        ready = self.ring.ready
        real = len(self._places)
        fractions = uniforms((self._seed, 0, REPLAY, update), self._places, 1)[:, 0]
        numbers = ready.start + (fractions * len(ready)).astype(np.int64)
        weights = np.ones(real)
        if self.tree and self.settings.prioritized:
            slots = self.tree.find((np.arange(real) + fractions) / real)
            numbers = ready.start + (slots - ready.start) % self.ring.capacity
            drawn = self.tree.weights(slots)
            weights = (drawn.min() / drawn) ** self.settings.prioritized.beta
        batch = self.ring.experience(numbers, self.settings.gamma)
        batch |= {"transition": numbers, "index": batch["views"][:, -1, 0].copy(), "weight": weights.astype(np.float32)}
        if real < self.rows:
            batch = {key: np.concatenate([values, np.zeros_like(values[:1])]) for key, values in batch.items()}
            batch["transition"][-1] = -1
            batch["index"][-1] = -1
            batch["views"][-1] = (-1, 0, 0, 0, 1)
        return batch
