"""SpecAugment: which bands of mels and spans of frames each example loses."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import kernel
from feedline.compiled.floats import store
from feedline.plan.order import AUGMENT, below, epoch_key, mix
from feedline.plan.plan import BatchIndices
from feedline.speech.config import SpecAugment

Ranges = NDArray[np.int64]
"""[rows, masks, 2]: each mask's start and stop."""


class Masks(NamedTuple):
    bands: Ranges
    spans: Ranges
    fill: NDArray[np.float32]
    """What a masked value becomes, for each mel."""


class MaskDrawer:
    def __init__(self, steps: Sequence[SpecAugment], seed: int, fill: NDArray[np.float32]) -> None:
        limits = [(s.frequency_masks, s.frequency_width, s.time_masks, s.time_width) for s in steps]
        self._limits = np.array(limits, np.int64)
        self._shares = np.array([s.time_share for s in steps], float)
        empty = np.empty((0, 0, 2), np.int64)
        self._seed = seed
        self.none = Masks(empty, empty, fill)

    def __call__(self, indices: BatchIndices, lengths: NDArray[np.int32]) -> Masks:
        if not len(self._limits):
            return self.none
        key = (self._seed, indices.epoch)
        fill = self.none.fill
        return Masks(*_draw(self._limits, self._shares, key, indices.items, lengths, len(fill)), fill)


def kept(ranges: Ranges, extent: int) -> NDArray[np.bool_]:
    """[rows, extent]: true outside every mask."""
    places = np.arange(extent)
    return np.asarray(((places < ranges[:, :, :1]) | (places >= ranges[:, :, 1:])).all(axis=1))


@kernel(release_gil=True)
def apply_masks(features: NDArray[Any], lengths: NDArray[np.int32], masks: Masks) -> None:
    """To [rows, frames, mels], inside each true length."""
    for slot in range(len(features)):
        for mask in range(masks.bands.shape[1]):
            _fill(features[slot, : lengths[slot]], masks.fill, masks.bands[slot, mask, 0], masks.bands[slot, mask, 1])
        for mask in range(masks.spans.shape[1]):
            _fill(
                features[slot, masks.spans[slot, mask, 0] : masks.spans[slot, mask, 1]], masks.fill, 0, len(masks.fill)
            )


@kernel()
def _draw(
    limits: NDArray[np.int64],
    shares: NDArray[np.float64],
    key: tuple[int, int],
    rows: NDArray[np.int64],
    lengths: NDArray[np.int32],
    mels: int,
) -> tuple[Ranges, Ranges]:
    """A filler row's masks are empty."""
    bands = np.zeros((len(rows), limits[:, 0].sum(), 2), np.int64)
    spans = np.zeros((len(rows), limits[:, 2].sum(), 2), np.int64)
    for slot, row in enumerate(rows):
        band = span = 0
        for step in range(len(limits) if row >= 0 else 0):
            example_key = mix(mix(epoch_key(key[0], key[1], AUGMENT), step), row)
            for mask in range(limits[step, 0]):
                _place(mix(example_key, 2 * mask), mels, limits[step, 1], bands[slot, band])
                band += 1
            widest = min(limits[step, 3], int(shares[step] * lengths[slot]))
            for mask in range(limits[step, 2]):
                _place(mix(example_key, 2 * mask + 1), np.int64(lengths[slot]), widest, spans[slot, span])
                span += 1
    return bands, spans


@kernel(inner=True)
def _place(key: np.uint64, extent: Any, widest: int, out: NDArray[np.int64]) -> None:
    width = below(mix(key, 0), min(widest, extent) + 1)
    out[0] = below(mix(key, 1), extent - width + 1)
    out[1] = out[0] + width


@kernel(inner=True)
def _fill(frames: NDArray[Any], fill: NDArray[np.float32], low: int, high: int) -> None:
    values = fill[low:high]
    for frame in range(len(frames)):
        target = frames[frame, low:high]
        for position in range(len(values)):
            store(target, position, values[position])
