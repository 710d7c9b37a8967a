"""Ties a plan to the shards behind it: mixing by dataset, shuffling by shard, and when each shard is needed."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from feedline.batch import Feed
from feedline.config.schema import Config
from feedline.config.splits import TRAIN
from feedline.errors import ConfigError
from feedline.plan.groups import Lifetimes
from feedline.plan.plan import Draw

Numbers = NDArray[np.int64]


def group_by_storage(feed: Feed, config: Config, split: str) -> None:
    weights = list(config.weights().values())
    window = config.pipeline.shuffle_window
    store = feed.store
    if split != TRAIN or (len(weights) == 1 and not window):
        return
    shards = _shards_of_members(feed)
    datasets = store.dataset_of_shard
    served = {number for own in shards for number in np.flatnonzero(np.bincount(datasets[own])).tolist()}
    if idle := [folder for number, folder in enumerate(store.folders) if number not in served]:
        raise ConfigError(f"`pipeline.mix`: {idle[0]} has no example to train on. Remove it, or check its splits.")
    basis = {"mix": [round(weight / sum(weights), 9) for weight in weights]} if len(weights) > 1 else {}
    if window:
        # This order depends on which examples share a shard.
        layout = hashlib.sha256(b"".join(own.tobytes() for own in shards)).hexdigest()[:16]
        feed.plan.group(
            shards, datasets, weights if basis else None, window, {**basis, "shuffle_window": window, "shards": layout}
        )
    else:
        feed.plan.group([datasets[own] for own in shards], np.arange(len(weights)), weights, None, basis)


def shard_lifetimes(feed: Feed) -> Callable[[int], Lifetimes]:
    """For any epoch."""
    plan = feed.plan
    if plan.groups and plan.window:
        return plan.groups.lifetimes
    shards = _shards_of_members(feed)
    first = np.full(len(feed.store.manifest.shards), plan.steps)
    stop = np.zeros(len(feed.store.manifest.shards), int)
    for number, own in enumerate(shards):
        if plan.order.shuffle or plan.order.shortest_first:
            first[own] = 0
            stop[own] = plan.steps
        else:
            steps = plan.steps_in_order(number)
            np.minimum.at(first, own, steps)
            np.maximum.at(stop, own, steps + 1)
    used = np.flatnonzero(stop)
    used = used[np.argsort(first[used], kind="stable")]
    return partial(_always, Lifetimes(used, first[used], stop[used]))


def most_bytes_at_once(lifetimes: Lifetimes, sizes: Numbers) -> int:
    change = np.zeros(lifetimes.stop.max() + 1, np.int64)
    np.add.at(change, lifetimes.first, sizes[lifetimes.groups])
    np.subtract.at(change, lifetimes.stop, sizes[lifetimes.groups])
    return int(change.cumsum().max())


def _always(lifetimes: Lifetimes, epoch: int) -> Lifetimes:
    return lifetimes


def _shards_of_members(feed: Feed) -> Sequence[Numbers]:
    shards = feed.store.index.numbers("shard")
    return [
        shards[feed.rows_in(Draw(0, number, bucket.members, 0))].astype(np.int32)
        for number, bucket in enumerate(feed.plan.buckets)
    ]
