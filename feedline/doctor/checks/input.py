"""`input-bound`: the step waits for its batches. This also gives the diagnosis its verdict."""

import math

from feedline.doctor import inputs
from feedline.doctor.checks import input_fixes, input_line
from feedline.doctor.findings import MIN_WAIT_FRACTION, Cause, CheckResults, CheckSkipped
from feedline.doctor.loops.script_loop import ScriptLoop
from feedline.doctor.measurements import Measurements
from feedline.metrics.stats import USER_STAGE
from feedline.utils.formatting import duration

# Keras itself takes about so long to hand over a batch of arrays.
_MIN_WAIT_SECONDS = 0.001
# A step that is this many times slower beside its input than alone competes with it.
_CROWDED = 1.5
# In a script's own loop, Python indexes and collates each batch, which takes about so long with nothing wrong.
_MIN_LOOP_WAIT_SECONDS = 0.002
_MIN_LOOP_WAIT_FRACTION = 0.15
# Workers that keep up with ease still take a few milliseconds to hand a batch over.
_MIN_HANDOVER_FRACTION = 0.25
_NOTHING_HELPS = "Make that work cheaper, or use a machine with more cores: none of the settings that were tried helps."
_STILL_WAITS = " Most of the wait stays, until that work is cheaper or there are more cores."


def input_verdict(measured: Measurements) -> tuple[str, float | None]:
    """The verdict, and the seconds that the input adds to a step."""
    alone = measured.input
    step = measured.step
    if alone is None:
        return ("compute-bound", 0.0) if measured.workload.input_kind == inputs.ARRAYS else ("unknown", None)
    # A step cannot wait longer than its batch takes, nor can the loop outrun its input for long.
    least = max(alone.seconds - step.seconds, 0.0)
    most = alone.seconds

    min_seconds, min_fraction = _smallest_wait(measured)
    fetch = measured.together and measured.together.fetch_seconds
    # Workers can also slow the step by taking its cores. Unless they clearly do, the timed fetches are the wait.
    if measured.together and fetch is not None and measured.together.seconds - fetch < _CROWDED * step.seconds:
        most = fetch
        least = min(least, most) if measured.loop.is_asynchronous else most

    def matters(seconds: float) -> bool:
        return seconds >= max(min_seconds, min_fraction * (step.seconds + seconds))

    if measured.together is None:
        if matters(least):
            return "input-bound", least
        return ("unknown", None) if matters(most) else ("compute-bound", most)
    wait = min(max(measured.together.seconds - step.seconds, least), most)
    # Input that is faster than the step adds about its own time, or nothing. A small fraction of it is likely noise.
    plausible = alone.seconds > 0.8 * step.seconds or wait > 0.5 * alone.seconds
    certain = matters(least) or (plausible and wait > 2.5 * math.hypot(measured.together.error, step.error))
    return "input-bound" if matters(wait) and certain else "compute-bound", wait


def _smallest_wait(measured: Measurements) -> tuple[float, float]:
    """The least that counts, in seconds and as a fraction of the loop."""
    if not isinstance(measured.workload, ScriptLoop) or measured.input is None:
        return _MIN_WAIT_SECONDS, MIN_WAIT_FRACTION
    has_workers = any(loader.num_workers for loader in measured.tracker.data_loaders)
    keeps_up = has_workers and 2 * measured.input.seconds < measured.step.seconds
    return _MIN_LOOP_WAIT_SECONDS, _MIN_HANDOVER_FRACTION if keeps_up else _MIN_LOOP_WAIT_FRACTION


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
    line = None
    outcome = None
    if not stage or stage.startswith(USER_STAGE):
        with measured.attempting("where"):
            line = input_line.find(measured)
    if measured.pipeline and stage:
        fraction = measured.pipeline.to_dict()["stages"][stage]["share"]
        evidence += f" The pipeline's slow stage is `{stage}`, at {fraction:.0%} of its work."
        fix = measured.pipeline.advice or "Run `feedline bench` on its config."
    else:
        if sequential:
            evidence += f" The two do not overlap; with prefetching a step would take {duration(max(alone, step))}."
        earlier_trials = len(measured.trials)
        with measured.attempting("input fixes"):
            outcome = input_fixes.best(measured, sequential=sequential)
        if outcome:
            fix = outcome.change.fix + (_STILL_WAITS if outcome.saved_seconds < wait / 2 else "")
        elif len(measured.trials) > earlier_trials:
            fix = _NOTHING_HELPS
        else:
            fix = input_fixes.usual_advice(measured, sequential=sequential)
        if alone > step:
            fix += " Do work that repeats in every epoch, such as decoding, once: see `feedline preprocess`."
    where = measured.workload.where
    if line:
        evidence += f" {line.evidence}"
        where = line.where or where
    yield Cause(wait, evidence, fix, where, outcome.gain if outcome else (step + wait) / step, bool(outcome))
