"""The order in which each slice of a global batch comes from one group of shards, so that a rank reads only its own.

Steps and shapes have to be the same in every epoch. So the shards are first dealt as evenly as possible, and the
buckets get the slots that this dealing needs, and a few more. Each epoch then deals anew, by swaps that keep every
group within its slots.
"""

import os
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.plan.buckets import BatchLimit
from feedline.plan.dealing import cut_to_even, first_dealing, group_loads, piece_of, steady_sequence, swapped
from feedline.plan.groups import GroupedBucket, Lifetimes
from feedline.plan.order import (
    FIRST_DEALING,
    GROUP_ORDER,
    PASS_ORDER,
    SHARD_DEALING,
    STAGE_ORDER,
    STEP_ORDER,
    Numbers,
    evenly_spread,
    permutation,
    uniforms,
)
from feedline.plan.slots import FILLER, fill_empty_batches, slots_for_all, slots_without_filler

# Room beyond what the evenest dealing needs. Without any, hardly two shards could swap groups.
_SLACK = 0.0025
# With weights a shard's load differs a little among epochs. This many are looked at to see how much.
_SAMPLE_EPOCHS = 4
_DEVIATIONS = 2
# The one in use, the next, whose first batches are prefetched, and the one after, whose first shards are.
_EPOCHS_KEPT = 3
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class GroupMembers(NamedTuple):
    """What is to be served. A member is a place in these arrays."""

    items: Numbers
    buckets: NDArray[np.uint8]
    """The shortest one that each fits."""
    shards: NDArray[np.int32]
    quotas: Sequence[GroupedBucket] | None
    """Of a mixture's datasets or of balanced classes, with members in place of items."""


class EpochLayout(NamedTuple):
    tables: list[NDArray[np.signedinteger]]
    """For each bucket, the member in each slot."""
    steps: list[Numbers]
    """For each bucket, the step of each batch."""
    batches: Numbers
    """(bucket, batch) for each step."""


