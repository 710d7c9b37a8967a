"""Converts units on several cores, in order, with a bounded amount in flight."""

import atexit
import os
import queue
import sys
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.machinery import PathFinder

import cloudpickle
import loky

from feedline.errors import warn
from feedline.preprocess.execution.clock import StageClock
from feedline.preprocess.execution.converter import Converter, Outcome, Unit
from feedline.preprocess.execution.worker import Reply, Worker
from feedline.preprocess.preprocessor import Converted

_CHUNK_BYTES = 1_000_000
_CHUNK_UNITS = 64
# For each worker: enough to keep it busy while a full shard is hashed and synced.
_BYTES_AHEAD = 16_000_000
_MIN_AHEAD = 3
_MAX_AHEAD = 12
# A process takes a second or two to start, in which another converts about so much.
_BYTES_WORTH_A_PROCESS = 25_000_000

_idle_workers: list[Worker] = []


def convert_all(
    converter: Converter, units: list[Unit], count: int | None, clock: StageClock
) -> Generator[list[Outcome], None, None]:
    """The outcomes of each unit in turn. With a `count` of 0, this process does the work."""
    if count == 0 or not units or not _can_use_workers(converter):
        yield from (converter(unit, clock) for unit in units)
        return

    chunks = list(_chunks(units))
    worthwhile = sum(unit[0].size for unit in units) // _BYTES_WORTH_A_PROCESS
    # The user's modules and a server's credentials would go stale in a process that is kept.
    is_ours = type(converter.preprocessor).__module__.startswith("feedline.")
    reusable = is_ours and not converter.preprocessor.transforms and not converter.mirror.origins
    workers = [_a_worker(reusable) for _ in range(max(min(count or min(loky.cpu_count(), worthwhile), len(chunks)), 1))]
    idle = queue.SimpleQueue[Worker]()
    for worker in workers:
        idle.put(worker)

    def convert(chunk: list[Unit]) -> list[Reply]:
        worker = idle.get()
        try:
            return list(worker.convert(converter, chunk))
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(len(workers))
    in_flight = deque[Future[list[Reply]]]()
    largest = 0
    try:
        for number, chunk in enumerate(chunks, start=1):
            in_flight.append(threads.submit(convert, chunk))
            while len(in_flight) > (len(workers) * _chunks_ahead(largest) if number < len(chunks) else 0):
                clock.enter(None)
                replies = in_flight[0].result()
                in_flight.popleft()
                made = (each for outcomes, _ in replies for each in outcomes if isinstance(each, Converted))
                largest = max(largest, sum(each.example.size for each in made))
                for outcomes, seconds in replies:
                    clock.add(seconds)
                    yield outcomes
    finally:
        if reusable and not in_flight and not _idle_workers:
            _idle_workers.append(workers.pop())
            _idle_workers[-1].idle()
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.end()


def pickling_problem(converter: Converter) -> str | None:
    """Get the converter ready to be sent to other processes. Returns the reason if it cannot be."""
    for cls in type(converter.preprocessor).__mro__:
        package = cls.__module__.partition(".")[0]
        # A file that was loaded by its path cannot be imported by name elsewhere, so its code has to be sent along.
        is_foreign = package not in ("feedline", "builtins") and cls.__module__ in sys.modules
        if is_foreign and not PathFinder.find_spec(package):
            cloudpickle.register_pickle_by_value(sys.modules[cls.__module__])
    try:
        cloudpickle.dumps(converter)
    except Exception as error:  # The user's transform may hold anything.
        return f"a transform cannot be sent to other processes ({error})"
    return None


def _can_use_workers(converter: Converter) -> bool:
    if not converter.preprocessor.needs_workers:
        return False
    if problem := pickling_problem(converter):
        warn(f"{problem}, so this one does the work. Name it by import path.")
    return not problem


def _a_worker(reusable: bool) -> Worker:
    worker = _idle_workers.pop() if reusable and _idle_workers else None
    return worker if worker and worker.owner == os.getpid() else Worker()


def _chunks_ahead(largest: int) -> int:
    """`largest` is the most bytes that a chunk has turned into so far."""
    return min(max(_BYTES_AHEAD // largest, _MIN_AHEAD), _MAX_AHEAD) if largest else _MIN_AHEAD


def _chunks(units: list[Unit]) -> Iterator[list[Unit]]:
    chunk: list[Unit] = []
    for unit in units:
        chunk.append(unit)
        if len(chunk) == _CHUNK_UNITS or sum(member[0].size for member in chunk) >= _CHUNK_BYTES:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


@atexit.register
def end_resting() -> None:
    while _idle_workers:
        _idle_workers.pop().end()
