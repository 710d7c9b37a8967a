"""Which utterances a split serves, and the lengths by which they are bucketed."""

from typing import Any

import numpy as np

from feedline.compiled import Integers
from feedline.errors import ConfigError, warn
from feedline.plan.plan import Plan
from feedline.plan.split import Split
from feedline.speech.augment.waveform import WaveformSteps
from feedline.speech.config import SpeechPipelineSettings
from feedline.speech.features.deltas import DeltasAndStacking
from feedline.speech.features.mel import frame_count
from feedline.speech.stored import StoredSpeech
from feedline.utils.formatting import counted

_TOO_SHORT = "too short for CTC to align their text"
_FILTERS = ("min_seconds", "max_seconds", "max_tokens")


def plan_speech(
    speech: StoredSpeech, split: Split[SpeechPipelineSettings], steps: WaveformSteps, stacking: DeltasAndStacking
) -> tuple[Plan, dict[str, int]]:
    """The plan, and how many examples it leaves out for each cause."""
    settings = split.settings
    features = speech.feature_settings
    samples = split.store.index.numbers("samples")
    rows = split.rows
    left_out = dict[str, int]()
    deciding = dict[str, Any]()
    if split.is_train:
        deciding = {key: getattr(settings, key) for key in settings.changed(*_FILTERS)}
        deciding |= {"speed": [min(factors) for factors in steps.speeds]} if steps.speeds else {}
        rows = _filtered(speech, rows, settings, left_out)
        if speech.transcribed:
            fewest = stacking.length(np.maximum(frame_count(steps.shortest(samples[rows]), features), 1))
            rows = _alignable(speech, rows, fewest, settings.ctc_stride, left_out)

    frames = np.maximum(frame_count(steps.longest(samples[rows]), features), 1)
    seconds = settings.batch.seconds
    frames_per_second = features.sample_rate / features.hop
    if seconds and (oversized := int((frames > round(seconds * frames_per_second)).sum())):
        warn(
            f"{split.store.folder}: {counted(oversized, 'example')} of {split.name} exceed `pipeline.batch.seconds` "
            f"({seconds:g}), and each gets a batch to itself. "
            f"The longest has {frames.max() / frames_per_second:.1f} s."
        )
    return split.plan(rows, frames, length_per_second=frames_per_second).with_settings(deciding), left_out


def _filtered(
    speech: StoredSpeech, rows: Integers, settings: SpeechPipelineSettings, left_out: dict[str, int]
) -> Integers:
    index = speech.store.index
    for key in settings.changed(*_FILTERS):
        limit = getattr(settings, key)
        if key != "max_tokens":
            values = index.numbers("samples")[rows] / speech.feature_settings.sample_rate
        elif speech.transcribed:
            values = np.diff(index.ragged("tokens").bounds)[rows]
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
