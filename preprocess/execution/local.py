"""Runs a job's tasks on this machine.

Each worker takes whole tasks, and writes their shards itself. Only where the tasks are too few for the workers do all
of them convert for one task, while this process writes. The shards are the same either way.
"""

import contextlib
import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, as_completed
from functools import partial
from itertools import chain

from feedline.preprocess.execution.clock import StageClock
from feedline.preprocess.execution.converter import Converter, Outcome, Unit, chunks_of
from feedline.preprocess.execution.progress import Advance
from feedline.preprocess.execution.task_in_worker import TaskInWorker
from feedline.preprocess.execution.tasks import Task, TaskContext, TaskResult, work_in
from feedline.preprocess.execution.worker import Reply, Worker
from feedline.preprocess.execution.workers import WorkerPool, Workers
from feedline.preprocess.execution.writer import TaskWriter
from feedline.preprocess.preprocessor import Converted
from feedline.preprocess.sources.source_table import SourceTable
from feedline.store.example import Example
from feedline.utils.url import Url

_CHUNK_UNITS = 64
_CHUNK_BYTES = 1_000_000
# For each worker: enough to keep it busy while a full shard is hashed and synced.
_BYTES_AHEAD = 16_000_000
_MIN_AHEAD = 3
_MAX_AHEAD = 12
# Sending examples back wastes some of each worker's time, and one process cannot write for more than a few.
_EFFICIENCY_OF_SENDING = 0.75
_WORKERS_A_WRITER = 8


def run_tasks(
    context: TaskContext, tasks: list[Task], workers: Workers, clock: StageClock, advance: Advance
) -> Generator[tuple[Task, TaskResult], None, None]:
    """The result of each task, in any order."""
    converter, target = context
    count = workers.count_for(converter, sum(int(work_in(task.unit_sizes()).sum()) for task in tasks))
    units = chain.from_iterable(task.units() for task in tasks)
    with contextlib.ExitStack() as stack:
        if not count:
            results = _write_here(context, tasks, ((unit, converter(unit, clock)) for unit in units), clock, advance)
        else:
            is_remote = isinstance(target.output.folder, Url)
            gives_whole_tasks = _whole_tasks_are_quicker(len(tasks), count)
            count = min(count, len(tasks) if gives_whole_tasks else sum(len(task.unit_sizes()) for task in tasks))
            uses_servers = is_remote or bool(converter.mirror.origins)
            pool = stack.enter_context(workers.pool(converter, count, uses_servers=uses_servers))
            if gives_whole_tasks and (not is_remote or pool.workers[0].can_write(context)):
                results = _write_in_workers(context, tasks, pool, clock, advance)
            else:
                results = _write_here(
                    context, tasks, _convert_in_workers(converter, units, pool, clock), clock, advance
                )
        for task, result in stack.enter_context(contextlib.closing(results)):
            result.rejected = converter.mirror.rejections_as_given(result.rejected)
            yield task, result


def read_examples(converter: Converter, sources: SourceTable, workers: Workers, clock: StageClock) -> list[Example]:
    """Convert each source alone, and store nothing. Bad files are passed over."""
    units = ([source] for source in sources)
    with contextlib.ExitStack() as stack:
        converted: Iterator[tuple[Unit, list[Outcome]]] = ((unit, converter(unit, clock)) for unit in units)
        if count := min(workers.count_for(converter, int(work_in(sources.sizes()).sum())), len(sources)):
            pool = stack.enter_context(workers.pool(converter, count, uses_servers=bool(converter.mirror.origins)))
            converted = _convert_in_workers(converter, units, pool, clock)
        return [each.example for _, outcomes in converted for each in outcomes if isinstance(each, Converted)]


def _whole_tasks_are_quicker(tasks: int, workers: int) -> bool:
    busy_workers = tasks / math.ceil(tasks / workers)
    return busy_workers >= _EFFICIENCY_OF_SENDING * min(workers, _WORKERS_A_WRITER)


def _write_in_workers(
    context: TaskContext, tasks: list[Task], pool: WorkerPool, clock: StageClock, advance: Advance
) -> Generator[tuple[Task, TaskResult], None, None]:
    running = {pool.submit(TaskInWorker(context, task, advance)): task for task in tasks}
    for future in as_completed(running):
        result, seconds = future.result()
        clock.add(seconds)
        yield running[future], result


def _write_here(
    context: TaskContext,
    tasks: list[Task],
    converted: Iterator[tuple[Unit, list[Outcome]]],
    clock: StageClock,
    advance: Advance,
) -> Generator[tuple[Task, TaskResult], None, None]:
    """`converted` has the units of all tasks in turn."""
    for task in tasks:
        with contextlib.closing(TaskWriter(context.target, task.layout)) as writer:
            left = len(task.sources)
            while left:
                unit, outcomes = next(converted)
                clock.enter("write")
                writer.add(unit, outcomes)
                advance(1, unit[0].size)
                left -= len(unit)
            writer.flush()
        clock.enter(None)
        yield task, writer.take_result()


def _convert_in_workers(
    converter: Converter, units: Iterable[Unit], pool: WorkerPool, clock: StageClock
) -> Iterator[tuple[Unit, list[Outcome]]]:
    """In order, with a bounded amount in flight."""

    def convert(chunk: list[Unit], worker: Worker) -> list[tuple[Unit, Reply]]:
        return list(zip(chunk, worker.convert(converter, chunk), strict=True))

    in_flight = deque[Future[list[tuple[Unit, Reply]]]]()
    largest = 0
    for chunk in chain(chunks_of(units, _CHUNK_UNITS, _CHUNK_BYTES), [[]]):
        if chunk:
            in_flight.append(pool.submit(partial(convert, chunk)))
        while len(in_flight) > (len(pool.workers) * _chunks_ahead(largest) if chunk else 0):
            clock.enter(None)
            replies = in_flight.popleft().result()
            made = (each for _, (outcomes, _) in replies for each in outcomes if isinstance(each, Converted))
            largest = max(largest, sum(each.example.size for each in made))
            for unit, (outcomes, seconds) in replies:
                clock.add(seconds)
                yield unit, outcomes


def _chunks_ahead(largest: int) -> int:
    """`largest` is the most bytes that a chunk has turned into so far."""
    return min(max(_BYTES_AHEAD // largest, _MIN_AHEAD), _MAX_AHEAD) if largest else _MIN_AHEAD
