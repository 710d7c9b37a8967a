"""Config sections that belong to speech."""

import unicodedata
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from feedline.config.values import Count, LocalPath, OneOrMore, Positive, Probability, Section, Share, Switch

_KALDI_MIN_HZ = 20


class KaldiSettings(Section):
    """The defaults are those of Kaldi's own programs, but for dither, which is never added."""

    snip_edges: bool = True
    window: Literal["povey", "hamming", "hanning"] = "povey"
    preemphasis: Annotated[float, Field(ge=0, le=1)] = 0.97
    scale: Annotated[float, Field(ge=1, le=32768)] = 32768
    energy: bool = True
    lifter: Annotated[float, Field(ge=0)] = 22


class FeatureSettings(Section):
    """Everything that decides the features of a file."""

    sample_rate: Annotated[int, Field(ge=1000, le=384_000)] = 16000
    channel: Literal["mix"] | Count = "mix"
    mels: Positive = 80
    window_ms: Annotated[float, Field(ge=1, le=1000)] = 25
    hop_ms: Annotated[float, Field(ge=1, le=1000)] = 10
    min_hz: Annotated[float, Field(ge=0)] = 0
    max_hz: Annotated[float, Field(gt=0)] | None = None
    kaldi: Annotated[KaldiSettings | None, Switch] = None
    mfcc: Positive | None = None

    @property
    def window(self) -> int:
        return max(2, self._samples(self.window_ms))

    @property
    def hop(self) -> int:
        return self._samples(self.hop_ms)

    @property
    def width(self) -> int:
        """Values in a frame."""
        return self.mfcc or self.mels

    def _samples(self, milliseconds: float) -> int:
        exact = milliseconds * self.sample_rate / 1000
        return int(exact + 1e-9) if self.kaldi else round(exact)

    @model_validator(mode="before")
    @classmethod
    def _follow_kaldi(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("min_hz") is None:
            switch = str(given.get("kaldi")).lower()
            return given if switch in ("none", "false", "no") else given | {"min_hz": _KALDI_MIN_HZ}
        return given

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
        if self.width > self.mels:
            raise ValueError(f"{self.mels} mels give at most as many coefficients; lower mfcc or raise mels")
        return self


TextStep = Literal["nfkc", "lower", "upper", "no_tags", "no_accents", "no_punctuation"]


class SentencePieceSettings(Section):
    """A model to load, or the size of one to train."""

    model: LocalPath | None = None
    size: Annotated[Positive, Field(le=1_000_000)] | None = None
    type: Literal["unigram", "bpe"] = "unigram"

    @model_validator(mode="before")
    @classmethod
    def _allow_bare_value(cls, given: Any) -> Any:
        return given if isinstance(given, dict) else {"size" if str(given).isdecimal() else "model": given}

    @model_validator(mode="after")
    def _check_choice(self) -> Self:
        if bool(self.model) == bool(self.size):
            raise ValueError("give either `model`, a file, or `size`, to train one")
        return self


class TextSettings(Section):
    """How text becomes tokens, once the tokens are known."""

    characters: list[str] | None = None
    tokens: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)] | None = None
    unknown: Literal["replace", "drop"] = "replace"
    normalize: Annotated[list[TextStep], OneOrMore] = Field(default_factory=list)
    replace: dict[Annotated[str, Field(min_length=1)], str] = Field(default_factory=dict)

    @field_validator("characters", mode="before")
    @classmethod
    def _split(cls, given: Any) -> list[str]:
        parts = given if isinstance(given, list | tuple) else unicodedata.normalize("NFC", str(given))
        characters = [unicodedata.normalize("NFC", str(part)) for part in parts]
        if not characters or any(len(character) != 1 for character in characters):
            raise ValueError("write one quoted string, or a list of single characters; longer ones go in `tokens`")
        return characters

    @field_validator("characters", "tokens")
    @classmethod
    def _check_repeats(cls, given: list[str]) -> list[str]:
        tokens = [unicodedata.normalize("NFC", token) for token in given]
        commonest, uses = Counter(tokens).most_common(1)[0]
        if uses > 1:
            raise ValueError(f"{commonest!r} appears twice; list each once")
        return tokens

    @field_validator("normalize", mode="before")
    @classmethod
    def _fold_steps(cls, given: Any) -> Any:
        return [str(step).lower() for step in given] if isinstance(given, list | tuple) else str(given).lower()


class VocabularySettings(TextSettings):
    file: LocalPath | None = None
    sentencepiece: SentencePieceSettings | None = None

    @model_validator(mode="after")
    def _check_choice(self) -> Self:
        if len(given := self.changed("characters", "tokens", "file", "sentencepiece")) > 1:
            raise ValueError(f"`{given[0]}` and `{given[1]}` both say what the tokens are; keep one")
        return self


class SpeechSettings(FeatureSettings):
    store: Literal["logmel", "pcm", "flac"] = "logmel"
    vocabulary: VocabularySettings = VocabularySettings()


class SpecAugment(Section):
    frequency_masks: Annotated[Count, Field(le=1000)] = 2
    frequency_width: Count = 27
    time_masks: Annotated[Count, Field(le=1000)] = 2
    time_width: Count = 100
    time_share: Share = 0.2


class Speed(Section):
    factors: Annotated[list[Annotated[float, Field(ge=0.5, le=2)]], OneOrMore, Field(min_length=1)] = Field(
        [0.9, 1.0, 1.1]
    )


class Gain(Section):
    db: Annotated[float, Field(ge=0, le=60)] = 6
    probability: Probability = 1


class Noise(Section):
    dataset: LocalPath | None = None
    snr_db: Annotated[list[Annotated[float, Field(ge=-60, le=120)]], OneOrMore, Field(min_length=1, max_length=2)] = (
        Field([10, 20])
    )
    probability: Probability = 0.5


Deltas = Annotated[Count, Field(le=2)]


class Stacking(Section):
    frames: Annotated[Positive, Field(le=64)]
    stride: Annotated[Positive, Field(le=64)] | None = None

    @property
    def step(self) -> int:
        return self.stride or self.frames

    @model_validator(mode="before")
    @classmethod
    def _allow_bare_number(cls, given: Any) -> Any:
        return given if isinstance(given, dict) else {"frames": given}
