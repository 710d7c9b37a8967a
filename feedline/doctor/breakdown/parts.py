"""Runs a few steps, and adds up their time by part."""

import sys
from collections import defaultdict

from feedline.doctor.breakdown.timeline import OVERHEAD, Timeline
from feedline.doctor.findings import CheckSkipped, StepPart
from feedline.doctor.measurements import Measurements
from feedline.doctor.timing import Stopwatch


def break_down(measured: Measurements) -> list[StepPart]:
    """The parts of a step, the largest first."""
    if "torch" not in sys.modules:
        raise CheckSkipped("the step does not use torch")
    from feedline.doctor.breakdown.torch_hooks import TorchHooks

    measured.require_time(3 * measured.step.seconds)
    timeline = Timeline()
    hooks = TorchHooks(timeline)
    with hooks.installed():
        measured.workload.run_cached(measured.cached, Stopwatch(0, min_steps=3, max_seconds=0))
    timeline.switch(OVERHEAD)
    names = hooks.names()
    seconds = defaultdict[str, list[float]](lambda: [0.0, 0.0])
    for start, end, activity in timeline.spans():
        if activity != OVERHEAD:
            name = names[activity.owner] if isinstance(activity.owner, int) else activity.owner
            seconds[name][activity.backward] += end - start
    total = sum(map(sum, seconds.values()))
    parts = [StepPart(name, sum(both) / total, both[1] / total or None) for name, both in seconds.items()]
    return sorted(parts, key=lambda part: -part.fraction)
