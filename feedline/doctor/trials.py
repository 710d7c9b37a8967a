"""Times the whole loop with a change, in turns with the loop as it is, since the machine's speed drifts."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

from feedline.doctor.findings import CheckSkipped, Trial, first_line
from feedline.doctor.measurements import Measurements
from feedline.doctor.timing import Stopwatch, Timing, median_timing, with_start

# A smaller gain may be noise, and is not worth a change.
MIN_GAIN = 1.2

_SECONDS = 0.7
_STEPS = 24
# Of two changes, the more involved one has to be this much better.
_BETTER = 1.1


class Change(NamedTuple):
    name: str
    fix: str
    """How the user makes it."""
    apply: Callable[[], contextlib.AbstractContextManager[object]]
    setup_seconds: float = 0.0
    """A guess at how long its first step takes."""


class Outcome(NamedTuple):
    change: Change
    seconds: float
    """Of a step with its input."""
    baseline_seconds: float

    @property
    def gain(self) -> float:
        return self.baseline_seconds / self.seconds

    @property
    def saved_seconds(self) -> float:
        return self.baseline_seconds - self.seconds


def best_of(measured: Measurements, changes: list[Change], *, min_gain: float = MIN_GAIN) -> Outcome | None:
    """The first change that no later one clearly beats, if it gains `min_gain`. Each goes into `measured.trials`.

    Raises CheckSkipped if none could be timed.
    """
    best = None
    failure = None
    for change in changes:
        try:
            outcome = _try(measured, change, min_gain)
        except CheckSkipped as reason:
            failure = str(reason)
            measured.not_made[change.name] = failure
            continue
        measured.trials.append(Trial(change.name, outcome.gain))
        if best is None or outcome.gain > _BETTER * best.gain or best.gain < min_gain <= outcome.gain:
            best = outcome
        if best.gain >= min_gain and best.seconds < _BETTER * measured.step.seconds and change.setup_seconds == 0:
            break  # No change to the input can beat the step alone.
    if best is None and failure:
        raise CheckSkipped(failure)
    return best if best and best.gain >= min_gain else None


def time_with(measured: Measurements, change: Change) -> float:
    """The seconds of a step with its input, for a caller that has a baseline of its own."""
    with _applied(measured, change):
        return with_start(_time(measured), measured.pass_length).seconds


@contextlib.contextmanager
def _applied(measured: Measurements, change: Change) -> Iterator[None]:
    measured.require_time(change.setup_seconds + _window_seconds(measured) + 3 * _baseline(measured).seconds)
    try:
        with change.apply(), warnings.catch_warnings(action="ignore"):
            # The first step compiles, or starts the workers that then persist.
            measured.workload.run_with_input(Stopwatch(0, min_steps=1, max_seconds=0))
            yield
    except CheckSkipped:
        raise
    except Exception as error:
        raise CheckSkipped(f"the loop failed with it: {first_line(error)}") from None


def _baseline(measured: Measurements) -> Timing:
    if measured.together is None and measured.input:
        raise CheckSkipped("the input ran out; give it more batches")
    return measured.together or measured.step


def _try(measured: Measurements, change: Change, min_gain: float) -> Outcome:
    baseline = with_start(_baseline(measured), measured.pass_length).seconds
    with _applied(measured, change):
        timings = [_time(measured)]
        seconds = with_start(timings[0], measured.pass_length).seconds
        is_promising = baseline / seconds > (1 + min_gain) / 2
        if not is_promising or measured.seconds_left < 3 * _window_seconds(measured):
            return Outcome(change, seconds, baseline)
        timings.append(_time(measured))
    seconds = with_start(median_timing(timings), measured.pass_length).seconds
    if measured.later_baseline is None:
        measured.later_baseline = with_start(_time(measured), measured.pass_length).seconds
    lower, higher = sorted([baseline, measured.later_baseline])
    # If the two disagree, other programs were busy during one, and any change would look good beside that one.
    return Outcome(change, seconds, (lower + higher) / 2 if higher < MIN_GAIN * lower else lower)


def _window_seconds(measured: Measurements) -> float:
    return min(max(_STEPS * _baseline(measured).seconds, _SECONDS), max(2.5, 4 * measured.step.seconds))


def _time(measured: Measurements) -> Timing:
    stopwatch = Stopwatch(_SECONDS, min_steps=_STEPS, max_seconds=_window_seconds(measured))
    measured.workload.run_with_input(stopwatch)
    timing = stopwatch.read()
    if timing is None or not stopwatch.done:
        raise CheckSkipped("the input ran out; give it more batches")
    return timing
