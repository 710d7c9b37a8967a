"""Deals shards into groups that have about as many examples of every length.

A *part* is what is dealt: a whole shard, or a piece of one where whole shards cannot make the groups equal. Loads are
whole numbers and no sum of floats is left to NumPy, so that ranks on different processors find the same groups.
"""

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Doubles, kernel
from feedline.plan.order import Numbers, below, epoch_key, evenly_spread, mix, permutation

# A group may be this much larger than the mean before one of its shards is cut, which two ranks then have to fetch.
_TOLERANCE = 0.01
_TRIES_A_PART = 40
# A few parts need more tries each, since fewer of their swaps help.
_TRIES_FOR_FEW_PARTS = 400_000
_CANDIDATES = 8


def first_dealing(sizes: Numbers, groups: int) -> Numbers:
    """The group of each part: the largest first, each to the group that has least so far."""
    dealing = np.empty(len(sizes), np.int64)
    totals = np.zeros(groups, np.int64)
    for part in np.argsort(-sizes, kind="stable").tolist():
        dealing[part] = totals.argmin()
        totals[dealing[part]] += sizes[part]
    return dealing


def group_loads(dealing: Numbers, loads: Numbers, groups: int) -> Numbers:
    """The sum of the loads of each group's parts."""
    totals = np.zeros((groups, *loads.shape[1:]), np.int64)
    np.add.at(totals, dealing, loads)
    return totals


def swapped(
    dealing: Numbers, loads: Numbers, groups: int, limits: Numbers, costs: Numbers, key: tuple[int, int, int]
) -> Numbers:
    """The dealing after many random swaps, none of which takes the groups further above `limits`.

    With the mean as the limit that evens the groups out. With limits that they all keep, it shuffles the parts.
    `loads` has a column for each limit, and `costs` says how much an excess in each column matters.
    """
    tries = max(_TRIES_A_PART * len(loads), min(8 * len(loads) ** 2, _TRIES_FOR_FEW_PARTS))
    dealing = dealing.copy()
    excess = group_loads(dealing, loads, groups) - limits
    _swap(dealing, np.ascontiguousarray(loads), excess, costs.astype(np.float64), tries, key)
    return dealing


@kernel(release_gil=True)
def _swap(
    dealing: Numbers, loads: Numbers, excess: Numbers, costs: Doubles, tries: int, key: tuple[int, int, int]
) -> None:
    parts, columns = loads.shape
    shared = epoch_key(key[0], key[1], key[2])
    for attempt in range(tries):
        part = below(mix(shared, 2 * attempt), parts)
        # A number beyond the parts names a group, which takes the part and gives nothing back.
        other = below(mix(shared, 2 * attempt + 1), parts + len(excess))
        source = dealing[part]
        target = dealing[other] if other < parts else other - parts
        if source == target:
            continue
        change = 0.0
        for column in range(columns):
            moved = loads[part, column] - (loads[other, column] if other < parts else 0)
            before = max(excess[source, column], 0) ** 2 + max(excess[target, column], 0) ** 2
            after = max(excess[source, column] - moved, 0) ** 2 + max(excess[target, column] + moved, 0) ** 2
            change += costs[column] * (after - before)
        if change > 0:
            continue
        for column in range(columns):
            moved = loads[part, column] - (loads[other, column] if other < parts else 0)
            excess[source, column] -= moved
            excess[target, column] += moved
        dealing[part] = target
        if other < parts:
            dealing[other] = source


def cut_to_even(dealing: Numbers, sizes: Numbers, groups: int) -> list[tuple[int, float, int]]:
    """Cuts that leave no group much above the mean: each a part, a fraction of what is left of it, and its taker."""
    sizes = sizes.copy()
    totals = group_loads(dealing, sizes, groups)
    mean = -(-int(totals.sum()) // groups)
    most = int(mean * (1 + _TOLERANCE))
    cuts = []
    while totals.max() > most:
        giver = int(totals.argmax())
        taker = int(totals.argmin())
        part = int(np.where(dealing == giver, sizes, 0).argmax())
        amount = int(min(totals[giver] - mean, most - totals[taker], sizes[part]))
        cuts.append((part, amount / int(sizes[part]), taker))
        sizes[part] -= amount
        totals[giver] -= amount
        totals[taker] += amount
    return cuts


def piece_of(members: Numbers, buckets: NDArray[np.uint8], fraction: float) -> Numbers:
    """That fraction of a part's members, with the same mixture of lengths."""
    by_length = members[np.argsort(buckets[members], kind="stable")]
    return by_length[evenly_spread(round(fraction * len(members)), len(members), 0.5)]


def steady_sequence(counts: Numbers, key: tuple[int, int, int, int]) -> Numbers:
    """A random order of a group's parts in which every stretch has about the same mixture of the columns of `counts`.

    Buckets are served at a steady rate. If a stretch of shards lacked long examples, that bucket would run ahead of
    the window, and more shards would be needed at once.
    """
    fractions_of_columns = counts / np.maximum(counts.sum(axis=0), 1)
    fractions_of_all = counts.sum(axis=1, keepdims=True) / max(counts.sum(), 1)
    sequence = permutation(len(counts), key)
    _steady(sequence, (fractions_of_columns - fractions_of_all) * counts.any(axis=0))
    return sequence


@kernel()
def _steady(sequence: Numbers, deviations: Doubles) -> None:
    drift = np.zeros(deviations.shape[1])
    for place in range(1, len(sequence)):
        for column in range(len(drift)):
            drift[column] += deviations[sequence[place - 1], column]
        best = place
        least = np.inf
        for candidate in range(place, min(place + _CANDIDATES, len(sequence))):
            # The product, not the distance, which would leave all the unusual shards for the end.
            product = 0.0
            for column in range(len(drift)):
                product += drift[column] * deviations[sequence[candidate], column]
            if product < least:
                best = candidate
                least = product
        sequence[place], sequence[best] = sequence[best], sequence[place]
