"""What a worker process runs. It converts what the job sends, and writes it to shards or sends it back."""

import contextlib
import gc
import mmap
import os
import pickle
import select
import socket
import threading
import traceback
from dataclasses import dataclass
from typing import Any

from feedline.errors import FeedlineError
from feedline.preprocess.execution.channel import Channel
from feedline.preprocess.execution.clock import StageClock
from feedline.preprocess.execution.converter import Converter, Unit
from feedline.preprocess.execution.warm_up import reporting_warm_up
from feedline.preprocess.execution.writer import TaskWriter
from feedline.preprocess.output.folder import Output
from feedline.preprocess.output.receipts import ExampleLayout
from feedline.preprocess.output.shards import ShardTarget

# Each worker has a core, so libraries must not start threads for all the others.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_SECONDS_KEPT_IDLE = 30


@dataclass
class SetUp:
    environment: dict[str, str]
    working_folder: str
    file_systems: dict[str, Any]
    pickled_converter: bytes


@dataclass
class ConvertUnits:
    """Asks for a reply for each unit, with its outcomes."""

    units: list[Unit]


@dataclass
class WriteUnits:
    """Asks for one reply, with what was written. The shards stay open until a request with no units ends the task."""

    target: ShardTarget
    layout: ExampleLayout | None
    units: list[Unit]


@dataclass
class FindOutput:
    """Asks whether the worker can reach the dataset."""

    output: Output


class SharedPosition:
    """Which unit of a request a worker is at. It is in shared memory, so that a crash or a hang has a file to blame."""

    SIZE = 16

    def __init__(self, descriptor: int) -> None:
        self._values = memoryview(mmap.mmap(descriptor, self.SIZE)).cast("q")

    def move(self, unit: int, *, is_writing: bool = False) -> None:
        self._values[0] = unit
        self._values[1] = is_writing

    @property
    def unit(self) -> int:
        return self._values[0]

    @property
    def is_writing(self) -> bool:
        return bool(self._values[1])


def serve(socket_descriptor: int, position_descriptor: int) -> None:
    """The worker's loop. A request of None makes it idle."""
    threading.Thread(target=_exit_with, args=[os.getppid(), socket_descriptor], daemon=True).start()
    connection = Channel(socket.socket(fileno=socket_descriptor))
    session = _Session(connection, SharedPosition(position_descriptor))
    with contextlib.suppress(EOFError, ConnectionError, TimeoutError), reporting_warm_up(connection.send):
        while True:
            request = connection.receive(_SECONDS_KEPT_IDLE if session.is_idle else None)
            try:
                session.handle(request)
            except Exception as error:
                known = isinstance(error, FeedlineError | OSError)
                connection.send(error if known else RuntimeError(f"in a worker: {traceback.format_exc()}"))


@dataclass
class _Session:
    connection: Channel
    position: SharedPosition
    converter: Converter | None = None
    writer: TaskWriter | None = None
    is_idle: bool = False

    def handle(self, request: SetUp | ConvertUnits | WriteUnits | FindOutput | None) -> None:
        self.is_idle = request is None
        if isinstance(request, SetUp):
            self.converter = _set_up(request)
            self.connection.send(None)
        elif isinstance(request, FindOutput):
            self.connection.send([request.output.is_reachable()])
        elif isinstance(request, ConvertUnits) and self.converter:
            for unit in request.units:
                clock = StageClock()
                self.connection.send((self.converter(unit, clock), dict(clock.seconds)))
        elif isinstance(request, WriteUnits) and self.converter:
            self._write(request, self.converter)
        else:
            self.converter = None

    def _write(self, request: WriteUnits, converter: Converter) -> None:
        clock = StageClock()
        self.writer = self.writer or TaskWriter(request.target, request.layout)
        writer = self.writer
        for number, unit in enumerate(request.units):
            self.position.move(number)
            outcomes = converter(unit, clock)
            self.position.move(number, is_writing=True)
            clock.enter("write")
            writer.add(unit, outcomes)
        if not request.units:
            self.position.move(0, is_writing=True)
            clock.enter("write")
            writer.flush()
            self.writer = None
        clock.enter(None)
        self.connection.send((writer.take_result(), dict(clock.seconds)))


def _set_up(request: SetUp) -> Converter:
    import fsspec.config

    os.environ.clear()
    os.environ.update(request.environment | ONE_THREAD)
    os.chdir(request.working_folder)
    fsspec.config.conf.update(request.file_systems)
    converter: Converter = pickle.loads(request.pickled_converter)
    converter.preprocessor.transforms.load()  # Code that cannot be loaded is no fault of a file.
    if not gc.isenabled():
        gc.freeze()
        gc.enable()
    return converter


def _exit_with(parent: int, socket_descriptor: int) -> None:
    """At once, so that the worker of a job that was killed writes nothing beside the next job."""
    hang_up = select.poll()
    hang_up.register(socket_descriptor, select.POLLHUP)
    # A fork of the job may keep the socket open.
    while os.getppid() == parent and not hang_up.poll(1000):
        pass
    os._exit(1)
