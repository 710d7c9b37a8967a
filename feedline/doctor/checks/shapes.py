"""`recompiles`"""

from collections.abc import Iterator

from feedline.doctor.case import SHAPES_SEEN, Case
from feedline.doctor.findings import NotMade
from feedline.utils.formatting import duration

_FEWEST_SHAPES = 6
# Less than any compiler takes, and more than a step's jitter.
_LEAST_COMPILE_SECONDS = 0.015


def check(case: Case) -> Iterator[tuple[float, str, str]]:
    seen = len(case.shapes)
    distinct = len(set(case.shapes))
    if distinct < 3 or distinct <= (case.planned_shapes or 0):
        return
    if seen < _FEWEST_SHAPES or case.new_shape_seconds is None:
        raise NotMade("the batches differ in shape, but too few were seen to tell whether the shapes come round again")
    # Buckets also give many shapes, but those repeat, and each compiles once.
    keep_coming = distinct >= _FEWEST_SHAPES and (distinct >= 0.8 * seen or distinct > SHAPES_SEEN // 2)
    if keep_coming and case.new_shape_seconds > max(case.step.seconds, _LEAST_COMPILE_SECONDS):
        yield (
            case.new_shape_seconds * distinct / seen,
            f"The first {seen} batches have {distinct} shapes. The first step on a new one takes "
            f"{duration(case.new_shape_seconds)} longer than the usual {duration(case.step.seconds)}.",
            "Pad batches to a few fixed lengths, as a feedline pipeline's buckets do.",
        )
