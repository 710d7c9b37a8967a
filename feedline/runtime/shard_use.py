"""When in an epoch each shard is needed."""

import functools
from collections.abc import Callable

import numpy as np

from feedline.batch import Collator
from feedline.plan.groups import Lifetimes
from feedline.plan.order import Numbers


def shard_lifetimes(collator: Collator, *, windowed: bool) -> Callable[[int], Lifetimes]:
    """For any epoch."""
    plan = collator.plan
    if plan.shard_groups:
        return functools.partial(plan.shard_groups.lifetimes, rank=plan.rank.number, world_size=plan.rank.world_size)
    if plan.groups and windowed:
        return plan.groups.lifetimes
    first = np.full(len(collator.store.manifest.shards), plan.steps)
    stop = np.zeros(len(collator.store.manifest.shards), int)
    for number, bucket in enumerate(plan.buckets):
        own = collator.store.index.numbers("shard")[collator.dataset_rows(bucket.members)]
        if plan.order.shuffle or plan.order.shortest_first:
            first[own] = 0
            stop[own] = plan.steps
        else:
            steps = plan.steps_in_order(number)
            np.minimum.at(first, own[: len(steps)], steps)
            np.maximum.at(stop, own[: len(steps)], steps + 1)
    used = np.flatnonzero(stop)
    used = used[np.argsort(first[used], kind="stable")]
    return lambda epoch: Lifetimes(used, first[used], stop[used])


def most_bytes_at_once(lifetimes: Lifetimes, sizes: Numbers) -> int:
    change = np.zeros(lifetimes.stop.max(initial=0) + 1, np.int64)
    np.add.at(change, lifetimes.first, sizes[lifetimes.groups])
    np.subtract.at(change, lifetimes.stop, sizes[lifetimes.groups])
    return int(change.cumsum().max())
