"""Divides a job into tasks, each of which writes shards of its own.

The division depends only on the sources and on what is published. Shards are packed in order, and a rerun packs the
rest of each task. So the files are the same whether a job is interrupted, shared among parts, or run on a cluster.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from feedline.preprocess.execution.clock import StageClock
from feedline.preprocess.execution.conversion import Conversion, Unit
from feedline.preprocess.execution.workers import convert_all
from feedline.preprocess.output.folder import Output
from feedline.preprocess.output.receipts import Inventory
from feedline.preprocess.output.shards import ShardPacker
from feedline.preprocess.preprocessor import Converted, Rejection, Source, digest
from feedline.store.example import DoesNotFit

# A task's last shard is seldom full, so it should have several.
_SHARDS_A_TASK = 4


class Task(NamedTuple):
    number: int
    """Decides which part it belongs to."""
    name: str
    units: list[Unit]
    """What is left of it."""

    @property
    def size(self) -> int:
        return sum(unit[0].size for unit in self.units)


@dataclass
class TaskResult:
    shards: list[str] = field(default_factory=list)
    rejected: list[Rejection] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)


class TaskContext(NamedTuple):
    """All that a task needs, on any machine."""

    conversion: Conversion
    output: Output
    shard_format: str
    shard_size: int
    settings_digest: str


def plan_tasks(sources: dict[str, Source], inventory: Inventory, work: TaskContext) -> list[Task]:
    """The unfinished ones. `sources` are by their stamps."""
    settled = {stamp for receipt in (*inventory.published, *inventory.damaged) for stamp in receipt.stamps}
    finished = {stamp for receipt in inventory.unpublished for stamp in receipt.stamps}
    groups: list[tuple[int, list[list[str]]]] = []
    size = limit = _SHARDS_A_TASK * work.shard_size
    units = _units(sources, (stamp for stamp in sources if stamp not in settled))
    for unit in sorted(units, key=lambda unit: str(sources[unit[0]].split)):
        if size >= limit:
            groups.append((len(groups), []))
            size = 0
        groups[-1][1].append(unit)
        size += sources[unit[0]].size
    # A damaged shard is a task of its own, and so comes back as it was.
    groups += [(int(each.facts.shard.sha256[:8], 16), _units(sources, each.stamps)) for each in inventory.damaged]

    tasks = []
    for number, units in groups:
        left = ([sources[stamp] for stamp in unit if stamp not in finished] for unit in units)
        tasks.append(Task(number, digest([work.settings_digest, units]), list(filter(None, left))))
    return [task for task in tasks if task.units]


def run_tasks(
    work: TaskContext, tasks: list[Task], workers: int | None, clock: StageClock, advance: Callable[[int, int], None]
) -> Generator[tuple[Task, TaskResult], None, None]:
    """All workers share each task, and only this process writes."""
    units = [unit for task in tasks for unit in task.units]
    with contextlib.closing(convert_all(work.conversion, units, workers, clock)) as results:
        for task in tasks:
            packer = ShardPacker(work.output, work.shard_format, work.shard_size, work.settings_digest)
            done = TaskResult()
            with contextlib.closing(packer):
                for unit, outcomes in zip(task.units, results, strict=False):
                    clock.enter("write")
                    for source, outcome in zip(unit, outcomes, strict=True):
                        if isinstance(outcome, Converted):
                            try:
                                packer.add(source, outcome)
                            except DoesNotFit as error:
                                done.rejected.append(Rejection(source.path, str(error)))
                        elif isinstance(outcome, Rejection):
                            done.rejected.append(outcome)
                        else:
                            done.notes[str(outcome)] += 1
                    advance(1, unit[0].size)
                packer.flush()
            done.shards = packer.names
            clock.enter(None)
            yield task, done


def _units(sources: dict[str, Source], stamps: Iterable[str]) -> list[list[str]]:
    units: dict[Hashable, list[str]] = {}
    for stamp in stamps:
        units.setdefault(sources[stamp].unit, []).append(stamp)
    return list(units.values())
