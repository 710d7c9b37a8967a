"""The doctor's checks, one module for each code. A check yields its findings, or raises CheckSkipped."""

from feedline.doctor.checks import accelerator, compiling, cudnn, input, overhead, padding, placement, shapes, slow_op

# The quick ones first, since the rest may run out of time.
CHECKS = {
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
