"""The steps of `pipeline.augment` for speech."""

from typing import Annotated, Literal

from pydantic import Field

from feedline.config.pipeline import AugmentStep
from feedline.config.values import Count, LocalPath, OneOrMore, Positive, Probability, Proportion, Section, setting

FEATURE_STEPS = ("spec_augment", "time_warp", "icefall")
"""They act on features, or include steps that do."""


class SpecAugment(Section):
    frequency_masks: Annotated[Count, Field(le=1000)] = setting(2, "How many bands.")
    frequency_width: Count = setting(27, "The most mels in each.")
    time_masks: Annotated[Count, Field(le=1000)] = setting(2, "How many spans.")
    time_width: Count = setting(100, "The most frames in each.")
    time_share: Proportion = setting(0.2, "The most of an example that one span covers.")
    time_total: Proportion | None = setting(
        None, "The most that all spans cover together. As in Lhotse, a short example then gets fewer and narrower ones."
    )
    fill: Literal["corpus", "utterance"] = setting(
        "corpus", "A mask holds each mel's mean in the train split, or as in Lhotse the mean of the example's values."
    )
    probability: Probability = setting(1, "That an example gets any mask.")


class Speed(Section):
    factors: Annotated[list[Annotated[float, Field(ge=0.5, le=2)]], OneOrMore, Field(min_length=1)] = setting(
        [0.9, 1.0, 1.1], "One is drawn for each example and epoch."
    )


class Gain(Section):
    db: Annotated[float, Field(ge=0, le=60)] = setting(6, "Drawn evenly from minus to plus this.")
    probability: Probability = setting(1, "That an example gets it.")


class Noise(Section):
    dataset: LocalPath | None = setting(
        None,
        "A random piece of it is added, repeated if it is short. It stores `pcm` at the same rate, or if the speech is "
        "stored as features, the same features.",
        unset="white noise",
    )
    snr_db: Annotated[list[Annotated[float, Field(ge=-60, le=120)]], OneOrMore, Field(min_length=1, max_length=2)] = (
        setting([10, 20], "The range of the signal-to-noise ratio, or one value.")
    )
    probability: Probability = setting(0.5, "That an example gets it.")


class Reverb(Section):
    short_for = "dataset"

    dataset: LocalPath = Field(description="One of impulse responses, that stores `pcm` at the same rate.")
    probability: Probability = setting(0.5, "That an example gets it.")


class TimeWarp(Section):
    window: Annotated[Positive, Field(le=100_000)] = setting(
        80, "The most frames that a point moves. An example with no room for that on both sides is left as it is."
    )
    probability: Probability = setting(1, "That an example gets it.")


class IcefallPreset(Section):
    noise: LocalPath | None = setting(None, "The dataset of noise, such as MUSAN.", unset="no noise")


class SpeechAugmentStep(AugmentStep):
    spec_augment: SpecAugment | None = setting(None, "[Masks bands and spans](#spec_augment) of the features.")
    speed: Speed | None = setting(None, "Changes the speed of the audio. Pitch changes with it.")
    gain: Gain | None = setting(None, "Changes its level. Nothing is clipped.")
    noise: Noise | None = setting(None, "Adds noise to it.")
    reverb: Reverb | None = setting(None, "Convolves it with an impulse response, and keeps its length and power.")
    time_warp: TimeWarp | None = setting(None, "Moves one point in time, and stretches the features on either side.")
    icefall: IcefallPreset | None = setting(None, "A preset: [icefall's LibriSpeech recipe](icefall.md).")
