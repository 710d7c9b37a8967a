"""cpprb, which stores the frames themselves."""

from collections.abc import Iterator
from typing import Any

import cpprb
import numpy as np

from comparisons.definitions import Variants
from comparisons.inputs import CROP, FRAMES, TRANSITIONS, Inputs
from comparisons.references import REPLAY_CAPACITY


def frames(inputs: Inputs) -> Variants:
    """In its fastest form: a transition's frames lie side by side, and none is shared with the next."""

    def start() -> Iterator[Any]:
        values = np.random.default_rng(0).integers(0, 256, (FRAMES, *[CROP] * 3), np.uint8)
        columns = {"frames": {"shape": values.shape, "dtype": np.uint8}, "action": {}, "reward": {}, "discount": {}}
        buffer = cpprb.ReplayBuffer(REPLAY_CAPACITY, columns)
        for _ in range(REPLAY_CAPACITY):
            buffer.add(frames=values, action=0, reward=0, discount=0.9)
        return iter(lambda: buffer.sample(TRANSITIONS), None)

    return {"frames side by side": start}
