"""Scales a volume's values, and fits them into the stored dtype."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import kernel
from feedline.errors import BadFile
from feedline.preprocess.volume.geometry import Floats, Voxels, in_c_order
from feedline.volume.config import Intensity

Mask = NDArray[np.bool_]

_BINS = 1 << 16
# The upper halves of float32 numbers in ascending order. Among negative ones, larger bits make a smaller number.
_ASCENDING = np.concatenate([np.arange(_BINS - 1, _BINS // 2 - 1, -1), np.arange(_BINS // 2)])


def rescaled(voxels: Voxels, missing: Mask | None, settings: Intensity, dtype: np.dtype[Any]) -> NDArray[np.float32]:
    """Each channel on its own. Voxels that are missing, or zero under `nonzero`, play no part and become zero."""
    top = np.iinfo(dtype).max if dtype.kind in "iu" else 1
    channels = []
    for channel in range(voxels.shape[3]):
        values = in_c_order(voxels[..., channel], np.dtype(np.float32))
        ignored = values == 0 if settings.nonzero else None
        if missing is not None:
            ignored = missing[..., channel] if ignored is None else ignored | missing[..., channel]
        counted = values.reshape(-1) if ignored is None else values[~ignored]
        scaled = np.zeros(values.shape, np.float32)
        if counted.size and settings.zscore:
            mean = float(counted.mean(dtype=np.float64))
            deviation = float(counted.std(dtype=np.float64))
            np.divide(values - mean, deviation or 1, out=scaled)
        elif counted.size:
            low, high = np.array(settings.window or percentiles(counted, settings.percentiles or ()), np.float32)
            _stretch(values.reshape(-1), low, high, np.float32(top), scaled.reshape(-1))
        if ignored is not None:
            scaled[ignored] = 0
        channels.append(scaled[..., None])
    return channels[0] if len(channels) == 1 else np.concatenate(channels, axis=3)


@kernel(release_gil=True)
def _stretch(values: Floats, low: np.float32, high: np.float32, top: np.float32, out: Floats) -> None:
    for position in range(len(values)):
        if high > low:
            out[position] = (min(max(values[position], low), high) - low) / (high - low) * top
        elif values[position] > low:  # Where nearly all voxels are equal, the few above them are all there is to see.
            out[position] = top


def as_stored(path: str, voxels: Voxels, dtype: np.dtype[Any], advice: str) -> Voxels:
    """Rounded to the nearest value of `dtype`. Values beyond its range reject the file; they are never clipped."""
    if dtype.kind in "iu" and voxels.dtype.kind == "f":
        voxels = np.rint(voxels)
    if not np.can_cast(voxels.dtype, dtype):
        limits = np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype)
        low = float(voxels.min())
        high = float(voxels.max())
        if not float(limits.min) <= low <= high <= float(limits.max):
            raise BadFile(path, f"holds values from {low:g} to {high:g}, which do not fit {dtype}; {advice}")
    return in_c_order(voxels, dtype)


def percentiles(values: NDArray[np.float32], wanted: Sequence[float]) -> list[float]:
    """Exactly `np.percentile` of a contiguous row of finite values, from two histograms, in a fifth of the time."""
    places = np.divide(wanted, 100) * (len(values) - 1)
    ranks = np.concatenate([np.floor(places), np.ceil(places)]).astype(np.int64)
    below, above = np.split(_ranked(values.view(np.uint32), ranks).astype(np.float64), 2)
    return [float(value) for value in below + (above - below) * (places % 1)]


def _ranked(bits: NDArray[np.uint32], ranks: NDArray[np.int64]) -> NDArray[np.float32]:
    reached = np.append(0, _count_upper_halves(bits)[_ASCENDING].cumsum())
    bins = np.searchsorted(reached, ranks, side="right") - 1
    uppers = _ASCENDING[bins]
    slots = np.full(_BINS, -1, np.int8)
    slots[uppers] = np.arange(len(ranks))
    counts = _count_lower_halves(bits, slots, len(ranks))
    found = []
    for upper, rank in zip(uppers, ranks - reached[bins], strict=True):
        lowers = np.arange(_BINS)[:: -1 if upper >= _BINS // 2 else 1]
        found.append(upper << 16 | lowers[np.searchsorted(counts[slots[upper], lowers].cumsum(), rank, side="right")])
    return np.array(found, np.uint32).view(np.float32)


@kernel(release_gil=True)
def _count_upper_halves(bits: NDArray[np.uint32]) -> NDArray[np.int64]:
    counts = np.zeros(_BINS, np.int64)
    for position in range(len(bits)):
        counts[np.uint64(bits[position] >> 16)] += 1
    return counts


@kernel(release_gil=True)
def _count_lower_halves(bits: NDArray[np.uint32], slots: NDArray[np.int8], slot_count: int) -> NDArray[np.int64]:
    """Of the values whose upper half has a slot."""
    counts = np.zeros((slot_count, _BINS), np.int64)
    for position in range(len(bits)):
        slot = slots[np.uint64(bits[position] >> 16)]
        if slot >= 0:
            counts[slot, np.uint64(bits[position] & (_BINS - 1))] += 1
    return counts
