"""Runs a few steps under the hooks and profilers of whichever frameworks they use."""

import contextlib
import functools
import gc
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from feedline.compat import jax as jax_compat
from feedline.doctor.breakdown import names
from feedline.doctor.breakdown.compiled import JaxProfiler, Run, TensorFlowProfiler
from feedline.doctor.breakdown.owners import Owners, live_instances
from feedline.doctor.breakdown.python_calls import PythonCalls
from feedline.doctor.breakdown.timeline import GRADIENTS, OVERHEAD, UPDATE, ActivitySpan, Timeline
from feedline.doctor.findings import first_line
from feedline.doctor.measurements import Measurements
from feedline.doctor.tensors import waiter_for
from feedline.doctor.timing import Stopwatch

_MIN_SECONDS = 0.2
_MAX_STEPS = 12
# How long to wait for an optimiser that runs only once in several steps.
_MAX_ACCUMULATION_SECONDS = 6.0
_MAX_ACCUMULATION_STEPS = 130


class Recording(NamedTuple):
    spans: list[ActivitySpan]
    """What Python did, without a gap from the first step to the last."""
    runs: list[Run]
    """What the compiled operations did."""
    layer_names: dict[int, str]


def record(measured: Measurements) -> Recording:
    timeline = Timeline()
    owners = Owners(getattr(measured.workload, "model", None))
    calls = PythonCalls(timeline, owners)
    torch_hooks = None
    profilers: list[JaxProfiler | TensorFlowProfiler] = []
    with contextlib.ExitStack() as stack:

        def start_profilers() -> None:
            calls.stop_if_idle()
            if calls.graphs:
                profilers.append(TensorFlowProfiler(owners, calls.graphs))
            if "jax" in sys.modules and jax_compat.has_started():
                profilers.append(JaxProfiler(owners))
            for profiler in profilers:
                try:
                    stack.enter_context(profiler.running())
                except Exception as error:  # The script may be running that profiler itself.
                    measured.not_made["breakdown of compiled code"] = f"the profiler failed with {first_line(error)}"

        if gc.isenabled():  # A collection would count for whichever layer it interrupts.
            gc.disable()
            stack.callback(gc.enable)
        if "torch" in sys.modules:
            from feedline.doctor.breakdown.torch_hooks import TorchHooks

            torch_hooks = TorchHooks(timeline)
            stack.enter_context(torch_hooks.installed())
        steps = _Steps(timeline, len(measured.cached), measured.seconds_left, start_profilers)
        with calls.installed():
            measured.workload.run_cached(measured.cached, steps)
    start, end = steps.window()
    spans = [span for span in timeline.spans() if start <= span.start < end]
    runs = [run for profiler in profilers for run in profiler.runs()]
    layer_names = owners.layer_names() | (torch_hooks.module_names() if torch_hooks else {})
    return Recording(spans, runs, names.numbered(layer_names))


class _Steps(Stopwatch):
    """Marks the end of each step. The first only warms up, and shows which frameworks are at work."""

    def __init__(self, timeline: Timeline, batches: int, max_seconds: float, after_first: Callable[[], None]) -> None:
        super().__init__(_MIN_SECONDS, batches, min(max_seconds / 2, _MAX_ACCUMULATION_SECONDS))
        self._timeline = timeline
        self._after_first = after_first
        self._ends: list[float] = []
        self._updates: list[float] = []
        """The ends of the steps in which an optimiser ran."""
        self._has_gradients = False
        self._changes_seen = 0

    @property
    def done(self) -> bool:
        steps = len(self._ends) - 1
        if steps < 1:
            return False
        elapsed = self._ends[-1] - self._ends[0]
        if elapsed >= self.max_seconds or steps >= _MAX_ACCUMULATION_STEPS:
            return True
        if self._has_gradients and len(self._updates) < 2 and (self._updates or self._torch_has_optimizer):
            return False
        return steps % self.min_steps == 0 and (elapsed >= self.min_seconds or steps >= _MAX_STEPS)

    def tick(self, result: Any = None, steps: int = 1, *, fetch_seconds: float | None = None) -> None:
        waiter_for(result)()
        with self._timeline.during(OVERHEAD):
            activities = {activity for _, activity in self._timeline.changes[self._changes_seen :]}
            self._changes_seen = len(self._timeline.changes)
            super().tick()  # It also tells a watching process that the script is alive.
            if self._ends:  # The first step may trace a graph, whose gradients and updates Python never sees again.
                self._has_gradients |= GRADIENTS in activities
            else:
                self._after_first()
            self._ends.append(time.perf_counter())
            if UPDATE in activities:
                self._updates.append(self._ends[-1])

    def window(self) -> tuple[float, float]:
        """With gradient accumulation, whole cycles, so that the optimiser counts as often as it does in training."""
        ends = self._updates if len(self._updates) > 1 else self._ends
        return (ends[0], ends[-1]) if ends else (0.0, 0.0)

    @functools.cached_property
    def _torch_has_optimizer(self) -> bool:
        torch = sys.modules.get("torch")
        with self._timeline.during(OVERHEAD):
            return bool(torch and live_instances(torch.optim.Optimizer))
