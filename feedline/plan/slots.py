"""The rows of all of a bucket's batches in an epoch, and which group of shards and which rank each belongs to.

The slots are numbered row by row: first the first row of every batch, then the second, and so on. The groups divide
these numbers evenly, and so do the ranks. Whatever the batch size, every batch is thus a slice from each group in
turn, no rank has more than one row more than another, and a rank meets only the groups that its own numbers overlap.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.plan.buckets import BatchLimit
from feedline.plan.order import Numbers, evenly_spread

FILLER = -1


class Slots(NamedTuple):
    """A slot's number is `row * batches + batch`."""

    rows: int
    batches: int

    @property
    def size(self) -> int:
        return self.rows * self.batches

    def share(self, number: int, of: int) -> slice:
        """The slots of one group, or of one rank."""
        return slice(-(-number * self.size // of), -(-(number + 1) * self.size // of))

    def owners(self, slots: Numbers, of: int) -> Numbers:
        """The group, or the rank, of each of these slots."""
        return slots * of // self.size

    def of_batch(self, batch: int) -> Numbers:
        return np.arange(batch, self.size, self.batches)

    def to_fill(self, share: slice, steps: Numbers, count: int, phase: float) -> Numbers:
        """`count` of a group's slots, in the order in which they are served. `steps` has the step of each batch."""
        slots = np.arange(share.start, share.stop)
        rows, batches = np.divmod(slots, self.batches)
        order = np.argsort(steps[batches] * self.rows + rows)
        # Filler is spread over the epoch. It spares one row of each batch, lest the groups together empty one.
        spare = np.flatnonzero((rows != batches % self.rows)[order])
        if len(slots) - count > len(spare):
            order = np.delete(order, spare)
            spare = np.arange(len(order))
        return slots[np.delete(order, spare[evenly_spread(len(order) - count, len(spare), phase)])]


def slots_for_all(needed: Numbers, edges: Numbers, groups: int, limit: BatchLimit) -> list[Slots]:
    """Each bucket's slots, if a group has up to `needed[b]` examples in bucket b and the longer ones together.

    An example that finds its bucket full goes into the next, which wastes far less than a filler row does.
    """
    made = []
    room = 0
    for count, edge in zip(needed[::-1].tolist(), edges[::-1].tolist(), strict=True):
        made.append(_slots(max(count - room, 0) * groups, edge, limit))
        room += made[-1].size // groups
    return made[::-1]


def slots_without_filler(offered: Numbers, edges: Numbers, groups: int, limit: BatchLimit) -> list[Slots]:
    """Each bucket's slots, if a group has at least `offered[b]` examples in bucket b and the shorter ones together."""
    made = []
    taken = 0
    # The longest bucket must have a batch, or its examples would be dropped in every epoch.
    reserved = -(-(limit.size or 1) // groups)
    offered = np.append(np.minimum(offered[:-1], offered[-1] - reserved), offered[-1])
    for count, edge in zip(offered.tolist(), edges.tolist(), strict=True):
        made.append(_slots(max(count - taken, 0) * groups, edge, limit))
        taken += -(-made[-1].size // groups)
    return made


def _slots(count: int, edge: int, limit: BatchLimit) -> Slots:
    rows = int(limit.rows_and_steps(max(count, 1), edge)[0])
    return Slots(rows, -(-limit.served(count, rows) // rows))


def fill_empty_batches(
    slots: list[Slots], tables: list[NDArray[np.signedinteger]], buckets: NDArray[np.uint8], groups: int
) -> None:
    """Move an example into each batch that has only filler, since a loss is divided by the number of real rows.

    `tables` has the member in each slot, and `buckets` the shortest bucket that each member fits.
    """
    counts = [(table.reshape(own) != FILLER).sum(axis=0) for own, table in zip(slots, tables, strict=True)]

    def move(number: int, slot: int, group: int | None) -> bool:
        for source in (*range(number, -1, -1), *range(number + 1, len(slots))):
            share = slots[source].share(0, 1) if group is None else slots[source].share(group, groups)
            members = tables[source][share]
            batches = np.arange(share.start, share.stop) % slots[source].batches
            # A longer bucket may give a batch's only example, since its own turn is still to come.
            spare = (members != FILLER) & (buckets[members] <= number) & (counts[source][batches] > (source <= number))
            if spare.any():
                found = spare.argmax()
                tables[number][slot] = members[found]
                members[found] = FILLER
                counts[source][batches[found]] -= 1
                counts[number][slot % slots[number].batches] += 1
                return True
        return False

    for number, own in enumerate(slots):
        for batch in np.flatnonzero(counts[number] == 0).tolist():
            empty = own.of_batch(batch)
            choices = zip(empty.tolist(), own.owners(empty, groups).tolist(), strict=True)
            if not any(move(number, slot, group) for slot, group in choices):
                move(number, batch, None)  # Its rank then reads one example from another group's shard.
