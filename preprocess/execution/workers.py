"""Converts units on several cores, in order, with a bounded amount in flight."""

import atexit
import queue
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import cloudpickle
import loky

from feedline.errors import warn
from feedline.preprocess.execution.clock import StageClock
from feedline.preprocess.execution.conversion import Conversion, Outcome, Unit
from feedline.preprocess.execution.worker import Answer, Worker
from feedline.preprocess.preprocessor import Converted

_CHUNK_BYTES = 1_000_000
_CHUNK_UNITS = 64
# For each worker: enough to keep it busy while a full shard is hashed and synced.
_BYTES_AHEAD = 16_000_000
_FEWEST_AHEAD = 3
_MOST_AHEAD = 12
# A process takes a second or two to start, in which another converts about so much.
_BYTES_WORTH_A_PROCESS = 25_000_000

_resting: list[Worker] = []


def convert_all(
    conversion: Conversion, units: list[Unit], count: int | None, clock: StageClock
) -> Generator[list[Outcome], None, None]:
    """The outcomes of each unit in turn. With a `count` of 0, this process does the work."""
    if count == 0 or not units or not _goes_to_workers(conversion):
        yield from (conversion(unit, clock) for unit in units)
        return

    chunks = list(_chunks(units))
    worthwhile = sum(unit[0].size for unit in units) // _BYTES_WORTH_A_PROCESS
    # The user's modules and a server's credentials would go stale in a process that is kept.
    reusable = not conversion.preprocessor.transforms and not conversion.mirror.origins
    workers = [_a_worker(reusable) for _ in range(max(min(count or min(loky.cpu_count(), worthwhile), len(chunks)), 1))]
    idle = queue.SimpleQueue[Worker]()
    for worker in workers:
        idle.put(worker)

    def convert(chunk: list[Unit]) -> list[Answer]:
        worker = idle.get()
        try:
            return list(worker.convert(conversion, chunk))
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(len(workers))
    in_flight = deque[Future[list[Answer]]]()
    largest = 0
    try:
        for number, chunk in enumerate(chunks, start=1):
            in_flight.append(threads.submit(convert, chunk))
            while len(in_flight) > (len(workers) * _chunks_ahead(largest) if number < len(chunks) else 0):
                clock.enter(None)
                answers = in_flight[0].result()
                in_flight.popleft()
                made = (each for outcomes, _ in answers for each in outcomes if isinstance(each, Converted))
                largest = max(largest, sum(each.example.size for each in made))
                for outcomes, seconds in answers:
                    clock.add(seconds)
                    yield outcomes
    finally:
        if reusable and not in_flight and not _resting:
            _resting.append(workers.pop())
            _resting[-1].rest()
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.end()


def cannot_travel(conversion: Conversion) -> str | None:
    try:
        cloudpickle.dumps(conversion)
    except Exception as error:  # The user's transform may hold anything.
        return f"a transform cannot be sent to other processes ({error})"
    return None


def _goes_to_workers(conversion: Conversion) -> bool:
    if not conversion.preprocessor.needs_workers:
        return False
    if problem := cannot_travel(conversion):
        warn(f"{problem}, so this one does the work. Name it by import path.")
    return not problem


def _a_worker(reusable: bool) -> Worker:
    worker = _resting.pop() if reusable and _resting else None
    return worker if worker and worker.is_usable else Worker()


def _chunks_ahead(largest: int) -> int:
    """`largest` is the most bytes that a chunk has turned into so far."""
    return min(max(_BYTES_AHEAD // largest, _FEWEST_AHEAD), _MOST_AHEAD) if largest else _FEWEST_AHEAD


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
    while _resting:
        _resting.pop().end()
