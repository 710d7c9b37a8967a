"""`feedline.diagnose`: takes the measurements, and runs every check on them."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Any

from feedline.backends.source import BatchSource
from feedline.doctor import checks, inputs
from feedline.doctor.breakdown import break_down
from feedline.doctor.checks.input import input_verdict
from feedline.doctor.findings import Diagnosis, Finding
from feedline.doctor.loaders.tracker import LoaderTracker
from feedline.doctor.loops.script_loop import ScriptLoop
from feedline.doctor.measurements import Measurements
from feedline.doctor.snapshot import random_state_restored, training_state_restored
from feedline.doctor.workload import FunctionWorkload, Workload
from feedline.errors import ConfigError
from feedline.runtime.loader import live_loaders


def diagnose(model: Any, data: Any, *, batch_size: int = 32) -> Diagnosis:
    """Time the input, the step and both together, break the step down, and look for the usual causes of a slow one.

    Weights, optimisers and the positions of pipelines are left as they were. A generator loses the batches it gave.

    Args:
        model: A Keras model, which is trained if it is compiled and otherwise only run. Or a function that takes a
            batch and runs one step, in any framework; the checks that need a model's layers are then skipped.
        data: A pipeline, a replay, any iterable of batches, or arrays as `x` or `(x, y)`.
        batch_size: The rows of a batch, if `data` is arrays.

    Returns:
        A `Diagnosis`. Print it to read the verdict and the findings.

    Raises:
        ConfigError: `model` is not callable, `data` gives no batch, or `batch_size` is not a positive integer.

    Example:
        >>> diagnosis = feedline.diagnose(model, builder.pipeline("train"))
        >>> print(diagnosis)
    """
    keras = sys.modules.get("keras")
    is_keras = keras and isinstance(model, keras.Model)
    if not callable(model):
        raise ConfigError(f"diagnose takes a Keras model or a step function first, and got {type(model).__name__}")
    if not isinstance(batch_size, int) or batch_size < 1:
        raise ConfigError(f"diagnose: batch_size is {batch_size!r}; give a number of rows")
    if isinstance(data, BatchSource):
        # A replay's own loop would end once nothing is due.
        data = iter(data.sample, None) if hasattr(data, "sample") else data.as_keras() if is_keras else data
    with position_restored(data) as data:
        if not is_keras:
            return diagnose_workload(FunctionWorkload(model, data, batch_size))
        from feedline.doctor.keras_workload import KerasWorkload

        options: dict[str, Any] = {}
        if inputs.kind_of(data) == inputs.ARRAYS:
            data, *others = data if isinstance(data, tuple) else (data,)
            options = dict(zip(("y", "sample_weight"), others, strict=False), batch_size=batch_size, shuffle=True)
        elif isinstance(data, list):
            data = iter(data * 1000)  # Keras would take a list for the inputs of one model.
        return diagnose_workload(KerasWorkload(model, data, training=model.compiled, **options))


@contextlib.contextmanager
def position_restored(data: Any) -> Iterator[Any]:
    """Afterwards an iterator is no longer in use, and every pipeline is back where it was."""
    marks = [(loader, loader.meters.read().steps, loader.mark()) for loader in live_loaders]
    iterator = inputs.DetachableIterator(data) if isinstance(data, Iterator) else None
    try:
        yield iterator or data
    finally:
        if iterator:
            iterator.detach()
        for loader, steps, rewind in marks:
            if loader.meters.read().steps != steps:
                rewind()


def diagnose_workload(workload: Workload, loaders: LoaderTracker | None = None) -> Diagnosis:
    measured = Measurements(workload, loaders)
    if isinstance(workload, ScriptLoop):
        measured.count_start_up()
    findings: list[Finding] = []
    with random_state_restored():
        measured.time_input()
    workload.build(measured.samples[0])
    # A script's loop never goes on, and a copy of its weights might not fit into memory.
    with contextlib.nullcontext() if isinstance(workload, ScriptLoop) else training_state_restored():
        measured.time_step()
        measured.time_together()
        with measured.attempting("breakdown"):
            measured.breakdown = break_down(measured)
        for code, check in checks.CHECKS.items():
            with measured.attempting(code):
                findings += [Finding(code, *found) for found in check(measured)]
    gc.collect()  # Abandoned iterators end their threads now, while their datasets still exist.
    verdict, wait = input_verdict(measured)
    step = measured.step.seconds
    return Diagnosis(
        verdict=verdict,
        findings=sorted(findings, key=lambda finding: -finding.cost_seconds),
        not_made=measured.not_made,
        input_seconds=measured.input.seconds if measured.input else None,
        step_seconds=step,
        together_seconds=measured.together.seconds if measured.together else None,
        wait_fraction=None if wait is None else wait / (step + wait),
        most_speedup=None if wait is None else (step + wait) / step,
        breakdown=measured.breakdown,
        trials=measured.trials,
        gpu_findings=measured.gpu_findings,
        loop=workload.where,
    )
