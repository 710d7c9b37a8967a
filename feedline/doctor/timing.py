"""Times a loop until its rate is known."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from feedline.doctor.channel import progress
from feedline.doctor.tensors import waiter_for

_MIN_TICKS = 3
_DEVIATIONS_PER_MAD = 1.48
_STALL_FACTOR = 10


class Timing(NamedTuple):
    seconds: float
    """The mean of a step."""
    error: float
    """The standard error of that mean."""
    steps: int


@dataclass
class Stopwatch:
    """Times the steps of a loop. It is done after `min_seconds` and `min_steps`, or on reaching either maximum."""

    min_seconds: float
    min_steps: int
    max_seconds: float
    max_steps: int = 3000
    _intervals: list[tuple[float, bool]] = field(default_factory=list)
    """The seconds of each step, and whether it began a pass."""
    _last: float = field(default_factory=time.perf_counter)
    _elapsed: float = 0.0
    _opens_pass: bool = True
    _pending: Callable[[], Any] = lambda: None

    @property
    def done(self) -> bool:
        ticks = len(self._intervals)
        enough = ticks >= self.min_steps and self._elapsed >= self.min_seconds
        return enough or ticks >= self.max_steps or (ticks >= _MIN_TICKS and self._elapsed >= self.max_seconds)

    def begin_pass(self) -> None:
        self._opens_pass = True

    def tick(self, result: Any = None, steps: int = 1) -> None:
        # Waiting for the step before, not this one, lets the host run ahead of the device as it does in training.
        self._pending()
        self._pending = waiter_for(result)
        progress()
        now = time.perf_counter()
        self._elapsed += now - self._last if self._intervals else 0  # The first step may compile.
        self._intervals.append(((now - self._last) / steps, self._opens_pass))
        self._last = now
        self._opens_pass = False

    def read(self, *, drop_stalls: bool = False) -> Timing | None:
        """Times the last two thirds of the steps, when queues have warmed up, and if possible not the first of a pass.

        `drop_stalls` is for a loop with no bursts of its own, where a far longer step is the machine's fault.
        """
        self._pending()
        later = self._intervals[-(-len(self._intervals) // 3) :]
        times = [seconds for seconds, opens_pass in later if not opens_pass] or [seconds for seconds, _ in later]
        if not times:
            return None
        if drop_stalls:
            limit = _STALL_FACTOR * statistics.median_high(times)
            times = [seconds for seconds in times if seconds <= limit]
        error = statistics.stdev(times) / math.sqrt(len(times)) if len(times) > 1 else 0.0
        return Timing(statistics.fmean(times), error, len(self._intervals))


def median_timing(rounds: Sequence[Timing]) -> Timing:
    """Medians, since a busy machine may stall any one round. The error is that within rounds or between, if larger."""
    middle = statistics.median(each.seconds for each in rounds)
    between = _DEVIATIONS_PER_MAD * statistics.median(abs(each.seconds - middle) for each in rounds)
    error = max(statistics.median(each.error for each in rounds), between)
    return Timing(middle, error / math.sqrt(len(rounds)), sum(each.steps for each in rounds))


def best_time(work: Callable[[], Any], repeats: int = 3, max_seconds: float = 1.0) -> float:
    """The shortest time of a few calls, after one to warm up. A slow call is made only twice."""
    times: list[float] = []
    while len(times) < 2 or (len(times) <= repeats and sum(times[1:]) < max_seconds):
        started = time.perf_counter()
        waiter_for(work())()
        times.append(time.perf_counter() - started)
        progress()
    return min(times)
