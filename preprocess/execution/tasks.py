"""Divides a job into tasks, each of which writes shards of its own.

The division depends only on the sources and on what is published. Shards are packed in order, and a rerun packs the
rest of each task. So the files are the same whether a job is interrupted, divided among parts, or run on a cluster.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from feedline.preprocess.execution.converter import Converter, Unit
from feedline.preprocess.output.receipts import ExampleLayout, Inventory, Receipt
from feedline.preprocess.output.shards import ShardTarget
from feedline.preprocess.sources.discovery import Rejection
from feedline.preprocess.sources.source import digest
from feedline.preprocess.sources.source_table import Rows, SourceTable

# A task's last shard is seldom full, so it should have several.
_SHARDS_A_TASK = 4
# But a job that would then have few tasks is cut finer, so that each worker has some. All its shards can stay open.
_TASKS_WANTED = 32
_LEAST_BYTES_A_TASK = 32_000_000
# Whatever its size, converting an example takes at least as long as so many bytes of audio do.
_LEAST_BYTES_AN_EXAMPLE = 4000


class Task(NamedTuple):
    number: int
    """Decides which part it belongs to."""
    name: str
    sources: SourceTable
    """Those that are not yet in a shard. Those of a unit follow one another."""
    layout: ExampleLayout | None = None
    """Of those that are."""

    def units(self) -> Iterator[Unit]:
        return (list(unit) for _, unit in groupby(self.sources, lambda source: source.unit))

    def unit_sizes(self) -> NDArray[np.int64]:
        return self.sources.sizes()[_unit_starts(self.sources.unit_hashes())]


def without_written(tasks: Iterable[Task], receipts: list[Receipt]) -> list[Task]:
    """What is left of each task once these shards are written. One with nothing left is dropped."""
    written = np.concatenate([np.empty(0, np.uint64), *(receipt.stamps() for receipt in receipts)])
    if not len(written):
        return list(tasks)
    order = np.argsort(written)
    written = written[order]
    ends = np.cumsum([receipt.facts.shard.examples for receipt in receipts])
    left = []
    for task in tasks:
        stamps = task.sources.stamps()
        places = np.minimum(np.searchsorted(written, stamps), len(written) - 1)
        if (is_written := written[places] == stamps).any():
            first_shard = receipts[np.searchsorted(ends, order[places[is_written.argmax()]], "right")]
            task = task._replace(
                sources=task.sources.take(np.flatnonzero(~is_written)), layout=first_shard.facts.layout
            )
        left.append(task)
    return [task for task in left if task.sources]


@dataclass
class TaskResult:
    shards: list[str] = field(default_factory=list)
    rejected: list[Rejection] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)

    def add(self, other: Self) -> None:
        self.shards += other.shards
        self.rejected += other.rejected
        self.notes += other.notes


class TaskContext(NamedTuple):
    """All that a task needs, on any machine."""

    converter: Converter
    target: ShardTarget


def plan_tasks(inventory: Inventory, target: ShardTarget) -> list[Task]:
    """The tasks that are not finished."""
    sources = inventory.sources
    groups = list(enumerate(_divide(sources, np.flatnonzero(~inventory.is_published), target.size_limit)))
    # A damaged shard is a task of its own, and so comes back as it was.
    groups += [(int(receipt.facts.shard.sha256[:8], 16), rows) for receipt, rows in inventory.damaged]
    tasks = []
    for number, rows in groups:
        own = sources.take(rows)
        name = digest([target.settings_digest, hashlib.sha256(own.stamps().data).hexdigest()])
        tasks.append(Task(number, name, own))
    return without_written(tasks, inventory.unpublished)


def work_in(unit_sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """How long each unit takes to convert, roughly and in bytes."""
    return np.maximum(unit_sizes, _LEAST_BYTES_AN_EXAMPLE)


def _divide(sources: SourceTable, rows: Rows, shard_size: int) -> Iterator[Rows]:
    if not len(rows):
        return
    rows = _unit_by_unit(sources, rows)
    starts = _unit_starts(sources.unit_hashes()[rows])
    sizes = sources.sizes()[rows[starts]]
    work = np.cumsum(work_in(sizes))
    sizes = np.cumsum(sizes)
    # A power of two, which the usual numbers of cores share evenly.
    count = min(1 << max(int(work[-1] // _LEAST_BYTES_A_TASK).bit_length() - 1, 0), _TASKS_WANTED)
    if sizes[-1] < count * _SHARDS_A_TASK * shard_size:
        ends = np.searchsorted(work, work[-1] * np.arange(1, count) // count) + 1
    else:
        ends = np.array(list(_ends_at_size(sizes, _SHARDS_A_TASK * shard_size)))
    yield from np.split(rows, starts[np.unique(ends[ends < len(starts)])])


def _ends_at_size(summed_sizes: NDArray[np.int64], size: int) -> Iterator[int]:
    """Each task takes units until it has this size."""
    end = 0
    while end < len(summed_sizes):
        end = int(np.searchsorted(summed_sizes, size + (summed_sizes[end - 1] if end else 0))) + 1
        yield end


def _unit_by_unit(sources: SourceTable, rows: Rows) -> Rows:
    """A unit stands where its first example does: by split, and then by id."""
    hashes = sources.unit_hashes()[rows]
    order = np.argsort(hashes, kind="stable")
    starts = _unit_starts(hashes[order])
    del hashes
    rows = rows[order]
    del order
    firsts = np.repeat(rows[starts], np.diff(starts, append=len(rows)))
    ranks = np.argsort(np.argsort(list(map(str, sources.split_names))))
    return np.asarray(rows[np.argsort(ranks[sources.split_numbers()[firsts]] * len(sources) + firsts, kind="stable")])


def _unit_starts(hashes: NDArray[np.int64]) -> Rows:
    return np.flatnonzero(np.concatenate([np.ones(min(len(hashes), 1), bool), hashes[1:] != hashes[:-1]]))
