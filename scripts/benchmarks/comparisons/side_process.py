"""Runs one side in a process of its own, which is stopped outside its turns."""

import contextlib
import multiprocessing
import os
import pkgutil
import re
import signal
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import feedline
from comparisons.inputs import Inputs
from comparisons.sides import Comparison, Side, Tunings

# More than any side prefetches, so that a turn is not timed on what lay ready.
_DRAINED = 12
_FINALISTS = 3
_FINAL_TURNS = 3


class Turn(NamedTuple):
    amount: float
    seconds: float
    cpu_seconds: float


class SideProcess:
    def __init__(self, comparison: Comparison, side: Side, inputs: Inputs) -> None:
        context = multiprocessing.get_context("spawn")
        self._name = side.name
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, comparison, side, inputs))
        self._process.start()
        theirs.close()
        self._inputs = inputs
        self.peak_bytes = 0

    def call(self, method: str, *arguments: Any, watch_memory: bool = False) -> Any:
        """A method of `_Runner`. Watching memory takes time, so it is for calls that are not timed."""
        self._signal(signal.SIGCONT)
        try:
            self._connection.send((method, arguments))
            while watch_memory:
                watch_memory = not self._connection.poll(0.05)
                self.peak_bytes = max(self.peak_bytes, _own_bytes(psutil.Process(self._process.pid)))
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise feedline.SetupError(f"the side {self._name!r} failed; see above") from None
        self._signal(signal.SIGSTOP)
        self._inputs.clear_jobs()
        return answer

    def close(self) -> None:
        self._signal(signal.SIGCONT)
        self._connection.close()
        self._process.join(10)  # Its loaders free their shared memory as it ends.
        self._signal(signal.SIGKILL)
        self._process.kill()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid or -1, number)


class _Runner:
    def __init__(self, comparison: Comparison, side: Side, inputs: Inputs) -> None:
        self._comparison = comparison
        self._side = side
        self._inputs = inputs
        self._tunings: Tunings = pkgutil.resolve_name(f"comparisons.{side.function}")(inputs, **side.options)
        self._outputs: Iterator[Any] = iter(())

    def tune(self, seconds: float) -> str:
        """Checks the output of every tuning, and names the quickest."""
        rates = {name: self._try(name, seconds, 1) for name in self._tunings}
        finalists = sorted(rates, key=rates.__getitem__, reverse=True)[:_FINALISTS]
        if len(finalists) == 1 or self._comparison.whole_jobs:
            return finalists[0]
        return max(finalists, key=lambda name: self._try(name, seconds, _FINAL_TURNS))

    def start(self, tuning: str) -> None:
        self._outputs = iter(self._tunings[tuning]())

    def turn(self, seconds: float) -> Turn:
        least = 1 if self._comparison.whole_jobs else _DRAINED
        with _busy_thread() if self._side.beside_busy_thread else contextlib.nullcontext():
            for _ in range(0 if self._comparison.whole_jobs else _DRAINED):
                next(self._outputs)
            cpu_before = _cpu_seconds()
            started = time.perf_counter()
            count = 0
            amount = 0.0
            while count < least or time.perf_counter() - started < seconds:
                count = count + 1
                amount = amount + self._comparison.amount(next(self._outputs))
            elapsed = time.perf_counter() - started
        return Turn(amount, elapsed, _cpu_seconds() - cpu_before)

    def _try(self, tuning: str, seconds: float, turns: int) -> float:
        self.start(tuning)
        started = time.perf_counter()
        first = next(self._outputs)
        first_rate = self._comparison.amount(first) / (time.perf_counter() - started)
        if self._comparison.check and self._side.module != "bare":
            self._comparison.check(self._inputs, first)
        if self._comparison.whole_jobs or len(self._tunings) == 1:
            return first_rate
        return max(turn.amount / turn.seconds for turn in map(self.turn, [seconds] * turns))


def _serve(connection: Connection, comparison: Comparison, side: Side, inputs: Inputs) -> None:
    os.setpgid(0, 0)
    os.dup2(2, 1)  # The tables alone go to stdout.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: side.cores])
    multiprocessing.set_start_method("fork", force=True)  # As in a script of its own.
    runner = None
    with feedline.plain_errors():
        while True:
            try:
                method, arguments = connection.recv()
            except EOFError:
                return
            runner = runner or _Runner(comparison, side, inputs)
            connection.send(getattr(runner, method)(*arguments))


@contextlib.contextmanager
def _busy_thread() -> Iterator[None]:
    running = [True]

    def spin() -> None:
        while running:
            pass

    thread = threading.Thread(target=spin, daemon=True)
    thread.start()
    try:
        yield
    finally:
        running.clear()
        thread.join()


def _family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def _cpu_seconds() -> float:
    total = 0.0
    for member in _family(psutil.Process()):
        with contextlib.suppress(psutil.Error):
            total += sum(member.cpu_times()[:4])
    return total


def _own_bytes(process: psutil.Process) -> int:
    """Memory that no file backs. A page that processes share counts once."""
    total = 0
    for member in _family(process):
        with contextlib.suppress(OSError):
            rollup = Path(f"/proc/{member.pid}/smaps_rollup").read_text()
            total += 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem):\s+(\d+)", rollup)))
    return total
