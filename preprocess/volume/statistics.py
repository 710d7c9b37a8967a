"""Statistics of each channel over the train split, kept apart for each number of channels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.preprocess.preprocessor import Totals
from feedline.volume.foreground import spread_sample

_SAMPLED_VOXELS = 50_000
# A volume's quantiles stand for these parts of its values, which are narrowest in the tails, where they are needed.
_RANK_EDGES = (1 - np.cos(np.linspace(0, np.pi, 129))) / 2
_RANKS = (_RANK_EDGES[:-1] + _RANK_EDGES[1:]) / 2
_CLIPPED_AT = (0.005, 0.995)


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
        std = _deviation(mean, totals[f"squares/{channels}"] / totals[f"count/{channels}"])
        statistics[channels] = {"mean": mean.tolist(), "std": std.tolist()}
    return statistics


def foreground_summary(image: NDArray[Any], places: NDArray[np.int64]) -> NDArray[np.float64]:
    """[channels, 2 + quantiles]: the mean, the mean square and the quantiles of the voxels at these flat positions."""
    if not len(places):
        return np.empty(0)
    sample = image.reshape(-1, image.shape[3])[spread_sample(places, _SAMPLED_VOXELS)]
    values = np.sort(sample.T.astype(np.float32), axis=1).astype(np.float64)
    quantiles = values[:, (_RANKS * len(sample)).astype(np.int64)]
    return np.column_stack([values.mean(axis=1), np.square(values).mean(axis=1), quantiles])


def fit_foreground(summaries: list[NDArray[np.float64]]) -> dict[str, dict[str, list[float]]]:
    """What `normalize: ct` needs. As in nnU-Net, every volume counts alike, however large its foreground is."""
    statistics = {}
    by_channel = [summary.reshape(-1, 2 + len(_RANKS)) for summary in summaries if summary.size]
    for channels in sorted(set(map(len, by_channel))):
        volumes = np.stack([each for each in by_channel if len(each) == channels], axis=1)
        mean, square = volumes[..., :2].mean(axis=1).T
        low, high = np.transpose([_pooled_quantiles(channel[:, 2:]) for channel in volumes]).tolist()
        std = _deviation(mean, square).tolist()
        statistics[str(channels)] = {"mean": mean.tolist(), "std": std, "low": low, "high": high}
    return statistics


def _pooled_quantiles(quantiles: NDArray[np.float64]) -> NDArray[np.float64]:
    order = np.argsort(quantiles, axis=None, kind="stable")
    weights = np.tile(np.diff(_RANK_EDGES) / len(quantiles), len(quantiles))[order]
    return np.asarray(np.interp(_CLIPPED_AT, weights.cumsum() - weights / 2, quantiles.reshape(-1)[order]))


def _deviation(mean: NDArray[np.float64], square: NDArray[np.float64]) -> NDArray[np.float64]:
    variance = square - mean**2
    # A constant channel is only shifted. What variance it seems to have is rounding.
    return np.sqrt(np.where(variance > 1e-12 * mean**2, variance, 1))
