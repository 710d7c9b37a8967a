"""Puts a mask beside each array of lengths. It follows the user's transforms, which may shorten a row."""

import numpy as np

from feedline.batch import Allocate, ArraySpec, Batch, Collator, EnterStage
from feedline.errors import ConfigError
from feedline.plan.plan import BatchIndices
from feedline.runtime.wrapper import CollatorWrapper


def with_masks(collator: Collator) -> Collator:
    arrays = {lengths: key for key, lengths in reversed(list(collator.padded.items()))}
    if not arrays and "feature_mask" not in collator.specs[0]:  # Whisper's batches bring their own.
        raise ConfigError(f"{collator.store.folder}: no array of a batch is padded, so remove `pipeline.masks`.")
    if taken := [name for name in map(_mask_name, arrays) if name in collator.specs[0]]:
        raise ConfigError(f"{collator.store.folder}: batches have a {taken[0]!r} already, so remove `pipeline.masks`.")
    widths = [{lengths: specs[key].shape[1] for lengths, key in arrays.items()} for specs in collator.specs]
    return MasksCollator(collator, widths)


class MasksCollator(CollatorWrapper):
    not_in_graph = ("pipeline.masks",)

    def __init__(self, inner: Collator, widths: list[dict[str, int]]) -> None:
        """`widths` has, for each bucket and each key of lengths, how wide the finished array is."""
        super().__init__(inner)
        self._widths = widths
        self.specs = [
            specs | {_mask_name(key): ArraySpec((bucket.rows, width), np.dtype(bool)) for key, width in own.items()}
            for specs, own, bucket in zip(inner.specs, widths, self.plan.buckets, strict=True)
        ]
        self.padded = inner.padded
        self.trimmed = {**inner.trimmed, **{_mask_name(lengths): lengths for lengths in inner.trimmed.values()}}
        self.device_stage = inner.device_stage

    def collate(self, indices: BatchIndices, allocate: Allocate, enter: EnterStage) -> Batch:
        batch = self.inner.collate(indices, allocate, enter)
        for key, width in self._widths[indices.bucket].items():
            batch[_mask_name(key)] = np.arange(width, dtype=np.int32) < batch[key][:, None]
        return batch

    def for_device(self, *, spectrograms: bool) -> Collator:
        return MasksCollator(self.inner.for_device(spectrograms=spectrograms), self._widths)


def _mask_name(lengths: str) -> str:
    return lengths.removesuffix("lengths") + "mask"
