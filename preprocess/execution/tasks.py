"""Divides a job into tasks, each of which writes shards of its own.

The division depends only on the sources and on what is published. Shards are packed in order, and a rerun packs the
rest of each task. So the files are the same whether a job is interrupted, divided among parts, or run on a cluster.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from feedline.preprocess.execution.clock import StageClock
from feedline.preprocess.execution.converter import Converter, Outcome, Unit
from feedline.preprocess.execution.workers import convert_all
from feedline.preprocess.output.receipts import Inventory
from feedline.preprocess.output.shards import ShardPacker, ShardTarget
from feedline.preprocess.preprocessor import Converted
from feedline.preprocess.sources.discovery import Rejection, Source, digest
from feedline.store.example import DoesNotFit

# A task's last shard is seldom full, so it should have several.
_SHARDS_A_TASK = 4

Advance = Callable[[int, int], None]
"""Takes a number of finished units, and their size."""


class Task(NamedTuple):
    number: int
    """Decides which part it belongs to."""
    name: str
    units: list[Unit]
    """Those that are not yet in a shard."""

    @property
    def size(self) -> int:
        return sum(unit[0].size for unit in self.units)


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


def plan_tasks(sources: dict[str, Source], inventory: Inventory, target: ShardTarget) -> list[Task]:
    """The tasks that are not finished. `sources` are by their stamps."""
    published = {stamp for receipt in (*inventory.published, *inventory.damaged) for stamp in receipt.stamps}
    finished = {stamp for receipt in inventory.unpublished for stamp in receipt.stamps}
    groups: list[tuple[int, list[list[str]]]] = []  # Each task's number, and the stamps of each of its units.
    size = 0
    units = _units(sources, (stamp for stamp in sources if stamp not in published))
    for unit in sorted(units, key=lambda unit: str(sources[unit[0]].split)):
        if not groups or size >= _SHARDS_A_TASK * target.size_limit:
            groups.append((len(groups), []))
            size = 0
        groups[-1][1].append(unit)
        size += sources[unit[0]].size
    # A damaged shard is a task of its own, and so comes back as it was.
    groups += [(int(each.facts.shard.sha256[:8], 16), _units(sources, each.stamps)) for each in inventory.damaged]

    tasks = []
    for number, units in groups:
        left = ([sources[stamp] for stamp in unit if stamp not in finished] for unit in units)
        tasks.append(Task(number, digest([target.settings_digest, units]), list(filter(None, left))))
    return [task for task in tasks if task.units]


def run_tasks(
    context: TaskContext, tasks: list[Task], workers: int | None, clock: StageClock, advance: Advance
) -> Generator[tuple[Task, TaskResult], None, None]:
    """Run the tasks in turn. All workers convert for each task, and only this process writes."""
    units = [unit for task in tasks for unit in task.units]
    with contextlib.closing(convert_all(context.converter, units, workers, clock)) as converted:
        for task in tasks:
            result = TaskResult()
            with contextlib.closing(ShardPacker(context.target)) as packer:
                for unit, outcomes in zip(task.units, converted, strict=False):
                    clock.enter("write")
                    for source, outcome in zip(unit, outcomes, strict=True):
                        _record(source, outcome, packer, result)
                    advance(1, unit[0].size)
                packer.flush()
            result.shards = packer.names
            result.rejected = context.converter.mirror.rejections_as_given(result.rejected)
            clock.enter(None)
            yield task, result


def _record(source: Source, outcome: Outcome, packer: ShardPacker, result: TaskResult) -> None:
    if isinstance(outcome, Converted):
        try:
            packer.add(source, outcome)
        except DoesNotFit as error:
            result.rejected.append(Rejection(source.path, str(error)))
    elif isinstance(outcome, Rejection):
        result.rejected.append(outcome)
    else:
        result.notes[str(outcome)] += 1


def _units(sources: dict[str, Source], stamps: Iterable[str]) -> list[list[str]]:
    units: dict[Hashable, list[str]] = {}
    for stamp in stamps:
        units.setdefault(sources[stamp].unit, []).append(stamp)
    return list(units.values())
