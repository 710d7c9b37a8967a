"""Transitions as coordinates, in a ring with a row a step and a column an agent."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.agent.crops import Views
from feedline.batch import Batch
from feedline.errors import ConfigError

TRANSITION = np.dtype(
    [
        ("row", "<i4"),
        ("position", "<i2", 3),
        ("stride", "u1"),
        ("next_position", "<i2", 3),
        ("next_stride", "u1"),
        ("action", "u1"),
        ("reward", "<f4"),
        ("terminated", "?"),
        ("ended", "?"),
        ("age", "u1"),  # Earlier steps of the episode, up to 255.
    ]
)


class Ring:
    """Transition `step * agents + agent` keeps that number after the ring wraps around.

    It can be drawn once its n steps are in. Extra rows keep the history of the oldest one that can.
    """

    def __init__(self, capacity: int, agents: int, history: int, n_step: int) -> None:
        self.agents = agents
        self._history = history
        self._n_step = n_step
        self._kept_steps = -(-capacity // agents)
        self.capacity = self._kept_steps * agents
        self.frames = history + (1 if n_step == 1 else history)
        self.records = np.zeros((self._kept_steps + history - 1 + n_step - 1, agents), TRANSITION)
        self.steps = 0

    @property
    def ready(self) -> range:
        """The numbers of the transitions that can be drawn."""
        stop = max(self.steps - (self._n_step - 1), 0)
        return range(max(stop - self._kept_steps, 0) * self.agents, stop * self.agents)

    def add(self, step: NDArray[Any]) -> None:
        last = self.records[(self.steps - 1) % len(self.records)]
        follows = (last["row"] == step["row"]) & (last["next_position"] == step["position"]).all(axis=1)
        follows &= ~last["ended"] & (np.minimum(last["age"], 254) + 1 == step["age"]) & (self.steps > 0)
        if not (follows | (step["age"] == 0)).all():
            raise ConfigError(
                "replay.add: this step does not follow the last one. Add every step of one environment once, in order, "
                "starting from a reset()."
            )
        last["ended"] |= step["age"] == 0  # A reset() has cut these episodes short.
        self.records[self.steps % len(self.records)] = step
        self.steps += 1

    def experience(self, numbers: NDArray[np.int64], gamma: float) -> Batch:
        """The transitions of these numbers. `views` is [transitions, history + next frames, 5]."""
        steps, agents = np.divmod(numbers, self.agents)
        ahead = self._at(steps[:, None] + np.arange(self._n_step), agents)
        within = np.cumsum(ahead["ended"], axis=1) - ahead["ended"] == 0
        taken = within.sum(axis=1)
        last = ahead[np.arange(len(numbers)), taken - 1]

        frames = [self._views(steps, agents, self._history)]
        if self._n_step > 1:
            frames.append(self._views(steps + taken - 1, agents, self._history - 1))
        frames.append(np.column_stack([last["row"], last["next_position"], last["next_stride"]])[:, None])
        return {
            "views": np.concatenate(frames, axis=1, dtype=np.int64),
            "action": ahead[:, 0]["action"].astype(np.int32),
            "reward": (ahead["reward"] * within * gamma ** np.arange(self._n_step)).sum(axis=1).astype(np.float32),
            "discount": (gamma**taken * ~last["terminated"]).astype(np.float32),
        }

    def _at(self, steps: NDArray[np.int64], agents: NDArray[np.int64]) -> NDArray[Any]:
        return np.asarray(self.records.reshape(-1).take(steps % len(self.records) * self.agents + agents[:, None]))

    def _views(self, steps: NDArray[np.int64], agents: NDArray[np.int64], count: int) -> Views:
        """The `count` frames up to the one that each of these steps began with."""
        back = np.arange(count - 1, -1, -1)
        records = self._at(steps[:, None] - back, agents)
        views = np.empty((len(steps), count, 5), np.int64)
        views[..., 0] = np.where(back <= records["age"][:, -1:], records["row"], -1)
        views[..., 1:4] = records["position"]
        views[..., 4] = np.maximum(records["stride"], 1)
        return views
