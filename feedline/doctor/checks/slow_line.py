"""`slow-line`: a line that is neither input nor model, such as one that logs, takes much of every step."""

import dataclasses
import os

from feedline.doctor import profiler
from feedline.doctor.breakdown import REST, names
from feedline.doctor.checks.read_back import lines_in_every_step
from feedline.doctor.findings import MIN_WAIT_FRACTION, Cause, CheckResults, StepPart
from feedline.doctor.measurements import MIN_GAIN_SECONDS, Measurements
from feedline.doctor.profiler import HotLine, Sample
from feedline.doctor.timing import Stopwatch
from feedline.doctor.user_code import source_text
from feedline.utils.formatting import duration

_MIN_FRACTION = 0.3
_PROFILE_SECONDS = 1.0
# A sample with a frame in one of these is in the model, its gradient or its update.
_MODEL = (
    "/torch/nn/modules/",
    "/torch/autograd/",
    "/torch/optim/",
    "/torch/_dynamo/",
    "/keras/src/",
    "/tensorflow/python/",
    "/jax/_src/",
    "/doctor/loops/events.py",
)
_FIX = "Run it less often, such as every 50 steps, or move it out of the loop or into the input's workers."


def check(measured: Measurements) -> CheckResults:
    loop = measured.loop
    step = measured.step.seconds
    rest = next((part for part in measured.breakdown if part.name == REST), None)
    # torch's operations outside all modules are listed by line. With a gradient or no optimizer, they are the model.
    loose = [part for part in measured.breakdown if loop.framework == "torch" and ".py:" in part.name]
    model_lines = [part for part in loose if part.backward_fraction or not loop.events.has_torch_optimizer]
    unexplained = sum(part.fraction for part in [*loose, *filter(None, [rest])] if part not in model_lines)
    if measured.breakdown and unexplained < _MIN_FRACTION:
        return
    measured.require_time(_PROFILE_SECONDS + 1 + 3 * step)
    stopwatch = Stopwatch(_PROFILE_SECONDS, min_steps=3, max_seconds=_PROFILE_SECONDS)
    profile = profiler.profile(lambda: loop.run_cached(measured.cached, stopwatch))
    samples = [sample for sample in profile if sample.on_main_thread and sample.frames]
    outside = [sample for sample in samples if sample.users_frame and not _is_in_model(sample)]
    lines = [line for line in profiler.hot_lines(outside, len(samples)) if line.fraction >= MIN_WAIT_FRACTION]
    if loop.framework and loop.is_asynchronous:  # A read-back's time is that of the device's work.
        waiting = lines_in_every_step(measured)
        lines = [line for line in lines if line.where not in waiting]
    lines = [line for line in lines if not any(_is_line(part, line) for part in model_lines)]
    if rest:
        _split(measured, rest, [line for line in lines if not any(_is_line(part, line) for part in loose)])
    # With no gradient to tell the model by, the costliest line may well be the model.
    for line in lines if loop.framework else ():
        seconds = line.fraction * step
        if line.fraction >= _MIN_FRACTION and seconds >= MIN_GAIN_SECONDS:
            whole = measured.together.seconds if measured.together else step
            text = source_text(line.frame.filename, line.frame.line)
            evidence = f"`{text}` takes {duration(seconds)} of a step of {duration(step)}, and is no part of the model."
            yield Cause(seconds, evidence, _FIX, line.where, whole / max(whole - seconds, step - seconds, 1e-4))


def _is_in_model(sample: Sample) -> bool:
    return any(part in frame.filename for frame in sample.frames for part in _MODEL)


def _is_line(part: StepPart, line: HotLine) -> bool:
    return part.name.rstrip(")").endswith(f"{os.path.basename(line.frame.filename)}:{line.frame.line}")


def _split(measured: Measurements, rest: StepPart, lines: list[HotLine]) -> None:
    """Names the lines that make up the breakdown's remainder."""
    scale = min(rest.fraction / (sum(line.fraction for line in lines) or 1), 1)
    named = [StepPart(names.users_line([line.frame]) or "", scale * line.fraction) for line in lines]
    left = dataclasses.replace(rest, fraction=max(rest.fraction - sum(part.fraction for part in named), 0.0))
    parts = [*(part for part in measured.breakdown if part is not rest), *named, left]
    measured.breakdown = sorted((part for part in parts if part.fraction), key=lambda part: -part.fraction)
