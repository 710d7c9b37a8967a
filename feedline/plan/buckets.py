"""Length buckets whose edges minimise padding, filler rows included."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.plan.order import Numbers

# The search is quadratic in this. With no more distinct lengths than this it is exact.
_MAX_CANDIDATES = 512
_IMPOSSIBLE = 2**61


@dataclass(frozen=True)
class BatchLimit:
    """A fixed number of rows, or a number of seconds that the padded batch may fill."""

    size: int | None = None
    seconds: float | None = None
    length_per_second: float = 1
    last: str = "pad"
    """What becomes of a bucket's last batch if it is not full: `pad`, `short` or `drop`."""
    quadratic_seconds: float | None = None

    def cost(self, length: Any) -> Any:
        """What a row of this length counts as, in the same unit."""
        if self.quadratic_seconds is None:
            return length
        return np.ceil(length * (1 + length / (self.quadratic_seconds * self.length_per_second))).astype(np.int64)

    def capacity(self, edge: Any) -> Any:
        """The most rows of length `edge` in a batch. An example longer than the limit gets a batch to itself."""
        if self.seconds is None:
            return self.size
        return np.maximum(round(self.seconds * self.length_per_second) // self.cost(edge), 1)

    def served(self, count: int, rows: int) -> int:
        """How many of a bucket's items are in an epoch."""
        return count - count % rows if self.last == "drop" else count

    def rows_and_steps(self, count: Any, edge: Any) -> tuple[Any, Any]:
        steps = -(-count // self.capacity(edge))
        if self.seconds is None:
            return self.size, steps
        if self.last == "drop":  # The largest batch that fills every step drops the fewest examples.
            return count // steps, steps
        # The smallest batch that needs no more steps leaves the fewest filler rows.
        return -(-count // steps), steps


@dataclass(frozen=True)
class Bucket:
    """Items of similar length, whose batches all have one shape."""

    edge: int
    """The length that they are padded to."""
    global_rows: int
    rows: int
    """On each rank."""
    members: Numbers
    by_length: Numbers
    """The members from shortest to longest, if the order needs that."""
    count: int
    """Items in an epoch. With weights, that is not the number of members."""
    mean_length: float
    longest: int
    """The member that sets the edge."""
    filler: int = 0
    """The rows of an epoch's global batches that groups of shards leave empty."""

    @property
    def steps(self) -> int:
        return -(-(self.count + self.filler) // self.global_rows)

    @property
    def starts(self) -> Numbers:
        """The position of each batch's first item."""
        return np.arange(self.steps) * self.global_rows


def best_edges(lengths: Numbers, buckets: int, limit: BatchLimit) -> Numbers:
    """The longest length of each of at most `buckets` buckets, ascending, chosen by dynamic programming."""
    candidates, reached = _candidates(lengths)
    before = np.concatenate([[0], reached[:-1]])
    # cost[first, last]: the cells that one bucket fills when it spans those candidates.
    count = reached[None, :] - before[:, None]
    rows, steps = limit.rows_and_steps(np.maximum(count, 1), candidates[None, :])
    # A bucket that cannot fill one batch would have all its examples dropped, in every epoch.
    fewest = min(limit.size or 1, len(lengths)) if limit.last == "drop" else 1
    cost = np.where(count >= fewest, rows * steps * candidates[None, :], _IMPOSSIBLE)

    least = cost[0]
    totals = [least[-1]]
    firsts = [np.zeros(len(candidates), np.int64)]
    for _ in range(min(buckets, len(candidates)) - 1):
        options = least[:-1, None] + cost[1:]
        least = np.minimum(options.min(axis=0), _IMPOSSIBLE)
        totals.append(least[-1])
        firsts.append(options.argmin(axis=0) + 1)

    edges = []
    last = len(candidates) - 1
    for first in reversed(firsts[: int(np.argmin(totals)) + 1]):
        edges.append(candidates[last])
        last = first[last] - 1
    return np.array(edges[::-1], np.int64)


def _candidates(lengths: Numbers) -> tuple[Numbers, Numbers]:
    """Lengths that may become edges, and how many examples are no longer than each."""
    distinct, counts = np.unique(lengths, return_counts=True)
    reached = np.cumsum(counts)
    if len(distinct) <= _MAX_CANDIDATES:
        return distinct, reached
    # Even steps in count serve the crowded lengths, and even steps in length the sparse tail.
    parts = _MAX_CANDIDATES // 2
    marks = np.arange(1, parts + 1)
    by_count = np.searchsorted(reached, marks * len(lengths) // parts)
    by_length = np.searchsorted(distinct, marks * distinct[-1] // parts, side="right") - 1
    kept = np.union1d(by_count, np.maximum(by_length, 0))
    return distinct[kept], reached[kept]
