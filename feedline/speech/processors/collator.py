"""Speech batches with the arguments of a pretrained model's `forward`."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.batch import Allocate, ArraySpec, Batch, Collator, EnterStage
from feedline.compiled import Integers
from feedline.errors import ConfigError, warn
from feedline.plan.plan import BatchIndices
from feedline.plan.split import Split
from feedline.speech.augment.settings import FEATURE_STEPS
from feedline.speech.collator import SpeechCollator
from feedline.speech.config import FeatureSettings, ProcessorSettings, SpeechPipelineSettings
from feedline.speech.features.whisper import padded_samples
from feedline.speech.kernels import gather_tokens
from feedline.speech.processors.labels import labels_of
from feedline.speech.processors.loading import load_processor
from feedline.speech.processors.processor import Processor
from feedline.speech.stored import StoredSpeech
from feedline.store.index import ByteRanges

IGNORED_LABEL = -100


def speech_collator(split: Split[SpeechPipelineSettings]) -> Collator:
    processor = split.settings.processor
    return ProcessorCollator(split, processor) if processor else SpeechCollator(split)


class ProcessorCollator(Collator):
    """It is also the `ModelLimits` of its plan."""

    not_in_graph = ("processor",)

    def __init__(self, split: Split[SpeechPipelineSettings], settings: ProcessorSettings) -> None:
        self.store = split.store
        speech = StoredSpeech(split.store)
        processor = load_processor(settings, speech.feature_settings)
        self._processor = processor
        _check_dataset(speech, processor)
        self._labels = labels_of(speech, split, processor) if speech.transcribed and not split.settings.crop else None
        self.label_lengths = np.diff(self._labels.ids.bounds) if self._labels else np.zeros(len(self.store.index), int)
        self.frames = processor.frames
        inner_settings = _settings_for(split.settings, processor, has_labels=bool(self._labels))
        inner = SpeechCollator(replace(split, settings=inner_settings), self, processor.whisper)
        self._inner = inner
        self.plan = inner.plan

        name = processor.input_name
        self.specs = [{name if key == inner.key else key: spec for key, spec in own.items()} for own in inner.specs]
        self.padded = {key: lengths for key, lengths in inner.padded.items() if key != inner.key}
        # As the model's own collator pads. One that takes no mask even hears how much padding there is.
        trimmed = {} if processor.whisper else {name: inner.length_key}
        self.pad_values = {**inner.pad_values, "labels": IGNORED_LABEL}
        # The general masks take time for the second axis, which in Whisper's features it is not.
        self._masks_frames = bool(processor.whisper and split.settings.masks)
        for specs, bucket, labels in zip(
            self.specs, self.plan.buckets, self.plan.widest(self.label_lengths), strict=True
        ):
            if processor.has_attention_mask:
                specs["attention_mask"] = ArraySpec((bucket.rows, specs[name].shape[-1]), np.dtype(np.int32))
            if self._masks_frames:
                specs["feature_mask"] = ArraySpec((bucket.rows, specs[name].shape[-1]), np.dtype(bool))
            if self._labels:
                specs["labels"] = ArraySpec((bucket.rows, labels), np.dtype(np.int64))
                specs["label_lengths"] = ArraySpec((bucket.rows,), np.dtype(np.int32))
        if trimmed and processor.has_attention_mask:
            trimmed["attention_mask"] = inner.length_key
        if self._labels:
            trimmed["labels"] = "label_lengths"
        self.trimmed = trimmed
        self.padded |= trimmed

    def unfit(self, rows: Integers, shortest: Integers, longest: Integers) -> dict[str, NDArray[np.bool_]]:
        ctc_frames = self._labels.ctc_frames[rows] if self._labels else np.zeros_like(rows)
        return self._processor.unfit(shortest, longest, self.label_lengths[rows], ctc_frames)

    def collate(self, indices: BatchIndices, allocate: Allocate, enter: EnterStage) -> Batch:
        processor = self._processor
        specs = self.specs[indices.bucket]
        batch = self._inner.collate(indices, allocate, enter)
        batch[processor.input_name] = batch.pop(self._inner.key)
        if processor.has_attention_mask or not processor.whisper:
            attended = processor.attended(self._inner.rows_of(indices).samples, indices.items >= 0)
            if not processor.whisper:  # So that even a batch of filler rows is long enough for the convolutions.
                batch["audio_lengths"] = np.where(indices.items < 0, attended + 1, attended)
            if processor.has_attention_mask:
                positions = np.arange(specs["attention_mask"].shape[1], dtype=np.int32)
                batch["attention_mask"] = np.less(positions, attended[:, None], allocate(specs["attention_mask"]))
        if self._masks_frames:
            batch["feature_mask"] = np.arange(specs["feature_mask"].shape[1]) < batch["feature_lengths"][:, None]
        if self._labels:
            width = specs["labels"].shape[1]
            labels, batch["label_lengths"] = gather_tokens(self._labels.ids, indices.items, width, IGNORED_LABEL)
            batch["labels"] = labels.astype(np.int64)
        return {key: batch[key] for key in specs}

    def longest(self, indices: BatchIndices) -> dict[str, int]:
        real = indices.items >= 0
        lengths = {
            "audio_lengths": self._inner.rows_of(indices).samples,
            "label_lengths": self.label_lengths[indices.items],
        }
        return {key: int(each.max(initial=1, where=real)) for key, each in lengths.items()}

    def byte_ranges(self, indices: BatchIndices) -> ByteRanges:
        return self._inner.byte_ranges(indices)

    def compile(self, allocate: Allocate) -> None:
        self._inner.compile(allocate)
        super().compile(allocate)

    def describe(self) -> dict[str, Any]:
        return self._inner.describe()


def _check_dataset(speech: StoredSpeech, processor: Processor) -> None:
    stored = speech.feature_settings
    subject = f"{speech.store.folder} stores"
    name = processor.settings.name
    if stored.sample_rate != processor.sample_rate:
        raise ConfigError(
            f"{subject} speech at {stored.sample_rate} Hz, and {name} takes {processor.sample_rate}. "
            f"Preprocess with `speech.sample_rate: {processor.sample_rate}`."
        )
    wanted = processor.whisper
    if speech.stored_as == "logmel" and not (wanted and _shaping(wanted) == _shaping(stored)):
        own = f", or store its features with `speech: {{whisper: true, mels: {wanted.mels}}}`" if wanted else ""
        raise ConfigError(
            f"{subject} log-mels that are not the input of {name}. Preprocess with `speech: {{store: pcm}}`{own}."
        )


def _shaping(features: FeatureSettings) -> tuple[float, ...]:
    frames = (features.window, features.hop, features.fft_length, padded_samples(features))
    return (*frames, features.mels, features.min_hz, features.top_hz)


def _settings_for(given: SpeechPipelineSettings, processor: Processor, *, has_labels: bool) -> SpeechPipelineSettings:
    """Those that make the model's input, under the name `features` or `audio`."""
    name = processor.settings.name
    if processor.whisper:
        if given.output == "audio":
            raise ConfigError(f"{name} takes features. Remove `pipeline.output`, or for the audio too, write `both`.")
        return given
    on_features = [step.name for step in given.augment if step.name in FEATURE_STEPS]
    if clashes := on_features + given.changed("dtype") + ["output: both"] * (given.output == "both"):
        raise ConfigError(f"{name} takes the float32 waveform, and `{clashes[0]}` is for features. Remove it.")
    batch = given.batch
    if has_labels and "last" not in batch.model_fields_set:
        # CTC gives even a row without labels a loss, and the model knows no `weight`.
        batch = batch.model_copy(update={"last": "short"})
    ignores_filler = processor.has_attention_mask and processor.config.ctc_loss_reduction == "sum"
    if has_labels and batch.last == "pad" and not ignores_filler:
        warn(
            f"the CTC loss of {name} counts filler rows. Remove `pipeline.batch.last: pad`, or give the model only "
            "the rows whose `weight` is 1, as feedline's Trainer does."
        )
    normalize = "utterance" if processor.normalizes_waveform else "none"
    return given.model_copy(update={"output": "audio", "normalize": normalize, "batch": batch})
