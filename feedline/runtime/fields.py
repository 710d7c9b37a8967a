"""Puts `pipeline.fields` in the batches of any kind of data."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.batch import Allocate, ArraySpec, Batch, Collator, EnterStage, common_specs
from feedline.errors import ConfigError
from feedline.plan.plan import BatchIndices
from feedline.plan.split import Split
from feedline.runtime.wrapper import CollatorWrapper


def with_fields(collator: Collator, split: Split[Any]) -> Collator:
    columns = {}
    for name in split.settings.fields:
        field = split.field(name, "fields", split.rows)
        spec = collator.specs[0].get(name)
        if spec and len(spec.shape) == 1 and name in split.store.manifest.arrays:
            continue  # A plain array that is one number is a field too, and is in the batch already.
        if spec or name in common_specs(0):
            raise ConfigError(
                f"{split.store.folder}: `pipeline.fields` names {name!r}, and batches have a {name!r} of their own. "
                "Remove it, or rename the field in the source."
            )
        columns[name] = field.values
    return FieldsCollator(collator, columns) if columns else collator


class FieldsCollator(CollatorWrapper):
    def __init__(self, inner: Collator, columns: dict[str, NDArray[Any]]) -> None:
        """`columns` has each field's value for every row of the dataset."""
        super().__init__(inner)
        # Few accelerators compute in float64.
        self.columns = {
            name: each.astype(np.float32) if each.dtype == np.float64 else each for name, each in columns.items()
        }
        self.specs = [
            specs | {name: ArraySpec((bucket.rows, *each.shape[1:]), each.dtype) for name, each in self.columns.items()}
            for specs, bucket in zip(inner.specs, self.plan.buckets, strict=True)
        ]
        self.padded = inner.padded
        self.only_copies = inner.only_copies
        self.not_in_graph = inner.not_in_graph
        self.device_stage = inner.device_stage

    def collate(self, indices: BatchIndices, allocate: Allocate, enter: EnterStage) -> Batch:
        batch = self.inner.collate(indices, allocate, enter)
        rows = self.dataset_rows(indices.items)
        for name, column in self.columns.items():
            batch[name] = column[rows]
            batch[name][rows < 0] = 0  # Any loss accepts class 0, and the row's weight then removes it.
        return batch

    def for_device(self, *, spectrograms: bool) -> Collator:
        compact = self.inner.for_device(spectrograms=spectrograms)
        if compact.device_stage and self.columns.keys() & set(compact.device_stage.inputs):
            return self  # A field has the name of one of the stage's own arrays, such as `gain`.
        return FieldsCollator(compact, self.columns)
