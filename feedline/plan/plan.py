"""The batch at any step, for any rank. It takes constant time, once an epoch of `shard_groups` is laid out."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import ConfigError
from feedline.plan.buckets import BatchLimit, Bucket, best_edges
from feedline.plan.groups import GroupOrder
from feedline.plan.order import Numbers, deal, shuffled_step
from feedline.plan.shard_groups import ShardGroupOrder

# Saved states name this, and tests/plan freezes the order that it stands for.
PLAN_VERSION = 1


@dataclass(frozen=True)
class Order:
    seed: int = 0
    shuffle: bool = False
    shortest_first: bool = False


class Rank(NamedTuple):
    number: int = 0
    world_size: int = 1


class BatchIndices(NamedTuple):
    """What goes into one rank's batch at one step."""

    epoch: int
    """Seeds the augmentation."""
    bucket: int
    items: Numbers
    """Real ones first, then -1 for each filler row."""
    global_count: int
    """The real items of all ranks."""
    most_on_a_rank: int | None = None
    """The real items of the rank that has most, if they are not spread evenly."""


@dataclass(frozen=True)
class Plan:
    """Divides items into batches. An item is a number: a row of the dataset, a patch or a window."""

    buckets: tuple[Bucket, ...]
    order: Order
    rank: Rank
    limit: BatchLimit
    settings: Mapping[str, Any]
    """The further settings that decide the global batches, for a saved state to be checked against."""
    facts: Mapping[str, Any]
    """For `feedline inspect`."""
    groups: GroupOrder | None = None
    shard_groups: ShardGroupOrder | None = None
    """If there is one, it decides the order, and `groups` has only given it the quotas."""

    @classmethod
    def of(cls, items: Numbers, lengths: Numbers, limit: BatchLimit, buckets: int, order: Order, rank: Rank) -> "Plan":
        """`items` are ascending, and `buckets` is the most that there may be."""
        edges = best_edges(lengths, buckets, limit)
        _check_world_size(limit, int(edges[-1]), rank.world_size)
        bucket_of = np.searchsorted(edges, lengths).astype(np.uint8)  # Bytes, since it is scanned once for each bucket.
        made = []
        for number, edge in enumerate(edges.tolist()):
            inside = bucket_of == number
            members = items[inside]
            by_length = members[np.argsort(lengths[inside], kind="stable")] if order.shortest_first else members
            global_rows = int(limit.rows_and_steps(len(members), edge)[0])
            rows = -(-global_rows // rank.world_size)
            count = limit.served(len(members), global_rows)
            mean_length = lengths.mean(where=inside)
            longest = int(items[np.argmax(lengths == edge)])
            made.append(Bucket(edge, global_rows, rows, members, by_length, count, mean_length, longest))
        settings: dict[str, Any] = {"batch.size": limit.size, "batch.seconds": limit.seconds, "batch.buckets": buckets}
        if limit.last == "drop":  # Short batches hold the same examples as padded ones.
            settings |= {"batch.last": "drop"}
        if limit.quadratic_seconds:
            settings |= {"batch.quadratic_seconds": limit.quadratic_seconds}
        return cls(tuple(made), order, rank, limit, settings, {})

    def with_settings(self, settings: Mapping[str, Any]) -> "Plan":
        return replace(self, settings={**self.settings, **settings})

    def with_facts(self, facts: Mapping[str, Any]) -> "Plan":
        return replace(self, facts={**self.facts, **facts})

    def with_groups(self, groups: GroupOrder) -> "Plan":
        """The same shapes of batches, in the order of `groups`."""
        buckets = (
            replace(bucket, members=own.members, count=self.limit.served(int(own.quotas.sum()), bucket.global_rows))
            for bucket, own in zip(self.buckets, groups.buckets, strict=True)
        )
        return replace(self, buckets=tuple(buckets), groups=groups)

    @cached_property
    def steps(self) -> int:
        """In an epoch."""
        return sum(bucket.steps for bucket in self.buckets)

    @property
    def count(self) -> int:
        """Items in an epoch."""
        return sum(bucket.count for bucket in self.buckets)

    def indices(self, step: int, *, of_all_ranks: bool = False) -> BatchIndices:
        """`step` counts on through all epochs."""
        epoch, batch = divmod(step, self.steps)
        if self.shard_groups:
            return self._indices_by_shard_groups(self.shard_groups, step, Rank() if of_all_ranks else self.rank)
        by_length = self.order.shortest_first and epoch == 0
        shuffle = self.order.shuffle and not by_length
        if self.groups:
            number, start = self.groups.batch(epoch, batch)
        elif shuffle:
            number, start = self._batches[shuffled_step(batch, self.steps, self.order.seed, epoch)].tolist()
        else:
            number, start = self._batches[batch if by_length else self._dataset_order[batch]].tolist()
        bucket = self.buckets[number]
        stop = min(start + bucket.global_rows, bucket.count)
        # Round-robin among the ranks, so that a short batch's real rows spread evenly.
        rank = Rank() if of_all_ranks else self.rank
        rows = bucket.global_rows if of_all_ranks else bucket.rows
        positions = (start + rank.number, stop, rank.world_size)
        if self.groups:
            items = self.groups.deal(epoch, number, positions, rows)
            # With weights an item may come several times in an epoch, and should be augmented anew each time.
            return BatchIndices(step if self.groups.weighted else epoch, number, items, stop - start)
        members = bucket.by_length if by_length else bucket.members
        items = deal(members, positions, rows, shuffle, (self.order.seed, epoch, number))
        return BatchIndices(epoch, number, items, stop - start)

    def rows_at(self, indices: BatchIndices) -> int:
        """The rows of a batch, which are as many on every rank."""
        if self.limit.last != "short":
            return len(indices.items)
        return indices.most_on_a_rank or -(-indices.global_count // self.rank.world_size)

    def steps_in_order(self, bucket: int) -> Numbers:
        """The step of each of a bucket's members that is served, when nothing is shuffled."""
        steps = np.argsort(self._dataset_order)[self._batches[:, 0] == bucket]
        return np.repeat(steps, self.buckets[bucket].global_rows)[: self.buckets[bucket].count]

    def widest(self, values: Numbers) -> list[int]:
        """For each bucket, the largest of a value that every item has, and at least 1."""
        widths = [max(int(values[bucket.members].max()), 1) for bucket in self.buckets]
        # A group of shards that has too many examples for a bucket puts some in longer ones.
        return list(itertools.accumulate(widths, max)) if self.shard_groups else widths

    def identity(self) -> dict[str, Any]:
        """What decides the global batches, given the dataset. Ranks play no part."""
        return {**asdict(self.order), "examples": self.count, **self.settings}

    def totals(self, unit: str) -> dict[str, Any]:
        """`unit` is what the items are, such as examples or patches."""
        cells = sum(bucket.steps * bucket.rows * bucket.edge for bucket in self.buckets) * self.rank.world_size
        if self.limit.last == "short":
            rows = [bucket.count for bucket in self.buckets]
            if self.shard_groups:
                rows = [own * self.rank.world_size for own in self.shard_groups.short_rows(self.rank.world_size)]
            cells = sum(own * bucket.edge for own, bucket in zip(rows, self.buckets, strict=True))
        real_cells = sum(round(bucket.count * bucket.mean_length) for bucket in self.buckets)
        return {unit: self.count, "steps": self.steps, "padding": 1 - real_cells / cells, **self.facts}

    def describe(self) -> dict[str, Any]:
        buckets = [
            {"length": bucket.edge, "rows": bucket.rows, "examples": len(bucket.members), "steps": bucket.steps}
            for bucket in self.buckets
        ]
        return self.totals("examples") | {"buckets": buckets}

    def _indices_by_shard_groups(self, order: ShardGroupOrder, step: int, rank: Rank) -> BatchIndices:
        epoch, batch = divmod(step, self.steps)
        number, real, ranks = order.batch(epoch, batch, rank.world_size)
        own = real[ranks == rank.number]
        items = np.full(-(-self.buckets[number].global_rows // rank.world_size), -1)
        items[: len(own)] = own
        return BatchIndices(step if order.weighted else epoch, number, items, len(real), int(np.bincount(ranks).max()))

    @cached_property
    def _batches(self) -> Numbers:
        """Every batch of an epoch as (bucket, position of its first member), shortest bucket first."""
        numbers = np.repeat(np.arange(len(self.buckets)), [bucket.steps for bucket in self.buckets])
        return np.stack([numbers, np.concatenate([bucket.starts for bucket in self.buckets])], axis=1)

    @cached_property
    def _dataset_order(self) -> Numbers:
        """The batches in the order of their first items."""
        return np.argsort(np.concatenate([bucket.members[bucket.starts] for bucket in self.buckets]))


def _check_world_size(limit: BatchLimit, longest: int, world_size: int) -> None:
    capacity = int(limit.capacity(longest))
    if capacity >= world_size:
        return
    if limit.seconds is None:
        needed = f"`pipeline.batch.size` to at least {world_size}"
    else:
        seconds = math.ceil(world_size * limit.cost(longest) / limit.length_per_second)
        needed = f"`pipeline.batch.seconds` to at least {seconds}"
    raise ConfigError(
        f"a global batch has room for {capacity} of the longest examples, too few to share among {world_size} ranks. "
        f"Raise {needed}."
    )
