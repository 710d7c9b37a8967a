"""`not-compiled`: the step would be much faster as a graph, or with XLA."""

import contextlib
import sys

from feedline.compat.keras import graph_mode_attributes, supports_jit
from feedline.doctor.checks.input import input_verdict
from feedline.doctor.findings import Cause, CheckResults, CheckSkipped, Trial, first_line
from feedline.doctor.measurements import COMPILE_SECONDS, MIN_GAIN_SECONDS, Measurements
from feedline.doctor.snapshot import attributes_set
from feedline.doctor.timing import Stopwatch
from feedline.utils.formatting import duration

# XLA gains a little on most graphs, at the price of compiling each shape, so it has to gain a lot.
_SPEEDUP_OVER_EAGER = 1.5
_SPEEDUP_OVER_GRAPH = 3.0
# A step that XLA makes longer than this, and twice as long as it was, is timed only once.
_LONG_STEP_SECONDS = 1.0
_DESCRIPTIONS = {False: "as a graph", True: "with XLA"}


def check(measured: Measurements) -> CheckResults:
    workload = measured.keras
    model = workload.model
    if workload.backend == "torch":
        if model.jit_compile:
            return
        raise CheckSkipped("torch.compile takes minutes; try compile(jit_compile=True) yourself")
    if workload.uses_xla:
        return
    eager = workload.forced_eager or model.run_eagerly or workload.backend == "jax"
    times = _time_alternatives(measured, eager=eager)
    if not times:
        return
    best = min(times, key=times.__getitem__)
    now = measured.step_seconds_again() if times[best] < measured.step.seconds else measured.step.seconds
    gains = {jit: _loop_seconds(measured, now) / _loop_seconds(measured, seconds) for jit, seconds in times.items()}
    for jit, gain in gains.items():
        measured.trials.append(Trial("jit_compile=True" if jit else "run_eagerly=False", gain))
    min_speedup = _SPEEDUP_OVER_EAGER if eager else _SPEEDUP_OVER_GRAPH
    if now > max(min_speedup * times[best], times[best] + MIN_GAIN_SECONDS):
        results = ", ".join(f"{duration(seconds)} {_DESCRIPTIONS[jit]}" for jit, seconds in times.items())
        evidence = f"A step takes {duration(now)} {'run eagerly' if eager else 'as a graph'}, {results}."
        action = "Remove tf.config.run_functions_eagerly, and compile" if workload.forced_eager else "Compile"
        fix = f"{action} with run_eagerly=False, jit_compile={best}."
        fix += f" That measured {now / times[best]:.1f} times faster."
        yield Cause(now - times[best], evidence, fix, gain=gains[best], gain_measured=True)


def _loop_seconds(measured: Measurements, step_seconds: float) -> float:
    """A faster step still waits as long for its input, and cannot outrun an input that used to keep up."""
    _, wait = input_verdict(measured)
    return max(step_seconds + (wait or 0.0), measured.input.seconds if measured.input else 0.0)


def _time_alternatives(measured: Measurements, *, eager: bool) -> dict[bool, float]:
    """The seconds of a step, for each value of `jit_compile` that was tried."""
    if measured.keras.backend == "jax":  # It has no graphs but XLA's.
        return {True: _time_compiled(measured, jit=True)}
    times = {False: _time_compiled(measured, jit=False)} if eager else {}
    try:
        _require_xla_worth_trying(measured)
        times[True] = _time_compiled(measured, jit=True)
    except CheckSkipped as reason:
        measured.not_made["xla"] = str(reason)
    return times


def _require_xla_worth_trying(measured: Measurements) -> None:
    workload = measured.keras
    if len(set(measured.shapes)) > 2:
        raise CheckSkipped("the batches vary in shape, and XLA would compile the step for each shape")
    measured.require_time(COMPILE_SECONDS)
    if not workload.on_accelerator and not workload.has_custom_loop(measured.cached[0]):
        raise CheckSkipped(
            "on a CPU it is tried only for custom recurrent layers and loops, since it can make other layers far slower"
        )


def _time_compiled(measured: Measurements, *, jit: bool) -> float:
    workload = measured.keras
    if jit and not supports_jit(workload.model):
        raise CheckSkipped("Keras refuses XLA for this model, as it does for a cuDNN layer or deterministic operations")
    measured.require_time(COMPILE_SECONDS + 5 * measured.step.seconds)
    settings = graph_mode_attributes(workload.model, jit=jit) | {"train_function": None, "predict_function": None}
    try:
        with attributes_set(workload.model, **settings), contextlib.ExitStack() as stack:
            if workload.forced_eager:
                sys.modules["tensorflow"].config.run_functions_eagerly(False)
                stack.callback(sys.modules["tensorflow"].config.run_functions_eagerly, True)
            if jit and workload.backend == "tensorflow":
                # On a CPU, XLA can make a convolution so slow that a full timing would overrun the time limit.
                workload.run_cached(measured.cached, stopwatch := Stopwatch(0, min_steps=2, max_seconds=0))
                second = stopwatch.read()
                if second and second.seconds > max(_LONG_STEP_SECONDS, 2 * measured.step.seconds):
                    return second.seconds
            return measured.time_cached().seconds
    except Exception as error:
        raise CheckSkipped(f"the step does not compile: {first_line(error)}") from None
