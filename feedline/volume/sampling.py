"""Where patches lie. The plan orders numbered patches, and a sampler turns a number into a row and a corner.

The number -1, a filler, gives the row -1.
"""

from collections.abc import Iterator

import numpy as np

from feedline.plan.order import PATCH, uniforms
from feedline.volume.centres import StoredForeground
from feedline.volume.config import PatchSettings
from feedline.volume.stored import Rows, StoredVolumes


class GridSampler:
    """The fewest evenly spaced patches that cover each volume with at least this overlap."""

    def __init__(self, volumes: StoredVolumes, rows: Rows, size: Rows, overlap: float) -> None:
        self._rows = rows
        self._shapes = volumes.shapes[rows, :3]
        self._slack = np.maximum(self._shapes - size, 0)
        self._counts = -(-self._slack // np.maximum(size - np.ceil(size * overlap - 1e-9).astype(np.int64), 1)) + 1
        self._bounds = np.concatenate([[0], np.cumsum(self._counts.prod(axis=1))])
        self.count = int(self._bounds[-1])

    def rows_of(self, numbers: Rows) -> Rows:
        return np.where(numbers >= 0, self._rows[np.searchsorted(self._bounds, numbers, side="right") - 1], -1)

    def locate(self, numbers: Rows, epoch: int) -> tuple[Rows, Rows]:
        rows = self.rows_of(numbers)
        numbers = np.maximum(numbers, 0)
        member = np.searchsorted(self._bounds, numbers, side="right") - 1
        counts = self._counts[member]
        within = numbers - self._bounds[member]
        cell = np.stack([within // (counts[:, 1] * counts[:, 2]), within // counts[:, 2], within], axis=1) % counts
        return rows, cell * self._slack[member] // np.maximum(counts - 1, 1)

    def by_volume(self) -> Iterator[tuple[int, Rows, Rows]]:
        """Each volume's row, the corners of its patches in order, and its shape."""
        for member, row in enumerate(self._rows.tolist()):
            yield row, self.locate(np.arange(*self._bounds[member : member + 2]), 0)[1], self._shapes[member]


class RandomSampler:
    """Patches at random corners, or around a voxel of the foreground, which it reads from the shards."""

    def __init__(self, volumes: StoredVolumes, rows: Rows, size: Rows, settings: PatchSettings, seed: int) -> None:
        self._volumes = volumes
        self._rows = rows
        self.settings = settings
        self._seed = seed
        self._size = size
        self._foreground = StoredForeground(volumes)
        self.count = len(rows) * settings.per_volume

    def rows_of(self, numbers: Rows) -> Rows:
        return np.where(numbers >= 0, self._rows[numbers // self.settings.per_volume], -1)

    def locate(self, numbers: Rows, epoch: int) -> tuple[Rows, Rows]:
        real = numbers >= 0
        rows = self.rows_of(numbers)
        draws = uniforms((self._seed, epoch, PATCH, 0), numbers, 6)
        slack = np.maximum(self._volumes.shapes[rows, :3] - self._size, 0)
        corners = (draws[:, :3] * (slack + 1)).astype(np.int64)
        if self.settings.foreground:
            centred = real & (draws[:, 3] < self.settings.foreground) & self._foreground.exists[rows]
            class_draws = draws[:, 5] if self.settings.classes == "even" else None
            voxels = self._foreground.pick(np.where(centred, rows, -1), draws[:, 4], class_draws)
            corners = np.where(centred[:, None], np.minimum(np.maximum(voxels - self._size // 2, 0), slack), corners)
        return rows, corners * real[:, None]
