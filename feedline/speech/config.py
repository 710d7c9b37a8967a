"""Config sections that belong to speech."""

import unicodedata
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from feedline.config.pipeline import AugmentStep, PipelineSettings
from feedline.config.schema import PreprocessSettings
from feedline.config.values import (
    Count,
    LocalPath,
    OneOrMore,
    Positive,
    Probability,
    Proportion,
    Section,
    Switch,
    setting,
)

_KALDI_MIN_HZ = 20


class KaldiSettings(Section):
    """The defaults are those of Kaldi's own programs, but for dither, which is never added."""

    snip_edges: bool = setting(True, "As in Kaldi: only frames that lie wholly within the audio.")
    window: Literal["povey", "hamming", "hanning"] = setting("povey", "As in Kaldi.")
    preemphasis: Annotated[float, Field(ge=0, le=1)] = setting(0.97, "The coefficient, as in Kaldi.")
    scale: Annotated[float, Field(ge=1, le=32768)] = setting(32768, "What samples in ±1 are multiplied by.")
    energy: bool = setting(True, "For MFCCs: the log energy as the first.")
    lifter: Annotated[float, Field(ge=0)] = setting(22, "For MFCCs: the lifter, or `0` for none.")


class FeatureSettings(Section):
    """Everything that decides the features of a file."""

    sample_rate: Annotated[int, Field(ge=1000, le=384_000)] = setting(
        16000, "Files at another rate are resampled with soxr at its HQ setting."
    )
    channel: Literal["mix"] | Count = setting("mix", "The mean of all channels, or the one with this number, from 0.")
    mels: Positive = setting(80, "Mel bands in a frame.")
    window_ms: Annotated[float, Field(ge=1, le=1000)] = setting(
        25, "A frame's length. The FFT size is the window rounded up to a power of two."
    )
    hop_ms: Annotated[float, Field(ge=1, le=1000)] = setting(10, "From one frame's start to the next.")
    min_hz: Annotated[float, Field(ge=0)] = setting(
        0, f"The bottom of the band that the mels span. With `kaldi` the default is `{_KALDI_MIN_HZ}`."
    )
    max_hz: Annotated[float, Field(gt=0)] | None = setting(None, "The top of that band.", unset="half the rate")
    kaldi: Annotated[KaldiSettings | None, Switch] = setting(
        None, "`true` for [Kaldi's features](speech.md#features), or their settings."
    )
    mfcc: Positive | None = setting(None, "This many cepstral coefficients instead of the mels.")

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
_AnyCase = BeforeValidator(lambda given: str(given).lower())


class SentencePieceSettings(Section):
    """A model to load, or the size of one to train."""

    model: LocalPath | None = setting(None, "The file of a model to load.")
    size: Annotated[Positive, Field(le=1_000_000)] | None = setting(None, "Instead: the size of a model to train.")
    type: Literal["unigram", "bpe"] = setting("unigram", "The type of the model to train.")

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

    characters: list[str] | None = setting(
        None, "A string or a list. Its order gives the token ids, from 3.", unset="those in the train split"
    )
    tokens: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)] | None = setting(
        None, "A list of [tokens of any length](speech.md#text-and-tokens)."
    )
    unknown: Literal["replace", "drop"] = setting(
        "replace", "Other characters become `<unk>`, or are left out. Both are counted."
    )
    normalize: Annotated[list[Annotated[TextStep, _AnyCase]], OneOrMore] = setting(
        [], "[Steps](speech.md#text-and-tokens) that apply before text is cut into tokens."
    )
    replace: dict[Annotated[str, Field(min_length=1)], str] = setting({}, "Replacements that apply before those steps.")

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


class VocabularySettings(TextSettings):
    file: LocalPath | None = setting(None, "[Tokens of any length](speech.md#text-and-tokens), in a file.")
    sentencepiece: SentencePieceSettings | None = setting(
        None, "A SentencePiece model to load or to train. A bare file or size will do."
    )

    @model_validator(mode="after")
    def _check_choice(self) -> Self:
        if len(given := self.changed("characters", "tokens", "file", "sentencepiece")) > 1:
            raise ValueError(f"`{given[0]}` and `{given[1]}` both say what the tokens are; keep one")
        return self


