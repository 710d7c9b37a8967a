"""Gives a plan the order of `pipeline.shard_groups`, and says if the dataset does not suit that number of groups."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ConfigError, warn
from feedline.plan.buckets import Bucket
from feedline.plan.grouping import digest_of
from feedline.plan.order import Numbers
from feedline.plan.plan import Plan
from feedline.plan.shard_groups import GroupMembers, ShardGroupOrder
from feedline.plan.slots import FILLER
from feedline.utils.formatting import counted

# Beyond these, a warning says that the groups cost too much.
_MOST_WASTE = 0.03
_MOST_FETCHES = 1.25
_WAY_OUT = (
    "Lower `pipeline.shard_groups`, for example to the number of machines, or preprocess with a smaller `shard_size`."
)


def with_shard_groups(
    plan: Plan,
    items: Numbers,
    lengths: Numbers,
    shards: NDArray[np.int32],
    datasets: Numbers,
    groups: int,
    window: int | None,
) -> Plan:
    """`lengths` and `shards` are those of the plan's `items`, and `datasets` has the dataset of each shard."""
    used = int(np.count_nonzero(np.bincount(shards)))
    if groups > used:
        raise ConfigError(
            f"`pipeline.shard_groups` is {groups}, but the examples to train on are in only {counted(used, 'shard')}. "
            f"Lower it to at most {used}, or preprocess with a smaller `shard_size`."
        )
    edges = np.array([bucket.edge for bucket in plan.buckets])
    quotas = None
    if plan.groups:
        quotas = [own._replace(members=np.searchsorted(items, own.members)) for own in plan.groups.buckets]
    members = GroupMembers(items, np.searchsorted(edges, lengths).astype(np.uint8), shards, quotas)
    order = ShardGroupOrder(members, edges, plan.limit, plan.order.seed, groups, datasets, window)
    if not order.slots:
        raise ConfigError(
            f"`pipeline.shard_groups`: {groups} groups of these shards cannot fill one batch, so `batch.last: drop` "
            "leaves nothing. Lower it, or use `last: pad`."
        )
    if not order.has_examples_for_every_batch():
        raise ConfigError(
            f"`pipeline.shard_groups`: batches have too few rows to take turns among {groups} groups, and some would "
            "have no example. Lower it, or make `pipeline.batch` larger."
        )
    grouped = replace(plan, buckets=_buckets(plan, order, lengths), shard_groups=order)
    _warn_of_cost(plan, grouped, groups, used, len(order.shard_of_part))
    # This order depends on which examples share a shard.
    settings = {"shard_groups": groups, "shards": digest_of([shards])} | ({"shuffle_window": window} if window else {})
    facts = {"groups": groups, "shards": used, "shared_shards": int((np.bincount(order.shard_of_part) > 1).sum())}
    return grouped.with_settings(settings).with_facts({"shard_groups": facts})


def _buckets(plan: Plan, order: ShardGroupOrder, lengths: Numbers) -> tuple[Bucket, ...]:
    """Their counts and mean lengths are the first epoch's. Which examples move to a longer bucket differs later."""
    made = []
    for number, (slots, table) in enumerate(zip(order.slots, order.layout(0).tables, strict=True)):
        merged = [bucket for bucket, into in zip(plan.buckets, order.merged, strict=True) if into == number]
        served = table[table != FILLER]
        made.append(
            replace(
                merged[-1],
                global_rows=slots.rows,
                rows=-(-slots.rows // plan.rank.world_size),
                members=np.concatenate([own.members for own in merged]) if merged[1:] else merged[0].members,
                count=len(served),
                filler=slots.size - len(served),
                mean_length=lengths[served].mean(),
            )
        )
    return tuple(made)


def _warn_of_cost(plain: Plan, grouped: Plan, groups: int, shards: int, parts: int) -> None:
    costs = []
    if _padding(grouped) > _padding(plain) + _MOST_WASTE:
        costs.append(f"raises the padding from {_padding(plain):.1%} to {_padding(grouped):.1%}")
    if grouped.count < plain.count * (1 - _MOST_WASTE):
        costs.append(f"makes `batch.last: drop` leave out {plain.count - grouped.count:,} more examples in each epoch")
    if parts > shards * _MOST_FETCHES:
        costs.append(f"has shards fetched up to {parts / shards:.2f} times in each epoch")
    if costs:
        warn(
            f"`pipeline.shard_groups`: {counted(shards, 'shard')} with {plain.count:,} examples do not divide evenly "
            f"into {groups} groups, which {' and '.join(costs)}. {_WAY_OUT}"
        )


def _padding(plan: Plan) -> float:
    """Of the global batches, so that all ranks say the same."""
    cells = sum(bucket.steps * bucket.global_rows * bucket.edge for bucket in plan.buckets)
    return 1 - sum(bucket.count * bucket.mean_length for bucket in plan.buckets) / cells
