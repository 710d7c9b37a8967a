"""The batch at any step, for any rank, in constant time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ConfigError
from feedline.plan.buckets import BatchLimit, best_edges
from feedline.plan.groups import GroupOrder
from feedline.plan.order import deal, shuffled_step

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


@dataclass(frozen=True)
class Bucket:
    edge: int
    global_rows: int
    rows: int
    """On each rank."""
    steps: int
    members: NDArray[np.int64]


class Draw(NamedTuple):
    """One rank's part of one step."""

    epoch: int
    """Keys the randomness of augmentation."""
    bucket: int
    rows: NDArray[np.int64]
    """Rows of the dataset; real ones first, then -1 for each filler."""
    global_count: int


class Plan:
    def __init__(
        self,
        rows: NDArray[np.int64],
        lengths: NDArray[np.int64],
        limit: BatchLimit,
        buckets: int,
        order: Order,
        rank: Rank,
        basis: Mapping[str, Any] | None = None,
    ) -> None:
        """`rows` are the rows to serve, ascending, and `lengths` theirs. `basis` is the settings behind them."""
        self.order = order
        self.rank = rank
        self.limit = limit
        self._basis = basis or {}
        self.examples = len(rows)
        self._most_buckets = buckets
        self._real_cells: list[int] = []
        edges = best_edges(lengths, buckets, limit)
        _check_world_size(limit, int(edges[-1]), rank.world_size)

        homes = np.searchsorted(edges, lengths).astype(np.uint8)  # Bytes, since it is scanned once for each bucket.
        self.buckets: list[Bucket] = []
        self._by_length: list[NDArray[np.int64]] = []
        for number, edge in enumerate(edges.tolist()):
            inside = homes == number
            members = rows[inside]
            self._real_cells.append(int(lengths.sum(where=inside)))
            global_rows, steps = map(int, limit.rows_and_steps(len(members), edge))
            self.buckets.append(Bucket(edge, global_rows, -(-global_rows // rank.world_size), steps, members))
            if order.shortest_first:
                self._by_length.append(members[np.argsort(lengths[inside], kind="stable")])

        # Every batch of an epoch as (bucket, position of its first member), shortest bucket first.
        self._batches = np.concatenate(
            [
                np.stack([np.full(bucket.steps, number), np.arange(bucket.steps) * bucket.global_rows], axis=1)
                for number, bucket in enumerate(self.buckets)
            ]
        )
        first_rows = np.concatenate([bucket.members[:: bucket.global_rows] for bucket in self.buckets])
        self._dataset_order = np.argsort(first_rows)
        self.steps = len(self._batches)
        self.groups: GroupOrder | None = None
        self.window: int | None = None
        self._mixed = False

    def group(
        self,
        groups: Sequence[NDArray[np.int64]],
        datasets: NDArray[np.int64],
        weights: Sequence[float] | None,
        window: int | None,
        basis: Mapping[str, Any],
    ) -> None:
        """Order by the group of each bucket's members, as `GroupOrder` does. The shapes of batches stay."""
        members = [bucket.members for bucket in self.buckets]
        sizes = [bucket.global_rows for bucket in self.buckets]
        self.groups = order = GroupOrder(members, groups, sizes, datasets, weights, window, self.order.seed)
        shares = [total / len(own) for total, own in zip(order.totals, members, strict=True)]
        self._real_cells = [round(cells * share) for cells, share in zip(self._real_cells, shares, strict=True)]
        self.buckets = [
            replace(bucket, members=cells.members, steps=-(-total // bucket.global_rows))
            for bucket, cells, total in zip(self.buckets, order.cells, order.totals, strict=True)
        ]
        self.steps = sum(bucket.steps for bucket in self.buckets)
        self.examples = sum(order.totals)
        self.window = window
        self._mixed = weights is not None
        self._basis = {**self._basis, **basis}

    def steps_in_order(self, bucket: int) -> NDArray[np.int64]:
        """The step of each of a bucket's members, when nothing is shuffled."""
        steps = np.argsort(self._dataset_order)[self._batches[:, 0] == bucket]
        return np.repeat(steps, self.buckets[bucket].global_rows)[: len(self.buckets[bucket].members)]

    def draw(self, step: int) -> Draw:
        """`step` counts on through all epochs."""
        epoch, batch = divmod(step, self.steps)
        if self.groups:
            number, start = self.groups.batch(epoch, batch)
            bucket = self.buckets[number]
            stop = min(start + bucket.global_rows, self.groups.totals[number])
            rows = self.groups.deal(epoch, number, (start + self.rank.number, stop, self.rank.world_size), bucket.rows)
            # An example may come several times in a mixture's epoch, and should be augmented anew each time.
            return Draw(step if self._mixed else epoch, number, rows, stop - start)
        by_length = self.order.shortest_first and epoch == 0
        shuffle = self.order.shuffle and not by_length
        if shuffle:
            batch = shuffled_step(batch, self.steps, self.order.seed, epoch)
        elif not by_length:
            batch = int(self._dataset_order[batch])
        number, start = self._batches[batch].tolist()
        bucket = self.buckets[number]
        members = self._by_length[number] if by_length else bucket.members
        stop = min(start + bucket.global_rows, len(members))
        # Dealt round the ranks like cards, so that a short batch's real rows spread evenly.
        positions = (start + self.rank.number, stop, self.rank.world_size)
        rows = deal(members, positions, bucket.rows, shuffle, (self.order.seed, epoch, number))
        return Draw(epoch, number, rows, stop - start)

    def widest(self, values: NDArray[np.int64]) -> list[int]:
        """For each bucket, the largest of a value that every dataset row has, and at least 1."""
        return [max(int(values[bucket.members].max()), 1) for bucket in self.buckets]

    def identity(self) -> dict[str, Any]:
        """What decides the global batches, given the dataset. Ranks play no part."""
        return {
            **asdict(self.order),
            "batch.size": self.limit.size,
            "batch.seconds": self.limit.seconds,
            "batch.buckets": self._most_buckets,
            "examples": self.examples,
            **self._basis,
        }

    def totals(self, unit: str) -> dict[str, Any]:
        """`unit` is what the plan deals, such as examples or patches."""
        cells = sum(bucket.steps * bucket.rows * bucket.edge for bucket in self.buckets) * self.rank.world_size
        return {
            unit: self.examples,
            "steps": self.steps,
            "padding": 1 - sum(self._real_cells) / cells,
            **({"mix": self.groups.served.tolist()} if self.groups and self._mixed else {}),
        }

    def describe(self) -> dict[str, Any]:
        return self.totals("examples") | {
            "buckets": [
                {"length": bucket.edge, "rows": bucket.rows, "examples": len(bucket.members), "steps": bucket.steps}
                for bucket in self.buckets
            ],
        }


def _check_world_size(limit: BatchLimit, longest: int, world_size: int) -> None:
    capacity = int(limit.capacity(longest))
    if capacity >= world_size:
        return
    if limit.seconds is None:
        needed = f"`pipeline.batch.size` to at least {world_size}"
    else:
        needed = f"`pipeline.batch.seconds` to at least {math.ceil(world_size * longest / limit.length_per_second)}"
    raise ConfigError(
        f"a global batch has room for {capacity} of the longest examples, too few to share among {world_size} ranks. "
        f"Raise {needed}."
    )
