"""The order of examples that come in groups: the datasets of a mixture, classes, or shards in a moving window.

In each epoch the groups are put in a sequence, and a window moves along it one group at a time. At each of these
stages, every group in the window gives an equal slice of its quota, and the slices are shuffled together. A quota is
taken from endless shuffled passes over its group, so a quota of any size sees every example equally often.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import kernel
from feedline.plan.buckets import BatchLimit, Bucket
from feedline.plan.order import (
    GROUP_ORDER,
    PASS_ORDER,
    STAGE_ORDER,
    STEP_ORDER,
    Numbers,
    below,
    epoch_key,
    mix,
    permuted,
    uniforms,
)


class GroupedBucket(NamedTuple):
    """One bucket's members, sorted by group, and for each group where they start, their count and their quota."""

    members: Numbers
    starts: Numbers
    counts: Numbers
    quotas: Numbers


class Lifetimes(NamedTuple):
    """The steps of an epoch, from `first` up to `stop`, in which each group may be needed."""

    groups: Numbers
    first: Numbers
    stop: Numbers


class _Epoch(NamedTuple):
    sequence: Numbers
    reached: list[Numbers]
    """For each bucket, the examples that come before each stage."""
    batches: Numbers
    """(bucket, position of its first member), in order."""
    stages: Numbers
    """The stage of each batch's last member."""


