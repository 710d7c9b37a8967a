"""Contrast and gamma: curves on the values of one flat patch, which depend on that patch's own statistics."""

import numpy as np

from feedline.compiled import Doubles, Floats, kernel
from feedline.compiled.power import unit_power

# Sums are kept for each place in a block of this many values. Such a loop is vectorised without being reordered, so
# the result is the same on every processor.
_BLOCK = 256
_TINY = 1e-7


@kernel(inner=True)
def change_contrast(values: Floats, factor: float, keep_range: bool) -> None:
    low, high, mean, _ = _statistics(values)
    if not keep_range:
        low = -np.inf
        high = np.inf
    _rescale(values, mean, factor, mean, low, high)


@kernel(inner=True)
def change_gamma(values: Floats, gamma: float, invert: bool, keep_statistics: bool) -> None:
    low, high, mean, deviation = _statistics(values)
    if not high - low > _TINY:
        return
    # The end of the range that the curve takes for 0, and the signed distance to the other.
    origin = high if invert else low
    span = low - high if invert else high - low
    totals = np.zeros((2, _BLOCK))
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        _raise(block, np.float32(origin), np.float32(1 / span), np.float32(gamma))
        _add_up(block, totals[0], totals[1])
    if keep_statistics:
        new_mean, new_deviation = _moments(totals, len(values))
        _rescale(values, new_mean, np.sign(span) * deviation / max(new_deviation, _TINY), mean, -np.inf, np.inf)
    else:
        _rescale(values, 0.0, span, origin, -np.inf, np.inf)


@kernel(inner=True)
def _statistics(values: Floats) -> tuple[float, float, float, float]:
    """The minimum, the maximum, the mean and the standard deviation."""
    lows = np.full(_BLOCK, values[0])
    highs = np.full(_BLOCK, values[0])
    totals = np.zeros((2, _BLOCK))
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        _widen_range(block, lows, highs)
        _add_up(block, totals[0], totals[1])
    low = float(values[0])
    high = float(values[0])
    for place in range(_BLOCK):
        low = min(low, lows[place])
        high = max(high, highs[place])
    mean, deviation = _moments(totals, len(values))
    return low, high, mean, deviation


@kernel(inner=True, counts_references=False)
def _moments(totals: Doubles, count: int) -> tuple[float, float]:
    mean = 0.0
    square = 0.0
    for place in range(_BLOCK):
        mean += totals[0, place] / count
        square += totals[1, place] / count
    return mean, np.sqrt(max(square - mean * mean, 0.0))


@kernel(inner=True, counts_references=False)
def _widen_range(block: Floats, lows: Floats, highs: Floats) -> None:
    for place in range(len(block)):
        value = block[place]
        lows[place] = value if value < lows[place] else lows[place]
        highs[place] = value if value > highs[place] else highs[place]


@kernel(inner=True, counts_references=False)
def _add_up(block: Floats, sums: Doubles, squares: Doubles) -> None:
    for place in range(len(block)):
        value = np.float64(block[place])
        sums[place] += value
        squares[place] += value * value


@kernel(inner=True, counts_references=False)
def _raise(block: Floats, origin: np.float32, scale: np.float32, gamma: np.float32) -> None:
    for place in range(len(block)):
        block[place] = unit_power((block[place] - origin) * scale, gamma)


@kernel(inner=True, counts_references=False)
def _rescale(values: Floats, old_centre: float, factor: float, new_centre: float, low: float, high: float) -> None:
    before = np.float32(old_centre)
    gain = np.float32(factor)
    after = np.float32(new_centre)
    lowest = np.float32(low)
    highest = np.float32(high)
    for position in range(len(values)):
        value = (values[position] - before) * gain + after
        value = value if value > lowest else lowest
        values[position] = value if value < highest else highest
