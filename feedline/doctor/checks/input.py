"""`input-bound`: the step waits for its batches. This also gives the diagnosis its verdict."""

import math

from feedline.doctor import inputs
from feedline.doctor.checks import input_fixes, input_line
from feedline.doctor.findings import MIN_WAIT_FRACTION, Cause, CheckResults, CheckSkipped
from feedline.doctor.measurements import Measurements
from feedline.metrics.stats import USER_STAGE
from feedline.utils.formatting import duration

# Keras itself takes about so long to hand over a batch of arrays.
_MIN_WAIT_SECONDS = 0.001
# A step that is this many times slower beside its input than alone competes with it.
_CROWDED = 1.5


def input_verdict(measured: Measurements) -> tuple[str, float | None]:
    """The verdict, and the seconds that the input adds to a step."""
    alone = measured.input
    step = measured.step
    if alone is None:
        return ("compute-bound", 0.0) if measured.workload.input_kind == inputs.ARRAYS else ("unknown", None)
    # A step cannot wait longer than its batch takes, nor can the loop outrun its input for long.
    least = max(alone.seconds - step.seconds, 0.0)
    most = alone.seconds

    fetch = measured.together and measured.together.fetch_seconds
    # Workers can also slow the step by taking its cores. Unless they clearly do, the timed fetches are the wait.
    if measured.together and fetch is not None and measured.together.seconds - fetch < _CROWDED * step.seconds:
        most = fetch
        least = min(least, most) if measured.loop.is_asynchronous else most

    def matters(seconds: float) -> bool:
        return seconds >= max(_MIN_WAIT_SECONDS, MIN_WAIT_FRACTION * (step.seconds + seconds))

    if measured.together is None:
        if matters(least):
            return "input-bound", least
        return ("unknown", None) if matters(most) else ("compute-bound", most)
    wait = min(max(measured.together.seconds - step.seconds, least), most)
    # Input that is faster than the step adds about its own time, or nothing. A small fraction of it is likely noise.
    plausible = alone.seconds > 0.8 * step.seconds or wait > 0.5 * alone.seconds
    certain = matters(least) or (plausible and wait > 2.5 * math.hypot(measured.together.error, step.error))
    return "input-bound" if matters(wait) and certain else "compute-bound", wait


def check(measured: Measurements) -> CheckResults:
    verdict, wait = input_verdict(measured)
    if wait is None or (measured.workload.why_no_input and verdict == "unknown"):
        raise CheckSkipped(measured.workload.why_no_input or "the generator ran out; give a longer one")
    if verdict != "input-bound" or measured.input is None:
        return
    alone = measured.input.seconds
    step = measured.step.seconds
    # That much is another finding's already.
    wait -= measured.explained_wait_seconds
    if measured.explained_wait_seconds and wait < max(measured.explained_wait_seconds, 0.25 * step):
        return
    evidence = f"Loading a batch takes {duration(alone)} and a step {duration(step)}. The step waits {duration(wait)}."
    # With a queue between them, only the slower of the two would count.
    sequential = step + wait > 1.1 * max(alone, step) and wait > 0.8 * alone
    stage = measured.pipeline.slow_stage if measured.pipeline else None
    culprit = None
    outcome = None
    if not stage or stage.startswith(USER_STAGE):
        with measured.attempting("where"):
            culprit = input_line.find(measured)
    if measured.pipeline and stage:
        fraction = measured.pipeline.to_dict()["stages"][stage]["share"]
        evidence += f" The pipeline's slow stage is `{stage}`, at {fraction:.0%} of its work."
        fix = measured.pipeline.advice or "Run `feedline bench` on its config."
    else:
        if sequential:
            evidence += f" The two do not overlap; with prefetching a step would take {duration(max(alone, step))}."
        with measured.attempting("input fixes"):
            outcome = input_fixes.best(measured, sequential=sequential)
        fix = outcome.change.fix if outcome else input_fixes.usual_advice(measured, sequential=sequential)
        if alone > step:
            fix += " Do work that repeats in every epoch, such as decoding, once: see `feedline preprocess`."
    where = measured.workload.where
    if culprit:
        evidence += f" {culprit.evidence}"
        where = culprit.where or where
    yield Cause(wait, evidence, fix, where, outcome.gain if outcome else (step + wait) / step, bool(outcome))
