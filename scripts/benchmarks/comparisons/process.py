"""Runs one contender in a process of its own, which is paused while the others are timed."""

import contextlib
import multiprocessing
import os
import pkgutil
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import feedline
from comparisons.definitions import Comparison, Contender, Variants
from comparisons.inputs import Inputs
from rounds import WARM_UP_BATCHES, consume, discard_prefetched

_SERVE = "import sys; from comparisons.process import serve; serve(int(sys.argv[1]))"
# Tuning times every variant once, and then the few fastest several times more.
_FINALISTS = 3
_FINAL_TIMINGS = 3


class Timing(NamedTuple):
    amount: float
    seconds: float
    cpu_seconds: float


class ContenderProcess:
    def __init__(self, comparison: Comparison, contender: Contender, inputs: Inputs) -> None:
        self._contender = contender
        self._inputs = inputs
        self.peak_bytes = 0
        self._connection, child_end = multiprocessing.Pipe()
        # The checkout comes before any installed feedline, also in the processes that this one starts.
        paths = [str(contender.checkout), str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        # Otherwise a fresh checkout would compile its source in every worker and command, and seem slower.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _SERVE, str(child_end.fileno())],
                pass_fds=[child_end.fileno()],
                cwd=contender.checkout,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=2,  # Only the tables go to stdout.
                process_group=0,
            )
        self._connection.send((comparison, contender, inputs))

    def call(self, method: str, *arguments: Any, watch_memory: bool = False) -> Any:
        """Calls a method of `_Runner`. Watching memory takes time, so it is for calls whose timing is not used."""
        self._signal(signal.SIGCONT)
        try:
            self._connection.send((method, arguments))
            while watch_memory:
                watch_memory = not self._connection.poll(0.05)
                self.peak_bytes = max(self.peak_bytes, _anonymous_bytes(psutil.Process(self._process.pid)))
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            contender = self._contender
            raise feedline.SetupError(f"{contender.name!r} failed in {contender.checkout}; see above") from None
        self._signal(signal.SIGSTOP)
        self._inputs.clear_jobs()
        return answer

    def close(self) -> None:
        self._signal(signal.SIGCONT)
        self._connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)  # Its loaders free their shared memory as it ends.
        self._signal(signal.SIGKILL)
        self._process.wait()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


class _Runner:
    def __init__(self, comparison: Comparison, contender: Contender, inputs: Inputs) -> None:
        self._comparison = comparison
        self._contender = contender
        self._inputs = inputs
        make_variants = pkgutil.resolve_name(f"comparisons.{contender.function}")
        self._variants: Variants = make_variants(inputs, **contender.options)
        self._outputs: Iterator[Any] = iter(())

    def tune(self, seconds: float) -> str:
        """Checks the output of every variant, and names the fastest."""
        rates = {name: self._best_rate(name, seconds, 1) for name in self._variants}
        finalists = sorted(rates, key=rates.__getitem__, reverse=True)[:_FINALISTS]
        if len(finalists) == 1 or self._comparison.times != "batches":
            return finalists[0]
        return max(finalists, key=lambda name: self._best_rate(name, seconds, _FINAL_TIMINGS))

    def start(self, variant: str) -> None:
        self._outputs = iter(self._variants[variant]())

    def start_and_check(self, variant: str) -> float:
        """Checks the first output, and returns the rate at which it came."""
        self.start(variant)
        started = time.perf_counter()
        first = next(self._outputs)
        rate = self._comparison.amount(first) / (time.perf_counter() - started)
        if self._comparison.check and not self._contender.is_reference:
            self._comparison.check(self._inputs, first)
        return rate

    def time(self, seconds: float) -> Timing:
        min_outputs = 1
        with _busy_thread() if self._contender.beside_busy_thread else contextlib.nullcontext():
            if self._comparison.times == "batches":
                discard_prefetched(self._outputs)
                min_outputs = WARM_UP_BATCHES
            cpu_before = _cpu_seconds()
            amount, elapsed = consume(self._outputs, seconds, min_outputs, self._comparison.amount)
        return Timing(amount, elapsed, _cpu_seconds() - cpu_before)

    def _best_rate(self, variant: str, seconds: float, repeats: int) -> float:
        first_rate = self.start_and_check(variant)
        if self._comparison.times != "batches" or len(self._variants) == 1:
            return first_rate
        timings = [self.time(seconds) for _ in range(repeats)]
        return max(timing.amount / timing.seconds for timing in timings)


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    comparison, contender, inputs = connection.recv()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: contender.cores])
    multiprocessing.set_start_method("fork", force=True)
    runner = None
    with feedline.plain_errors():
        while True:
            try:
                method, arguments = connection.recv()
            except EOFError:
                return
            runner = runner or _Runner(comparison, contender, inputs)
            answer = getattr(runner, method)(*arguments)
            require_imports_from(contender.checkout)
            connection.send(answer)


def require_imports_from(checkout: Path) -> None:
    """Checks every module, since an editable install silently supplies any that the checkout lacks."""
    for name, module in sys.modules.copy().items():
        path = name.partition(".")[0] == "feedline" and getattr(module, "__file__", None)
        if path and not any(Path(path).is_relative_to(checkout / folder) for folder in ("feedline", "preprocess")):
            raise feedline.SetupError(
                f"{name} was imported from {path}, which is not in {checkout}. Check that the checkout is complete."
            )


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


def _process_tree(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def _cpu_seconds() -> float:
    total = 0.0
    for member in _process_tree(psutil.Process()):
        with contextlib.suppress(psutil.Error):
            total += sum(member.cpu_times()[:4])
    return total


def _anonymous_bytes(process: psutil.Process) -> int:
    """Memory that no file backs. A page that processes share counts once."""
    total = 0
    for member in _process_tree(process):
        with contextlib.suppress(OSError):
            rollup = Path(f"/proc/{member.pid}/smaps_rollup").read_text()
            total += 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem):\s+(\d+)", rollup)))
    return total
