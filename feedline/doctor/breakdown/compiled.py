"""Runs the profiler of TensorFlow or of JAX, and says whose work each compiled operation was."""

import contextlib
import functools
import os
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from feedline.compat import profilers
from feedline.doctor.breakdown.hlo import InstructionSource, Program
from feedline.doctor.breakdown.names import Frame
from feedline.doctor.breakdown.owners import Owners
from feedline.doctor.breakdown.timeline import GRADIENTS, GRAPH, OUTSIDE, UNNAMED, UPDATE, Activity
from feedline.doctor.breakdown.xspace import MARK, Profile, ProfiledOperation

_TF_CONTROL_FLOW = ("While", "If", "Case", "PartitionedCall", "XlaLaunch", "XlaRun")
_TF_FUNCTION = ("__inference_", "__forward_")
# What Grappler puts before the name of an operation that it rewrites.
_REWRITTEN = re.compile(r"ArithmeticOptimizer/[A-Za-z]+_")
_CONTROL_FLOW = 0
_ON_HOST = 1
_ON_DEVICE = 2


class Work(NamedTuple):
    """What a compiled operation counts as."""

    activity: Activity
    priority: int
    """Of the operations that run at one moment, only the highest count: a loop's body, and not the loop."""
    only_during: Activity | None
    """If Python is doing anything else, the time stays with that, which says more."""


Run = tuple[float, float, Work]
"""An operation's start and end, by `time.perf_counter`."""


class Profiler:
    def __init__(self, owners: Owners) -> None:
        self._owners = owners
        self._xspace = b""
        self._marked = 0.0

    def runs(self) -> list[Run]:
        profile = Profile(self._xspace)
        events = profile.events()
        operations = {event.operation for event in events}
        names = {operation.program[0] for operation in operations if operation.program}
        programs = list(map(Program, self._programs(profile, names))) if names else []
        # A program that was loaded from a cache may have been given another id.
        by_key: dict[Any, Program] = {program.name: program for program in programs}
        by_key |= {(program.name, program.id): program for program in programs}
        works = {}
        for operation in operations:
            program = operation.program and (by_key.get(operation.program) or by_key.get(operation.program[0]))
            works[operation] = self._work(operation, program)
        return [(self._marked + start, self._marked + end, works[operation]) for start, end, operation in events]

    def _mark(self, annotation: Any) -> None:
        # The first annotation takes a while to start, and the clocks must agree to microseconds.
        with annotation("feedline warm-up"):
            pass
        with annotation(MARK):
            self._marked = time.perf_counter()

    def _xla_work(self, operation: ProfiledOperation, program: Program | None, only_during: Activity | None) -> Work:
        votes = Counter(map(self._owner, program.sources(operation.name) if program else []))
        activity = max(votes, key=lambda each: (each != UNNAMED, votes[each]), default=UNNAMED)
        if program and program.is_control_flow(operation.name):
            return Work(activity, _CONTROL_FLOW, only_during)
        return Work(activity, _ON_DEVICE if operation.on_device else _ON_HOST, only_during)

    def _programs(self, profile: Profile, names: set[str]) -> Iterable[bytes]:
        raise NotImplementedError

    def _work(self, operation: ProfiledOperation, program: Program | None) -> Work:
        raise NotImplementedError

    def _owner(self, source: InstructionSource) -> Activity:
        raise NotImplementedError


class JaxProfiler(Profiler):
    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        import jax

        with _stderr_discarded():
            stop = profilers.start_jax_profiler()
        try:
            self._mark(jax.profiler.TraceAnnotation)
            yield
        finally:
            with _stderr_discarded():
                self._xspace = stop()

    def _programs(self, profile: Profile, names: set[str]) -> Iterable[bytes]:
        return profilers.jax_programs(names)

    def _work(self, operation: ProfiledOperation, program: Program | None) -> Work:
        # All lines that use an operation on the same shapes share its program, which names only the first.
        return self._xla_work(operation, program, OUTSIDE if program and program.is_one_line else None)

    def _owner(self, source: InstructionSource) -> Activity:
        return self._owners.of_jax(*source)


class TensorFlowProfiler(Profiler):
    def __init__(self, owners: Owners, graphs: Mapping[int, Any]) -> None:
        super().__init__(owners)
        self._graphs = graphs

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        import tensorflow as tf

        profiler = tf.profiler.experimental
        with tempfile.TemporaryDirectory(prefix="feedline-") as folder:
            with _stderr_discarded():
                profiler.start(folder, profiler.ProfilerOptions(host_tracer_level=2, python_tracer_level=0))
            try:
                self._mark(profiler.Trace)
                yield
            finally:
                with _stderr_discarded():
                    profiler.stop()
            self._xspace = b"".join(path.read_bytes() for path in Path(folder).rglob("*.xplane.pb"))

    def _programs(self, profile: Profile, names: set[str]) -> Iterable[bytes]:
        return profile.programs()

    def _work(self, operation: ProfiledOperation, program: Program | None) -> Work:
        # Eager operations are in the profile too, without their scopes. A device goes on after the call has returned.
        only_during = None if operation.on_device else GRAPH
        if operation.program:
            return self._xla_work(operation, program, only_during)
        path, _, kind = _REWRITTEN.sub("", operation.name).rpartition(":")
        activity = (
            UPDATE
            if kind.startswith(("ResourceApply", "ResourceSparseApply"))
            else self._owner(InstructionSource(path))
        )
        if kind.endswith(_TF_CONTROL_FLOW) or kind.startswith(_TF_FUNCTION):
            return Work(activity, _CONTROL_FLOW, only_during)
        return Work(activity, _ON_DEVICE if operation.on_device else _ON_HOST, only_during)

    def _owner(self, source: InstructionSource) -> Activity:
        activity = self._owners.of_tensorflow(source.path, ())
        if activity in (UNNAMED, GRADIENTS):  # Reading a stack is slow.
            return self._owners.of_tensorflow(source.path, self._frames(source.path))
        return activity

    def _frames(self, path: str) -> list[Frame]:
        """The stack of the operation with that path, or of the loop or call that contains it."""
        scopes = path.removeprefix("gradient_tape/").split("/")
        for length in range(len(scopes), 0, -1):
            if operation := self._operations.get("/".join(scopes[:length])):
                return [(frame.name, frame.filename, frame.lineno) for frame in reversed(operation.traceback)]
        return []

    @functools.cached_property
    def _operations(self) -> dict[str, Any]:
        return {each.name: each for graph in self._graphs.values() for each in graph.get_operations()}


@contextlib.contextmanager
def _stderr_discarded() -> Iterator[None]:
    """The profilers log from C++ as they start and stop."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
