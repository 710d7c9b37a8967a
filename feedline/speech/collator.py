"""Makes batches of speech."""

import copy
import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.batch import Allocate, ArraySpec, Batch, Collator, EnterStage
from feedline.compiled.floats import for_kernel
from feedline.errors import ConfigError
from feedline.plan.plan import BatchIndices
from feedline.plan.split import Split
from feedline.speech import kernels
from feedline.speech.audio.samples import Samples, to_float
from feedline.speech.augment.feature_noise import Excerpts
from feedline.speech.augment.presets import plain_steps
from feedline.speech.augment.waveform import Draws, WaveformSteps
from feedline.speech.config import NEWER_FEATURE_KEYS, FeatureSettings, SpeechPipelineSettings
from feedline.speech.crop import Clips, Crop
from feedline.speech.device_stage import DeviceFeatures, mask_arrays
from feedline.speech.feature_steps import FeatureSteps, RowSteps, write_features
from feedline.speech.features.deltas import DeltasAndStacking
from feedline.speech.features.mel import MelTransform, frame_count
from feedline.speech.features.normalization import normalize_waveform
from feedline.speech.features.whisper import WhisperLayout
from feedline.speech.planning import ModelLimits, plan_speech
from feedline.speech.stored import TARGET_PREFIX, StoredSpeech
from feedline.store.gather import gather_as_stored, gather_lengths
from feedline.store.index import ByteRanges

LENGTH_KEYS = {"audio": "audio_lengths", "features": "feature_lengths"}

_INT32 = np.dtype(np.int32)
_FLOAT32 = np.dtype(np.float32)
_NOTHING = np.empty(0, np.float32)
_OUTPUTS = {"features": ["features"], "audio": ["audio"], "both": ["audio", "features"]}


class Rows(NamedTuple):
    """What is known of a batch's rows before they are read."""

    clips: Clips
    draws: Draws
    samples: NDArray[np.int32]
    frames: NDArray[np.int32]
    """Both are as the batch will have them, before any stacking, and 1 for a filler row."""


