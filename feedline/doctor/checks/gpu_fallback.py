"""`gpu-kernels`: on a machine without a GPU, names what a TensorFlow step would leave on the CPU beside one."""

import contextlib
from typing import TYPE_CHECKING

from feedline.doctor.checks.accelerator import sees_gpu
from feedline.doctor.findings import CheckResults, CheckSkipped, Finding, first_line
from feedline.doctor.measurements import COMPILE_SECONDS, Measurements

if TYPE_CHECKING:
    from feedline.doctor.gpu_graph import Rehearsal

_MAX_NAMED = 6
_OPERATION_FIX = "Use operations or dtypes that have a GPU kernel, or move that work into the input pipeline."
_VARIABLE_FIX = "Give such a variable a dtype that a GPU holds, such as int64 or float32."
_XLA_FIX = "With jit_compile=False, a step runs even where XLA has no kernel."


def check(measured: Measurements) -> CheckResults:
    """Yields nothing, since what it finds costs nothing on this machine."""
    traced_step = measured.workload.traced_step
    if traced_step is None and not _is_keras_on_tensorflow(measured):
        raise CheckSkipped("only a Keras model on TensorFlow, or a script's TensorFlow loop, shows its operations")
    if sees_gpu("tensorflow"):
        raise CheckSkipped("it is for a machine without a GPU")
    measured.require_time(COMPILE_SECONDS)
    from feedline.doctor import gpu_kernels
    from feedline.doctor.gpu_graph import inspect_step

    if not gpu_kernels.lists_gpu_kernels():
        raise CheckSkipped(gpu_kernels.NONE_LISTED)
    if traced_step is None:
        _check_keras_model(measured)
    else:
        _report(measured, inspect_step(traced_step(), skip_host_work=True))
    return iter(())


def _is_keras_on_tensorflow(measured: Measurements) -> bool:
    with contextlib.suppress(CheckSkipped):
        return measured.keras.backend == "tensorflow"
    return False


def _check_keras_model(measured: Measurements) -> None:
    from feedline.doctor.gpu_graph import inspect_step
    from feedline.doctor.rehearsal import as_on_gpu, would_use_xla

    workload = measured.keras
    try:
        with as_on_gpu(workload.model):
            step = workload.step_function().get_concrete_function(measured.cached[0])
    except Exception as error:
        raise CheckSkipped(f"the step cannot be traced: {first_line(error)}") from None
    xla = would_use_xla(workload.model) and not workload.forced_eager
    if xla and not workload.model.jit_compile:
        # Without a GPU, Keras turns "auto" into False and forgets which it was told. Beside one, "auto" means XLA.
        _report(measured, inspect_step(step, skip_host_work=True), inspect_step(step, xla=True, skip_host_work=True))
    else:
        _report(measured, inspect_step(step, xla=xla, skip_host_work=True))


def _report(measured: Measurements, found: "Rehearsal", if_auto: "Rehearsal | None" = None) -> None:
    """`if_auto` is the same step under XLA, for a model whose `jit_compile` may be either False or "auto"."""
    sentences = []
    if found.problems:
        sentences.append(f"On a GPU{' without XLA' if if_auto else ''}, {_listed(found.problems)}.")
    if if_auto and if_auto.problems:
        sentences.append(f"Unless you pass jit_compile=False, Keras uses XLA on a GPU: {_listed(if_auto.problems)}.")
    elif if_auto and found.problems:
        sentences.append("XLA has these kernels, and Keras uses it on a GPU unless you pass jit_compile=False.")
    if not sentences:
        return
    lacking = found.without_kernel + (if_auto.without_kernel if if_auto else [])
    fixes = {
        _OPERATION_FIX: bool(lacking),
        _XLA_FIX: any(operation.xla for operation in lacking),
        _VARIABLE_FIX: bool(found.host_variables),
    }
    fix = " ".join(text for text, applies in fixes.items() if applies)
    measured.gpu_findings.append(Finding("cpu-fallback", 0.0, " ".join(sentences), fix))


def _listed(problems: list[str]) -> str:
    more = [f"and {len(problems) - _MAX_NAMED} more"] if len(problems) > _MAX_NAMED else []
    return "; ".join(problems[:_MAX_NAMED] + more)
