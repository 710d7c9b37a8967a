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
_MIN_STALL_SECONDS = 0.01


class Timing(NamedTuple):
    seconds: float
    """The mean of a step."""
    error: float
    """The standard error of that mean."""
    steps: int
    fetch_seconds: float | None = None
    """The part of a step that went on getting its batch, if that was timed."""
    start_seconds: float = 0.0
    """How much longer than that the first batch of a pass took to come."""


class _Interval(NamedTuple):
    seconds: float
    opens_pass: bool
    fetch_seconds: float | None


@dataclass
class Stopwatch:
    """Times the steps of a loop. It is done after `min_seconds` and `min_steps`, or on reaching either maximum."""

    min_seconds: float
    min_steps: int
    max_seconds: float
    max_steps: int = 3000
    _intervals: list[_Interval] = field(default_factory=list)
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

    def tick(self, result: Any = None, steps: int = 1, *, fetch_seconds: float | None = None) -> None:
        # Waiting for the step before, not this one, lets the host run ahead of the device as it does in training.
        self._pending()
        self._pending = waiter_for(result)
        progress()
        now = time.perf_counter()
        self._elapsed += now - self._last if self._intervals else 0  # The first step may compile.
        self._intervals.append(_Interval((now - self._last) / steps, self._opens_pass, fetch_seconds))
        self._last = now
        self._opens_pass = False

    def read(self, *, drop_stalls: bool = False) -> Timing | None:
        """Times the last two thirds of the steps, when queues have warmed up, and if possible not the first of a pass.

        `drop_stalls` is for a loop with no bursts of its own, where a far longer step is the machine's fault. Where
        fetches were timed, their bursts can be told apart, so any other stall is dropped, such as an evaluation.
        """
        self._pending()
        later = self._intervals[-(-len(self._intervals) // 3) :]
        steady = [each for each in later if not each.opens_pass] or later
        if not steady:
            return None
        fetches_timed = steady[0].fetch_seconds is not None
        if drop_stalls or fetches_timed:
            own = [each.seconds - (each.fetch_seconds or 0.0) for each in steady]
            limit = max(_STALL_FACTOR * statistics.median_high(own), _MIN_STALL_SECONDS if fetches_timed else 0)
            steady = [each for each, seconds in zip(steady, own, strict=True) if seconds <= limit]
        times = [each.seconds for each in steady]
        error = statistics.stdev(times) / math.sqrt(len(times)) if len(times) > 1 else 0.0
        timing = Timing(statistics.fmean(times), error, len(self._intervals))
        if not fetches_timed:
            return timing
        fetch = statistics.fmean(each.fetch_seconds or 0.0 for each in steady)
        start = statistics.median_low(each.fetch_seconds or 0.0 for each in self._intervals if each.opens_pass)
        return timing._replace(fetch_seconds=fetch, start_seconds=max(start - fetch, 0.0))


def median_timing(rounds: Sequence[Timing]) -> Timing:
    """Medians, since a busy machine may stall any one round. The error is that within rounds or between, if larger."""
    middle = statistics.median(each.seconds for each in rounds)
    between = _DEVIATIONS_PER_MAD * statistics.median(abs(each.seconds - middle) for each in rounds)
    error = max(statistics.median(each.error for each in rounds), between)
    fetches = [each.fetch_seconds for each in rounds if each.fetch_seconds is not None]
    fetch = statistics.median(fetches) if fetches else None
    start = statistics.median_low(each.start_seconds for each in rounds)
    return Timing(middle, error / math.sqrt(len(rounds)), sum(each.steps for each in rounds), fetch, start)


def with_start(timing: Timing, pass_length: int | None) -> Timing:
    """Spreads the wait for the first batch of a pass over the steps of that pass."""
    if not pass_length or timing.fetch_seconds is None:
        return timing
    share = timing.start_seconds / pass_length
    return timing._replace(seconds=timing.seconds + share, fetch_seconds=timing.fetch_seconds + share, start_seconds=0)


def best_time(work: Callable[[], Any], repeats: int = 3, max_seconds: float = 1.0) -> float:
    """The shortest time of a few calls, after one to warm up. A slow call is made only twice."""
    times: list[float] = []
    while len(times) < 2 or (len(times) <= repeats and sum(times[1:]) < max_seconds):
        started = time.perf_counter()
        waiter_for(work())()
        times.append(time.perf_counter() - started)
        progress()
    return min(times)
