"""Adds up a recording of a few steps, by part."""

from collections import Counter, defaultdict
from operator import itemgetter

from feedline.doctor.breakdown.compiled import Work
from feedline.doctor.breakdown.recording import Recording, record
from feedline.doctor.breakdown.timeline import GRAPH, OVERHEAD, UPDATE, Activity
from feedline.doctor.findings import CheckSkipped, StepPart
from feedline.doctor.measurements import Measurements

# One step to warm up and one to record, both slower than usual, and then reading the profile.
_COST_IN_STEPS = 4


def break_down(measured: Measurements) -> list[StepPart]:
    """The parts of a step, the largest first. Their fractions add up to 1."""
    measured.require_time(_COST_IN_STEPS * measured.step.seconds)
    recording = record(measured)
    seconds = _seconds_by_activity(recording)
    seconds.pop(OVERHEAD, None)
    total = sum(seconds.values())
    if not total:
        raise CheckSkipped("no step could be recorded")
    parts = []
    for owner in dict.fromkeys(activity.owner for activity in seconds):
        forward = seconds.get(Activity(owner), 0.0) / total
        backward = seconds.get(Activity(owner, backward=True), 0.0) / total
        name = recording.layer_names[owner] if isinstance(owner, int) else owner
        parts.append(StepPart(name, forward + backward, backward or None))
    return sorted(parts, key=lambda part: -part.fraction)


def _seconds_by_activity(recording: Recording) -> dict[Activity, float]:
    """Gives each moment to the compiled operations that are running, in equal parts, or else to what Python does."""
    if not recording.spans:
        return {}
    changes: list[tuple[float, Activity | Work, int]] = [(span.start, span.activity, 0) for span in recording.spans]
    changes.append((recording.spans[-1].end, OVERHEAD, 0))
    for start, end, work in recording.runs:
        changes += [(start, work, 1), (end, work, -1)]
    changes.sort(key=itemgetter(0))
    seconds = defaultdict[Activity, float](float)
    running = Counter[Work]()
    python = OVERHEAD
    last_operation = None
    before = changes[0][0]
    for now, changed, count in changes:
        if now > before:
            operations = _counting(running, python)
            last_operation = operations[0] if operations else last_operation
            # The time between a graph's operations is the cost of scheduling them, which is large for small ones.
            activities = operations or [last_operation if last_operation and python == GRAPH else python]
            for activity in activities:
                seconds[activity] += (now - before) / len(activities)
            before = now
        if isinstance(changed, Activity):
            python = changed
            last_operation = None
        else:
            running[changed] += count
            if not running[changed]:
                del running[changed]
    return seconds


def _counting(running: Counter[Work], python: Activity) -> list[Activity]:
    # What runs during a call of a layer or of the optimiser is its own work.
    if not running or isinstance(python.owner, int) or python in (OVERHEAD, UPDATE):
        return []
    works = [work for work in running.elements() if work.only_during in (None, python)]
    highest = max((work.priority for work in works), default=0)
    return [work.activity for work in works if work.priority == highest]
