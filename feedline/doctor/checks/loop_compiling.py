"""`not-compiled` and `recompiles` for a script's own loop in TensorFlow or JAX, whose step is compiled for a trial."""

import statistics

from feedline.doctor.checks.input import input_verdict
from feedline.doctor.checks.shapes import shapes_keep_coming
from feedline.doctor.findings import Cause, CheckResults, CheckSkipped, Trial
from feedline.doctor.loops.compiling import CompiledStep
from feedline.doctor.loops.own_loop import OwnLoop
from feedline.doctor.measurements import MIN_GAIN_SECONDS, Measurements
from feedline.doctor.trials import Change, best_of, time_with
from feedline.utils.formatting import duration

_GAIN_OVER_EAGER = 1.5
# XLA gains a little on most graphs, at the price of compiling each shape, so it has to gain a lot.
_GAIN_OVER_GRAPH = 3.0
_COMPILE_SECONDS = 3
# A step is also traced when it first creates its variables, and for a short last batch.
_SPARE_TRACES = 4


def check_compiled(measured: Measurements) -> CheckResults:
    loop = measured.loop
    if loop.framework == "torch":
        raise CheckSkipped("torch.compile takes minutes; try it yourself")
    if not isinstance(loop, OwnLoop) or not loop.sites:
        raise CheckSkipped("the loop computes no gradient in torch, TensorFlow or JAX")
    events = [site.event for site in loop.sites]
    is_eager = not all(event.compiled for event in events)
    if not is_eager and all(event.xla for event in events):
        return
    if len(set(measured.shapes)) > 2 and (loop.framework == "jax" or not is_eager):
        raise CheckSkipped("XLA would compile each of the batches' shapes; pad them to a few fixed ones first")
    if is_retraced(measured):
        raise CheckSkipped("the step is traced again and again; fix that first")
    if not is_eager and input_verdict(measured)[0] == "input-bound":
        raise CheckSkipped("XLA cannot speed up a loop that waits for its input; fix that first")
    changes = [_compiling(loop, xla=loop.framework == "jax" or not is_eager)]
    if is_eager and loop.framework == "tensorflow":
        measured.not_made["xla"] = "it is tried once the step is a tf.function"
    outcome = best_of(measured, changes, min_gain=_GAIN_OVER_EAGER if is_eager else _GAIN_OVER_GRAPH)
    if outcome and outcome.saved_seconds >= MIN_GAIN_SECONDS:
        now = f"{duration(outcome.baseline_seconds)} {'run eagerly' if is_eager else 'as a graph'}"
        evidence = f"A step takes {now}, and {duration(outcome.seconds)} with {outcome.change.name}."
        if is_eager:
            evidence += " Any Python in it that is not TensorFlow's or JAX's, such as a print, then runs only once."
        yield Cause(outcome.saved_seconds, evidence, outcome.change.fix, loop.step_call, outcome.gain, True)


def check_retraced(measured: Measurements) -> CheckResults:
    loop = measured.loop
    assert isinstance(loop, OwnLoop)
    traced = statistics.median(loop.traced_seconds)
    evidence = f"The step was traced {len(loop.traced_seconds)} times, and took {duration(traced)} each time."
    usual = loop.untraced_seconds
    if (shapes := len(set(measured.shapes))) > 2:
        evidence += f" The first {len(measured.shapes)} batches have {shapes} shapes."
        fix = "Pad batches to a few fixed lengths, as a feedline pipeline's buckets do."
        yield Cause(traced - (usual or 0.0), evidence, fix, loop.step_call, usual and traced / usual)
        return
    evidence += " The batches have one shape, so an argument changes, or the function is made anew."
    fix = (
        "Pass what changes, such as a step's number or a learning rate, as a tensor, and compile once, before the loop."
    )
    with measured.attempting("one trace"):
        change = _compiling(loop, xla=loop.sites[0].event.xla)._replace(name="one trace")
        seconds = time_with(measured, change)
        # Passes repeat their step numbers, so the loop's own timings include steps that needed no trace.
        gain = (traced + ((measured.together and measured.together.fetch_seconds) or 0.0)) / seconds
        measured.trials.append(Trial(change.name, gain))
        yield Cause(max(traced - seconds, 0.0), evidence, fix, loop.step_call, gain, gain_measured=True)
        return
    yield Cause(traced - (usual or 0.0), evidence, fix, loop.step_call, usual and traced / usual)


def is_retraced(measured: Measurements) -> bool:
    """Buckets give many shapes too, but those repeat, and each is traced once."""
    loop = measured.workload
    expected = 0 if shapes_keep_coming(measured) else len(set(measured.shapes))
    return isinstance(loop, OwnLoop) and len(loop.traced_seconds) > expected + _SPARE_TRACES


def _compiling(loop: OwnLoop, *, xla: bool) -> Change:
    step = CompiledStep(loop, xla=xla)
    name = "jax.jit" if loop.framework == "jax" else "tf.function(jit_compile=True)" if xla else "tf.function"
    return Change(name, f"Compile {step.subject} with {name}.", step.in_use, _COMPILE_SECONDS)
