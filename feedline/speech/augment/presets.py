"""Expands `icefall` to plain steps: those of its LibriSpeech recipes, with Lhotse's defaults."""

from collections.abc import Sequence
from typing import Any, cast

from feedline.config.pipeline import AugmentStep
from feedline.speech.augment.settings import IcefallPreset, SpeechAugmentStep
from feedline.speech.stored import StoredSpeech


def plain_steps(steps: Sequence[AugmentStep], speech: StoredSpeech) -> list[SpeechAugmentStep]:
    given = cast(Sequence[SpeechAugmentStep], steps)
    # The recipe changes the speed once: in the shards if they hold copies, and otherwise here if there is a waveform.
    adds_speed = speech.stored_as != "logmel" and not speech.has_speed_copies and not any(step.speed for step in given)
    return [plain for step in given for plain in (_icefall(step.icefall, adds_speed) if step.icefall else [step])]


def _icefall(preset: IcefallPreset, adds_speed: bool) -> list[SpeechAugmentStep]:
    steps: list[dict[str, Any]] = [{"speed": {"factors": [0.9, 1, 1.1]}}] if adds_speed else []
    if preset.noise:
        steps.append({"noise": {"dataset": preset.noise, "snr_db": [10, 20], "probability": 0.5}})
    # Lhotse's bands are narrower than its limit of 27.
    masks = {"frequency_masks": 2, "frequency_width": 26, "time_masks": 10, "time_width": 100, "time_total": 0.15}
    steps.append({"time_warp": {"window": 80, "probability": 0.9}})
    steps.append({"spec_augment": masks | {"fill": "utterance", "probability": 0.9}})
    return list(map(SpeechAugmentStep.model_validate, steps))
