"""Starts a job's worker processes, and keeps one for the next job."""

import atexit
import contextlib
import os
import queue
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.machinery import PathFinder
from typing import TypeVar

import cloudpickle
import loky

from feedline.errors import warn
from feedline.preprocess.execution.converter import Converter
from feedline.preprocess.execution.worker import Worker

Result = TypeVar("Result")

# A process takes a second or two to start, in which another converts about so much.
_BYTES_WORTH_A_PROCESS = 25_000_000
_FILES_WORTH_A_PROCESS = 1000

_idle_workers: list[Worker] = []


class WorkerPool:
    """Runs functions that each need a worker, on a thread for each worker."""

    def __init__(self, workers: list[Worker]) -> None:
        self.workers = workers
        self._threads = ThreadPoolExecutor(len(workers))
        self._free = queue.SimpleQueue[Worker]()
        for worker in workers:
            self._free.put(worker)

    def submit(self, function: Callable[[Worker], Result]) -> Future[Result]:
        return self._threads.submit(self._run, function)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _run(self, function: Callable[[Worker], Result]) -> Result:
        worker = self._free.get()
        try:
            return function(worker)
        finally:
            self._free.put(worker)


class Workers:
    """The workers of one job. `count` is the user's: None for as many as pay, and 0 for none."""

    def __init__(self, count: int | None) -> None:
        self._count = count
        self._started: list[Worker] = []

    def start_early(self, files: int) -> None:
        """Let those that a source of so many files will need do their imports while it is listed."""
        count = min(loky.cpu_count() if self._count is None else self._count, files // _FILES_WORTH_A_PROCESS)
        while len(self._started) < count:
            self._started.append(Worker())
            self._started[-1].start()

    def count_for(self, converter: Converter, work: int) -> int:
        """How many to use for so many bytes. With 0, this process does the work."""
        if self._count == 0 or not work or not _can_use_workers(converter):
            return 0
        return self._count or max(min(loky.cpu_count(), work // _BYTES_WORTH_A_PROCESS), 1)

    @contextlib.contextmanager
    def pool(self, converter: Converter, count: int, *, uses_servers: bool) -> Iterator[WorkerPool]:
        # The user's modules and a server's credentials would go stale in a process that is kept.
        is_ours = type(converter.preprocessor).__module__.startswith("feedline.")
        reusable = is_ours and not converter.preprocessor.transforms and not uses_servers
        workers = [self._started.pop() if self._started else _a_worker(reusable) for _ in range(count)]
        try:
            with contextlib.closing(WorkerPool(list(workers))) as pool:
                yield pool
            if reusable and not _idle_workers:
                _idle_workers.append(workers.pop())
                _idle_workers[-1].idle()
        finally:
            for worker in workers:
                worker.end()

    def close(self) -> None:
        """End those that were started and not needed."""
        while self._started:
            self._started.pop().end()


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


@atexit.register
def end_resting() -> None:
    while _idle_workers:
        _idle_workers.pop().end()
