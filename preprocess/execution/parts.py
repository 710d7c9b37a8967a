"""What a part leaves for the job that publishes: the result of each task that it has done."""

import json
from collections import Counter

from feedline.errors import DataError
from feedline.preprocess.execution.tasks import Task, TaskResult
from feedline.preprocess.output.folder import DONE, Output
from feedline.preprocess.sources.discovery import Rejection
from feedline.utils.formatting import counted

_PARTS_SHOWN = 30


def record_done(output: Output, task: Task, done: TaskResult, parts: int) -> None:
    output.write(f"{DONE}/{task.name}-of-{parts}", json.dumps([done.rejected, done.notes]).encode())


def collect_done(output: Output, tasks: list[Task]) -> TaskResult:
    """The results of the tasks with examples outside any shard. A part must have rejected or dropped those."""
    records = {name.partition("-")[0]: name for name in output.sizes(DONE)}
    total = TaskResult()
    missing = []
    for task in tasks:
        result = TaskResult()
        if task.name in records:
            rejected, notes = json.loads((output.folder / DONE / records[task.name]).read_bytes())
            result = TaskResult([], [Rejection(*entry) for entry in rejected], Counter(notes))
        if len(result.rejected) + result.notes.total() != len(task.sources):
            missing.append(task)
        total.add(result)
    if missing:
        advice = "Run the parts"
        if len(counts := {int(name.rpartition("-")[2]) for name in records.values()}) == 1:
            (count,) = counts
            numbers = sorted({task.number % count for task in missing})
            advice = f"Run --part {', '.join(f'{number}/{count}' for number in numbers[:_PARTS_SHOWN])}"
        raise DataError(
            f"{output.folder} has {counted(len(missing), 'task')} left, so nothing was published. "
            f"{advice}, or leave out --finish to convert the rest here."
        )
    return total
