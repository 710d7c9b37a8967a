"""`recompiles`: batches keep arriving in new shapes, and each new shape is compiled."""

from feedline.doctor.findings import Cause, CheckResults, CheckSkipped
from feedline.doctor.measurements import MAX_SHAPES, Measurements
from feedline.utils.formatting import duration

_MIN_SHAPES = 6
# Less than any compiler takes, and more than a step's jitter.
_MIN_COMPILE_SECONDS = 0.015


def check(measured: Measurements) -> CheckResults:
    seen = len(measured.shapes)
    distinct = len(set(measured.shapes))
    if distinct < 3 or (measured.loader and distinct <= len(measured.loader.specs)):
        return
    if seen < _MIN_SHAPES or measured.new_shape_seconds is None:
        raise CheckSkipped("the batches differ in shape, but too few were seen to tell whether the shapes repeat")
    if shapes_keep_coming(measured) and measured.new_shape_seconds > max(measured.step.seconds, _MIN_COMPILE_SECONDS):
        yield Cause(
            measured.new_shape_seconds * distinct / seen,
            f"The first {seen} batches have {distinct} shapes. The first step on a new one takes "
            f"{duration(measured.new_shape_seconds)} longer than the usual {duration(measured.step.seconds)}.",
            "Pad batches to a few fixed lengths, as a feedline pipeline's buckets do.",
            measured.workload.where,
        )


def shapes_keep_coming(measured: Measurements) -> bool:
    """Buckets also give many shapes, but those repeat, and each compiles once."""
    distinct = len(set(measured.shapes))
    if measured.loader and distinct <= len(measured.loader.specs):
        return False
    return distinct >= _MIN_SHAPES and (distinct >= 0.8 * len(measured.shapes) or distinct > MAX_SHAPES // 2)
