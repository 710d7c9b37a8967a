"""SpecAugment: which bands of mels and spans of frames each example loses."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Doubles, Floats, Integers, kernel
from feedline.compiled.floats import store
from feedline.plan.order import AUGMENT, below, epoch_key, mix
from feedline.plan.plan import BatchIndices
from feedline.speech.augment.settings import SpecAugment

# What is hashed to decide whether a step fires. Its masks hash smaller numbers.
_FIRING_SALT = 1 << 32
_RESOLUTION = 1 << 40


class Masks(NamedTuple):
    bands: Integers
    spans: Integers
    """Both are [rows, masks, 2]: each mask's start and stop."""
    fill: Floats
    """What a masked value becomes, for each mel."""


class MaskSampler:
    def __init__(self, steps: Sequence[SpecAugment], seed: int, fill: Floats) -> None:
        limits = [(s.frequency_masks, s.frequency_width, s.time_masks, s.time_width) for s in steps]
        self._limits = np.array(limits, np.int64)
        fractions = [(s.time_share, -1 if s.time_total is None else s.time_total, s.probability) for s in steps]
        self._fractions = np.array(fractions, float)
        empty = np.empty((0, 0, 2), np.int64)
        self._seed = seed
        self.none = Masks(empty, empty, fill)

    def __call__(self, indices: BatchIndices, lengths: NDArray[np.int32]) -> Masks:
        if not len(self._limits):
            return self.none
        key = (self._seed, indices.epoch)
        bands, spans = _draw(self._limits, self._fractions, key, indices.items, lengths, len(self.none.fill))
        return Masks(bands, spans, self.none.fill)


def kept(ranges: Integers, extent: int) -> NDArray[np.bool_]:
    """[rows, extent]: true outside every mask."""
    positions = np.arange(extent)
    return np.asarray(((positions < ranges[:, :, :1]) | (positions >= ranges[:, :, 1:])).all(axis=1))


@kernel(counts_references=False)
def apply_masks(masks: Masks, slot: int, frames: Floats) -> None:
    """Mask one row's true frames [frames, mels] in place."""
    for mask in range(masks.bands.shape[1]):
        low = np.uint64(masks.bands[slot, mask, 0])
        high = np.uint64(masks.bands[slot, mask, 1])
        for frame in range(len(frames) if low < high else 0):
            for mel in range(low, high):
                frames[frame, mel] = masks.fill[mel]
    apply_time_masks(masks, slot, 0, frames.reshape(-1))


@kernel(inner=True, counts_references=False)
def apply_time_masks(masks: Masks, slot: int, first_frame: int, frames: NDArray[Any]) -> None:
    """Mask the flat array `frames`, which holds a row's frames from `first_frame` on."""
    fill = masks.fill
    for mask in range(masks.spans.shape[1]):
        start = masks.spans[slot, mask, 0] - first_frame
        stop = masks.spans[slot, mask, 1] - first_frame
        for frame in range(max(start, 0), min(stop, len(frames) // len(fill))):
            target = frames[frame * len(fill) :]
            for mel in range(len(fill)):
                store(target, mel, fill[mel])


@kernel()
def _draw(
    limits: Integers,
    fractions: Doubles,
    key: tuple[int, int],
    rows: Integers,
    lengths: NDArray[np.int32],
    mels: int,
) -> tuple[Integers, Integers]:
    """`fractions` has each step's `time_share`, `time_total` or -1, and probability. Unused masks are empty."""
    bands = np.zeros((len(rows), limits[:, 0].sum(), 2), np.int64)
    spans = np.zeros((len(rows), limits[:, 2].sum(), 2), np.int64)
    for slot, row in enumerate(rows):
        band = 0
        span = 0
        for step in range(len(limits) if row >= 0 else 0):
            example_key = mix(mix(epoch_key(key[0], key[1], AUGMENT), step), row)
            if not below(mix(example_key, _FIRING_SALT), _RESOLUTION) < fractions[step, 2] * _RESOLUTION:
                continue
            for mask in range(limits[step, 0]):
                _draw_range(mix(example_key, 2 * mask), mels, limits[step, 1], bands[slot, band])
                band += 1
            count = limits[step, 2]
            widest = min(limits[step, 3], int(fractions[step, 0] * lengths[slot]))
            if fractions[step, 1] >= 0:
                total = fractions[step, 1] * lengths[slot]
                count = min(count, math.ceil(total / max(limits[step, 3], 1)))
                # Lhotse draws a width below this limit, never at it.
                widest = max(min(widest, min(limits[step, 3], int(total // max(count, 1))) - 1), 0)
            for mask in range(count):
                _draw_range(mix(example_key, 2 * mask + 1), np.int64(lengths[slot]), widest, spans[slot, span])
                span += 1
    return bands, spans


@kernel(inner=True)
def _draw_range(key: np.uint64, extent: Any, widest: int, out: Integers) -> None:
    width = below(mix(key, 0), min(widest, extent) + 1)
    out[0] = below(mix(key, 1), extent - width + 1)
    out[1] = out[0] + width
