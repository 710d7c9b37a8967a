"""`call-overhead`: the work of a call is so small that starting it takes most of the time."""

import contextlib
import itertools

import numpy as np

from feedline.doctor import inputs
from feedline.doctor.findings import CheckResults, CheckSkipped, first_line
from feedline.doctor.measurements import COMPILE_SECONDS, MIN_GAIN_SECONDS, Measurements
from feedline.doctor.tensors import arrays, map_arrays, size_of, to_numpy
from feedline.doctor.timing import Stopwatch, best_time
from feedline.utils.formatting import counted, duration

_FEW_ROWS = 4
_BATCH_ROWS = 256
_MAX_BATCH_ELEMENTS = 4_000_000
# A longer step has enough work for any device.
_SMALL_STEP = 0.02
_CPU_SPEEDUP = 1.5


def check(measured: Measurements) -> CheckResults:
    workload = measured.keras
    if not workload.training and workload.input_kind == inputs.ARRAYS and arrays(workload.x)[0].shape[0] <= _FEW_ROWS:
        yield from _predict_on_few_examples(measured)
    if workload.on_accelerator and measured.step.seconds < _SMALL_STEP:
        yield from _faster_on_cpu(measured)


def _predict_on_few_examples(measured: Measurements) -> CheckResults:
    import keras

    model = measured.keras.model
    examples = map_arrays(to_numpy, measured.keras.x)
    rows = len(arrays(examples)[0])
    measured.require_time(COMPILE_SECONDS + 10 * measured.step.seconds)
    predict = best_time(lambda: keras.Model.predict(model, examples, verbose=0))
    compiled = best_time(lambda: model.predict_on_batch(examples), repeats=20)
    if predict < max(3 * compiled, compiled + MIN_GAIN_SECONDS):
        return
    few = counted(rows, "example")
    evidence = f"`predict` on {few} takes {duration(predict)}, and a compiled call {duration(compiled)}."
    copies = max(min(_BATCH_ROWS // rows, _MAX_BATCH_ELEMENTS // max(size_of(examples), 1)), 2)
    many = map_arrays(lambda array: np.concatenate([array] * copies), examples)
    with contextlib.suppress(Exception):  # A stateful model has one batch size.
        each = best_time(lambda: model.predict_on_batch(many)) / (copies * rows)
        evidence += f" In a batch of {copies * rows}, an example takes {duration(each)}."
    yield predict - compiled, evidence, "Call predict_on_batch, or gather the examples and call predict once."


def _faster_on_cpu(measured: Measurements) -> CheckResults:
    import keras

    workload = measured.keras
    measured.require_time(COMPILE_SECONDS + 2)
    batch = map_arrays(to_numpy, measured.cached[len(measured.cached) // 2])
    with keras.device("cpu" if workload.backend == "torch" else "cpu:0"):
        try:
            cpu_model = keras.models.clone_model(workload.model)
            if workload.training:
                cpu_model.compile_from_config(workload.model.get_compile_config())
        except Exception as error:
            raise CheckSkipped(f"the model cannot be copied to the CPU: {first_line(error)}") from None
        cpu_workload = type(workload)(cpu_model, itertools.repeat(batch), training=workload.training)
        first = next(cpu_workload.batches())
        cpu_workload.build(first)
        cpu_workload.run_cached([first], stopwatch := Stopwatch(0.7, min_steps=9, max_seconds=2))
    on_cpu = stopwatch.read()
    if on_cpu is None:
        raise CheckSkipped("the copy of the model on the CPU took too few steps to time")
    too_slow = _CPU_SPEEDUP * on_cpu.seconds
    if measured.step.seconds > too_slow and (step := measured.step_seconds_again()) > too_slow:
        times = f"it takes {duration(step)} there, and {duration(on_cpu.seconds)} on the CPU"
        evidence = f"The step is too small to keep {workload.device} busy: {times}."
        fix = "Use larger batches, raise compile's steps_per_execution, or train on the CPU."
        yield step - on_cpu.seconds, evidence, fix
