"""The three timings, and what else the checks work from."""

import contextlib
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from feedline.doctor import loaders
from feedline.doctor.findings import NotMade
from feedline.doctor.subject import FunctionSubject, Subject
from feedline.doctor.tensors import Shapes, shapes_of, size_of
from feedline.doctor.timing import Stopwatch, Timing, pooled
from feedline.errors import ConfigError
from feedline.metrics.stats import Stats
from feedline.runtime.loader import live_loaders

if TYPE_CHECKING:
    from feedline.doctor.keras_subject import KerasSubject

SHAPES_SEEN = 64

# For steps of up to a second. Slower ones get so many steps' time.
_ALLOWED_SECONDS = 48.0
_MOST_KEPT = 12
_MOST_KEPT_ELEMENTS = 100_000_000
# A generator may be short, and what its input alone takes is lost to the rest.
_FROM_A_GENERATOR = 12
_FEWEST_FED = 6
_TURNS = 3
_TURN_SECONDS = 0.8
_LONGEST_TURNS = 9.0


@dataclass
class Case:
    subject: Subject
    started: float = field(default_factory=time.monotonic)
    kept: list[Any] = field(default_factory=list)
    """The first few batches."""
    cached: list[Any] = field(default_factory=list)
    """One of those, or a small, a middling and a large one."""
    shapes: list[Shapes] = field(default_factory=list)
    """Of the first batches of the first pass."""
    pipeline: Stats | None = None
    """Of a feedline pipeline behind the input, while it ran alone."""
    planned_padding: float | None = None
    planned_shapes: int | None = None
    input: Timing | None = None
    step: Timing = Timing(0.0, 0.0, 0)  # noqa: RUF009
    together: Timing | None = None
    new_shape_seconds: float | None = None
    """What the first step on a new shape takes beyond a later one."""

    @property
    def keras(self) -> "KerasSubject":
        if isinstance(self.subject, FunctionSubject):
            raise NotMade("a step function does not show its layers; pass a Keras model")
        return cast("KerasSubject", self.subject)

    @property
    def seconds_left(self) -> float:
        return self.started + _ALLOWED_SECONDS * max(self.step.seconds, 1) - time.monotonic()

    def need(self, seconds: float) -> None:
        """Call it before a measurement, with a guess at its length."""
        if seconds > self.seconds_left:
            raise NotMade("it would take too long; fix the other findings first")

    def time_input(self) -> None:
        before = {stream: stream.meters.read() for stream in live_loaders}
        stopwatch = Stopwatch(_TURN_SECONDS, 24, 6)
        one_shot = self.subject.loader == loaders.ONE_SHOT
        first_pass = True
        while self._one_pass(stopwatch, first_pass, one_shot) and not (stopwatch.done or one_shot):
            if self.subject.no_input:
                break
            first_pass = False
        if not self.kept:
            raise ConfigError("diagnose got no batch from the data. Check that it is not empty or used up.")
        self.input = None if self.subject.no_input else stopwatch.read()
        for stream, earlier in before.items():
            if (stats := stream.meters.read().since(earlier)).steps:
                self.pipeline = stats
                self.planned_padding = stream.origin.padding
                self.planned_shapes = len(stream.specs)
        by_size = sorted(self.kept, key=size_of)
        # Of two shapes, the second is usually only the short last batch.
        varied = len(set(map(shapes_of, self.kept))) > 2
        self.cached = [by_size[len(by_size) * sixths // 6] for sixths in (1, 3, 5)] if varied else self.kept[:1]

    def time_step(self) -> None:
        if len(self.cached) > 1:
            *_, first, again = map(self._one_step, [*self.cached, self.cached[-1]])
            self.new_shape_seconds = first - again
        self.step = self.time_cached()

    def time_cached(self) -> Timing:
        self.subject.run_cached(self.cached, stopwatch := Stopwatch(_TURN_SECONDS, 9, 3))
        return cast(Timing, stopwatch.read(steady=True))

    def time_together(self) -> None:
        """The machine's speed drifts, so where the input may matter, the two loops take turns."""
        fed = []
        cached = [self.step]
        started = time.monotonic()
        for _ in range(_TURNS if self.input else 0):
            self.subject.run_fed(stopwatch := Stopwatch(_TURN_SECONDS, 24, min(max(9 * self.step.seconds, 3), 9)))
            timing = stopwatch.read()
            if not (timing and self.input and (stopwatch.done or timing.steps >= _FEWEST_FED)):
                break
            fed.append(timing)
            if not 0.03 * self.step.seconds < self.input.seconds < 30 * self.step.seconds:
                break
            cached.append(self.time_cached())
            if time.monotonic() - started > _LONGEST_TURNS:
                break
        self.step = pooled(cached)
        self.together = pooled(fed) if fed else None

    def _one_pass(self, stopwatch: Stopwatch, first_pass: bool, one_shot: bool) -> bool:
        stopwatch.begin_pass()
        count = 0
        with contextlib.closing(self.subject.batches()) as batches:
            for count, batch in enumerate(batches, 1):
                if first_pass and count <= SHAPES_SEEN:
                    self.shapes.append(shapes_of(batch))
                    if count <= _MOST_KEPT and (count == 1 or count * size_of(batch) <= _MOST_KEPT_ELEMENTS):
                        self.kept.append(batch)
                    if one_shot:
                        stopwatch.most = SHAPES_SEEN if len(set(self.shapes)) > 3 else _FROM_A_GENERATOR
                stopwatch.tick()
                if stopwatch.done:
                    break
        return count > 0

    def _one_step(self, batch: Any) -> float:
        started = time.perf_counter()
        self.subject.run_cached([batch], stopwatch := Stopwatch(0, 1, 0))
        stopwatch.read()
        return time.perf_counter() - started
