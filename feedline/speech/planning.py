"""Which utterances a split serves, and the lengths by which they are bucketed."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Integers
from feedline.errors import ConfigError, warn
from feedline.plan.buckets import BatchLimit
from feedline.plan.grouping import digest_of
from feedline.plan.plan import Plan
from feedline.plan.split import Split
from feedline.speech.augment.waveform import WaveformSteps
from feedline.speech.config import FeatureSettings, SpeechPipelineSettings
from feedline.speech.crop import Crop
from feedline.speech.features.mel import frame_count
from feedline.speech.stored import StoredSpeech
from feedline.utils.formatting import counted

_TOO_SHORT = "too short for CTC to align their text"
_FILTERS = ("min_seconds", "max_seconds", "max_tokens")


class ModelLimits(Protocol):
    """What a pretrained model asks of the examples that it is given."""

    frames: int | None
    """What it pads every row to."""
    label_lengths: Integers
    """For every row of the dataset."""

    def unfit(self, rows: Integers, shortest: Integers, longest: Integers) -> dict[str, NDArray[np.bool_]]:
        """For each cause, which of these rows it cannot take, given their fewest and their most samples."""


def plan_speech(
    speech: StoredSpeech,
    split: Split[SpeechPipelineSettings],
    features: FeatureSettings,
    steps: WaveformSteps,
    crop: Crop,
    model: ModelLimits | None,
) -> tuple[Plan, dict[str, int]]:
    """The plan, and how many examples it leaves out for each cause."""
    settings = split.settings
    samples = split.store.index.numbers("samples")
    if settings.fold and speech.has_speed_copies:
        raise ConfigError(
            f"{split.store.folder} stores copies at other speeds, which `pipeline.fold` would put in both training and "
            "validation. Remove `preprocess.speech.speeds`, store `pcm`, and use `augment: [speed]`."
        )
    rows = split.rows
    left_out = dict[str, int]()
    deciding = dict[str, Any]()
    if split.is_train:
        deciding = {key: getattr(settings, key) for key in settings.changed(*_FILTERS)}
        deciding |= {"speed": [min(factors) for factors in steps.speeds]} if steps.speeds else {}
        rows = _filtered(speech, rows, settings, model, left_out)
        if speech.transcribed and not (model or crop):
            fewest = np.maximum(frame_count(steps.shortest(samples[rows]), features), 1)
            rows = _alignable(speech, rows, -(-fewest // settings.stack.step), settings.ctc_stride, left_out)
    if model:
        unfit = model.unfit(rows, crop.limit(steps.shortest(samples[rows])), crop.limit(steps.longest(samples[rows])))
        rows = _fit_for_model(split, rows, unfit, left_out)
        deciding |= {"the examples that `processor` can take": digest_of([rows]), "processor's frames": model.frames}
    if crop:
        deciding |= {"crop": crop.samples}

    longest = np.full_like(rows, crop.samples) if crop else steps.longest(samples[rows])
    frames = (
        np.full_like(rows, model.frames) if model and model.frames else np.maximum(frame_count(longest, features), 1)
    )
    seconds = settings.batch.seconds
    frames_per_second = features.sample_rate / features.hop
    cost = BatchLimit(None, seconds, frames_per_second, quadratic_seconds=settings.batch.quadratic_seconds).cost
    if seconds and (oversized := int((cost(frames) > round(seconds * frames_per_second)).sum())):
        warn(
            f"{split.store.folder}: {counted(oversized, 'example')} of {split.name} exceed `pipeline.batch.seconds` "
            f"({seconds:g}), and each gets a batch to itself. "
            f"The longest has {frames.max() / frames_per_second:.1f} s."
        )
    return split.plan(rows, frames, length_per_second=frames_per_second).with_settings(deciding), left_out


def _fit_for_model(
    split: Split[SpeechPipelineSettings], rows: Integers, unfit: dict[str, NDArray[np.bool_]], left_out: dict[str, int]
) -> Integers:
    """In every split, since cutting an example would make its labels wrong."""
    kept = np.ones(len(rows), bool)
    causes = []
    for cause, where in unfit.items():
        if len(own := rows[where & kept]):
            left_out[cause] = len(own)
            causes.append(f"{len(own):,} {cause}, such as {split.store.index.value('id', int(own[0]))!r}")
        kept &= ~where
    message = (
        f"{split.store.folder}: the model of `pipeline.processor` cannot take some of the {len(rows):,} examples of "
        f"{split.name}: {'; '.join(causes)}. Cut long recordings into segments, and check the transcripts."
    )
    if not kept.any():
        raise ConfigError(message.replace("some of", "any of"))
    if causes:
        warn(f"{message} They are left out.")
    return rows[kept]


def _filtered(
    speech: StoredSpeech,
    rows: Integers,
    settings: SpeechPipelineSettings,
    model: ModelLimits | None,
    left_out: dict[str, int],
) -> Integers:
    index = speech.store.index
    for key in settings.changed(*_FILTERS):
        limit = getattr(settings, key)
        values: NDArray[Any]
        if key != "max_tokens":
            values = index.numbers("samples")[rows] / speech.feature_settings.sample_rate
        elif speech.transcribed:
            values = (model.label_lengths if model else np.diff(index.ragged("tokens").bounds))[rows]
        else:
            raise ConfigError(f"{speech.store.folder} has no transcripts, so remove `pipeline.max_tokens`.")
        kept = values >= limit if key == "min_seconds" else values <= limit
        if not kept.any():
            raise ConfigError(
                f"{speech.store.folder}: `pipeline.{key}` ({limit:g}) leaves no training example; "
                f"they range from {values.min():g} to {values.max():g}. Change it."
            )
        if not kept.all():
            left_out[f"beyond `{key}`"] = int((~kept).sum())
        rows = rows[kept]
    return rows


def _alignable(
    speech: StoredSpeech, rows: Integers, frames: Integers, stride: int, left_out: dict[str, int]
) -> Integers:
    index = speech.store.index
    fits = index.numbers("ctc_frames")[rows] <= -(-frames // stride)
    if fits.all():
        return rows
    left_out[_TOO_SHORT] = int((~fits).sum())
    message = (
        f"{speech.store.folder}: {left_out[_TOO_SHORT]:,} of {len(rows):,} training examples are {_TOO_SHORT} "
        f"at `pipeline.ctc_stride` {stride}, such as {index.value('id', int(rows[~fits][0]))!r}. "
        "Lower the stride, or check the transcripts."
    )
    if not fits.any():
        raise ConfigError(message)
    warn(f"{message} They are left out.")
    return rows[fits]
