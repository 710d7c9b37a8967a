"""Assembles speech batches."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.batch import Allocate, ArraySpec, Batch, Deferred, EnterStage, GraphSource, HostFeed, Work
from feedline.compiled.floats import for_kernel
from feedline.config.schema import PipelineSettings
from feedline.config.splits import TRAIN
from feedline.errors import ConfigError
from feedline.plan.plan import Draw, Rank
from feedline.speech import kernels
from feedline.speech.augment.spec_augment import MaskDrawer, Masks, apply_masks
from feedline.speech.augment.waveform import WaveformSteps
from feedline.speech.device_stage import defer_speech
from feedline.speech.features.deltas import DeltasAndStacking, normalize_each
from feedline.speech.features.mel import MelTransform
from feedline.speech.planning import plan_speech
from feedline.speech.stored import StoredSpeech
from feedline.store.gather import gather_as_stored, gather_lengths

_INT32 = np.dtype(np.int32)
_NOTHING = np.empty(0, np.float32)


class SpeechFeed(HostFeed):
    def __init__(self, speech: StoredSpeech, settings: PipelineSettings, split: str, rank: Rank) -> None:
        self.speech = speech
        self.store = speech.store
        settings.refuse_other_kinds("speech", self.store.folder)
        self.waveform = settings.output == "audio"
        if self.waveform and speech.stored_as == "logmel":
            raise ConfigError(
                f"{self.store.folder} stores log-mels, so `pipeline.output: audio` has no waveform to give. "
                "Preprocess with `store: pcm` or `store: flac`."
            )
        features = speech.feature_settings
        index = self.store.index
        augment = settings.augment if split == TRAIN else []
        self._sound_steps = WaveformSteps(speech, augment, settings.seed)
        self._context = DeltasAndStacking(settings.deltas, settings.stack)
        self._per_utterance = settings.normalize == "utterance"
        self.plan, self._left_out = plan_speech(speech, settings, split, rank, self._sound_steps, self._context)

        self.key, self.length_key = ("audio", "audio_lengths") if self.waveform else ("features", "feature_lengths")
        self._lengths = index.numbers("samples" if self.waveform else "frames")
        self.tokens = index.ragged("tokens") if speech.transcribed else None
        self.padded = {self.key: self.length_key} | ({"tokens": "token_lengths"} if self.tokens else {})
        self.specs = self._make_specs(np.dtype(settings.dtype))
        self._scratch = threading.local() if self._context.changes_shape or self._per_utterance else None

        self.places = index.places(speech.array)
        self._transform = MelTransform(features)
        self.augments = [step.spec_augment for step in augment if step.spec_augment]
        mean, std = speech.statistics()
        normalize = settings.normalize == "corpus"
        self.mean = mean if normalize else _NOTHING
        self.scale = np.reciprocal(std) if normalize else _NOTHING
        computed = speech.stored_as != "logmel" and not self.waveform
        self.host_only = [
            *settings.changed("deltas", "stack"),
            *["normalize: utterance"] * self._per_utterance,
            *(step.name for step in augment if not step.spec_augment),
            *(features.changed("kaldi", "mfcc") if computed else ()),
        ]
        """The settings in use that neither a device nor a graph can carry out."""
        untouched = settings.dtype == "float16" and not normalize and not self.host_only
        self.as_stored = speech.stored_as == "logmel" and untouched
        self.only_copies = self.as_stored and not self.augments
        # A mask holds the corpus mean, which normalisation turns into zero.
        fill = mean if settings.normalize == "none" else np.zeros_like(mean)
        self.mask_fill = fill.astype(np.float32)
        self.draw_masks = MaskDrawer(self.augments, self.plan.order.seed, self.mask_fill)

    def _make_specs(self, dtype: np.dtype[Any]) -> list[dict[str, ArraySpec]]:
        shapes: list[tuple[int, ...]]
        if self.waveform:
            shapes = [(length,) for length in self.plan.widest(self._sound_steps.longest(self._lengths))]
        else:
            width = self.speech.feature_settings.width * self._context.widening
            shapes = [(self._context.length(bucket.edge), width) for bucket in self.plan.buckets]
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

    def describe(self) -> dict[str, Any]:
        return self.plan.describe() | {"left_out": self._left_out}

    def compile(self) -> None:
        if self.speech.stored_as != "logmel" and not self.waveform:
            self._transform(np.zeros(1, np.float32))

    def assemble(self, draw: Draw, allocate: Allocate, enter: EnterStage) -> Batch:
        enter("read")
        sound = allocate(self.specs[draw.bucket][self.key])
        batch = {self.key: sound, **self.small_arrays(draw)}
        lengths = batch[self.length_key]
        raw = self._scratch_for(draw) if self._scratch else for_kernel(sound)
        gathered = self.speech.stored_as == ("pcm" if self.waveform else "logmel") and not self._sound_steps
        # Masks go in with the gather, unless a later step would change what they hold.
        masks_last = bool(self.augments) and (self._per_utterance or not gathered)
        if gathered:
            masks = self.draw_masks.none if masks_last else self.draw_masks(draw, lengths)
            self._gather(draw.rows, masks, raw.reshape(len(raw), -1))
        else:
            self._compute(draw, raw.reshape(len(raw), -1), lengths, enter)
        if self._per_utterance:
            enter("context")
            normalize_each(raw, lengths)
        if masks_last:
            enter("augment")
            apply_masks(raw, lengths, self.draw_masks(draw, lengths))
        if self._scratch:
            enter("context")
            self._context.apply(raw, lengths, for_kernel(sound))
            lengths[:] = self._context.length(lengths)
        return batch

    def _scratch_for(self, draw: Draw) -> NDArray[np.float32]:
        """The features as they are before deltas and stacking, in a buffer that this thread keeps."""
        bucket = self.plan.buckets[draw.bucket]
        width = len(self.mask_fill)
        kept = vars(self._scratch)
        if len(kept.get("buffer", ())) < bucket.rows * bucket.edge:
            kept["buffer"] = np.empty((bucket.rows * bucket.edge, width), np.float32)
        return np.reshape(kept["buffer"][: bucket.rows * bucket.edge], (bucket.rows, bucket.edge, width))

    def defer(self, work: Work) -> Deferred | None:
        return defer_speech(self, work)

    def graph_source(self) -> GraphSource:
        from feedline.speech.graph import SpeechGraph

        return SpeechGraph(self)

    def small_arrays(self, draw: Draw) -> Batch:
        batch: Batch = {self.length_key: gather_lengths(self._lengths, draw.rows)}
        if self.tokens:
            width = self.specs[draw.bucket]["tokens"].shape[1]
            batch["tokens"], batch["token_lengths"] = kernels.gather_tokens(self.tokens, draw.rows, width)
        return batch

    def _gather(self, rows: NDArray[np.int64], masks: Masks, out: NDArray[Any]) -> None:
        """The shards already hold what the batch needs: one compiled call."""
        files = self.store.files
        if self.only_copies:
            failed = gather_as_stored(files, self.places, rows, out)
        else:
            like = np.empty(0, np.int16 if self.waveform else np.uint16)
            failed = kernels.gather_converted(files, self.places, rows, like, self.mean, self.scale, masks, out)
        self.store.check_read(failed)

    def _compute(self, draw: Draw, out: NDArray[Any], lengths: NDArray[np.int32], enter: EnterStage) -> None:
        for slot, row in enumerate(draw.rows.tolist()):
            values = _NOTHING
            if row >= 0:
                enter("read")
                stored = self.store.read(self.speech.array, row)
                enter("decode")
                values = self.speech.decode(stored, row)
                if self._sound_steps:
                    enter("perturb")
                    values = self._sound_steps(values, row, draw.epoch)
                if not self.waveform:
                    enter("features")
                    values = self._transform(values)
                lengths[slot] = len(values)
            kernels.place(values.reshape(-1), self.mean, self.scale, out[slot])
