"""Times the input alone, the step alone and both together, and holds what else the checks work from."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import psutil
from loky import cpu_count

from feedline.doctor import inputs
from feedline.doctor.findings import CheckSkipped, Finding, StepPart, Trial, first_line
from feedline.doctor.loaders import tf_stages
from feedline.doctor.loaders.tracker import LoaderTracker
from feedline.doctor.loops.script_loop import ScriptLoop
from feedline.doctor.processes import descendants
from feedline.doctor.tensors import Shapes, shapes_of, size_of
from feedline.doctor.time_limits import usage_of
from feedline.doctor.timing import Stopwatch, Timing, median_timing, with_start
from feedline.doctor.workload import FunctionWorkload, Workload
from feedline.errors import ConfigError
from feedline.metrics.stats import Stats
from feedline.runtime.loader import Loader, live_loaders

if TYPE_CHECKING:
    from feedline.doctor.keras_workload import KerasWorkload

MAX_SHAPES = 64
# A guess at how long compiling a step takes, for `require_time`.
COMPILE_SECONDS = 6
# A smaller saving in a call is not worth a finding.
MIN_GAIN_SECONDS = 0.002

# The limit of a whole diagnosis, for steps of up to a second. For slower steps it is this many times a step.
_ALLOWED_SECONDS = 48.0
_START_UP_SECONDS = 14.0
_MAX_SAMPLES = 12
_MAX_SAMPLE_ELEMENTS = 100_000_000
# A generator may be short, and the batches that go on timing the input alone are lost to the other timings.
_GENERATOR_BATCHES = 12
_MIN_STEPS_WITH_INPUT = 6
_ROUNDS = 3
_ROUND_SECONDS = 0.8
_ALL_ROUNDS_SECONDS = 9.0
# Every loader makes its loop wait a little for an epoch's first batch. It counts from this fraction of the epoch on.
_MIN_START_FRACTION = 0.25
_BUSY_FRACTION = 0.6


@dataclass
class Measurements:
    workload: Workload
    loaders: LoaderTracker | None = None
    """It is there only for a script, whose loaders the doctor saw being made."""
    started: float = field(default_factory=time.monotonic)
    samples: list[Any] = field(default_factory=list)
    """The first few batches."""
    cached: list[Any] = field(default_factory=list)
    """The samples that the step is timed on: one, or a small, a medium and a large one."""
    shapes: list[Shapes] = field(default_factory=list)
    """The shapes of the first batches of the first pass."""
    pipeline: Stats | None = None
    """The stats of a feedline pipeline behind the input, while it ran alone."""
    loader: Loader | None = None
    """That pipeline's loader, which knows its padding and its shapes."""
    pass_length: int | None = None
    """The batches of an epoch, if a script's loop has a known number."""
    input: Timing | None = None
    step: Timing = Timing(0.0, 0.0, 0)  # noqa: RUF009
    together: Timing | None = None
    new_shape_seconds: float | None = None
    """How much longer the first step on a new shape takes than a later one."""
    later_baseline: float | None = None
    """The seconds of the loop as it is, timed once more after a change seemed to help."""
    read_backs: list[str] | None = None
    """The lines that read a tensor back in every step, once they have been looked for."""
    epochs_start_slowly: bool = False
    """Then `input` and `together` include the wait for an epoch's first batch, spread over its steps."""
    input_computes: bool = False
    """Whether the input keeps the processor busy, and does not mostly wait for a disk or a network."""
    explained_wait_seconds: float = 0.0
    """The part of the wait for input that findings so far account for."""
    breakdown: list[StepPart] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    """Checks add every change that they timed."""
    gpu_findings: list[Finding] = field(default_factory=list)
    """Checks add what costs nothing here, but would on a GPU."""
    not_made: dict[str, str] = field(default_factory=dict)
    """The reason for each check that was skipped. A check adds any part of itself that it left out."""

    @property
    def keras(self) -> "KerasWorkload":
        """The workload, for a check that needs a Keras model. With a step function the check is skipped."""
        if isinstance(self.workload, ScriptLoop):
            raise CheckSkipped("only for Keras's fit and predict")
        if isinstance(self.workload, FunctionWorkload):
            raise CheckSkipped("a step function does not show its layers; pass a Keras model")
        return cast("KerasWorkload", self.workload)

    @property
    def tracker(self) -> LoaderTracker:
        """`loaders`, for a check that needs a script."""
        if self.loaders is None:
            raise CheckSkipped("only for a script; run it with `feedline doctor`")
        return self.loaders

    @property
    def loop(self) -> ScriptLoop:
        """The workload, for a check that needs a script's own loop or a trainer's."""
        if not isinstance(self.workload, ScriptLoop):
            raise CheckSkipped("only for a script's own loop, Lightning and Hugging Face's Trainer")
        return self.workload

    @property
    def seconds_left(self) -> float:
        return self.started + _ALLOWED_SECONDS * max(self.step.seconds, 1) - time.monotonic()

    def count_start_up(self) -> None:
        """The script's imports and first step count toward the minute, but not a long preparation of its data."""
        self.started -= min(time.time() - psutil.Process().create_time(), _START_UP_SECONDS)

    def require_time(self, seconds: float) -> None:
        """Skips the check unless there is time for a measurement of about this length."""
        if seconds > self.seconds_left:
            raise CheckSkipped("it would take too long; fix the other findings first")

    @contextlib.contextmanager
    def attempting(self, name: str) -> Iterator[None]:
        """Lists a check, or a part of one, as not made if the block cannot finish it."""
        try:
            yield
        except CheckSkipped as reason:
            self.not_made[name] = str(reason)
        except Exception as error:  # A model may break a check in any way, and the other checks still count.
            self.not_made[name] = f"it failed with {first_line(error)}"

    def time_input(self) -> None:
        if self.loaders is None:
            return self._time_input()
        started = time.monotonic()
        cpu_seconds = _cpu_seconds()
        with self.loaders.watching():
            self._time_input()
        workers = max([1, *(loader.num_workers for loader in self.loaders.data_loaders)])
        cores_used = (_cpu_seconds() - cpu_seconds) / (time.monotonic() - started)
        self.input_computes = cores_used > _BUSY_FRACTION * min(workers, cpu_count())
        if not isinstance(self.workload, ScriptLoop):
            return
        self.pass_length = self.pass_length or self.tracker.batches_an_epoch()
        with self.attempting("later epochs"):
            # All epochs but the first read from a cache, so those are the ones to time.
            if tf_stages.fill_caches(self.tracker.datasets):
                self._time_input()

    def _time_input(self) -> None:
        before = {loader: loader.meters.read() for loader in live_loaders}
        stopwatch = Stopwatch(_ROUND_SECONDS, min_steps=24, max_seconds=6)
        single_pass = self.workload.input_kind == inputs.GENERATOR or self.workload.why_no_input
        while self._one_pass(stopwatch) and not (stopwatch.done or single_pass):
            stopwatch.begin_pass()
        if not self.samples:
            raise ConfigError("diagnose got no batch from the data. Check that it is not empty or used up.")
        if isinstance(self.workload, ScriptLoop) and not self.workload.gives_data(self.samples[0]):
            self.workload.why_no_input = (
                "the loop gets its data inside its step; get it first, as in `batch = next(it)`"
            )
        self.input = None if self.workload.why_no_input else stopwatch.read()
        for loader, earlier in before.items():
            if (stats := loader.meters.read().since(earlier)).steps:
                self.pipeline = stats
                self.loader = loader
        by_size = sorted(self.samples, key=size_of)
        # Of two shapes, the second is usually only the short last batch.
        varied = len(set(map(shapes_of, self.samples))) > 2
        self.cached = [by_size[len(by_size) * sixths // 6] for sixths in (1, 3, 5)] if varied else self.samples[:1]

    def time_step(self) -> None:
        if len(self.cached) > 1:
            *_, first, again = map(self._one_step, [*self.cached, self.cached[-1]])
            self.new_shape_seconds = first - again
        self.step = self.time_cached()

    def time_cached(self) -> Timing:
        self.workload.run_cached(self.cached, stopwatch := Stopwatch(_ROUND_SECONDS, min_steps=9, max_seconds=3))
        return cast(Timing, stopwatch.read(drop_stalls=True))

    def step_seconds_again(self) -> float:
        """The lower of the step's earlier time and a new one, for a check that has just timed something faster.

        Other programs may have been busy during the earlier timing alone, and then any alternative would look faster.
        """
        if self.seconds_left < _ROUND_SECONDS + 4 * self.step.seconds:
            return self.step.seconds
        return min(self.step.seconds, self.time_cached().seconds)

    def time_together(self) -> None:
        """The machine's speed drifts, so where the input may matter, the loops with and without it alternate."""
        with_input = []
        cached = [self.step]
        started = time.monotonic()
        for _ in range(_ROUNDS if self.input else 0):
            stopwatch = Stopwatch(_ROUND_SECONDS, min_steps=24, max_seconds=min(max(9 * self.step.seconds, 3), 9))
            self.workload.run_with_input(stopwatch)
            timing = stopwatch.read()
            if not (timing and self.input and (stopwatch.done or timing.steps >= _MIN_STEPS_WITH_INPUT)):
                break
            with_input.append(timing)
            if not 0.03 * self.step.seconds < self.input.seconds < 30 * self.step.seconds:
                break
            if _is_clear(timing, self.step):
                break
            cached.append(self.time_cached())
            if time.monotonic() - started > _ALL_ROUNDS_SECONDS:
                break
        self.step = median_timing(cached)
        self.together = median_timing(with_input) if with_input else None
        if self.input and self.together:
            whole = with_start(self.together, self.pass_length)
            if self.together.seconds < (1 - _MIN_START_FRACTION) * whole.seconds:
                self.epochs_start_slowly = True
                self.together = whole
                self.input = with_start(self.input, self.pass_length)

    def _one_pass(self, stopwatch: Stopwatch) -> bool:
        """Whether the input gave any batch."""
        first_pass = not self.samples
        is_loop = isinstance(self.workload, ScriptLoop)
        count = 0
        asked = time.perf_counter()
        with contextlib.closing(self.workload.batches()) as batches:
            for count, batch in enumerate(batches, 1):
                fetch_seconds = time.perf_counter() - asked if is_loop else None
                if first_pass and count <= MAX_SHAPES:
                    self.shapes.append(shapes_of(batch))
                    if count <= _MAX_SAMPLES and (count == 1 or count * size_of(batch) <= _MAX_SAMPLE_ELEMENTS):
                        self.samples.append(batch)
                    if self.workload.input_kind == inputs.GENERATOR:
                        stopwatch.max_steps = MAX_SHAPES if len(set(self.shapes)) > 3 else _GENERATOR_BATCHES
                stopwatch.tick(fetch_seconds=fetch_seconds)
                if stopwatch.done:
                    break
                asked = time.perf_counter()
            else:
                self.pass_length = self.pass_length or count
        return count > 0

    def _one_step(self, batch: Any) -> float:
        started = time.perf_counter()
        self.workload.run_cached([batch], stopwatch := Stopwatch(0, min_steps=1, max_seconds=0))
        stopwatch.read()
        return time.perf_counter() - started


def _is_clear(together: Timing, step: Timing) -> bool:
    """Whether the timed fetches are clearly long or clearly short, and the rest agrees with the step alone."""
    if together.fetch_seconds is None:
        return False
    fraction = together.fetch_seconds / together.seconds
    return not 0.08 < fraction < 0.4 and 0.7 < (together.seconds - together.fetch_seconds) / step.seconds < 1.4


def _cpu_seconds() -> float:
    return usage_of([psutil.Process(), *descendants(psutil.Process())]).cpu_seconds
