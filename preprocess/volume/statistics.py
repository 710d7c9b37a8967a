"""Each channel's mean and deviation over the train split, kept apart for each number of channels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.preprocess.preprocessor import Totals


def totals_of(image: NDArray[Any]) -> Totals:
    channels = image.shape[3]
    sums = np.zeros(channels)
    squares = np.zeros(channels)
    for plane in image:  # So that the float64 copy stays in the cache.
        values = plane.reshape(-1, channels).astype(np.float64)
        sums += values.sum(axis=0)
        squares += np.square(values).sum(axis=0)
    count = np.array([image.size / channels])
    return {f"count/{channels}": count, f"sums/{channels}": sums, f"squares/{channels}": squares}


def fit_statistics(totals: Totals) -> dict[str, dict[str, list[float]]]:
    statistics = {}
    for channels in sorted({name.partition("/")[2] for name in totals}):
        mean = totals[f"sums/{channels}"] / totals[f"count/{channels}"]
        variance = totals[f"squares/{channels}"] / totals[f"count/{channels}"] - mean**2
        # A constant channel is only shifted. What variance it seems to have is rounding.
        std = np.sqrt(np.where(variance > 1e-12 * mean**2, variance, 1))
        statistics[channels] = {"mean": mean.tolist(), "std": std.tolist()}
    return statistics
