"""Times a loop until its rate is known."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from feedline.doctor.tensors import completion

_FEWEST_TICKS = 3
_DEVIATIONS_PER_MAD = 1.48
_STALL = 10


class Timing(NamedTuple):
    seconds: float
    """The mean of a step."""
    error: float
    """The standard error of that mean."""
    steps: int


class Stopwatch:
    """Wants `seconds` and `least` steps, and settles for fewer steps after `longest` seconds."""

    def __init__(self, seconds: float, least: int, longest: float, most: int = 3000) -> None:
        self._seconds = seconds
        self._least = least
        self._longest = longest
        self.most = most
        self._intervals: list[tuple[float, bool]] = []
        self._last = time.perf_counter()
        self._elapsed = 0.0
        self._opens_pass = True
        self._pending: Callable[[], Any] = lambda: None

    @property
    def done(self) -> bool:
        ticks = len(self._intervals)
        enough = ticks >= self._least and self._elapsed >= self._seconds
        return enough or ticks >= self.most or (ticks >= _FEWEST_TICKS and self._elapsed >= self._longest)

    def begin_pass(self) -> None:
        self._opens_pass = True

    def tick(self, result: Any = None, steps: int = 1) -> None:
        # Waiting for the step before, not this one, lets the host run ahead of the device as it does in training.
        self._pending()
        self._pending = completion(result)
        now = time.perf_counter()
        self._elapsed += now - self._last if self._intervals else 0  # The first step may compile.
        self._intervals.append(((now - self._last) / steps, self._opens_pass))
        self._last = now
        self._opens_pass = False

    def read(self, *, steady: bool = False) -> Timing | None:
        """Of the later steps, when queues have settled. The start of a pass counts only if there is nothing else.

        A `steady` loop has no bursts of its own, so a step far longer than the rest is the machine's fault.
        """
        self._pending()
        later = self._intervals[-(-len(self._intervals) // 3) :]
        times = [seconds for seconds, opens_pass in later if not opens_pass] or [seconds for seconds, _ in later]
        if not times:
            return None
        if steady:
            limit = _STALL * statistics.median_high(times)
            times = [seconds for seconds in times if seconds <= limit]
        error = statistics.stdev(times) / math.sqrt(len(times)) if len(times) > 1 else 0.0
        return Timing(statistics.fmean(times), error, len(self._intervals))


def pooled(turns: Sequence[Timing]) -> Timing:
    """Medians, since a busy machine may stall any one turn. The error is that within turns or between, if larger."""
    middle = statistics.median(turn.seconds for turn in turns)
    between = _DEVIATIONS_PER_MAD * statistics.median(abs(turn.seconds - middle) for turn in turns)
    error = max(statistics.median(turn.error for turn in turns), between)
    return Timing(middle, error / math.sqrt(len(turns)), sum(turn.steps for turn in turns))


def seconds_of(work: Callable[[], Any], repeats: int = 3, longest: float = 1.0) -> float:
    """The quickest of some calls, after one to warm up. A slow call is made only twice."""
    times: list[float] = []
    while len(times) < 2 or (len(times) <= repeats and sum(times[1:]) < longest):
        started = time.perf_counter()
        completion(work())()
        times.append(time.perf_counter() - started)
    return min(times)
