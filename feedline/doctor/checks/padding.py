"""`padding`: most of each batch is padding."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.doctor.findings import CheckResults, CheckSkipped
from feedline.doctor.measurements import Measurements
from feedline.doctor.tensors import arrays, size_of, to_numpy

_MAX_FRACTION = 0.5
# Sparse features also end in zeros, but have as many in their middle.
_MIN_DENSITY = 0.8
_MIN_MEAN_LENGTH = 2


def check(measured: Measurements) -> CheckResults:
    if measured.loader and measured.loader.origin.padding is not None:
        fraction = measured.loader.origin.padding
        what = "an epoch's batches"
        fix = "Raise `pipeline.batch.buckets`, or lower the batch size if the split fills only a few batches."
    else:
        inputs = [arrays(batch[0] if isinstance(batch, tuple | list) else batch) for batch in measured.samples]
        if not all(inputs):
            raise CheckSkipped("the batches hold no arrays")
        largest = [max(each, key=size_of) for each in inputs]
        if any(len(array.shape) not in (2, 3) or None in tuple(array.shape) for array in largest):
            return  # Images and ragged tensors are not padded sequences.
        fraction = max(_padded_fraction([to_numpy(array)[:, ::side] for array in largest]) for side in (1, -1))
        what = f"the first batches, of shape {tuple(largest[0].shape)},"
        fix = "Batch examples of similar length, and pad only to the longest. A feedline pipeline's buckets do that."
    if fraction > _MAX_FRACTION:
        evidence = f"{fraction:.0%} of {what} is padding, and the step computes on all of it."
        yield fraction * measured.step.seconds, evidence, fix


def _padded_fraction(batches: list[NDArray[Any]]) -> float:
    """The fraction of the positions along axis 1 that are trailing padding, the value that most rows end in."""
    if batches[0].dtype.kind not in "iuf" or not all(batch.size for batch in batches):
        return 0.0
    values, counts = np.unique(np.concatenate([batch[:, -1].ravel() for batch in batches]), return_counts=True)
    padding = values[counts.argmax()]
    rows = [row for batch in batches for row in (batch != padding).reshape(*batch.shape[:2], -1).any(axis=2)]
    total_length = sum(len(np.trim_zeros(row, "b")) for row in rows)
    filled = sum(map(np.count_nonzero, rows))
    are_sequences = total_length >= _MIN_MEAN_LENGTH * len(rows) and filled >= _MIN_DENSITY * total_length
    return 1 - total_length / sum(map(len, rows)) if are_sequences else 0.0
