"""What scalers need, from the train split alone. Sums of squares are taken about each part's mean, to keep digits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]


def moments_of(values: Numbers) -> Numbers:
    """[count, mean, squares about the mean, least, greatest] of each column, without its missing values."""
    known = ~np.isnan(values)
    count = known.sum(axis=0)
    mean = values.sum(axis=0, where=known) / np.maximum(count, 1)
    squares = np.square(values - mean).sum(axis=0, where=known)
    least = values.min(axis=0, where=known, initial=np.inf)
    greatest = values.max(axis=0, where=known, initial=-np.inf)
    return np.stack([count, mean, squares, least, greatest])


def fit_statistics(moments: Numbers) -> dict[str, Any]:
    """From [parts, 5, columns]."""
    counts, means, squares, least, greatest = moments.swapaxes(0, 1)
    total = np.maximum(counts.sum(axis=0), 1)
    mean = (counts * means).sum(axis=0) / total
    variance = (squares + counts * np.square(means - mean)).sum(axis=0) / total
    statistics = {"mean": mean, "std": np.sqrt(variance), "min": least.min(axis=0), "max": greatest.max(axis=0)}
    return {name: np.where(np.isfinite(values), values, 0).tolist() for name, values in statistics.items()}
