"""Divides examples into folds for cross-validation.

The folds do not depend on `pipeline.seed`, so that runs with different seeds validate on the same examples.
"""

import numpy as np

from feedline.plan.order import FOLD, Numbers, uniforms

# Fractions of a class are whole multiples of 1 / this, so that every machine compares them alike.
_RESOLUTION = 1 << 24


def assign_folds(groups: Numbers, classes: Numbers, count: int) -> Numbers:
    """The fold of each example. A group stays whole, and each class is spread as evenly as the groups allow.

    Groups and classes are numbered from 0, with no number unused.
    """
    sizes = np.bincount(groups)
    chance = uniforms((0, 0, FOLD, 0), np.arange(len(sizes)), 1)[:, 0]
    if len(sizes) == len(groups):
        folds = np.empty(len(groups), np.int64)
        folds[np.lexsort((chance[groups], classes))] = np.arange(len(groups)) % count
        return folds

    class_sizes = np.bincount(classes)
    pairs, pair_sizes = np.unique(groups * len(class_sizes) + classes, return_counts=True)
    pair_groups, pair_classes = np.divmod(pairs, len(class_sizes))
    fractions = pair_sizes * _RESOLUTION // class_sizes[pair_classes]
    bounds = np.searchsorted(pair_groups, np.arange(len(sizes) + 1))

    held = np.zeros((count, len(class_sizes)), np.int64)
    fold_sizes = np.zeros(count, np.int64)
    fold_of_group = np.empty(len(sizes), np.int64)
    # Largest first, each group joins the fold that has the least of its classes, or at a tie the smallest fold.
    for group in np.lexsort((chance, -sizes)).tolist():
        own = slice(bounds[group], bounds[group + 1])
        fold = np.lexsort((fold_sizes, held[:, pair_classes[own]] @ fractions[own]))[0]
        held[fold, pair_classes[own]] += fractions[own]
        fold_sizes[fold] += sizes[group]
        fold_of_group[group] = fold
    return fold_of_group[groups]
