"""Agents that walk through volumes towards a landmark."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike, NDArray

from feedline.agent.crops import Cropper, Frames
from feedline.agent.episodes import Episodes
from feedline.agent.ring import TRANSITION
from feedline.config.agent import EnvironmentSettings
from feedline.dataset import Dataset
from feedline.errors import ConfigError
from feedline.plan.split import Split
from feedline.runtime.buffers import BufferPool
from feedline.runtime.ranks import RankLookup
from feedline.volume.stored import StoredVolumes

MOVES = np.array([(1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0), (0, 0, 1), (0, 0, -1)])
_NOWHERE = np.iinfo(np.int64).min
_BLANK_VIEW = (-1, 0, 0, 0, 1)

Mask = NDArray[np.bool_]
Info = dict[str, Any]


class LandmarkEnvironment(VectorEnv[Frames, Any, Any]):
    """A Gymnasium vector environment in which agents search volumes for a landmark.

    Get one from `DatasetBuilder.environment`; the config's `environment` section sets it up. Each agent sees crops
    around its latest positions, and is rewarded with the millimetres by which a move brings it nearer. An agent whose
    episode ends starts its next one in the same step.

    Attributes:
        num_envs: The number of agents.
        num_volumes: The number of volumes in the split.
        metadata: Gymnasium's metadata, with `autoreset_mode` set to `SAME_STEP`.
        single_observation_space: One agent's observation: uint8 [history, X, Y, Z], oldest frame first.
        single_action_space: One agent's six moves: +x, -x, +y, -y, +z and -z.
        observation_space: The observations of all agents.
        action_space: The actions of all agents.

    Example:
        >>> environment = builder.environment()
        >>> observations, info = environment.reset(seed=0)
        >>> actions = environment.action_space.sample()
        >>> observations, rewards, terminated, truncated, info = environment.step(actions)
    """

    def __init__(
        self,
        volumes: StoredVolumes,
        settings: EnvironmentSettings,
        split: Split[Any],
        ranks: RankLookup,
        *,
        play: bool = False,
    ) -> None:
        self._volumes = volumes
        self._settings = settings
        self._seed = split.settings.seed
        self._rank = split.rank
        self._ranks = ranks
        self._episodes = Episodes(volumes, settings, split, play=play)
        self._cropper = Cropper(volumes, settings)
        agents = settings.agents
        self.num_envs = agents
        self.num_volumes = len(self._episodes.rows)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "render_modes": []}
        self.single_observation_space = spaces.Box(0, 255, (settings.history, *settings.crop), np.uint8)
        self.single_action_space = spaces.Discrete(len(MOVES))
        self.observation_space = batch_space(self.single_observation_space, agents)
        self.action_space = batch_space(self.single_action_space, agents)

        self._spec = self._cropper.spec(agents, settings.history)
        self._pool = BufferPool([math.prod(self._spec.shape)], most_free=3)
        self._strides, self._step_lengths = np.array(settings.scales).T
        self._started: int | None = None
        self._number = np.zeros(agents, np.int64)
        self._scale = np.zeros(agents, np.int64)
        self._age = np.zeros(agents, np.int64)
        self._starts = self._episodes.starts(self._number, self._seed)
        self._position = np.zeros((agents, 3), np.int64)
        self._visited = np.zeros((agents, settings.oscillation.window, 3), np.int64)
        self._views = np.zeros((agents, settings.history, 5), np.int64)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Frames, Info]:
        """Start an episode for every agent.

        Args:
            seed: Replaces the config's seed, and goes back to the first episodes. Outside the train split, every
                reset goes back to them.
            options: Part of Gymnasium's interface. It must be empty.

        Returns:
            The observations, uint8 [agents, history, X, Y, Z], and an info dict. That holds each agent's `index` in
            the dataset, `episode_number`, `position`, `stride`, `target`, `shift` and `distance_mm`.

        Raises:
            ConfigError: If `options` is not empty, or a process group has started since the environment was made.
        """
        if options:
            raise ConfigError(f"environment.reset takes no options, and got {', '.join(options)}; leave them out")
        self._ranks.refuse_if_outdated("this environment")
        super().reset(seed=seed)
        self._seed = self._seed if seed is None else seed % 2**63
        if self._started is None or seed is not None or not self._episodes.training:
            self._started = 0
        self._start_episodes(np.ones(self.num_envs, bool))
        return self._observe(), _with_masks(self._info(), np.ones(self.num_envs, bool))

    def step(self, actions: ArrayLike) -> tuple[Frames, NDArray[np.float32], Mask, Mask, Info]:
        """Move every agent once.

        Args:
            actions: An integer from 0 to 5 for each agent.

        Returns:
            Observations, rewards, `terminated`, `truncated` and an info dict. That has the keys of `reset`, and the
            `transition` that `Replay.add` reads. Where an episode has ended, the observation and those keys belong to
            the next one, and its last ones are under `final_obs` and `final_info`.

        Raises:
            ConfigError: If `reset` has not been called, or the actions are invalid.
        """
        if self._started is None:
            raise ConfigError("call environment.reset() before step()")
        chosen = np.asarray(actions)
        well_formed = chosen.shape == (self.num_envs,) and chosen.dtype.kind in "iu"
        if not well_formed or not 0 <= chosen.min() <= chosen.max() < len(MOVES):
            raise ConfigError(f"environment.step takes a whole number from 0 to 5 for each of {self.num_envs} agents")

        record = np.zeros(self.num_envs, TRANSITION)
        record["row"] = self._starts.rows
        record["age"] = np.minimum(self._age, 255)
        record["action"] = chosen
        record["position"] = self._position
        record["stride"] = self._strides[self._scale]

        before = self._distances()
        stuck = self._move(chosen)
        after = self._distances()
        rewards = np.nan_to_num(before - after).astype(np.float32)  # In play there is no distance.
        terminated = stuck | (self._episodes.training & (after <= self._settings.tolerance_mm))
        truncated = ~terminated & (self._age >= self._settings.max_steps)
        ended = terminated | truncated
        record["next_position"] = self._position
        record["next_stride"] = self._strides[self._scale]
        record["reward"] = rewards
        record["terminated"] = terminated
        record["ended"] = ended

        ending: Info = {}
        if ended.any():
            last = np.full(self.num_envs, None, object)
            for agent in np.flatnonzero(ended):
                last[agent] = self._cropper.cut(self._views[agent], np.empty(self._spec.shape[1:], np.uint8))
            ending = _with_masks({"final_obs": last, "final_info": _with_masks(self._info(), ended)}, ended)
            self._start_episodes(ended)
        info = _with_masks(self._info() | {"transition": record}, np.ones(self.num_envs, bool))
        return self._observe(), rewards, terminated, truncated, info | ending

    def example(self, index: int) -> dict[str, Any]:
        """Read the volume that an agent is in.

        Args:
            index: The agent's `index` in an info dict.

        Returns:
            The example, as `dataset[index]` gives it.

        Example:
            >>> observations, info = environment.reset()
            >>> voxel, mm = feedline.volume.to_source(environment.example(info["index"][0]), info["position"][0])
        """
        return Dataset(self._volumes.store)[index]

    def close_extras(self, **options: Any) -> None:
        self._pool.release()

    def _start_episodes(self, agents: Mask) -> None:
        first = self._started or 0
        self._started = first + int(agents.sum())
        self._number[agents] = np.arange(first, self._started) * self._rank.world_size + self._rank.number
        for kept, new in zip(self._starts, self._episodes.starts(self._number[agents], self._seed), strict=True):
            kept[agents] = new
        self._position[agents] = self._starts.start[agents]
        self._scale[agents] = 0
        self._age[agents] = 0
        self._forget_visits(agents)
        self._views[agents] = _BLANK_VIEW
        self._update_views()

    def _move(self, actions: NDArray[np.int64]) -> Mask:
        """Returns the agents that oscillate at the finest scale."""
        moved = self._position + MOVES[actions] * self._step_lengths[self._scale, None]
        allowed = ((moved >= self._starts.lowest) & (moved <= self._starts.highest)).all(axis=1)
        self._position[allowed] = moved[allowed]
        self._age += 1

        self._visited[:, :-1] = self._visited[:, 1:]
        self._visited[:, -1] = self._position
        visits = (self._visited == self._position[:, None]).all(axis=2).sum(axis=1)
        oscillating = visits >= self._settings.oscillation.visits
        stuck: Mask = oscillating & (self._scale == len(self._strides) - 1)
        self._scale += oscillating & ~stuck
        self._forget_visits(oscillating)
        self._views[:, :-1] = self._views[:, 1:]
        self._update_views()
        return stuck

    def _forget_visits(self, agents: Mask) -> None:
        self._visited[agents] = _NOWHERE
        self._visited[:, -1] = self._position

    def _update_views(self) -> None:
        self._views[:, -1] = np.column_stack([self._starts.rows, self._position, self._strides[self._scale]])

    def _distances(self) -> NDArray[np.float64]:
        offsets = self._volumes.to_mm[self._starts.rows] @ (self._position - self._starts.target)[:, :, None]
        return np.asarray(np.linalg.norm(offsets[:, :, 0], axis=1))

    def _observe(self) -> Frames:
        return self._cropper.cut(self._views, self._pool.allocate(self._spec))

    def _info(self) -> Info:
        return {
            "index": self._starts.rows.copy(),
            "episode_number": self._number.copy(),
            "position": self._position.copy(),
            "stride": self._strides[self._scale],
            "target": self._starts.target.copy(),
            "shift": -self._starts.lowest,
            "distance_mm": self._distances(),
        }


def _with_masks(info: Info, agents: Mask) -> Info:
    """Gymnasium pairs each key with a mask of the agents that it holds for."""
    return info | {f"_{key}": agents.copy() for key in info}
