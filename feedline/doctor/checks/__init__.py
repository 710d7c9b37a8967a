"""One module a code. A check yields (cost in seconds a step, evidence, fix) for each finding, or raises NotMade."""

from collections.abc import Callable, Iterable

from feedline.doctor.case import Case
from feedline.doctor.checks import accelerator, compiling, cudnn, input, overhead, padding, placement, shapes, slow_op

# The quick ones first, since the rest may run out of time.
CHECKS: dict[str, Callable[[Case], Iterable[tuple[float, str, str]]]] = {
    "input-bound": input.check,
    "no-accelerator": accelerator.check,
    "recompiles": shapes.check,
    "padding": padding.check,
    "no-cudnn": cudnn.check,
    "not-compiled": compiling.check,
    "cpu-fallback": placement.check,
    "slow-op": slow_op.check,
    "call-overhead": overhead.check,
}
