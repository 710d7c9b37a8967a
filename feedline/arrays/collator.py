"""Batches of plain arrays. One whose first axis varies is padded along it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.batch import Allocate, ArraySpec, Batch, Collator, EnterStage
from feedline.config.pipeline import PipelineSettings
from feedline.errors import ConfigError
from feedline.plan.plan import BatchIndices
from feedline.plan.split import Split
from feedline.store.gather import gather_as_stored, gather_lengths
from feedline.store.reader import Store


class ArraysCollator(Collator):
    only_copies = True

    def __init__(self, split: Split[PipelineSettings]) -> None:
        store = split.store
        self.store = store
        self._stored = {name: store.ranges(name) for name in store.manifest.arrays}
        shapes = {name: shapes_of(store, name) for name in self._stored}
        for name, each in shapes.items():
            if len(odd := np.flatnonzero((each[:, 1:] != each[0, 1:]).any(axis=1))):
                first = store.index.value("id", 0)
                other = store.index.value("id", int(odd[0]))
                raise ConfigError(
                    f"{store.folder}: {name!r} is {each[0].tolist()} in {first!r} and {each[odd[0]].tolist()} in "
                    f"{other!r}, and only a first axis may vary. Crop or pad it in `preprocess.transforms`."
                )
        self._lengths = {name: each[:, 0].copy() for name, each in shapes.items() if (each != each[0]).any()}
        self.padded = {name: f"{name}_lengths" for name in self._lengths}
        # The array whose padding would cost the most decides the buckets.
        largest = max(self._lengths, key=lambda name: self._stored[name].size.sum(), default=None)
        lengths = np.maximum(self._lengths[largest][split.rows], 1) if largest else np.ones_like(split.rows)
        self.plan = split.plan(split.rows, lengths)
        self.specs = [{} for _ in self.plan.buckets]
        for name, dtype in store.manifest.arrays.items():
            shape = shapes[name][0].tolist()
            widths = self.plan.widest(self._lengths[name]) if name in self.padded else None
            for number, (spec, bucket) in enumerate(zip(self.specs, self.plan.buckets, strict=True)):
                padded = [widths[number], *shape[1:]] if widths else shape
                spec[name] = ArraySpec((bucket.rows, *padded), np.dtype(dtype))
                if widths:
                    spec[self.padded[name]] = ArraySpec((bucket.rows,), np.dtype(np.int32))

    def collate(self, indices: BatchIndices, allocate: Allocate, enter: EnterStage) -> Batch:
        enter("read")
        batch = {self.padded[name]: gather_lengths(lengths, indices.items) for name, lengths in self._lengths.items()}
        for name, stored in self._stored.items():
            spec = self.specs[indices.bucket][name]
            array = allocate(spec) if all(spec.shape) else np.empty(*spec)
            batch[name] = array
            raw = array.reshape(len(array), array.size // len(array)).view(np.uint8)
            self.store.read_with(gather_as_stored, self.store.files, stored, indices.items, raw)
        return batch


def shapes_of(store: Store, name: str) -> NDArray[Any]:
    """[examples, axes]"""
    values = store.index.ragged(f"{name}_shape").values
    return values.reshape(len(store.index), len(values) // len(store.index))
