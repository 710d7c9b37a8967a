"""`call-overhead`"""

import itertools
from collections.abc import Iterator

import numpy as np

from feedline.doctor import loaders
from feedline.doctor.case import Case
from feedline.doctor.findings import NotMade, first_line
from feedline.doctor.tensors import arrays, map_arrays, size_of, to_numpy
from feedline.doctor.timing import Stopwatch, seconds_of
from feedline.utils.formatting import counted, duration

_FEW_EXAMPLES = 4
_BATCH_ROWS = 256
_MOST_BATCH_ELEMENTS = 4_000_000
_SECONDS_THAT_MATTER = 0.002
# A longer step has enough work for any device.
_SMALL_STEP = 0.02
_CPU_GAIN = 1.5
_COMPILE_SECONDS = 6


def check(case: Case) -> Iterator[tuple[float, str, str]]:
    subject = case.keras
    if not subject.training and subject.loader == loaders.ARRAYS and arrays(subject.x)[0].shape[0] <= _FEW_EXAMPLES:
        yield from _predict_on_a_few(case)
    if subject.on_accelerator and case.step.seconds < _SMALL_STEP:
        yield from _quicker_on_the_cpu(case)


def _predict_on_a_few(case: Case) -> Iterator[tuple[float, str, str]]:
    import keras

    model = case.keras.model
    examples = map_arrays(to_numpy, case.keras.x)
    rows = len(arrays(examples)[0])
    case.need(_COMPILE_SECONDS + 10 * case.step.seconds)
    predict = seconds_of(lambda: keras.Model.predict(model, examples, verbose=0))
    compiled = seconds_of(lambda: model.predict_on_batch(examples), repeats=20)
    if predict < max(3 * compiled, compiled + _SECONDS_THAT_MATTER):
        return
    evidence = (
        f"`predict` on {counted(rows, 'example')} takes {duration(predict)}, and a compiled call {duration(compiled)}."
    )
    copies = max(min(_BATCH_ROWS // rows, _MOST_BATCH_ELEMENTS // max(size_of(examples), 1)), 2)
    many = map_arrays(lambda array: np.concatenate([array] * copies), examples)
    try:
        each = seconds_of(lambda: model.predict_on_batch(many)) / (copies * rows)
        evidence += f" In a batch of {copies * rows}, an example takes {duration(each)}."
    except Exception:  # A stateful model has one batch size.
        pass
    yield predict - compiled, evidence, "Call predict_on_batch, or gather the examples and call predict once."


def _quicker_on_the_cpu(case: Case) -> Iterator[tuple[float, str, str]]:
    import keras

    from feedline.doctor.keras_subject import KerasSubject

    subject = case.keras
    model = case.keras.model
    case.need(_COMPILE_SECONDS + 2)
    batch = map_arrays(to_numpy, case.cached[len(case.cached) // 2])
    with keras.device("cpu" if keras.backend.backend() == "torch" else "cpu:0"):
        try:
            twin = keras.models.clone_model(model)
            if subject.training:
                twin.compile_from_config(model.get_compile_config())
        except Exception as error:
            raise NotMade(f"the model cannot be copied to the CPU: {first_line(error)}") from None
        copy = KerasSubject(twin, itertools.repeat(batch), training=subject.training)
        first = next(copy.batches())
        copy.build(first)
        copy.run_cached([first], stopwatch := Stopwatch(0.7, 9, 2))
    on_cpu = stopwatch.read()
    if on_cpu and case.step.seconds > _CPU_GAIN * on_cpu.seconds:
        yield (
            case.step.seconds - on_cpu.seconds,
            f"The step is too small to keep {subject.device} busy: it takes {duration(case.step.seconds)} there, and "
            f"{duration(on_cpu.seconds)} on the CPU.",
            "Use larger batches, raise compile's steps_per_execution, or train on the CPU.",
        )
