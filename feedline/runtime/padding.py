"""Refuses a pipeline whose batches would be very large and almost empty."""

import math
from typing import Any

import numpy as np

from feedline.batch import Collator
from feedline.config.compose import kinds_with
from feedline.config.splits import TRAIN
from feedline.errors import ConfigError
from feedline.plan.split import Split
from feedline.utils.formatting import byte_size

# A batch with more data than this is as large as the user meant it to be. A last batch never brings a bucket below it.
_LEAST_DATA = 0.25
_WAYS_OUT = {
    "batch.seconds": "set `pipeline.batch: {seconds: 400}`, which gives a long recording a batch to itself",
    "max_seconds": "leave it out of training with `pipeline.max_seconds`",
    "patch": "serve parts of it with `pipeline.patch`",
}


def check_padding(collator: Collator, split: Split[Any], limit: int) -> None:
    """Raise a ConfigError if a bucket's batches are mostly padding and filler rows, and more than `limit` bytes of it.

    It reads only the plan and the shapes, so nothing has been allocated yet.
    """
    store = split.store
    if not collator.padded and not split.is_train and TRAIN in store.manifest.splits:
        return  # A small validation split has the one shape that training has.
    for bucket, specs in zip(collator.plan.buckets, collator.specs, strict=True):
        if not bucket.count:
            continue
        real_rows = bucket.count / (bucket.steps * split.rank.world_size)
        size = 0
        data = 0.0
        for key, spec in specs.items():
            own = math.prod(spec.shape) * spec.dtype.itemsize
            size += own
            data += own * real_rows / bucket.rows * (bucket.mean_length / bucket.edge if key in collator.padded else 1)
        if size - data > limit and data <= _LEAST_DATA * size:
            example = store.index.value("id", int(collator.dataset_rows(np.array([bucket.longest]))[0]))
            fillers = bucket.rows - math.ceil(real_rows)
            rows = f"{fillers:,} of its {bucket.rows:,} rows are filler" if fillers else "its other rows are shorter"
            ways_out = [way for key, way in _WAYS_OUT.items() if store.manifest.kind in kinds_with(key)]
            if collator.plan.shard_groups:
                ways_out.append("lower `pipeline.shard_groups`, since every group has rows in every bucket")
            raise ConfigError(
                f"{store.folder}: the batch of {split.name} that holds {example!r} would take {byte_size(size)}, and "
                f"{rows}. That is {byte_size(size - data)} of padding, more than `pipeline.batch.max_padding` "
                f"({byte_size(limit)}). Lower `pipeline.batch.size`; "
                f"{''.join(f'{way}; ' for way in ways_out)}cut the example into shorter ones; "
                f"or, if there is memory for it, set `pipeline.batch.max_padding: {math.ceil(size / 1e9)}GB`."
            )
