"""Makes the whole batch for a step: the plan's draw, the kind's arrays, and the keys that every batch has."""

import math

import numpy as np

from feedline.feed import ArraySpec, Batch, EnterStage, Feed
from feedline.runtime.pool import BufferPool

_INDEX, _WEIGHT = np.dtype(np.int64), np.dtype(np.float32)


class BatchMaker:
    def __init__(self, feed: Feed, most_free_buffers: int) -> None:
        self._feed = feed
        self.specs = [
            {
                **specs,
                "index": ArraySpec((bucket.rows,), _INDEX),
                "weight": ArraySpec((bucket.rows,), _WEIGHT),
                "global_weight": ArraySpec((), _WEIGHT),
            }
            for specs, bucket in zip(feed.specs, feed.plan.buckets, strict=True)
        ]
        largest = max(math.prod(shape) * dtype.itemsize for specs in feed.specs for shape, dtype in specs.values())
        self.pool = BufferPool(largest, most_free_buffers)

    def __call__(self, step: int, enter: EnterStage) -> Batch:
        enter("plan")
        draw = self._feed.plan.draw(step)
        common: Batch = {
            "index": draw.rows,
            "weight": (draw.rows >= 0).astype(_WEIGHT),
            "global_weight": np.array(draw.global_count, _WEIGHT),
        }
        return self._feed.assemble(draw, self.pool.allocate, enter) | common
