"""`input-bound`: the step waits for its batches. This also gives the diagnosis its verdict."""

import math

from feedline.doctor import inputs
from feedline.doctor.findings import MIN_WAIT_FRACTION, CheckResults, CheckSkipped
from feedline.doctor.measurements import Measurements
from feedline.utils.formatting import duration

# Keras itself takes about so long to hand over a batch of arrays.
_MIN_WAIT_SECONDS = 0.001

_PREFETCH_ADVICE = {
    inputs.TF_DATA: "End the dataset with .prefetch(tf.data.AUTOTUNE), and give each map num_parallel_calls.",
    inputs.DATA_LOADER: "Give the DataLoader more num_workers.",
    inputs.PY_DATASET: "Give the PyDataset more workers.",
    inputs.ARRAYS: "Hold the arrays in memory, contiguous and in the model's dtype.",
}


def input_verdict(measured: Measurements) -> tuple[str, float | None]:
    """The verdict, and the seconds that the input adds to a step."""
    alone = measured.input
    step = measured.step
    if alone is None:
        return ("compute-bound", 0.0) if measured.workload.input_kind == inputs.ARRAYS else ("unknown", None)
    # A step cannot wait longer than its batch takes, nor can the loop outrun its input for long.
    least = max(alone.seconds - step.seconds, 0.0)
    most = alone.seconds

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
    evidence = f"Loading a batch takes {duration(alone)} and a step {duration(step)}. The step waits {duration(wait)}."
    # With a queue between them, only the slower of the two would count.
    sequential = step + wait > 1.1 * max(alone, step) and wait > 0.8 * alone
    if measured.pipeline and (stage := measured.pipeline.slow_stage):
        fraction = measured.pipeline.to_dict()["stages"][stage]["share"]
        evidence += f" The pipeline's slow stage is `{stage}`, at {fraction:.0%} of its work."
        yield wait, evidence, measured.pipeline.advice or "Run `feedline bench` on its config."
        return
    fix = _PREFETCH_ADVICE.get(measured.workload.input_kind, "Prefetch on a thread: feedline.watch(data, prefetch=4).")
    if sequential:
        evidence += f" The two do not overlap; with prefetching a step would take {duration(max(alone, step))}."
    elif measured.workload.input_kind not in _PREFETCH_ADVICE:
        fix = "Spread the loading over several workers."
    if alone > step:
        fix += " Do work that repeats in every epoch, such as decoding, once: see `feedline preprocess`."
    yield wait, evidence, fix
