"""Makes batches of speech."""

import copy
import threading
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from feedline.batch import Allocate, ArraySpec, Batch, Collator, EnterStage
from feedline.compiled.floats import for_kernel
from feedline.errors import ConfigError
from feedline.plan.plan import BatchIndices
from feedline.plan.split import Split
from feedline.speech import kernels
from feedline.speech.audio.samples import to_float
from feedline.speech.augment.spec_augment import Masks, MaskSampler, apply_masks
from feedline.speech.augment.waveform import WaveformSteps
from feedline.speech.config import SpeechAugmentStep, SpeechPipelineSettings
from feedline.speech.device_stage import DeviceFeatures, mask_arrays
from feedline.speech.features.deltas import DeltasAndStacking
from feedline.speech.features.mel import MelTransform
from feedline.speech.features.normalization import normalize_each
from feedline.speech.planning import plan_speech
from feedline.speech.stored import StoredSpeech
from feedline.store.gather import gather_as_stored, gather_lengths

_INT32 = np.dtype(np.int32)
_NOTHING = np.empty(0, np.float32)


class SpeechCollator(Collator):
    def __init__(self, split: Split[SpeechPipelineSettings]) -> None:
        settings = split.settings
        self.store = split.store
        self.speech = StoredSpeech(split.store)
        self._waveform = settings.output == "audio"
        self._stores_audio = self.speech.stored_as != "logmel"
        if self._waveform and not self._stores_audio:
            raise ConfigError(
                f"{self.store.folder} stores log-mels, so `pipeline.output: audio` has no waveform to give. "
                "Preprocess with `store: pcm` or `store: flac`."
            )
        augment = cast(list[SpeechAugmentStep], settings.augment) if split.is_train else []
        self._waveform_steps = WaveformSteps(self.speech, augment, settings.seed)
        self._stacking = DeltasAndStacking(settings.deltas, settings.stack)
        self._per_utterance = settings.normalize == "utterance"
        self.plan, self._left_out = plan_speech(self.speech, split, self._waveform_steps, self._stacking)

        self.key = "audio" if self._waveform else "features"
        self.length_key = "audio_lengths" if self._waveform else "feature_lengths"
        self._lengths = self.store.index.numbers("samples" if self._waveform else "frames")
        self._stored = self.store.index.byte_ranges(self.speech.array)
        self.tokens = self.store.index.ragged("tokens") if self.speech.transcribed else None
        self.padded = {self.key: self.length_key} | ({"tokens": "token_lengths"} if self.tokens else {})
        self.specs = self._make_specs(np.dtype(settings.dtype))
        self._scratch = threading.local() if self._stacking.changes_shape or self._per_utterance else None

        features = self.speech.feature_settings
        mean, std = self.speech.statistics()
        normalize = settings.normalize == "corpus"
        self._mel = MelTransform(features)
        self._mean = mean if normalize else _NOTHING
        self._scale = np.reciprocal(std) if normalize else _NOTHING
        self.spec_augments = [step.spec_augment for step in augment if step.spec_augment]
        # A mask holds the corpus mean, which normalisation turns into zero.
        fill = mean if settings.normalize == "none" else np.zeros_like(mean)
        self._sample_masks = MaskSampler(self.spec_augments, self.plan.order.seed, fill)

        self._computes_mels = self._stores_audio and not self._waveform
        self.on_device = DeviceFeatures(
            self._stores_audio, features if self._computes_mels else None, self._mean, self._scale, fill
        )
        # No device stage can do these either.
        self.not_in_graph = [
            *settings.changed("deltas", "stack"),
            *(["normalize: utterance"] if self._per_utterance else []),
            *(step.name for step in augment if not step.spec_augment),
            *(features.changed("kaldi", "mfcc") if self._computes_mels else []),
        ]
        self._as_stored = settings.dtype == "float16" and not (self._stores_audio or normalize or self.not_in_graph)
        self.only_copies = self._as_stored and not self.spec_augments

    def collate(self, indices: BatchIndices, allocate: Allocate, enter: EnterStage) -> Batch:
        enter("read")
        rows = indices.items
        specs = self.specs[indices.bucket]
        lengths = gather_lengths(self._lengths, rows)
        batch: Batch = {self.key: allocate(specs[self.key]), self.length_key: lengths}
        if self.tokens:
            width = specs["tokens"].shape[1]
            batch["tokens"], batch["token_lengths"] = kernels.gather_tokens(self.tokens, rows, width)
        out = for_kernel(batch[self.key])
        if not self.device_stage:
            self._fill(indices, out, lengths, enter)
            return batch
        self._fill_as_stored(rows, out.reshape(len(out), -1), enter)
        if "real_frames" in self.device_stage.inputs:
            enter("augment" if self.spec_augments else "read")
            masks = self._sample_masks(indices, lengths) if self.spec_augments else None
            batch |= mask_arrays(lengths * (rows >= 0), self.plan.buckets[indices.bucket].edge, masks)
        return batch

    def for_device(self, *, spectrograms: bool) -> Collator:
        if self._as_stored or self.not_in_graph or (self._computes_mels and not spectrograms):
            return self
        compact = copy.copy(self)
        dtype = self.specs[0][self.key].dtype
        compact.device_stage = self.on_device.stage(self.key, dtype, masked=bool(self.spec_augments))
        if self._stores_audio:
            widths = zip(self.plan.buckets, self.plan.widest(self.store.index.numbers("samples")), strict=True)
            stored = [ArraySpec((bucket.rows, width), np.dtype(np.int16)) for bucket, width in widths]
        else:
            stored = [specs[self.key]._replace(dtype=np.dtype(np.float16)) for specs in self.specs]
        compact.specs = [specs | {self.key: spec} for specs, spec in zip(self.specs, stored, strict=True)]
        return compact

    def compile(self, allocate: Allocate) -> None:
        super().compile(allocate)
        if self._computes_mels:
            self._mel(np.zeros(1, np.float32))

    def describe(self) -> dict[str, Any]:
        return self.plan.describe() | {"left_out": self.plan.facts.get("left_out", {}) | self._left_out}

    def _make_specs(self, dtype: np.dtype[Any]) -> list[dict[str, ArraySpec]]:
        shapes: list[tuple[int, ...]]
        if self._waveform:
            shapes = [(length,) for length in self.plan.widest(self._waveform_steps.longest(self._lengths))]
        else:
            width = self.speech.feature_settings.width * self._stacking.widening
            shapes = [(self._stacking.length(bucket.edge), width) for bucket in self.plan.buckets]
        specs = [
            {self.key: ArraySpec((bucket.rows, *shape), dtype), self.length_key: ArraySpec((bucket.rows,), _INT32)}
            for bucket, shape in zip(self.plan.buckets, shapes, strict=True)
        ]
        if self.tokens:
            widths = self.plan.widest(np.diff(self.tokens.bounds))
            for spec, bucket, width in zip(specs, self.plan.buckets, widths, strict=True):
                spec["tokens"] = ArraySpec((bucket.rows, width), _INT32)
                spec["token_lengths"] = ArraySpec((bucket.rows,), _INT32)
        return specs

    def _fill(self, indices: BatchIndices, out: NDArray[Any], lengths: NDArray[np.int32], enter: EnterStage) -> None:
        values = self._scratch_for(indices.bucket) if self._scratch else out
        gathered = self.speech.stored_as == ("pcm" if self._waveform else "logmel") and not self._waveform_steps
        # Masks go in with the gather, unless a later step would change what they hold.
        masks_last = bool(self.spec_augments) and (self._per_utterance or not gathered)
        if gathered:
            masks = self._sample_masks.none if masks_last else self._sample_masks(indices, lengths)
            self._gather(indices.items, masks, values.reshape(len(values), -1))
        else:
            self._compute(indices, values.reshape(len(values), -1), lengths, enter)
        if self._per_utterance:
            enter("context")
            normalize_each(values, lengths)
        if masks_last:
            enter("augment")
            apply_masks(values, lengths, self._sample_masks(indices, lengths))
        if self._scratch:
            enter("context")
            self._stacking.apply(values, lengths, out)
            lengths[:] = self._stacking.length(lengths)

    def _scratch_for(self, number: int) -> NDArray[np.float32]:
        """The features as they are before deltas and stacking, in a buffer that this thread keeps."""
        bucket = self.plan.buckets[number]
        width = len(self.on_device.mask_fill)
        kept = vars(self._scratch)
        if len(kept.get("buffer", ())) < bucket.rows * bucket.edge:
            kept["buffer"] = np.empty((bucket.rows * bucket.edge, width), np.float32)
        return np.reshape(kept["buffer"][: bucket.rows * bucket.edge], (bucket.rows, bucket.edge, width))

    def _gather(self, rows: NDArray[np.int64], masks: Masks, out: NDArray[Any]) -> None:
        """The shards already hold what the batch needs: one compiled call."""
        files = self.store.files
        if self.only_copies:
            failed = gather_as_stored(files, self._stored, rows, out)
        else:
            like = np.empty(0, np.int16 if self._waveform else np.uint16)
            failed = kernels.gather_converted(files, self._stored, rows, like, self._mean, self._scale, masks, out)
        self.store.check_read(failed)

    def _compute(self, indices: BatchIndices, out: NDArray[Any], lengths: NDArray[np.int32], enter: EnterStage) -> None:
        for slot, row in enumerate(indices.items.tolist()):
            values = _NOTHING
            if row >= 0:
                values = to_float(self._read_pcm(row, enter))
                if self._waveform_steps:
                    enter("perturb")
                    values = self._waveform_steps(values, row, indices.epoch)
                if not self._waveform:
                    enter("features")
                    values = self._mel(values)
                lengths[slot] = len(values)
            kernels.write_row(values.reshape(-1), self._mean, self._scale, out[slot])

    def _fill_as_stored(self, rows: NDArray[np.int64], out: NDArray[Any], enter: EnterStage) -> None:
        if self.speech.stored_as != "flac":
            self.store.check_read(gather_as_stored(self.store.files, self._stored, rows, out))
            return
        out.fill(0)
        for slot, row in enumerate(rows[rows >= 0].tolist()):
            pcm = self._read_pcm(row, enter)
            out[slot, : len(pcm)] = pcm

    def _read_pcm(self, row: int, enter: EnterStage) -> NDArray[np.int16]:
        enter("read")
        stored = self.store.read(self.speech.array, row)
        enter("decode")
        return self.speech.pcm(stored, row)
