"""`padding`"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.doctor.case import Case
from feedline.doctor.findings import NotMade
from feedline.doctor.tensors import arrays, size_of, to_numpy

_MOST = 0.5
# Sparse features also end in zeros, but have as many in their middle.
_LEAST_DENSITY = 0.8
_SHORTEST_MEAN_LENGTH = 2


def check(case: Case) -> Iterator[tuple[float, str, str]]:
    if case.planned_padding is not None:
        share = case.planned_padding
        what = "an epoch's batches"
        fix = "Raise `pipeline.batch.buckets`, or lower the batch size if the split fills only a few batches."
    else:
        inputs = [arrays(batch[0] if isinstance(batch, tuple | list) else batch) for batch in case.kept]
        if not all(inputs):
            raise NotMade("the batches hold no arrays")
        largest = [max(each, key=size_of) for each in inputs]
        if any(len(array.shape) not in (2, 3) or None in tuple(array.shape) for array in largest):
            return  # Images and ragged tensors are not padded sequences.
        share = max(_share([to_numpy(array)[:, ::way] for array in largest]) for way in (1, -1))
        what = f"the first batches, of shape {tuple(largest[0].shape)},"
        fix = (
            "Group examples of like length, and pad each group only to its own. A feedline pipeline's buckets do that."
        )
    if share > _MOST:
        yield share * case.step.seconds, f"{share:.0%} of {what} is padding, and the step computes on all of it.", fix


def _share(batches: list[NDArray[Any]]) -> float:
    """Of the steps along axis 1 that hold only the padding value and come last. That value ends most rows."""
    if batches[0].dtype.kind not in "iuf" or not all(batch.size for batch in batches):
        return 0.0
    values, counts = np.unique(np.concatenate([batch[:, -1].ravel() for batch in batches]), return_counts=True)
    cells = spanned = filled = rows = 0
    for batch in batches:
        real = (batch != values[counts.argmax()]).reshape(*batch.shape[:2], -1).any(axis=2)
        spanned += int((real * np.arange(1, real.shape[1] + 1)).max(axis=1).sum())
        cells = cells + real.size
        filled = filled + int(real.sum())
        rows = rows + len(real)
    sequences = spanned >= _SHORTEST_MEAN_LENGTH * rows and filled >= _LEAST_DENSITY * spanned
    return 1 - spanned / cells if sequences else 0.0
