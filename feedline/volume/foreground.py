"""Which voxels of a volume its foreground patches can be centred on."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Integers

_FOREGROUND_VOXELS = 4096
_VOXELS_OF_ALL_CLASSES = 4096
_FEWEST_OF_A_CLASS = 16
_MOST_OF_A_CLASS = 512


def foreground_places(image: NDArray[Any], label: NDArray[Any] | None, ignore_label: int | None) -> Integers:
    """Flat positions of the labelled voxels, or without a label map of all but the air."""
    if label is None:
        return np.flatnonzero(image[..., 0] > image[..., 0].min())
    return np.flatnonzero((label != 0) & (label != ignore_label) if ignore_label else label != 0)


def sample_foreground(places: Integers, shape: tuple[int, ...]) -> NDArray[np.int32]:
    """[M, 3]"""
    return np.stack(np.unravel_index(spread_sample(places, _FOREGROUND_VOXELS), shape[:3]), axis=1).astype(np.int32)


def sample_classes(places: Integers, label: NDArray[Any] | None) -> tuple[Integers, Integers]:
    """A sample of each class's flat positions, one after another, and their lengths. Empty unless there are several."""
    if label is None or not len(places) or (classes := label.take(places)).min() == classes.max():
        return places[:0], places[:0]
    order = np.argsort(classes, kind="stable")
    in_order = classes[order]
    groups = np.split(places[order], 1 + np.flatnonzero(in_order[1:] != in_order[:-1]))
    most = min(max(_VOXELS_OF_ALL_CLASSES // len(groups), _FEWEST_OF_A_CLASS), _MOST_OF_A_CLASS)
    samples = [spread_sample(group, most) for group in groups]
    return np.concatenate(samples), np.array(list(map(len, samples)))


def spread_sample(places: Integers, most: int) -> Integers:
    if len(places) <= most:
        return places
    # Steps of the golden ratio spread evenly, and never fall in with the length of a row.
    fractions = np.sort(np.arange(most) * ((5**0.5 - 1) / 2) % 1)
    return places[(fractions * len(places)).astype(np.int64)]
