"""Config sections that belong to speech."""

import unicodedata
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from feedline.config.values import Count, Positive, Section, Share


class FeatureSettings(Section):
    """Everything that decides the log-mels of a file."""

    sample_rate: Annotated[int, Field(ge=1000, le=384_000)] = 16000
    channel: Literal["mix"] | Count = "mix"
    mels: Positive = 80
    window_ms: Annotated[float, Field(ge=1, le=1000)] = 25
    hop_ms: Annotated[float, Field(ge=1, le=1000)] = 10
    min_hz: Annotated[float, Field(ge=0)] = 0
    max_hz: Annotated[float, Field(gt=0)] | None = None

    @property
    def window(self) -> int:
        return max(2, round(self.window_ms * self.sample_rate / 1000))

    @property
    def hop(self) -> int:
        return round(self.hop_ms * self.sample_rate / 1000)

    @property
    def fft_size(self) -> int:
        return 1 << (self.window - 1).bit_length()

    @property
    def top_hz(self) -> float:
        return self.max_hz or self.sample_rate / 2

    @model_validator(mode="after")
    def _check_band(self) -> Self:
        if not self.min_hz < self.top_hz <= self.sample_rate / 2:
            raise ValueError(f"min_hz must be below max_hz, and max_hz at most {self.sample_rate / 2:g}, half the rate")
        if self.mels > self.fft_size // 2:
            raise ValueError(f"this window gives at most {self.fft_size // 2} mels; lower mels or raise window_ms")
        return self


class VocabularySettings(Section):
    characters: list[str] | None = None
    unknown: Literal["replace", "drop"] = "replace"

    @field_validator("characters", mode="before")
    @classmethod
    def _split_and_check(cls, given: Any) -> list[str]:
        parts = given if isinstance(given, list | tuple) else unicodedata.normalize("NFC", str(given))
        characters = [unicodedata.normalize("NFC", str(part)) for part in parts]
        if not characters or any(len(character) != 1 for character in characters):
            raise ValueError("write the characters as one quoted string, or as a list of single characters")
        commonest, uses = Counter(characters).most_common(1)[0]
        if uses > 1:
            raise ValueError(f"{commonest!r} appears twice; list each character once")
        return characters


class SpeechSettings(FeatureSettings):
    store: Literal["logmel", "pcm", "flac"] = "logmel"
    vocabulary: VocabularySettings = VocabularySettings()


class SpecAugment(Section):
    frequency_masks: Annotated[Count, Field(le=1000)] = 2
    frequency_width: Count = 27
    time_masks: Annotated[Count, Field(le=1000)] = 2
    time_width: Count = 100
    time_share: Share = 0.2
