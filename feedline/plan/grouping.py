"""Gives a plan a grouped order: to mix datasets, to balance classes, or to shuffle within a window of shards."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ConfigError
from feedline.plan.groups import GroupOrder
from feedline.plan.order import Numbers
from feedline.plan.plan import Plan
from feedline.store.fields import Field
from feedline.store.reader import Store

# Finding a row takes a pass over the classes.
MOST_BALANCED_CLASSES = 10_000


def mixed(plan: Plan, store: Store, rows: Sequence[Numbers], weights: list[float], window: int | None) -> Plan:
    """`rows` has the example behind each member of each bucket."""
    shards = [store.index.numbers("shard")[own].astype(np.int32) for own in rows]
    datasets = store.dataset_of_shard
    if window:
        # This order depends on which examples share a shard.
        plan = plan.with_settings({"shuffle_window": window, "shards": digest_of(shards)})
        order = GroupOrder(
            plan.buckets, plan.limit, plan.order.seed, shards, datasets, weights if len(weights) > 1 else None, window
        )
    else:
        groups = [datasets[own] for own in shards]
        order = GroupOrder(plan.buckets, plan.limit, plan.order.seed, groups, np.arange(len(weights)), weights, None)
    return plan.with_groups(order).with_facts({"mix": order.served.tolist()} if order.weighted else {})


def balanced(plan: Plan, store: Store, rows: Sequence[Numbers], weights: list[float], field: Field) -> Plan:
    """Each class gets an equal part of an epoch, which the datasets that have it divide by their weights."""
    values = np.unique(np.concatenate([np.unique(field.values[own]) for own in rows]))
    if len(values) > MOST_BALANCED_CLASSES:
        raise ConfigError(
            f"`pipeline.balance`: {field.name!r} has {len(values):,} classes in {store.folder}, and at most "
            f"{MOST_BALANCED_CLASSES:,} can be balanced. Balance a coarser field."
        )
    shards = store.index.numbers("shard")
    pairs = [
        np.searchsorted(values, field.values[own]) * len(weights) + store.dataset_of_shard[shards[own]] for own in rows
    ]
    used = np.unique(np.concatenate(pairs))
    classes, datasets = np.divmod(used, len(weights))
    parts = np.take(weights, datasets)
    parts = parts / np.bincount(classes, parts)[classes]
    groups = [np.searchsorted(used, own) for own in pairs]
    order = GroupOrder(
        plan.buckets, plan.limit, plan.order.seed, groups, np.arange(len(used)), parts.tolist(), None, exact=True
    )
    served = np.bincount(classes, order.served).astype(int).tolist()
    plan = plan.with_settings({"balance": field.name, "the balanced classes": digest_of(groups)})
    return plan.with_groups(order).with_facts({"balance": dict(zip(map(field.label, values), served, strict=True))})


def digest_of(arrays: Iterable[NDArray[Any]]) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]
