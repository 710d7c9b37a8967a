"""Divides groups of examples among splits, so that each split gets its fraction of each class."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from feedline.config.splits import TRAIN

# Trying exchanges takes the square of their number, and with more groups the first division is close already.
_MAX_GROUPS_EXCHANGED = 1000


def stratified(
    groups: Mapping[str, Counter[str]], fractions: dict[str, float], fixed: dict[str, str]
) -> dict[str, str]:
    """The split of each group.

    Args:
        groups: Each group's number of examples of each class. Their order decides among groups that are alike.
        fractions: Of each split but train.
        fixed: The splits of the groups that must not move.
    """
    by_split = {TRAIN: 1 - sum(fractions.values()), **fractions}
    # How many examples each split is short of, for each class, and under None for all classes.
    short: dict[str, dict[str | None, float]] = {split: {} for split in by_split}

    def add(group: str, chosen: str) -> None:
        for split, fraction in by_split.items():
            for label, count in (*groups[group].items(), (None, groups[group].total())):
                short[split][label] = short[split].get(label, 0) + count * (fraction - (split == chosen))

    def need(group: str, split: str) -> float:
        counts = groups[group]
        by_class = sum(
            count * (short[split].get(label, 0) + count * by_split[split]) for label, count in counts.items()
        )
        return by_class + counts.total() * (short[split].get(None, 0) + counts.total() * by_split[split]) / 4

    splits = dict(fixed)
    for group, split in fixed.items():
        add(group, split)
    # Large groups first, so that small ones can make up the difference.
    free = [group for group in groups if group not in fixed]
    free.sort(key=lambda group: (-groups[group].total(), groups[group].most_common(1)[0][0]))
    for group in free:
        splits[group] = max(by_split, key=lambda split: need(group, split))
        add(group, splits[group])
    for split in by_split:
        sizes = Counter(splits.values())
        if not sizes[split] and (spare := [group for group in free if sizes[splits[group]] > 1]):
            splits[max(reversed(spare), key=lambda group: sizes[splits[group]])] = split
    if free and len(groups) <= _MAX_GROUPS_EXCHANGED and any(counts.total() > 1 for counts in groups.values()):
        _improve(groups, by_split, splits, free)
    return splits


def _improve(
    groups: Mapping[str, Counter[str]], fractions: dict[str, float], splits: dict[str, str], free: list[str]
) -> None:
    """Move a group, or exchange two, for as long as that brings the splits nearer to their fractions."""
    labels = sorted({label for counts in groups.values() for label in counts})
    names = list(fractions)
    counts = np.array([[*(each[label] for label in labels), each.total()] for each in groups.values()], float)
    totals = counts.sum(axis=0)
    # As in a chi-squared test, an example of a rare class counts for more. The weights are whole numbers, whose sums
    # are exact, so that every machine of a job comes to the same division.
    weights = np.ceil(np.sqrt(totals[-1] / totals))
    place = np.array([names.index(splits[group]) for group in groups])
    is_free = np.isin(list(groups), free)
    counts *= weights
    targets = np.rint(np.outer(list(fractions.values()), totals * weights))
    products = counts @ counts.T
    squares = np.diag(products)
    distances = squares[:, None] + squares - 2 * products
    rows = np.arange(len(groups))
    for _ in range(len(groups)):
        excess = np.stack([counts[place == number].sum(axis=0) for number in range(len(names))]) - targets
        pull = counts @ excess.T
        pull -= pull[rows, place][:, None]
        # Half of the change in the squared error. No move may leave a split empty.
        may_move = is_free & (np.bincount(place)[place] > 1)
        moves = np.where(may_move[:, None], pull + squares[:, None], 0)
        swaps = np.where(is_free[:, None] & is_free, pull[:, place] + pull[:, place].T + distances, 0)
        if min(moves.min(), swaps.min()) >= 0:
            break
        if moves.min() <= swaps.min():
            row, target = divmod(int(moves.argmin()), len(names))
            place[row] = target
        else:
            first, second = divmod(int(swaps.argmin()), len(groups))
            place[first], place[second] = place[second], place[first]
    splits.update(zip(groups, (names[number] for number in place), strict=True))
