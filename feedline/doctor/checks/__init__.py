"""The doctor's checks, one module for each code. A check yields its findings, or raises CheckSkipped."""

from feedline.doctor.checks import (
    accelerator,
    compiling,
    cudnn,
    gpu_fallback,
    input,
    loop_compiling,
    overhead,
    padding,
    placement,
    read_back,
    shapes,
    slow_line,
    slow_op,
    threads,
    workers,
)
from feedline.doctor.findings import CheckResults
from feedline.doctor.loops.script_loop import ScriptLoop
from feedline.doctor.measurements import Measurements


def _recompiles(measured: Measurements) -> CheckResults:
    """A script's own loop shows each trace. Otherwise they are inferred from the shapes and the times."""
    if loop_compiling.is_retraced(measured):
        return loop_compiling.check_retraced(measured)
    return shapes.check(measured)


def _not_compiled(measured: Measurements) -> CheckResults:
    is_loop = isinstance(measured.workload, ScriptLoop)
    return loop_compiling.check_compiled(measured) if is_loop else compiling.check(measured)


# The quick ones first, since the rest may run out of time.
CHECKS = {
    "read-back": read_back.check,
    "worker-restarts": workers.check,
    "input-bound": input.check,
    "too-many-threads": threads.check,
    "slow-line": slow_line.check,
    "no-accelerator": accelerator.check,
    "recompiles": _recompiles,
    "padding": padding.check,
    "no-cudnn": cudnn.check,
    "not-compiled": _not_compiled,
    "cpu-fallback": placement.check,
    "slow-op": slow_op.check,
    "call-overhead": overhead.check,
    "gpu-kernels": gpu_fallback.check,
}
