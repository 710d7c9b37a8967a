"""`feedline.diagnose`"""

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Any

from feedline.backends.source import BatchSource
from feedline.doctor import checks, loaders
from feedline.doctor.case import Case
from feedline.doctor.checks.input import judge_input
from feedline.doctor.findings import Diagnosis, Finding, NotMade, first_line
from feedline.doctor.snapshot import randomness_kept, state_kept
from feedline.doctor.subject import FunctionSubject, Subject
from feedline.errors import ConfigError
from feedline.runtime.loader import live_loaders


def diagnose(model: Any, data: Any, *, batch_size: int = 32) -> Diagnosis:
    """Time the input, the step and both together, and look for the usual causes of a slow step. Print the result.

    `model` is a Keras model, which is trained if it is compiled and else only run, or a function that takes a batch.
    `data` is a pipeline, any iterable of batches, or arrays, as `x` or `(x, y)`, to be cut into `batch_size` rows.
    Weights, optimisers and the positions of pipelines are left as they were. A generator loses the batches it gave.
    """
    keras = sys.modules.get("keras")
    is_keras = bool(keras and isinstance(model, keras.Model))
    if not callable(model):
        raise ConfigError(f"diagnose takes a Keras model or a step function first, and got {type(model).__name__}")
    if not isinstance(batch_size, int) or batch_size < 1:
        raise ConfigError(f"diagnose: batch_size is {batch_size!r}; give a number of rows")
    if isinstance(data, BatchSource):
        # A replay's own loop would end once nothing is due.
        data = iter(data.sample, None) if hasattr(data, "sample") else data.as_keras() if is_keras else data
    with borrowed(data) as data:
        if not is_keras:
            return examine(FunctionSubject(model, data, batch_size))
        from feedline.doctor.keras_subject import KerasSubject

        options: dict[str, Any] = {}
        if loaders.kind_of(data) == loaders.ARRAYS:
            data, *others = data if isinstance(data, tuple) else (data,)
            options = dict(zip(("y", "sample_weight"), others, strict=False), batch_size=batch_size, shuffle=True)
        elif isinstance(data, list):
            data = iter(data * 1000)  # Keras would take a list for the inputs of one model.
        return examine(KerasSubject(model, data, training=model.compiled, **options))


@contextlib.contextmanager
def borrowed(data: Any) -> Iterator[Any]:
    """Afterwards an iterator is no longer in use, and every pipeline is back where it was."""
    marks = [(stream, stream.meters.read().steps, stream.mark()) for stream in live_loaders]
    loan = loaders.Borrowed(data) if isinstance(data, Iterator) else None
    try:
        yield loan or data
    finally:
        if loan:
            loan.give_back()
        for stream, steps, go_back in marks:
            if stream.meters.read().steps != steps:
                go_back()


def examine(subject: Subject) -> Diagnosis:
    case = Case(subject)
    findings: list[Finding] = []
    not_made = {}
    with randomness_kept():
        case.time_input()
    subject.build(case.kept[0])
    with state_kept():
        case.time_step()
        case.time_together()
        for code, check in checks.CHECKS.items():
            try:
                findings += [Finding(code, *found) for found in check(case)]
            except NotMade as reason:
                not_made[code] = str(reason)
            except Exception as error:  # A model may refuse a probe in any way, and the other checks still count.
                not_made[code] = f"it failed with {first_line(error)}"
    gc.collect()  # Abandoned iterators end their threads now, while their datasets still exist.
    verdict, wait = judge_input(case)
    step = case.step.seconds
    return Diagnosis(
        verdict,
        sorted(findings, key=lambda finding: -finding.cost_seconds),
        not_made,
        case.input.seconds if case.input else None,
        step,
        case.together.seconds if case.together else None,
        None if wait is None else wait / (step + wait),
        None if wait is None else (step + wait) / step,
    )
