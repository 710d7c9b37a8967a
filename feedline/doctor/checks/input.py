"""`input-bound`, and the verdict."""

import math
from collections.abc import Iterator

from feedline.doctor import loaders
from feedline.doctor.case import Case
from feedline.doctor.findings import SHARE_THAT_MATTERS, NotMade
from feedline.utils.formatting import duration

# Keras itself takes about so long to hand over a batch of arrays.
_SECONDS_THAT_MATTER = 0.001

_RUN_AHEAD = {
    loaders.TF_DATA: "End the dataset with .prefetch(tf.data.AUTOTUNE), and give each map num_parallel_calls.",
    loaders.DATA_LOADER: "Give the DataLoader more num_workers.",
    loaders.PY_DATASET: "Give the PyDataset more workers.",
    loaders.ARRAYS: "Hold the arrays in memory, contiguous and in the model's dtype.",
}


def judge_input(case: Case) -> tuple[str, float | None]:
    """The verdict, and the seconds that the input adds to a step."""
    alone = case.input
    step = case.step
    together = case.together
    if alone is None:
        return ("compute-bound", 0.0) if case.subject.loader == loaders.ARRAYS else ("unknown", None)
    # A step cannot wait longer than its batch takes, nor can the loop outrun its input for long.
    least = max(alone.seconds - step.seconds, 0.0)
    most = alone.seconds

    def matters(seconds: float) -> bool:
        return seconds >= max(_SECONDS_THAT_MATTER, SHARE_THAT_MATTERS * (step.seconds + seconds))

    if together is None:
        return (
            ("input-bound", least)
            if matters(least)
            else ("unknown", None)
            if matters(most)
            else ("compute-bound", most)
        )
    wait = min(max(together.seconds - step.seconds, least), most)
    # Quicker input than the step costs about its own time or nothing, so a small part of it is more likely noise.
    plausible = alone.seconds > 0.8 * step.seconds or wait > 0.5 * alone.seconds
    certain = matters(least) or (plausible and wait > 2.5 * math.hypot(together.error, step.error))
    return "input-bound" if matters(wait) and certain else "compute-bound", wait


def check(case: Case) -> Iterator[tuple[float, str, str]]:
    verdict, wait = judge_input(case)
    if wait is None or (case.subject.no_input and verdict == "unknown"):
        raise NotMade(case.subject.no_input or "the generator ran out; give a longer one")
    if verdict != "input-bound" or case.input is None:
        return
    alone = case.input.seconds
    step = case.step.seconds
    evidence = (
        f"A batch takes {duration(alone)} to make and {duration(step)} to step on, and the step waits {duration(wait)}."
    )
    # With a queue between them, only the slower of the two would count.
    in_turn = step + wait > 1.1 * max(alone, step) and wait > 0.8 * alone
    if case.pipeline and case.pipeline.slow_stage:
        stage = case.pipeline.to_dict()["stages"][case.pipeline.slow_stage]
        evidence += f" The pipeline's slow stage is `{case.pipeline.slow_stage}`, at {stage['share']:.0%} of its work."
        yield wait, evidence, case.pipeline.advice or "Run `feedline bench` on its config."
        return
    fix = _RUN_AHEAD.get(case.subject.loader, "Let it run ahead on a thread: feedline.watch(data, prefetch=4).")
    if in_turn:
        evidence += f" They take turns; with prefetching a step would take {duration(max(alone, step))}."
    elif case.subject.loader not in _RUN_AHEAD:
        fix = "Share the loading among several workers."
    if alone > step:
        fix += " Do work that repeats in every epoch, such as decoding, once: see `feedline preprocess`."
    yield wait, evidence, fix
