"""Where each episode takes place and starts: a pure function of the seed and the episode's number."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.config.agent import EnvironmentSettings
from feedline.errors import ConfigError
from feedline.plan.order import EPISODE, EPISODE_ORDER, epoch_key, permuted, uniforms
from feedline.plan.split import Split
from feedline.volume.stored import Rows, StoredVolumes

# Bounds the time to start an episode, however long an evaluation goes on.
_ROUNDS_COMPARED = 1000


class EpisodeStarts(NamedTuple):
    """One row for each episode. All positions are in the volume's voxels."""

    rows: Rows
    lowest: Rows
    highest: Rows
    """The corners of the field, which the agent cannot leave."""
    start: Rows
    target: NDArray[np.float64]


class Episodes:
    def __init__(self, volumes: StoredVolumes, settings: EnvironmentSettings, split: Split[Any], *, play: bool) -> None:
        self._volumes = volumes
        self._settings = settings
        self.rows = split.rows
        self.training = split.is_train and not play
        self.play = play
        counts = volumes.landmark_counts[self.rows]
        if settings.landmark >= counts.min() and not play:
            raise ConfigError(
                f"{volumes.store.folder}: {volumes.id_of(self.rows[counts.argmin()])!r} has {counts.min()} landmarks, "
                f"so it has none numbered {settings.landmark}. Check `environment.landmark`, which counts from 0, and "
                "give landmarks with `preprocess.source.landmarks` or `preprocess.volume.centroids`. To search such "
                "volumes all the same, pass play=True."
            )

    def starts(self, numbers: Rows, seed: int) -> EpisodeStarts:
        settings = self._settings
        count = len(self.rows)
        rounds, members = np.divmod(numbers, count)
        if self.training:  # Each volume once a round.
            keys = (np.uint64(epoch_key(seed, turn, EPISODE_ORDER)) for turn in rounds.tolist())
            members = np.array([permuted(member, count, key) for member, key in zip(members, keys, strict=True)])
        rows = self.rows[members]
        draws = uniforms((seed, 0, EPISODE, int(self.training)), numbers, 6)
        shapes = self._volumes.shapes[rows, :3]
        field = np.maximum(shapes, settings.field or 0)
        lowest = -(draws[:, :3] * (field - shapes + 1)).astype(np.int64)
        fraction = settings.start_margin + draws[:, 3:] * (1 - 2 * settings.start_margin) if self.training else 0.5
        start = (fraction * field).astype(np.int64)
        for episode in () if self.training else np.flatnonzero(rounds):
            earlier = members[episode] + count * np.arange(min(rounds[episode], _ROUNDS_COMPARED))
            shifts = uniforms((seed, 0, EPISODE, 0), earlier, 3) * (field - shapes + 1)[episode]
            if (shifts.astype(np.int64) == -lowest[episode]).all(axis=1).any():  # It would replay one of those.
                key = np.uint64(epoch_key(seed, int(members[episode]), EPISODE_ORDER))
                start[episode] = self._other_start(field[episode], int(rounds[episode]), key)
        if self.play:
            target = np.full((len(rows), 3), np.nan)
        else:
            target = self._volumes.landmarks(rows, settings.landmark + 1)[0][:, -1]
        return EpisodeStarts(rows, lowest, lowest + field - 1, lowest + start, target)

    def _other_start(self, field: Rows, round_number: int, key: np.uint64) -> Rows:
        """For each round another of the places where training starts, and never the middle."""
        margin = np.minimum((self._settings.start_margin * field).astype(np.int64), (field - 1) // 2)
        extent = field - 2 * margin
        others = int(extent.prod()) - 1
        if others < _ROUNDS_COMPARED:  # Too few to go round, so the whole field is used.
            margin = np.zeros_like(field)
            extent = field
            others = max(int(extent.prod()) - 1, 1)
        middle = np.ravel_multi_index(tuple(field // 2 - margin), tuple(extent))
        place = (middle + 1 + permuted((round_number - 1) % others, others, key)) % extent.prod()
        return np.asarray(margin + np.unravel_index(place, tuple(extent)))
