"""A process that converts, as the job sees it.

A pool from a library would lose all the work in flight, and cannot stop one task that hangs in native code.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

from feedline.errors import BadFile, SetupError
from feedline.preprocess.execution.channel import Channel
from feedline.preprocess.execution.converter import Converter, Outcome, Unit, reject_all
from feedline.preprocess.execution.tasks import TaskContext, TaskResult
from feedline.preprocess.execution.worker_process import (
    ONE_THREAD,
    ConvertUnits,
    FindOutput,
    SetUp,
    SharedPosition,
    WriteUnits,
)
from feedline.preprocess.output.receipts import ExampleLayout

Reply = tuple[list[Outcome], dict[str, float]]

# Forking is unsafe once TensorFlow is loaded, and multiprocessing's other ways run the user's script again.
_START = """
import gc, sys
gc.disable()  # Until the imports are done, which make no garbage.
sys.path[:] = sys.argv[3:]
from feedline.preprocess.execution.worker_process import serve
serve(*map(int, sys.argv[1:3]))
"""
# Else glibc gives the memory of each file back to the system, and the next pays a page fault for every 4 kB.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(4 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}
_SECONDS_TO_START = 600
_SECONDS_BETWEEN_LOOKS = 0.25


class WorkerLost(Exception):
    """The worker crashed, or hung and was killed. Its unfinished shards are gone."""

    def __init__(self, position: SharedPosition, cause: str, *, hung: bool) -> None:
        self.unit = None if position.is_writing else position.unit
        """Which unit of the request it was converting."""
        self.cause = cause
        self.hung = hung

    def rejections(self, unit: Unit) -> list[Outcome]:
        """For a unit that hung, or that has crashed a worker before. A first crash may have nothing to do with it."""
        if self.hung:
            fault = f"was not converted within {self.cause}; replace the file, or raise that"
        else:
            fault = f"twice crashed the process that converts it ({self.cause}); replace it, or add memory"
        return reject_all(unit, BadFile(unit[0].path, fault))


class Worker:
    """The job's end of one worker process, which it starts when needed and again after a crash."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._converter: Converter | None = None
        self._ended = False
        self.owner = os.getpid()
        """After a fork, the child must leave its parent's workers alone."""

    def start(self) -> None:
        """Let the process do its imports."""
        ours, theirs = socket.socketpair()
        self._connection = Channel(ours)
        with theirs, tempfile.TemporaryFile() as shared:
            os.write(shared.fileno(), bytes(SharedPosition.SIZE))
            self._position = SharedPosition(shared.fileno())
            descriptors = [theirs.fileno(), shared.fileno()]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, descriptors), *sys.path],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=2,  # What a transform prints must not spoil --json.
                env=_KEEP_MEMORY | os.environ | ONE_THREAD,
                process_group=0,  # Ctrl-C reaches only the parent, which handles it.
            )

    def convert(self, converter: Converter, units: list[Unit]) -> Iterator[Reply]:
        """The outcomes of each unit in turn."""
        done = 0
        suspect = -1
        while done < len(units):
            try:
                with self._asking(converter, ConvertUnits(units[done:])) as seconds:
                    while done < len(units):
                        yield self._receive(seconds)
                        done += 1
            except WorkerLost as lost:
                if lost.hung or suspect == done:
                    yield lost.rejections(units[done]), {}
                    done += 1
                else:
                    suspect = done

    def write(
        self, context: TaskContext, layout: ExampleLayout | None, units: list[Unit], report: Callable[[int], None]
    ) -> tuple[TaskResult, dict[str, float]]:
        """Convert the next units of a task, and add them to its shards. No units end the task. Raises WorkerLost.

        Now and then, `report` is told how many of them are done.
        """
        with self._asking(context.converter, WriteUnits(context.target, layout, units)) as seconds:
            result, stages = self._receive(seconds, report)
            return result, stages

    def can_write(self, context: TaskContext) -> bool:
        """A file system that was registered at run time, or that lives in memory, exists only in the job's process."""
        with contextlib.suppress(WorkerLost), self._asking(context.converter, FindOutput(context.target.output)):
            return bool(self._receive(_SECONDS_TO_START)[0])
        return False

    def idle(self) -> None:
        """Keep the process for a while, in case another job follows."""
        self._converter = None
        if self._process:
            with contextlib.suppress(OSError):
                self._connection.send(None)

    def end(self) -> None:
        """Kill the process for good. Any thread may call this."""
        self._ended = True
        if (process := self._process) and self.owner == os.getpid():
            process.kill()
            process.wait()

    @contextlib.contextmanager
    def _asking(self, converter: Converter, request: ConvertUnits | WriteUnits | FindOutput) -> Iterator[float]:
        """Send the request, and give the seconds that one unit may take. A lost worker ends the block."""
        self._configure(converter)
        self._position.move(0)
        try:
            self._connection.send(request)
            # Waiting for a server is not the file's fault.
            yield converter.max_seconds + max(
                (url.retry_seconds for url in converter.mirror.origins.values()), default=0
            )
        except TimeoutError:
            self._kill()
            limit = f"`preprocess.max_seconds_per_file` ({converter.max_seconds:g})"
            raise WorkerLost(self._position, limit, hung=True) from None
        except (EOFError, ConnectionError):
            cause = self._kill(after=1)
            raise WorkerLost(self._position, cause, hung=False) from None

    def _configure(self, converter: Converter) -> None:
        """Send the converter and this process's environment, unless the worker has them."""
        if self._converter is converter:
            return
        import fsspec.config

        request = SetUp(dict(os.environ), os.getcwd(), fsspec.config.conf, cloudpickle.dumps(converter))
        for _ in range(3):
            if self._ended:
                raise SetupError("the job was stopped")
            if not self._process:
                self.start()
            try:
                self._connection.send(request)
                self._receive(_SECONDS_TO_START)
                self._converter = converter
                return
            except (EOFError, ConnectionError, TimeoutError):
                cause = self._kill()
        raise SetupError(f"a worker process does not start ({cause}). Check the memory, or run with --workers 0.")

    def _receive(self, seconds: float, report: Callable[[int], None] = lambda units: None) -> Any:
        """The next reply. Each unit may take `seconds`, and any time to be written, which is no file's fault.

        A message of True or False says that the worker is warming up, which has an allowance of its own.
        """
        is_warming_up = False
        unit = None
        while True:
            if unit != self._position.unit or self._position.is_writing:
                report(unit := self._position.unit)
                left = {False: seconds, True: float(_SECONDS_TO_START)}
            if left[is_warming_up] <= 0:
                raise TimeoutError
            started = time.monotonic()
            has_reply = self._connection.wait(min(left[is_warming_up], _SECONDS_BETWEEN_LOOKS))
            left[is_warming_up] -= time.monotonic() - started
            if has_reply:
                reply = self._connection.receive(seconds + _SECONDS_TO_START)
                if isinstance(reply, Exception):
                    raise reply
                if not isinstance(reply, bool):
                    return reply
                is_warming_up = reply

    def _kill(self, after: float = 0) -> str:
        """Kill the process, unless it ends by itself within `after` seconds, and say how it ended."""
        process = self._process
        self._process = None
        self._converter = None
        assert process
        with contextlib.suppress(subprocess.TimeoutExpired):  # One that is already ending has a cause of its own.
            process.wait(after)
        process.kill()
        self._connection.socket.close()
        status = process.wait()
        return signal.strsignal(-status) or "killed" if status < 0 else f"exit status {status}"
