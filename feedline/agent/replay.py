"""The replay that a training script fills and loops over."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from feedline.agent.crops import Cropper
from feedline.agent.loader import ReplayLoader
from feedline.agent.memory import Memory
from feedline.agent.ring import TRANSITION
from feedline.agent.saving import load_replay, save_replay
from feedline.backends.source import BatchSource
from feedline.batch import Batch
from feedline.config.schema import Config
from feedline.errors import ConfigError
from feedline.plan.plan import Rank
from feedline.volume.stored import StoredVolumes


class Replay(BatchSource):
    """Stores where agents were, and cuts their frames when a batch is made. Get one from `DatasetBuilder.replay`."""

    _loader: ReplayLoader

    def __init__(self, volumes: StoredVolumes, config: Config, rank: Rank) -> None:
        settings = config.replay
        environment = config.environment
        seed = config.pipeline.seed
        self._memory = Memory(settings, environment, seed, rank)
        cropper = Cropper(volumes, environment)
        super().__init__(ReplayLoader(volumes.store, self._memory, cropper, config.pipeline, rank))
        # Coordinates mean something only on the same grids; the crop size may change.
        micrometres = np.rint(volumes.to_mm * 1000).astype(np.int64)
        grids = hashlib.sha256(volumes.shapes[:, :3].tobytes() + micrometres.tobytes())
        self._identity = {
            "dataset": volumes.store.manifest.fingerprint,
            "the volumes' geometry": grids.hexdigest()[:16],
            "environment.agents": environment.agents,
            "environment.history": environment.history,
            "environment.landmark": environment.landmark,
            "replay.capacity": settings.capacity,
            "replay.n_step": settings.n_step,
            "replay.prioritized.alpha": settings.prioritized.alpha if settings.prioritized else None,
        }
        self._sampling = {"seed": seed, "batch_size": settings.batch_size, "gamma": settings.gamma, "rank": list(rank)}

    def __len__(self) -> int:
        """Transitions that can be drawn."""
        return len(self._memory.ring.ready)

    def __iter__(self) -> Iterator[Batch]:
        """The batches that are due. Looping after each `add` holds the ratio of steps to updates."""
        return self._loader.loop()

    @property
    def due(self) -> int:
        """Batches owed: one at `warmup` transitions and one for each `steps_per_update` more, less those taken."""
        return self._loader.due

    @property
    def nbytes(self) -> int:
        """The memory that the transitions and their priorities take when the replay is full."""
        return self._memory.ring.records.nbytes + (self._memory.tree.nodes.nbytes if self._memory.tree else 0)

    def add(self, info: Mapping[str, Any], *, reward: ArrayLike | None = None) -> None:
        """Store a step, given the `info` that the environment's `step` returned. `reward` replaces its rewards."""
        step = info.get("transition") if isinstance(info, Mapping) else None
        agents = self._memory.ring.agents
        if not isinstance(step, np.ndarray) or step.dtype != TRANSITION or step.shape != (agents,):
            raise ConfigError(f"replay.add takes the info from step() of this config's environment, of {agents} agents")
        if reward is not None:
            step = step.copy()
            step["reward"] = _finite(reward, agents, "replay.add: reward")
        with self._loader.lock:
            self._memory.add(step)

    def sample(self) -> Batch:
        """One batch, due or not. It counts as an update."""
        return self._loader.take()

    def update_priorities(self, transitions: ArrayLike, errors: ArrayLike) -> None:
        """Give a batch's `transition` and each row's TD error. A uniform replay takes no notice."""
        numbers = np.asarray(transitions, np.int64).reshape(-1)
        with self._loader.lock:
            self._memory.set_priorities(numbers, _finite(errors, len(numbers), "replay.update_priorities: errors"))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, whole or not at all."""
        with self._loader.lock:
            save_replay(self._loader, self._identity, self._sampling, Path(path))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replace the content with that of a saved replay, whose batches then go on exactly."""
        with self._loader.lock:
            load_replay(self._loader, self._identity, self._sampling, Path(path))


def _finite(values: ArrayLike, count: int, name: str) -> Any:
    numbers = np.asarray(values, np.float64).reshape(-1)
    if len(numbers) != count or not np.isfinite(numbers).all():
        raise ConfigError(f"{name} must be {count} finite numbers; check its shape, and that training has not diverged")
    return numbers