class GroupOrder:
    def __init__(
        self,
        buckets: Sequence[Bucket],
        limit: BatchLimit,
        seed: int,
        groups: Sequence[NDArray[np.integer]],
        datasets: Numbers,
        weights: Sequence[float] | None,
        window: int | None,
        *,
        exact: bool = False,
    ) -> None:
        """`groups` has the group of each bucket's members, and `datasets` the dataset of each group.

        To balance classes, each class is a dataset. With `exact`, equal weights give equal counts.
        """
        counts = np.stack([np.bincount(own, minlength=len(datasets)) for own in groups])
        self._groups = np.flatnonzero(counts.any(axis=0))
        counts = counts[:, self._groups]
        self._datasets = datasets[self._groups]
        quotas = counts if weights is None else _quotas(counts, self._datasets, weights, exact)
        self.buckets = [
            GroupedBucket(
                bucket.members[np.argsort(own, kind="stable")], np.cumsum(count) - count, count.copy(), quota.copy()
            )
            for bucket, own, count, quota in zip(buckets, groups, counts, quotas, strict=True)
        ]
        self.served = np.bincount(self._datasets, quotas.sum(axis=0)).astype(np.int64)
        """Examples of each dataset in an epoch."""
        self.weighted = weights is not None
        self._window = min(window or len(self._groups), len(self._groups))
        self._seed = seed
        self._batch_rows = [bucket.global_rows for bucket in buckets]
        arrange = functools.partial(_arrange, self.buckets, self._batch_rows, limit, self._datasets, self._window, seed)
        self._epoch = functools.lru_cache(maxsize=3)(arrange)

    def batch(self, epoch: int, step: int) -> tuple[int, int]:
        bucket, start = self._epoch(epoch).batches[step].tolist()
        return bucket, start

    def deal(self, epoch: int, bucket: int, positions: tuple[int, int, int], rows: int) -> Numbers:
        sequence, reached = self._epoch(epoch)[:2]
        return _deal(
            self.buckets[bucket], sequence, reached[bucket], self._window, positions, rows, (self._seed, epoch, bucket)
        )

    def lifetimes(self, epoch: int) -> Lifetimes:
        sequence, reached, _, stages = self._epoch(epoch)
        places = np.arange(len(sequence))
        leaves = np.minimum(places, len(sequence) - self._window)
        ends = leaves.copy()
        # A bucket's batch that is not yet full when a group leaves the window keeps that group waiting.
        for bucket_groups, before, size in zip(self.buckets, reached, self._batch_rows, strict=True):
            last = np.minimum(-(-before[leaves + 1] // size) * size, before[-1]) - 1
            ends = np.maximum(
                ends, np.where(bucket_groups.quotas[sequence] > 0, np.searchsorted(before, last, "right") - 1, 0)
            )
        first = np.searchsorted(stages, places - self._window + 1)
        return Lifetimes(self._groups[sequence], first, np.searchsorted(stages, ends, "right"))


def _quotas(counts: Numbers, datasets: Numbers, weights: Sequence[float], exact: bool) -> Numbers:
    """As many examples as all datasets have, divided by weight, and at least one of each group in each bucket."""
    quotas = np.zeros_like(counts)
    total_weight = sum(weights)
    total = counts.sum()
    for dataset, weight in enumerate(weights):
        columns = np.flatnonzero(datasets == dataset)
        own = counts[:, columns]
        target = weight / total_weight * total
        if exact:
            target = round(target)
        rounded = np.diff(np.rint(np.cumsum(own) * (target / own.sum())), prepend=0).astype(np.int64)
        rounded = np.maximum(rounded, own.ravel() > 0)
        while exact and rounded.sum() > target and rounded.max() > 1:
            rounded[rounded.argmax()] -= 1
        quotas[:, columns] = rounded.reshape(own.shape)
    return quotas


def _arrange(
    bucket_groups: list[GroupedBucket],
    batch_rows: list[int],
    limit: BatchLimit,
    datasets: Numbers,
    window: int,
    seed: int,
    epoch: int,
) -> _Epoch:
    chance = uniforms((seed, epoch, GROUP_ORDER, 0), np.arange(len(datasets)), 2)
    # Each dataset's groups are spread evenly along the sequence, so that every window holds about the same mixture.
    places = np.empty(len(datasets))
    for dataset in np.unique(datasets):
        own = np.flatnonzero(datasets == dataset)
        places[own[np.argsort(chance[own, 0], kind="stable")]] = (np.arange(len(own)) + chance[own, 1]) / len(own)
    sequence = np.argsort(places, kind="stable")
    reached = [
        _reach(each.quotas, sequence, window, (seed, epoch, number)) for number, each in enumerate(bucket_groups)
    ]

    starts = [
        np.arange(0, limit.served(before[-1], size), size) for before, size in zip(reached, batch_rows, strict=True)
    ]
    lasts = (
        np.minimum(own + size, before[-1]) - 1 for own, size, before in zip(starts, batch_rows, reached, strict=True)
    )
    stages = np.concatenate(
        [np.searchsorted(before, last, "right") - 1 for before, last in zip(reached, lasts, strict=True)]
    )
    batches = np.stack(
        [np.repeat(np.arange(len(bucket_groups)), list(map(len, starts))), np.concatenate(starts)], axis=1
    )
    order = np.lexsort((uniforms((seed, epoch, STEP_ORDER, 0), np.arange(len(stages)), 1)[:, 0], stages))
    return _Epoch(sequence, reached, batches[order], stages[order])


@kernel()
def _taken(quota: int, place: int, stage: int, shape: tuple[int, int], key: np.uint64) -> int:
    """Of the group at this place in the sequence, by the end of a stage. `shape` is (window, groups)."""
    window, groups = shape
    slices = 0 if stage < 0 else window if stage == groups - window else min(max(stage + window - place, 0), window)
    return (quota * slices + below(mix(key, place), window)) // window


@kernel(release_gil=True)
def _reach(quotas: Numbers, sequence: Numbers, window: int, key: tuple[int, int, int]) -> Numbers:
    shape = (window, len(sequence))
    rounding = mix(epoch_key(key[0], key[1], GROUP_ORDER), key[2] + 1)
    reached = np.zeros(len(sequence) - window + 2, np.int64)
    for stage in range(len(reached) - 1):
        reached[stage + 1] = reached[stage]
        for place in range(stage, stage + window):
            quota = quotas[sequence[place]]
            reached[stage + 1] += _taken(quota, place, stage, shape, rounding) - _taken(
                quota, place, stage - 1, shape, rounding
            )
    return reached


@kernel()
def _deal(
    bucket_groups: GroupedBucket,
    sequence: Numbers,
    reached: Numbers,
    window: int,
    positions: tuple[int, int, int],
    rows: int,
    key: tuple[int, int, int],
) -> Numbers:
    seed, epoch, bucket = key
    shape = (window, len(sequence))
    stage = 0
    rounding = mix(epoch_key(seed, epoch, GROUP_ORDER), bucket + 1)
    stage_key = mix(epoch_key(seed, epoch, STAGE_ORDER), bucket)
    dealt = np.full(rows, -1, np.int64)
    for slot, position in enumerate(range(positions[0], positions[1], positions[2])):
        while reached[stage + 1] <= position:
            stage += 1
        left = permuted(position - reached[stage], reached[stage + 1] - reached[stage], mix(stage_key, stage))
        for place in range(stage, stage + window):
            group = sequence[place]
            before = _taken(bucket_groups.quotas[group], place, stage - 1, shape, rounding)
            size = _taken(bucket_groups.quotas[group], place, stage, shape, rounding) - before
            if left < size:
                passes, member = divmod(
                    epoch * bucket_groups.quotas[group] + before + left, bucket_groups.counts[group]
                )
                pass_key = mix(mix(epoch_key(seed, passes, PASS_ORDER), bucket), group)
                dealt[slot] = bucket_groups.members[
                    bucket_groups.starts[group] + permuted(member, bucket_groups.counts[group], pass_key)
                ]
                break
            left -= size
    return dealt
