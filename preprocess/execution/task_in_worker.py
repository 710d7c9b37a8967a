"""Has one worker convert and write a whole task."""

from functools import partial
from itertools import chain

from feedline.errors import SetupError
from feedline.preprocess.execution.clock import StageClock
from feedline.preprocess.execution.converter import Unit, chunks_of
from feedline.preprocess.execution.progress import Advance
from feedline.preprocess.execution.tasks import Task, TaskContext, TaskResult, without_written
from feedline.preprocess.execution.worker import Worker, WorkerLost
from feedline.preprocess.output.receipts import load_receipts
from feedline.preprocess.sources.discovery import Rejection

_CHUNK_UNITS = 512
_CHUNK_BYTES = 16_000_000


class TaskInWorker:
    """One task in one worker. After a crash or a hang it goes on from its last finished shard, as a rerun would."""

    def __init__(self, context: TaskContext, task: Task, advance: Advance) -> None:
        self._context = context
        self._left = task
        self._unit_sizes = task.unit_sizes()
        self._advance = advance
        self._clock = StageClock()
        self._result = TaskResult()
        self._suspects = set[str | None]()
        """The last id of each unit at which the worker has crashed, or None for a crash while it wrote."""
        self._given_up = set[str]()
        self._reported = 0

    def __call__(self, worker: Worker) -> tuple[TaskResult, dict[str, float]]:
        while not self._attempt(worker):
            pass
        self._report(len(self._unit_sizes))
        return self._result, dict(self._clock.seconds)

    def _attempt(self, worker: Worker) -> bool:
        attempt = TaskResult()
        done = len(self._unit_sizes) - len(self._left.unit_sizes())
        units = (unit for unit in self._left.units() if unit[0].id not in self._given_up)
        for chunk in chain(chunks_of(units, _CHUNK_UNITS, _CHUNK_BYTES), [[]]):
            try:
                result, seconds = worker.write(self._context, self._left.layout, chunk, partial(self._report, done))
            except WorkerLost as lost:
                self._blame(chunk[lost.unit] if chunk and lost.unit is not None else [], lost)
                # What it rejected is not in a shard, and so is tried, and rejected, again.
                self._result.shards += attempt.shards
                left = without_written([self._left], load_receipts(self._context.target.output, attempt.shards))
                self._left = left[0] if left else self._left
                return not left
            attempt.add(result)
            self._clock.add(seconds)
            done += len(chunk)
        self._result.add(attempt)
        return True

    def _blame(self, unit: Unit, lost: WorkerLost) -> None:
        suspect = unit[-1].id if unit else None
        if not lost.hung and suspect not in self._suspects:
            self._suspects.add(suspect)
        elif unit:
            self._result.rejected += (each for each in lost.rejections(unit) if isinstance(each, Rejection))
            self._given_up.update(source.id for source in unit)
        else:
            raise SetupError(f"a worker process twice ended while it wrote a shard ({lost.cause}). Check the memory.")

    def _report(self, units: int, more: int = 0) -> None:
        """Progress stands still while lost work is done again."""
        if len(sizes := self._unit_sizes[self._reported : units + more]):
            self._advance(len(sizes), int(sizes.sum()))
            self._reported += len(sizes)
