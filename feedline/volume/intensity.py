"""What happens to each voxel on its own as a patch is cut: clipping, a gain and a bias, noise, and the cast."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from feedline.compiled import Doubles, Floats, Integers, kernel
from feedline.compiled.floats import store_nearest, to_float32
from feedline.plan.order import mix

# Noise is looked up, four voxels to a hash, among evenly spaced quantiles of the normal distribution.
_QUANTILES = ndtri((np.arange(4096) + 0.5) / 4096).astype(np.float32)


class IntensityTerms(NamedTuple):
    """A voxel becomes `clip(value, *window) * gain + bias + sigma * noise`."""

    terms: Doubles
    """[rows, 3, channels]: gain, bias and sigma."""
    seeds: Integers
    window: Floats
    """[2, channels]"""
    fills: Doubles
    """[rows, channels]: what a patch holds outside its volume, in the end."""

    @classmethod
    def unchanged(cls, rows: int, channels: int) -> "IntensityTerms":
        terms = np.zeros((rows, 3, channels))
        terms[:, 0] = 1
        window = np.empty((2, channels), np.float32)
        window[0] = -np.inf
        window[1] = np.inf
        return cls(terms, np.zeros(rows, np.int64), window, np.zeros((rows, channels)))


class DtypeConversion(NamedTuple):
    like: NDArray[Any]
    """Empty, with the stored dtype."""
    from_half: bool
    to_half: bool
    same_dtype: bool


@kernel(inner=True, counts_references=False)
def changes_values(intensity: IntensityTerms, slot: int) -> bool:
    terms = intensity.terms[slot]
    for channel in range(terms.shape[1]):
        if terms[0, channel] != 1 or terms[1, channel] or terms[2, channel] or intensity.window[0, channel] > -np.inf:
            return True
    return False


@kernel(inner=True, counts_references=False)
def repeat_terms(intensity: IntensityTerms, slot: int, to_half: bool, terms: Floats, fills: NDArray[Any]) -> bool:
    """Repeat each channel's terms, window and fill along a row, so that loops need no channel. True if noisy."""
    channels = intensity.window.shape[1]
    noisy = False
    for channel in range(channels):
        noisy = noisy or intensity.terms[slot, 2, channel] > 0
        for position in range(channel, len(fills), channels):
            for term in range(3):
                terms[term, position] = intensity.terms[slot, term, channel]
            terms[3, position] = intensity.window[0, channel]
            terms[4, position] = intensity.window[1, channel]
            store_nearest(fills, position, np.float32(intensity.fills[slot, channel]), to_half)
    return noisy


@kernel(inner=True, counts_references=False)
def draw_noise(key: np.uint64, first: int, count: int, noise: Floats) -> None:
    """The noise of a plane's values from `first`, a multiple of 4. `noise` has room for three more than `count`."""
    for group in range((count + 3) // 4):
        bits = mix(key, first // 4 + group)
        for part in range(4):
            noise[np.uint64(4 * group + part)] = _QUANTILES[(bits >> np.uint64(16 * part)) & np.uint64(4095)]


@kernel(inner=True, counts_references=False)
def convert(strip: NDArray[Any], terms: Floats, noise: Floats, conversion: DtypeConversion, out: NDArray[Any]) -> None:
    gain = terms[0]
    bias = terms[1]
    sigma = terms[2]
    low = terms[3]
    high = terms[4]
    for y in range(len(strip)):
        source = strip[y]
        row = out[y]
        row_noise = noise[y * len(gain) :]
        for position in range(len(gain)):
            value = to_float32(source[position], conversion.from_half)
            value = value if value > low[position] else low[position]
            value = value if value < high[position] else high[position]
            value = value * gain[position] + bias[position]
            store_nearest(row, position, value + sigma[position] * row_noise[position], conversion.to_half)