class ShardGroupOrder:
    def __init__(
        self,
        members: GroupMembers,
        edges: Numbers,
        limit: BatchLimit,
        seed: int,
        groups: int,
        datasets: Numbers,
        window: int | None,
    ) -> None:
        """`datasets` has the dataset of each shard, and `window` counts the shards of all groups together."""
        self.groups = groups
        self.weighted = members.quotas is not None
        self._items = members.items
        self._buckets = members.buckets
        self._quotas = members.quotas
        self._seed = seed
        self._drops = limit.last == "drop"
        self._window = -(-window // groups) if window else None
        self._datasets = datasets
        self._layouts: dict[int, EpochLayout] = {}
        self._locks: dict[int, threading.Lock] = {}

        used = np.bincount(members.shards) > 0
        self.shard_of_part = np.flatnonzero(used)
        self._parts = (np.cumsum(used) - 1).astype(np.int32)[members.shards]
        """The part that each member is in."""
        self.edges = edges
        self._dealing, needed = self._deal_evenly()
        slots = (
            slots_without_filler(-needed, edges, groups, limit)
            if self._drops
            else slots_for_all(needed, edges, groups, limit)
        )
        # A bucket may be left without a batch, if all its examples find room in longer ones.
        kept = np.array([own.batches > 0 for own in slots])
        self.slots = [own for own in slots if own.batches]
        self.edges = edges[kept]
        self.merged = (np.cumsum(kept) - kept).astype(np.uint8)
        """For each of the given buckets, the one that it has become."""
        self._buckets = self.merged[self._buckets]

    def has_examples_for_every_batch(self) -> bool:
        offered = self._counts(self._served(0)).sum(axis=0).cumsum()
        return bool((offered >= np.cumsum([own.batches for own in self.slots])).all())

    def batch(self, epoch: int, step: int, world_size: int) -> tuple[int, Numbers, Numbers]:
        """The bucket of a global batch, its real items, and the rank of each."""
        layout = self.layout(epoch)
        bucket, batch = layout.batches[step].tolist()
        slots = self.slots[bucket].of_batch(batch)
        members = layout.tables[bucket][slots]
        real = members != FILLER
        return bucket, self._items[members[real]], self.slots[bucket].owners(slots[real], world_size)

    def lifetimes(self, epoch: int, rank: int, world_size: int) -> Lifetimes:
        """Of the shards that this rank reads."""
        layout = self.layout(epoch)
        first = np.full(len(self._datasets), len(layout.batches))
        stop = np.zeros(len(self._datasets), np.int64)
        for own, table, steps in zip(self.slots, layout.tables, layout.steps, strict=True):
            share = own.share(rank, world_size)
            slots = share.start + np.flatnonzero(table[share] != FILLER)
            shards = self.shard_of_part[self._parts[table[slots]]]
            np.minimum.at(first, shards, steps[slots % own.batches])
            np.maximum.at(stop, shards, steps[slots % own.batches] + 1)
        used = np.flatnonzero(stop)
        used = used[np.argsort(first[used], kind="stable")]
        return Lifetimes(used, first[used], stop[used])

    def short_rows(self, world_size: int) -> list[int]:
        """For each bucket, the rows of a rank's batches in the first epoch, if each is cut to the fullest rank's."""
        rows = []
        for own, table in zip(self.slots, self.layout(0).tables, strict=True):
            slots = np.flatnonzero(table != FILLER)
            cells = slots % own.batches * world_size + own.owners(slots, world_size)
            counts = np.bincount(cells, minlength=own.batches * world_size)
            rows.append(int(counts.reshape(-1, world_size).max(axis=1).sum()))
        return rows

    def layout(self, epoch: int) -> EpochLayout:
        if layout := self._layouts.get(epoch):
            return layout
        # All threads reach a new epoch together. A forked child takes a lock of its own, since this one may be held.
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if epoch not in self._layouts:
                self._layouts = dict(list(self._layouts.items())[1 - _EPOCHS_KEPT :]) | {epoch: self._lay_out(epoch)}
            return self._layouts[epoch]

    def _served(self, epoch: int) -> Numbers:
        """The members of an epoch, each as often as it comes."""
        if self._quotas is None:
            return np.arange(len(self._items))
        served = []
        for members, starts, counts, quotas in self._quotas:
            # A quota is spread evenly over its members, and so over their shards. The pattern moves on by one member
            # in each epoch, so that all come equally often.
            places = np.arange(len(members)) - np.repeat(starts, counts) + epoch
            quota = np.repeat(quotas, counts)
            count = np.repeat(counts, counts)
            served.append(np.repeat(members, (places + 1) * quota // count - places * quota // count))
        return np.concatenate(served)

    def _counts(self, served: Numbers) -> Numbers:
        """Of each part in each bucket."""
        cells = self._parts[served].astype(np.int64) * len(self.edges) + self._buckets[served]
        return np.bincount(cells, minlength=len(self.shard_of_part) * len(self.edges)).reshape(-1, len(self.edges))

    def _loads(self, counts: Numbers) -> Numbers:
        """Sums of the buckets' counts, of which a group must not have too much.

        An example fits any longer bucket. So it is the long examples that must not be too many for their slots, or,
        where every slot has to be filled, the short ones that must not be too few.
        """
        return -counts.cumsum(axis=-1) if self._drops else counts[..., ::-1].cumsum(axis=-1)[..., ::-1]

    @property
    def _costs(self) -> Numbers:
        """The cells that are wasted by one example too many in each load."""
        return np.append(np.diff(self.edges), self.edges[-1]) if self._drops else np.diff(self.edges, prepend=0)

    def _deal_evenly(self) -> tuple[Numbers, Numbers]:
        """The group of each part, and the loads that every group needs room for. It cuts shards where it has to."""
        samples = _SAMPLE_EPOCHS if self.weighted else 1

        def sample() -> Numbers:
            return np.stack([self._counts(self._served(epoch)) for epoch in range(samples)])

        def evened(dealing: Numbers, counts: Numbers) -> Numbers:
            loads = self._loads(counts.sum(axis=0))
            mean = loads.sum(axis=0) // self.groups
            return swapped(dealing, loads, self.groups, mean, self._costs, (self._seed, 0, FIRST_DEALING))

        counts = sample()
        sizes = counts.sum(axis=0) @ self.edges
        dealing = evened(first_dealing(sizes, self.groups), counts)
        if takers := self._cut(cut_to_even(dealing, sizes, self.groups)):
            counts = sample()
            dealing = evened(np.append(dealing, takers), counts)

        loads = self._loads(counts)
        total = loads.sum(axis=0)
        needed = -(-group_loads(dealing, total, self.groups).max(axis=0) // samples)
        variance = ((loads * samples - total) ** 2).sum(axis=(0, 1)) / (samples**3 * self.groups)
        spare = np.ceil(_DEVIATIONS * np.sqrt(variance)) + (np.abs(needed) * _SLACK if self.groups > 1 else 0)
        return dealing, needed + spare.astype(np.int64)

    def _cut(self, cuts: list[tuple[int, float, int]]) -> list[int]:
        """Make new parts of pieces of shards, and return the group of each."""
        if not cuts:
            return []
        order = _grouped(self._parts, len(self.shard_of_part))
        takers = []
        for part, fraction, taker in cuts:
            left = order[part][self._parts[order[part]] == part]
            if len(piece := piece_of(left, self._buckets, fraction)):
                self._parts[piece] = len(self.shard_of_part)
                self.shard_of_part = np.append(self.shard_of_part, self.shard_of_part[part])
                takers.append(taker)
        return takers

    def _lay_out(self, epoch: int) -> EpochLayout:
        served = self._served(epoch)
        counts = self._counts(served)
        room = np.array([-(-own.size // self.groups) if self._drops else own.size // self.groups for own in self.slots])
        limits = self._loads(room)
        dealing = permutation(self.groups, (self._seed, epoch, SHARD_DEALING, 0))[self._dealing]
        key = (self._seed, epoch, SHARD_DEALING)
        dealing = swapped(dealing, self._loads(counts), self.groups, limits, self._costs, key)
        groups = dealing.astype(np.uint16)[self._parts[served]]
        self._hand_over(served, groups, group_loads(dealing, counts, self.groups), limits)

        steps, batches = self._order_of_batches(epoch)
        dtype = np.int32 if len(self._items) < 2**31 else np.int64
        tables: list[NDArray[np.signedinteger]] = [np.full(own.size, FILLER, dtype) for own in self.slots]
        for group, places in enumerate(_grouped(groups, self.groups)):
            self._place(self._shuffled(served[places], counts, epoch, group), tables, steps, epoch, group)
        fill_empty_batches(self.slots, tables, self._buckets, self.groups)
        return EpochLayout(tables, steps, batches)

    def _hand_over(self, served: Numbers, groups: NDArray[np.uint16], counts: Numbers, limits: Numbers) -> None:
        """Move single examples between groups until all are within their limits. Only weights can make that needed."""
        for column in range(len(limits)) if self._drops else reversed(range(len(limits))):
            while (excess := self._loads(counts)[:, column] - limits[column]).max() > 0:
                giver, taker = (excess.argmin(), excess.argmax()) if self._drops else (excess.argmax(), excess.argmin())
                bucket = np.flatnonzero(counts[giver, : column + 1])[-1]
                groups[((groups == giver) & (self._buckets[served] == bucket)).argmax()] = taker
                counts[giver, bucket] -= 1
                counts[taker, bucket] += 1

    def _order_of_batches(self, epoch: int) -> tuple[list[Numbers], Numbers]:
        times = []
        for number, own in enumerate(self.slots):
            chance = uniforms((self._seed, epoch, STEP_ORDER, number), np.arange(own.batches), 1)[:, 0]
            # A window needs every group's every bucket to advance steadily, and these multiples leave no gaps.
            times.append((chance[0] + np.arange(own.batches) * _GOLDEN_RATIO) % 1 if self._window else chance)
        order = np.argsort(np.concatenate(times), kind="stable")
        sizes = [own.batches for own in self.slots]
        batches = np.stack([np.repeat(np.arange(len(sizes)), sizes), np.concatenate(list(map(np.arange, sizes)))], 1)
        return np.split(np.argsort(order), np.cumsum(sizes)[:-1]), batches[order]

    def _shuffled(self, members: Numbers, counts: Numbers, epoch: int, group: int) -> Numbers:
        """A group's members, in the order in which they are to come."""
        members = members[permutation(len(members), (self._seed, epoch, PASS_ORDER, group))]
        if not self._window:
            return members
        parts = self._parts[members]
        own = np.flatnonzero(np.bincount(parts))
        if len(own) <= self._window:
            return members
        datasets = self._datasets[self.shard_of_part[own], None] == np.arange(self._datasets.max() + 1)
        columns = np.hstack([counts[own], datasets * counts[own].sum(axis=1, keepdims=True)])
        places = np.zeros(len(counts), np.int64)
        places[own[steady_sequence(columns, (self._seed, epoch, GROUP_ORDER, group))]] = np.arange(len(own))
        # Each member comes at one of the stages in which its shard is in the window.
        chance = uniforms((self._seed, epoch, STAGE_ORDER, group), np.arange(len(members)), 1)[:, 0]
        stages = np.clip(places[parts] - (chance * self._window).astype(np.int64), 0, len(own) - self._window)
        return members[np.concatenate(_grouped(stages, len(own)))]

    def _place(
        self, members: Numbers, tables: list[NDArray[np.signedinteger]], steps: list[Numbers], epoch: int, group: int
    ) -> None:
        """Put a group's members into its slots, keeping their order within each bucket."""
        shares = [own.share(group, self.groups) for own in self.slots]
        room = np.array([share.stop - share.start for share in shares])
        by_bucket = _grouped(self._buckets[members], len(room))
        dropped = _dropped(np.array(list(map(len, by_bucket))), room) if self._drops else np.zeros_like(room)
        phases = uniforms((self._seed, epoch, SHARD_DEALING, group + 1), np.arange(len(room)), 3)
        moving_up = np.empty(0, np.int64)
        for number, (places, phase) in enumerate(zip(by_bucket, phases, strict=True)):
            kept = np.delete(places, evenly_spread(dropped[number], len(places), phase[0]))
            waiting = np.sort(np.concatenate([moving_up, kept]))
            surplus = evenly_spread(max(len(waiting) - room[number], 0), len(waiting), phase[1])
            moving_up = waiting[surplus]
            staying = members[np.delete(waiting, surplus)]
            tables[number][self.slots[number].to_fill(shares[number], steps[number], len(staying), phase[2])] = staying


def _dropped(counts: Numbers, room: Numbers) -> Numbers:
    """How many of each bucket a group leaves out: in proportion, as far as that leaves no slot empty."""
    surplus = counts.cumsum() - room.cumsum()
    most = np.minimum.accumulate(surplus[::-1])[::-1]
    dropped: Numbers = np.minimum(counts.cumsum() * surplus[-1] // max(counts.sum(), 1), most)
    return np.diff(dropped, prepend=0)


def _grouped(numbers: NDArray[np.integer], count: int) -> list[Numbers]:
    """For each number below `count`, the places where it occurs."""
    # NumPy sorts integers of up to 16 bits in linear time.
    order = np.argsort(numbers.astype(np.min_scalar_type(count), copy=False), kind="stable")
    return np.split(order, np.bincount(numbers, minlength=count).cumsum()[:-1])
