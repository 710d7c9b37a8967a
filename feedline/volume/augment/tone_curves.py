"""Contrast and gamma: curves on the values of one flat patch, which depend on that patch's own statistics."""

import numpy as np

from feedline.compiled import Floats, kernel
from feedline.compiled.power import unit_power

# Sums are kept for each place in a block of this many values. Such a loop is vectorised without being reordered, so
# the result is the same on every processor.
_BLOCK = 256
# Sums of so many values are taken in float32, which is twice as quick, and then added up in float64.
_CHUNK = 64 * _BLOCK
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
    _raise(values, np.float32(origin), np.float32(1 / span), np.float32(gamma))
    if keep_statistics:
        _, _, new_mean, new_deviation = _statistics(values)
        _rescale(values, new_mean, np.sign(span) * deviation / max(new_deviation, _TINY), mean, -np.inf, np.inf)
    else:
        _rescale(values, 0.0, span, origin, -np.inf, np.inf)


@kernel(inner=True)
def _statistics(values: Floats) -> tuple[float, float, float, float]:
    """The minimum, the maximum, the mean and the standard deviation."""
    # Less a rough mean, so that a large one does not drown the variance. An odd step does not fall in with the rows.
    sampled = values[:: len(values) // _BLOCK | 1]
    rough = 0.0
    for value in sampled:
        rough += value
    centre = np.float32(rough / len(sampled))
    blocks = np.full((4, _BLOCK), values[0])
    total = 0.0
    squares = 0.0
    for start in range(0, len(values), _CHUNK):
        blocks[2:] = 0
        _add_up(values[start : start + _CHUNK], centre, blocks)
        for place in range(_BLOCK):
            total += blocks[2, place]
            squares += blocks[3, place]
    low = float(values[0])
    high = float(values[0])
    for place in range(_BLOCK):
        low = min(low, blocks[0, place])
        high = max(high, blocks[1, place])
    mean = total / len(values)
    return low, high, float(centre) + mean, np.sqrt(max(squares / len(values) - mean * mean, 0.0))


@kernel(inner=True, counts_references=False)
def _add_up(values: Floats, centre: np.float32, blocks: Floats) -> None:
    """`blocks` holds the lowest values, the highest, the sums and the sums of squares."""
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        for place in range(len(block)):
            value = block[place]
            blocks[0, place] = value if value < blocks[0, place] else blocks[0, place]
            blocks[1, place] = value if value > blocks[1, place] else blocks[1, place]
            blocks[2, place] += value - centre
            blocks[3, place] += (value - centre) * (value - centre)


@kernel(inner=True, counts_references=False)
def _raise(values: Floats, origin: np.float32, scale: np.float32, gamma: np.float32) -> None:
    for position in range(len(values)):
        values[position] = unit_power((values[position] - origin) * scale, gamma)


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
