"""Plans and assembles speech batches."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.compiled.floats import for_kernel
from feedline.config.schema import PipelineSettings
from feedline.config.splits import TRAIN
from feedline.errors import ConfigError, warn
from feedline.feed import Allocate, ArraySpec, Batch, Deferred, EnterStage, GraphSource, Work
from feedline.plan.buckets import BatchLimit
from feedline.plan.plan import Draw, Order, Plan, Rank
from feedline.speech import kernels
from feedline.speech.deferred import defer_speech
from feedline.speech.mel import MelTransform
from feedline.speech.stored import StoredSpeech
from feedline.store.reader import Store
from feedline.wording import counted

_INT32 = np.dtype(np.int32)
_NOTHING = np.empty(0, np.float32)
_TOO_SHORT = "too short for CTC to align their text"


class SpeechFeed:
    def __init__(self, speech: StoredSpeech, settings: PipelineSettings, split: str, rank: Rank) -> None:
        self.speech, self.store = speech, speech.store
        _refuse_volume_keys(settings, self.store)
        self.waveform = settings.output == "audio"
        if self.waveform and speech.stored_as == "logmel":
            raise ConfigError(
                f"{self.store.folder} stores log-mels, so `pipeline.output: audio` has no waveform to give. "
                "Preprocess with `store: pcm` or `store: flac`."
            )
        features, index = speech.feature_settings, self.store.index
        self._left_out: dict[str, int] = {}
        self.plan = self._make_plan(settings, split, rank, features.sample_rate / features.hop)

        self.key, self.length_key = ("audio", "audio_lengths") if self.waveform else ("features", "feature_lengths")
        self._lengths = index.numbers("samples" if self.waveform else "frames")
        self.tokens = index.ragged("tokens") if speech.transcribed else None
        self.specs = self._make_specs(() if self.waveform else (features.mels,), np.dtype(settings.dtype))

        self.places = index.places(speech.array)
        self._transform = MelTransform(features)
        self.augments = [step.spec_augment for step in settings.augment if step.spec_augment and split == TRAIN]
        mean, std = speech.statistics()
        normalize = settings.normalize == "corpus"
        self.mean = mean if normalize else _NOTHING
        self.scale = np.reciprocal(std) if normalize else _NOTHING
        self.as_stored = speech.stored_as == "logmel" and settings.dtype == "float16" and not normalize
        self.only_copies = self.as_stored and not self.augments
        # A mask holds the corpus mean, which normalisation turns into zero.
        self.mask_fill = (np.zeros_like(mean) if normalize else mean).astype(settings.dtype)

    def _make_plan(self, settings: PipelineSettings, split: str, rank: Rank, frames_per_second: float) -> Plan:
        rows = self.store.rows_of(split)
        order = Order()
        if split == TRAIN:
            order = Order(settings.seed, settings.shuffle, settings.shortest_first)
            if self.speech.transcribed:
                rows = self._alignable(rows, settings.ctc_stride)
        frames = self.store.index.numbers("frames")[rows]
        seconds = settings.batch.seconds
        if seconds and (oversized := int((frames > round(seconds * frames_per_second)).sum())):
            warn(
                f"{self.store.folder}: {counted(oversized, 'example')} of {split} exceed `pipeline.batch.seconds` "
                f"({seconds:g}), and each gets a batch to itself. "
                f"The longest has {frames.max() / frames_per_second:.1f} s."
            )
        limit = BatchLimit(settings.batch.size, seconds, frames_per_second)
        return Plan(rows, frames, limit, settings.batch.buckets, order, rank)

    def _alignable(self, rows: NDArray[np.int64], stride: int) -> NDArray[np.int64]:
        index = self.store.index
        fits = index.numbers("ctc_frames")[rows] <= -(-index.numbers("frames")[rows] // stride)
        if fits.all():
            return rows
        self._left_out[_TOO_SHORT] = count = int((~fits).sum())
        message = (
            f"{self.store.folder}: {count:,} of {len(rows):,} training examples are {_TOO_SHORT} at "
            f"`pipeline.ctc_stride` {stride}, such as {index.value('id', int(rows[~fits][0]))!r}. "
            "Lower the stride, or check the transcripts."
        )
        if not fits.any():
            raise ConfigError(message)
        warn(f"{message} They are left out.")
        return rows[fits]

    def _make_specs(self, frame_shape: tuple[int, ...], dtype: np.dtype[Any]) -> list[dict[str, ArraySpec]]:
        specs = [
            {
                self.key: ArraySpec((bucket.rows, length, *frame_shape), dtype),
                self.length_key: ArraySpec((bucket.rows,), _INT32),
            }
            for bucket, length in zip(self.plan.buckets, self.plan.widest(self._lengths), strict=True)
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
        raw = for_kernel(sound)
        if self.speech.stored_as == ("pcm" if self.waveform else "logmel"):
            self._gather(draw.rows, raw.reshape(len(raw), -1))
        else:
            self._compute(draw.rows, raw.reshape(len(raw), -1), enter)
        if self.augments:
            enter("augment")
            self.mask(raw, draw, batch[self.length_key], for_kernel(self.mask_fill))
        return batch

    def rows_in(self, draw: Draw) -> NDArray[np.int64]:
        return draw.rows

    def defer(self, work: Work) -> Deferred | None:
        return defer_speech(self, work)

    def graph_source(self) -> GraphSource:
        from feedline.speech.graph import SpeechGraph

        return SpeechGraph(self)

    def small_arrays(self, draw: Draw) -> Batch:
        batch: Batch = {self.length_key: kernels.gather_lengths(self._lengths, draw.rows)}
        if self.tokens:
            width = self.specs[draw.bucket]["tokens"].shape[1]
            batch["tokens"], batch["token_lengths"] = kernels.gather_tokens(self.tokens, draw.rows, width)
        return batch

    def mask(
        self,
        features: NDArray[Any],
        draw: Draw,
        lengths: NDArray[np.int32],
        fill: NDArray[Any],
        *,
        bands: bool = True,
        spans: bool = True,
    ) -> None:
        """SpecAugment. Leaving out the bands does not move the spans, nor the other way round."""
        for number, step in enumerate(self.augments):
            masks = (step.frequency_masks * bands, step.frequency_width, step.time_masks * spans, step.time_width)
            key = (self.plan.order.seed, draw.epoch, number)
            kernels.spec_augment(features, draw.rows, lengths, fill, masks, step.time_share, key)

    def _gather(self, rows: NDArray[np.int64], out: NDArray[Any]) -> None:
        """The shards already hold what the batch needs: one compiled call."""
        files = self.store.files
        if self.as_stored:
            failed = kernels.gather_as_stored(files, self.places, rows, out)
        else:
            like = np.empty(0, np.int16 if self.waveform else np.uint16)
            failed = kernels.gather_converted(files, self.places, rows, like, self.mean, self.scale, out)
        self.store.check_read(failed)

    def _compute(self, rows: NDArray[np.int64], out: NDArray[Any], enter: EnterStage) -> None:
        for row, target in zip(rows.tolist(), out, strict=True):
            values = _NOTHING
            if row >= 0:
                enter("read")
                stored = self.store.read(self.speech.array, row)
                enter("decode")
                values = self.speech.decode(stored, row)
                if not self.waveform:
                    enter("features")
                    values = self._transform(values).reshape(-1)
            kernels.place(values, self.mean, self.scale, target)


def _refuse_volume_keys(settings: PipelineSettings, store: Store) -> None:
    keys = [*settings.changed("patch"), *(step.name for step in settings.augment if not step.spec_augment)]
    if "int" in settings.dtype:
        keys.append(f"dtype: {settings.dtype}")
    if keys:
        raise ConfigError(f"{store.folder} holds speech, and `{keys[0]}` is for volumes. Remove it from `pipeline`.")
