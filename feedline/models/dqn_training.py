"""Trains a `DQN` on a builder's environment and replay, and measures where its agents end up."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from keras import ops
from numpy.typing import NDArray

from feedline.models.dqn import DQN
from feedline.volume.points import to_source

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
        repeats: The number of episodes in each volume. Each has another start, or another shift of the volume.

    Returns:
        The distances in millimetres, in the order of the episodes.

    Example:
        >>> environment = builder.environment("validation", world_size=1)
        >>> errors = feedline.models.final_errors(model.network.predict_on_batch, environment)
    """
    return np.array([end["distance_mm"] for end in _endings(q_values, environment, repeats)], np.float64)


class FoundLandmark(NamedTuple):
    """Where `find_landmarks` ended in one volume.

    Attributes:
        id: The volume's id.
        voxel: [3] indices into its source file's array, counted from 0 and not rounded.
        mm: [3] RAS millimetres.

    Example:
        >>> environment = builder.environment("validation", world_size=1, play=True)
        >>> for name, voxel, mm in feedline.models.find_landmarks(model.network.predict_on_batch, environment):
        ...     print(name, voxel, mm)
    """

    id: str
    voxel: NDArray[np.float64]
    mm: NDArray[np.float64]


def find_landmarks(
    q_values: Callable[[NDArray[np.uint8]], Any], environment: "LandmarkEnvironment", *, repeats: int = 1
) -> list[FoundLandmark]:
    """Run greedy episodes in every volume, and say where they end in its source file.

    Args:
        q_values: Maps observations to the values of the six moves, as `model.network.predict_on_batch` does.
        environment: An environment with a `world_size` of 1. With `play=True`, its volumes need no landmarks.
        repeats: The number of episodes in each volume. The answer is the median of their ends along each axis.

    Returns:
        One answer for each volume, in the order of the dataset.

    Example:
        >>> environment = builder.environment("validation", world_size=1, play=True)
        >>> found = feedline.models.find_landmarks(model.network.predict_on_batch, environment)
    """
    positions = defaultdict(list)
    for end in _endings(q_values, environment, repeats):
        positions[int(end["index"])].append(end["position"])
    found = []
    for index in sorted(positions):
        example = environment.example(index)
        found.append(FoundLandmark(example["id"], *to_source(example, np.median(positions[index], axis=0))))
    return found


def _endings(
    q_values: Callable[[NDArray[np.uint8]], Any], environment: "LandmarkEnvironment", repeats: int
) -> list[dict[str, Any]]:
    """The last facts of the next `repeats` episodes in each volume, in the order in which they began."""
    count = repeats * environment.num_volumes
    endings: dict[int, dict[str, Any]] = {}
    observations, info = environment.reset()
    first = int(info["episode_number"].min())
    while len(endings) < count:
        observations, *_, info = environment.step(np.asarray(q_values(observations)).argmax(axis=1))
        for agent in np.flatnonzero(info.get("_final_info", ())):
            facts = {key: values[agent] for key, values in info["final_info"].items()}
            if facts["episode_number"] - first < count:
                endings[int(facts["episode_number"])] = facts
    return [endings[number] for number in sorted(endings)]
