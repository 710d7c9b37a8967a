"""Trains a `DQN` on a builder's environment and replay, and measures where its agents end up."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from keras import ops
from numpy.typing import NDArray

from feedline.models.dqn import DQN

if TYPE_CHECKING:
    from feedline.agent.environment import LandmarkEnvironment
    from feedline.agent.replay import Replay


class Progress(NamedTuple):
    """What `train_dqn` reports.

    Attributes:
        updates: The model's training steps so far.
        epsilon: The current probability of a random move.
        loss: The mean loss since the last report.
        episodes: How many episodes have ended since the last report.
        final_mm: The median distance from the landmark at which they ended, or NaN if none did.

    Example:
        >>> for progress in feedline.models.train_dqn(model, environment, replay):
        ...     print(progress.updates, progress.final_mm)
    """

    updates: int
    epsilon: float
    loss: float
    episodes: int
    final_mm: float


def train_dqn(
    model: DQN, environment: "LandmarkEnvironment", replay: "Replay", *, report_every: int = 500, seed: int = 0
) -> Iterator[Progress]:
    """Act epsilon-greedily and learn, until the model has had `dqn.updates` updates.

    This is a generator: nothing happens until you loop over it.

    Args:
        model: A compiled `DQN`. One that has been trained before goes on from its `updates`.
        environment: The result of `builder.environment("train")`.
        replay: The result of `builder.replay()`.
        report_every: The number of updates between reports.
        seed: Seeds the random moves.

    Yields:
        A `Progress` after every `report_every` updates, and after the last.

    Example:
        >>> for progress in feedline.models.train_dqn(model, builder.environment("train"), builder.replay()):
        ...     print(progress)
    """
    settings = model.settings
    random = np.random.default_rng(seed)
    batches = replay.as_keras()
    updates = int(ops.convert_to_numpy(model.updates))
    losses = []
    distances = []
    observations, _ = environment.reset(seed=seed + updates if updates else None)
    while updates < settings.updates:
        explored = min(updates / max(settings.exploration * settings.updates, 1), 1)
        epsilon = 1 + (settings.final_epsilon - 1) * explored
        actions = random.integers(0, 6, environment.num_envs)
        greedy = random.random(environment.num_envs) >= epsilon
        if greedy.any():
            actions = np.where(greedy, model.network.predict_on_batch(observations).argmax(axis=1), actions)
        observations, *_, info = environment.step(actions)
        replay.add(info)
        if "final_info" in info:
            distances += info["final_info"]["distance_mm"][info["_final_info"]].tolist()

        for batch in batches:
            model.reset_metrics()
            losses.append(float(model.train_on_batch(batch)))
            replay.update_priorities(*map(ops.convert_to_numpy, (batch["transition"], model.td_errors)))
            updates += 1
            if updates % report_every == 0 or updates == settings.updates:
                final_mm = float(np.median(distances)) if distances else np.nan
                yield Progress(updates, epsilon, float(np.mean(losses)), len(distances), final_mm)
                losses = []
                distances = []
            if updates == settings.updates:
                break


def final_errors(
    q_values: Callable[[NDArray[np.uint8]], Any], environment: "LandmarkEnvironment", *, repeats: int = 1
) -> NDArray[np.float64]:
    """Run greedy episodes in every volume, and measure how far from the landmark they end.

    Args:
        q_values: Maps observations to the values of the six moves, as `model.network.predict_on_batch` does.
        environment: An environment with a `world_size` of 1.
        repeats: The number of episodes in each volume.

    Returns:
        The distances in millimetres, in the order of the episodes.

    Example:
        >>> environment = builder.environment("validation", world_size=1)
        >>> errors = feedline.models.final_errors(model.network.predict_on_batch, environment)
    """
    errors = np.full(repeats * environment.num_volumes, np.nan)
    observations, info = environment.reset()
    first = int(info["episode_number"].min())
    while np.isnan(errors).any():
        observations, *_, info = environment.step(np.asarray(q_values(observations)).argmax(axis=1))
        if "final_info" in info:
            numbers = info["final_info"]["episode_number"] - first
            wanted = info["_final_info"] & (numbers < len(errors))
            errors[numbers[wanted]] = info["final_info"]["distance_mm"][wanted]
    return errors