class SpeechCollator(Collator):
    def __init__(
        self,
        split: Split[SpeechPipelineSettings],
        model: ModelLimits | None = None,
        whisper: FeatureSettings | None = None,
    ) -> None:
        """`whisper` takes the place of the dataset's own features, and they are then laid out for that model."""
        settings = split.settings
        self.store = split.store
        speech = StoredSpeech(split.store)
        self.speech = speech
        self._outputs = _OUTPUTS[settings.output]
        self._stores_audio = speech.stored_as != "logmel"
        self._prefixes = speech.prefixes
        self._check(settings)
        features = whisper or speech.feature_settings
        self._features = features
        self._mel = MelTransform(features)
        self._augment = plain_steps(settings.augment, speech) if split.is_train else []
        self._crop = Crop(split, features.sample_rate)
        self._waveform_steps = WaveformSteps(speech, self._augment, settings.seed)
        steps = FeatureSteps(
            speech, self._augment, settings.normalize, settings.seed, whisper.width if whisper else None
        )
        self._steps = steps
        self._layout = WhisperLayout(whisper) if whisper else DeltasAndStacking(settings.deltas, settings.stack)
        self._scratch = threading.local() if self._layout.changes_shape else None
        self.plan, self._left_out = plan_speech(speech, split, features, self._waveform_steps, self._crop, model)

        self.key = self._outputs[-1]
        self.length_key = LENGTH_KEYS[self.key]
        self._samples = self.store.index.numbers("samples")
        self._frames = self.store.index.numbers("frames")
        self._stored = [self.store.ranges(prefix + speech.array) for prefix in self._prefixes]
        # The text of a whole example is not that of a clip.
        self.tokens = self.store.index.ragged("tokens") if speech.transcribed and not self._crop else None
        self._pad_id = speech.pad_id() if self.tokens else 0
        self.padded = {prefix + key: LENGTH_KEYS[key] for key in self._outputs for prefix in self._prefixes}
        self.padded |= {"tokens": "token_lengths"} if self.tokens else {}
        self.pad_values = {"tokens": self._pad_id}
        self.specs = self._make_specs(np.dtype(settings.dtype))

        self.spec_augments = steps.spec_augments
        self._computes_mels = self._stores_audio and self.key == "features"
        self.on_device = DeviceFeatures(
            self._stores_audio, features if self._computes_mels else None, steps.mean, steps.scale, steps.fill
        )
        self._host_only = self._settings_for_the_host(settings)
        drawn_here = [key for step in self.spec_augments for key in step.changed("time_total", "probability")]
        self.not_in_graph = [*self._host_only, *drawn_here, *(["ids: keep"] if self._pad_id else [])]
        self._gathers = not self._host_only and speech.stored_as == ("pcm" if self.key == "audio" else "logmel")
        self._as_stored = settings.dtype == "float16" and self._gathers and settings.normalize == "none"
        self.only_copies = self._as_stored and not self.spec_augments

    def _check(self, settings: SpeechPipelineSettings) -> None:
        if "audio" in self._outputs and not self._stores_audio:
            raise ConfigError(
                f"{self.store.folder} stores log-mels, so `pipeline.output: {settings.output}` has no waveform to "
                "give. Preprocess with `store: pcm` or `store: flac`."
            )
        if self.speech.has_target and (keys := settings.changed("deltas", "stack", "processor")):
            raise ConfigError(
                f"{self.store.folder} has targets, which cannot be served with `pipeline.{keys[0]}`. Remove either."
            )

    def _settings_for_the_host(self, settings: SpeechPipelineSettings) -> list[str]:
        """Those in use that neither a graph nor a device stage can carry out."""
        return [
            *settings.changed("deltas", "stack", "processor", "crop"),
            *(["output: both"] if len(self._outputs) > 1 else []),
            *(["source.target"] if self.speech.has_target else []),
            *(["normalize: utterance"] if self._steps.per_utterance else []),
            *(step.name for step in self._augment if not step.spec_augment),
            *(f"spec_augment.{key}" for step in self.spec_augments for key in step.changed("fill")),
            *(self._features.changed("kaldi", "mfcc", *NEWER_FEATURE_KEYS) if self._computes_mels else []),
        ]

    def collate(self, indices: BatchIndices, allocate: Allocate, enter: EnterStage) -> Batch:
        batch = self._arrays(indices, allocate, enter)
        return {key: batch[key] for key in self.specs[0]} | batch  # Loops unpack a batch's values in this order.

    def _arrays(self, indices: BatchIndices, allocate: Allocate, enter: EnterStage) -> Batch:
        enter("read")
        items = indices.items
        specs = self.specs[indices.bucket]
        batch: Batch = {
            prefix + key: allocate(specs[prefix + key]) for key in self._outputs for prefix in self._prefixes
        }
        if self.tokens:
            width = specs["tokens"].shape[1]
            batch["tokens"], batch["token_lengths"] = kernels.gather_tokens(self.tokens, items, width, self._pad_id)
        if not (self.device_stage or self._gathers):
            self._fill(indices, batch, enter)
            return batch
        lengths = gather_lengths(self._samples if self.key == "audio" else self._frames, items)
        batch[self.length_key] = lengths
        out = for_kernel(batch[self.key]).reshape(len(items), -1)
        if not self.device_stage:
            self._gather(indices, lengths, out)
            return batch
        self._fill_as_stored(items, out, enter)
        if "real_frames" in self.device_stage.inputs:
            enter("augment" if self.spec_augments else "read")
            masks = self._steps.sample_masks(indices, lengths) if self.spec_augments else None
            batch |= mask_arrays(lengths * (items >= 0), self.plan.buckets[indices.bucket].edge, masks)
        return batch

    def for_device(self, *, spectrograms: bool) -> Collator:
        if self._as_stored or self._host_only or (self._computes_mels and not spectrograms):
            return self
        compact = copy.copy(self)
        dtype = self.specs[0][self.key].dtype
        compact.device_stage = self.on_device.stage(self.key, dtype, masked=bool(self.spec_augments))
        if self._stores_audio:
            widths = zip(self.plan.buckets, self.plan.widest(self._samples), strict=True)
            stored = [ArraySpec((bucket.rows, width), np.dtype(np.int16)) for bucket, width in widths]
        else:
            stored = [specs[self.key]._replace(dtype=np.dtype(np.float16)) for specs in self.specs]
        compact.specs = [specs | {self.key: spec} for specs, spec in zip(self.specs, stored, strict=True)]
        return compact

    def byte_ranges(self, indices: BatchIndices) -> ByteRanges:
        """Those of the clips. For FLAC, as if all samples took the same room."""
        if not self._crop:
            return super().byte_ranges(indices)
        real = indices.items >= 0
        rows = indices.items[real]
        starts, counts, _ = (each[real] for each in self.rows_of(indices).clips)
        available = (self._samples if self._stores_audio else self._frames)[rows]
        shard, offset, size = self.store.index.byte_ranges_of(self.store.manifest.arrays, rows)
        first, part = (np.tile(each / available, len(self._prefixes)) for each in (starts, counts))
        return ByteRanges(shard, offset + (size * first).astype(np.int64), np.ceil(size * part).astype(np.int64))

    def compile(self, allocate: Allocate) -> None:
        super().compile(allocate)
        if self._computes_mels:
            self._mel(np.zeros(1, np.float32))
        if "audio" in self._outputs and self._steps.per_utterance:
            normalize_waveform(np.zeros(1, np.float32), np.zeros(1, np.float32))

    def describe(self) -> dict[str, Any]:
        facts = self.plan.describe() | {"left_out": self.plan.facts.get("left_out", {}) | self._left_out}
        steps = [step.model_dump(mode="json", exclude_none=True) for step in self._augment]
        return facts | ({"augment": steps} if steps else {})

    def rows_of(self, indices: BatchIndices) -> Rows:
        items = indices.items
        crop = self._crop
        steps = self._waveform_steps
        draws = steps.draw(indices)
        wanted = np.full_like(items, crop.samples or 1)
        if self._stores_audio:
            clips = crop.clips(indices, self._samples[items], steps.lengths_before(wanted, draws))
            samples = crop.limit(steps.lengths_after(clips.lengths, draws))
            frames = np.maximum(frame_count(samples, self._features), 1)
        else:
            clips = crop.clips(indices, self._frames[items], np.maximum(frame_count(wanted, self._features), 1))
            samples = crop.limit(self._samples[items])
            frames = clips.lengths
        return Rows(clips, draws, *(np.where(items < 0, 1, each).astype(np.int32) for each in (samples, frames)))

    def _make_specs(self, dtype: np.dtype[Any]) -> list[dict[str, ArraySpec]]:
        buckets = self.plan.buckets
        shapes: dict[str, list[tuple[int, ...]]] = {}
        if "features" in self._outputs:
            shapes["features"] = [self._layout.shape(bucket.edge, self._features.width) for bucket in buckets]
        if "audio" in self._outputs:
            widths = self.plan.widest(self._waveform_steps.longest(self._samples))
            shapes["audio"] = [(self._crop.samples or width,) for width in widths]
        if self.tokens:
            shapes["tokens"] = [(width,) for width in self.plan.widest(np.diff(self.tokens.bounds))]
        dtypes = {"features": dtype, "audio": _FLOAT32, "tokens": _INT32}
        specs: list[dict[str, ArraySpec]] = [{} for _ in buckets]
        for key, lengths in self.padded.items():
            like = key.removeprefix(TARGET_PREFIX)
            for own, bucket, shape in zip(specs, buckets, shapes[like], strict=True):
                own[key] = ArraySpec((bucket.rows, *shape), dtypes[like])
                own[lengths] = ArraySpec((bucket.rows,), _INT32)
        return specs

    def _gather(self, indices: BatchIndices, lengths: NDArray[np.int32], out: NDArray[Any]) -> None:
        """The shards already hold what the batch needs: one compiled call."""
        steps = self._steps
        source = (self.store.files, self._stored[0], indices.items)
        if self.only_copies:
            self.store.read_with(gather_as_stored, *source, out)
        else:
            like = np.empty(0, np.int16 if self.key == "audio" else np.uint16)
            masks = steps.sample_masks(indices, lengths)
            self.store.read_with(kernels.gather_converted, *source, like, steps.mean, steps.scale, masks, out)

    def _fill(self, indices: BatchIndices, batch: Batch, enter: EnterStage) -> None:
        """Example by example."""
        rows = self.rows_of(indices)
        outputs: list[tuple[RowSteps, NDArray[Any]]] = []
        if self.key == "features":
            enter("augment" if self._augment else "read")
            steps = self._steps.draw(indices, rows.frames, pads=not self._scratch)
            outputs = [(steps, self._scratch_for(indices.bucket) if self._scratch else for_kernel(batch["features"]))]
            if self.speech.has_target:
                outputs.append((self._steps.for_target(steps), for_kernel(batch[TARGET_PREFIX + "features"])))
            batch["feature_lengths"] = self._layout.length(rows.frames)
        if "audio" in self._outputs:
            batch["audio_lengths"] = rows.samples
        if self._stores_audio:
            self._fill_from_audio(indices.items, rows, batch, outputs, enter)
        else:
            enter("read")
            self._fill_from_features(indices, rows, outputs)
        if self._scratch:
            enter("context")
            self._layout.apply(outputs[0][1], rows.frames, for_kernel(batch["features"]))

    def _fill_from_features(
        self, indices: BatchIndices, rows: Rows, outputs: list[tuple[RowSteps, NDArray[Any]]]
    ) -> None:
        items = indices.items
        for prefix, stored, (steps, out) in zip(self._prefixes, self._stored, outputs, strict=True):
            excerpts = Excerpts(self.store.files, stored.of_rows(items, items >= 0), rows.clips.starts)
            self._steps.gather(self.speech, excerpts, rows.frames, steps, out, None if prefix else indices)

    def _fill_from_audio(
        self,
        items: NDArray[np.int64],
        rows: Rows,
        batch: Batch,
        outputs: list[tuple[RowSteps, NDArray[Any]]],
        enter: EnterStage,
    ) -> None:
        for slot, row in enumerate(items.tolist()):
            signals = self._signals(row, slot, rows, enter) if row >= 0 else [_NOTHING] * len(self._prefixes)
            for prefix, signal in zip(self._prefixes, signals, strict=True) if "audio" in self._outputs else ():
                target = batch[prefix + "audio"][slot]
                target[len(signal) :] = 0
                if self._steps.per_utterance and not prefix and row >= 0:
                    normalize_waveform(signal, target)
                else:
                    target[: len(signal)] = signal
            enter("features" if outputs else "read")
            for signal, (steps, out) in zip(signals, outputs, strict=False):
                if row < 0:
                    out[slot, 0] = 0
                write_features(self._mel(signal) if row >= 0 else _NOTHING.reshape(0, out.shape[2]), steps, slot, out)

    def _signals(self, row: int, slot: int, rows: Rows, enter: EnterStage) -> list[Samples]:
        """The audio, and its target if it has one."""
        start, stored, length = (int(each[slot]) for each in rows.clips)
        part = range(start, start + stored) if self._crop else None
        signals = [to_float(self.speech.read_pcm(row, enter, prefix, part)) for prefix in self._prefixes]
        if stored < length:
            signals = [np.resize(signal, length) for signal in signals]
        if self._waveform_steps:
            enter("perturb")
            signals = self._waveform_steps(signals, rows.draws, slot)
        return [signal[: rows.samples[slot]] for signal in signals]

    def _scratch_for(self, number: int) -> NDArray[np.float32]:
        """The features as they are before their last step, in a buffer that this thread keeps."""
        bucket = self.plan.buckets[number]
        width = self._features.width
        kept = vars(self._scratch)
        if len(kept.get("buffer", ())) < bucket.rows * bucket.edge:
            kept["buffer"] = np.empty((bucket.rows * bucket.edge, width), np.float32)
        return np.reshape(kept["buffer"][: bucket.rows * bucket.edge], (bucket.rows, bucket.edge, width))

    def _fill_as_stored(self, rows: NDArray[np.int64], out: NDArray[Any], enter: EnterStage) -> None:
        if self.speech.stored_as != "flac":
            self.store.read_with(gather_as_stored, self.store.files, self._stored[0], rows, out)
            return
        out.fill(0)
        for slot, row in enumerate(rows[rows >= 0].tolist()):
            pcm = self.speech.read_pcm(row, enter)
            out[slot, : len(pcm)] = pcm