class SpeechSettings(FeatureSettings):
    store: Literal["logmel", "pcm", "flac"] = setting(
        "logmel", "Log-mels are float16, PCM is int16 and FLAC has 16 bits."
    )
    vocabulary: VocabularySettings = setting(
        VocabularySettings(), "[How text becomes tokens](#preprocessspeechvocabulary)."
    )


class SpecAugment(Section):
    frequency_masks: Annotated[Count, Field(le=1000)] = setting(2, "How many bands.")
    frequency_width: Count = setting(27, "The most mels in each.")
    time_masks: Annotated[Count, Field(le=1000)] = setting(2, "How many spans.")
    time_width: Count = setting(100, "The most frames in each.")
    time_share: Proportion = setting(0.2, "The most of an example that one span covers.")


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
        "One that stores `pcm` at the same rate. A random piece is added, repeated if it is short.",
        unset="white noise",
    )
    snr_db: Annotated[list[Annotated[float, Field(ge=-60, le=120)]], OneOrMore, Field(min_length=1, max_length=2)] = (
        setting([10, 20], "The range of the signal-to-noise ratio, or one value.")
    )
    probability: Probability = setting(0.5, "That an example gets it.")


Deltas = Annotated[Count, Field(le=2)]


class Stacking(Section):
    short_for = "frames"

    frames: Annotated[Positive, Field(le=64)] = Field(description="This many frames are joined into one.")
    stride: Annotated[Positive, Field(le=64)] | None = setting(
        None, "From one stack's start to the next. `{frames: 4, stride: 3}` lets them overlap.", unset="as `frames`"
    )

    @property
    def step(self) -> int:
        return self.stride or self.frames


class SpeechPreprocessSettings(PreprocessSettings):
    speech: SpeechSettings = setting(SpeechSettings(), "[What is stored of speech](#preprocessspeech).")


class SpeechAugmentStep(AugmentStep):
    spec_augment: SpecAugment | None = setting(None, "[Masks bands and spans](#spec_augment) of the features.")
    speed: Speed | None = setting(None, "Changes the speed of the audio. Pitch changes with it.")
    gain: Gain | None = setting(None, "Changes its level. Nothing is clipped.")
    noise: Noise | None = setting(None, "Adds noise to it.")


class SpeechPipelineSettings(PipelineSettings):
    output: Literal["features", "audio"] = setting(
        "features", "`audio` is the float32 waveform. It needs `pcm` or `flac` shards."
    )
    deltas: Deltas = setting(0, "`1` appends the first differences to each frame, and `2` the second too.")
    stack: Stacking = setting(Stacking(frames=1), "Joins frames. A bare number is `frames`.")
    min_seconds: Annotated[float, Field(ge=0)] = setting(
        0, "Training leaves out shorter examples. `feedline inspect` counts them."
    )
    max_seconds: Annotated[float, Field(gt=0)] | None = setting(None, "The same for longer examples.")
    max_tokens: Positive | None = setting(None, "The same for examples with more tokens.")
    ctc_stride: Positive = setting(
        1,
        "How much the model shortens time, after `stack`. Training leaves out text that CTC then cannot align, "
        "with a warning.",
    )

    @model_validator(mode="after")
    def _check_speech_keys(self) -> Self:
        if self.max_seconds and self.min_seconds > self.max_seconds:
            raise ValueError("min_seconds is above max_seconds, which leaves nothing; correct one")
        for_features = self.changed("dtype", "normalize", "deltas", "stack")
        for_features += {step.name for step in self.augment if step.name == "spec_augment"}
        if self.output == "audio" and (keys := " and ".join(for_features)):
            raise ValueError(f"`output: audio` gives the plain float32 waveform; remove {keys}, which act on features")
        return self
