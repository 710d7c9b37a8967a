"""Batches of plain arrays. One whose first axis varies is padded along it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.batch import Allocate, ArraySpec, Batch, EnterStage, HostFeed
from feedline.config.schema import PipelineSettings
from feedline.config.splits import TRAIN
from feedline.errors import ConfigError
from feedline.plan.buckets import BatchLimit
from feedline.plan.plan import Draw, Order, Plan, Rank
from feedline.store.gather import gather_as_stored, gather_lengths
from feedline.store.reader import Store


class ArraysFeed(HostFeed):
    only_copies = True
    not_in_graph = "plain arrays"

    def __init__(self, store: Store, settings: PipelineSettings, split: str, rank: Rank) -> None:
        settings.refuse_other_kinds("arrays", store.folder)
        self.store = store
        rows = store.rows_of(split)
        self._places = {name: store.index.places(name) for name in store.manifest.arrays}
        shapes = {name: shapes_of(store, name) for name in self._places}
        for name, each in shapes.items():
            if len(odd := np.flatnonzero((each[:, 1:] != each[0, 1:]).any(axis=1))):
                first, other = (store.index.value("id", row) for row in (0, int(odd[0])))
                raise ConfigError(
                    f"{store.folder}: {name!r} is {each[0].tolist()} in {first!r} and {each[odd[0]].tolist()} in "
                    f"{other!r}, and only a first axis may vary. Crop or pad it in `preprocess.transforms`."
                )
        self._lengths = {name: each[:, 0].copy() for name, each in shapes.items() if (each != each[0]).any()}
        self.padded = {name: f"{name}_lengths" for name in self._lengths}
        # The array whose padding would cost the most decides the buckets.
        largest = max(self._lengths, key=lambda name: self._places[name].size.sum(), default=None)
        lengths = np.maximum(self._lengths[largest][rows], 1) if largest else np.ones_like(rows)
        order = Order(settings.seed, settings.shuffle, settings.shortest_first) if split == TRAIN else Order()
        self.plan = Plan(rows, lengths, BatchLimit(settings.batch.size), settings.batch.buckets, order, rank)

        self.specs = [{} for _ in self.plan.buckets]
        for name, dtype in store.manifest.arrays.items():
            widths = self.plan.widest(self._lengths[name]) if name in self.padded else None
            for number, (spec, bucket) in enumerate(zip(self.specs, self.plan.buckets, strict=True)):
                shape = shapes[name][0].tolist()
                spec[name] = ArraySpec(
                    (bucket.rows, *([widths[number], *shape[1:]] if widths else shape)), np.dtype(dtype)
                )
                if widths:
                    spec[self.padded[name]] = ArraySpec((bucket.rows,), np.dtype(np.int32))

    def assemble(self, draw: Draw, allocate: Allocate, enter: EnterStage) -> Batch:
        enter("read")
        batch = {self.padded[name]: gather_lengths(lengths, draw.rows) for name, lengths in self._lengths.items()}
        for name, places in self._places.items():
            spec = self.specs[draw.bucket][name]
            batch[name] = array = allocate(spec) if all(spec.shape) else np.empty(*spec)
            raw = array.reshape(len(array), array.size // len(array)).view(np.uint8)
            self.store.check_read(gather_as_stored(self.store.files, places, draw.rows, raw))
        return batch


def shapes_of(store: Store, name: str) -> NDArray[Any]:
    """[examples, axes]"""
    values = store.index.ragged(f"{name}_shape").values
    return values.reshape(len(store.index), len(values) // len(store.index))
