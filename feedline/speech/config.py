"""Config sections that belong to speech."""

import os
import unicodedata
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_serializer, model_validator

from feedline.config.pipeline import PipelineSettings
from feedline.config.schema import PreprocessSettings
from feedline.config.values import (
    Count,
    LocalPath,
    OneOrMore,
    Positive,
    Section,
    Switch,
    folder_of,
    setting,
)
from feedline.speech.augment.settings import FEATURE_STEPS

_KALDI_MIN_HZ = 20
_LONGEST_FRAME = 1 << 19
# Kaldi and Whisper each settle these in their own way.
SPECTRUM_KEYS = ("edges", "spectrum", "log", "floor")
NEWER_FEATURE_KEYS = ("window_samples", "hop_samples", "fft_size", *SPECTRUM_KEYS, "whisper")
"""A release that reads only format version 1 would overlook them, and compute other features."""


class KaldiSettings(Section):
    """The defaults are those of Kaldi's own programs, but for dither, which is never added."""

    snip_edges: bool = setting(True, "As in Kaldi: only frames that lie wholly within the audio.")
    window: Literal["povey", "hamming", "hanning"] = setting("povey", "As in Kaldi.")
    preemphasis: Annotated[float, Field(ge=0, le=1)] = setting(0.97, "The coefficient, as in Kaldi.")
    scale: Annotated[float, Field(ge=1, le=32768)] = setting(32768, "What samples in ±1 are multiplied by.")
    energy: bool = setting(True, "For MFCCs: the log energy as the first.")
    lifter: Annotated[float, Field(ge=0)] = setting(22, "For MFCCs: the lifter, or `0` for none.")


class WhisperSettings(Section):
    seconds: Annotated[Positive, Field(le=3600)] = setting(30, "What the model pads its audio to.")


class FeatureSettings(Section):
    """Everything that decides the features of a file."""

    sample_rate: Annotated[int, Field(ge=1000, le=384_000)] = setting(
        16000, "Files at another rate are resampled with soxr at its HQ setting."
    )
    channel: Literal["mix"] | Count = setting("mix", "The mean of all channels, or the one with this number, from 0.")
    mels: Positive = setting(80, "Mel bands in a frame.")
    window_ms: Annotated[float, Field(ge=1, le=1000)] = setting(25, "A frame's length.")
    hop_ms: Annotated[float, Field(ge=1, le=1000)] = setting(10, "From one frame's start to the next.")
    window_samples: Annotated[Positive, Field(ge=2, le=_LONGEST_FRAME)] | None = setting(
        None, "Instead of `window_ms`."
    )
    hop_samples: Annotated[Positive, Field(le=_LONGEST_FRAME)] | None = setting(None, "Instead of `hop_ms`.")
    fft_size: Annotated[Positive, Field(le=_LONGEST_FRAME)] | None = setting(
        None, "Any size that holds the window.", unset="the window, rounded up to a power of two"
    )
    edges: Literal["zeros", "reflect"] = setting("zeros", "What lies beyond the ends of the audio.")
    spectrum: Literal["power", "magnitude"] = setting("power", "What the mel filters sum.")
    log: Literal["natural", "log10"] = setting("natural", "The logarithm that is taken of the filters' sums.")
    floor: Annotated[float, Field(ge=1e-30, le=1)] = setting(
        1e-10, "Smaller sums are raised to this before the logarithm."
    )
    min_hz: Annotated[float, Field(ge=0)] = setting(
        0, f"The bottom of the band that the mels span. With `kaldi` the default is `{_KALDI_MIN_HZ}`."
    )
    max_hz: Annotated[float, Field(gt=0)] | None = setting(None, "The top of that band.", unset="half the rate")
    kaldi: Annotated[KaldiSettings | None, Switch] = setting(
        None, "`true` for [Kaldi's features](speech.md#features), or their settings."
    )
    whisper: Annotated[WhisperSettings | None, Switch] = setting(
        None, "`true` for [Whisper's features](speech.md#features), or their settings."
    )
    mfcc: Positive | None = setting(None, "This many cepstral coefficients instead of the mels.")

    @property
    def window(self) -> int:
        return self.window_samples or max(2, self._samples(self.window_ms))

    @property
    def hop(self) -> int:
        return self.hop_samples or self._samples(self.hop_ms)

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
    def fft_length(self) -> int:
        """`fft_size`, or its default."""
        return self.fft_size or (self.window if self.whisper else 1 << (self.window - 1).bit_length())

    @property
    def top_hz(self) -> float:
        return self.max_hz or self.sample_rate / 2

    @model_validator(mode="after")
    def _check_frames(self) -> Self:
        for name in ("window", "hop"):
            if len(self.changed(f"{name}_ms", f"{name}_samples")) == 2:
                raise ValueError(f"give `{name}_ms` or `{name}_samples`, not both")
        if self.fft_length < self.window:
            raise ValueError(f"the window has {self.window} samples; raise `fft_size` to that, or shorten the window")
        for style, keys in {"kaldi": ("whisper", *SPECTRUM_KEYS), "whisper": ("mfcc", *SPECTRUM_KEYS)}.items():
            if getattr(self, style) and (clashes := self.changed(*keys)):
                raise ValueError(f"`{style}` has features of its own; remove it or `{clashes[0]}`")
        return self

    @model_validator(mode="after")
    def _check_band(self) -> Self:
        if not self.min_hz < self.top_hz <= self.sample_rate / 2:
            raise ValueError(f"min_hz must be below max_hz, and max_hz at most {self.sample_rate / 2:g}, half the rate")
        if self.mels > self.fft_length // 2:
            raise ValueError(f"this window gives at most {self.fft_length // 2} mels; lower mels or raise window_ms")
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
    ids: Literal["keep", "renumber"] | None = setting(
        None,
        "`keep` gives tokens [the ids of a pretrained model](speech.md#a-pretrained-models-ids). "
        "Otherwise they count from 3.",
        unset="`renumber`, with a warning if a file's ids change",
    )
    blank: str | None = setting(None, "With `ids: keep`, the token that is CTC's blank.", unset="told by its name")
    pad: str | None = setting(None, "The same for the token that pads.", unset="told by its name")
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

    @model_validator(mode="after")
    def _check_special_tokens(self) -> Self:
        if self.ids != "keep" and (named := self.changed("blank", "pad")):
            raise ValueError(f"`{named[0]}` is for a model's own ids; add `ids: keep`, or remove it")
        return self


class VocabularySettings(TextSettings):
    file: LocalPath | None = setting(None, "[Tokens of any length](speech.md#text-and-tokens), in a file.")
    sentencepiece: SentencePieceSettings | None = setting(
        None, "A SentencePiece model to load or to train. A bare file or size will do."
    )

    @model_validator(mode="after")
    def _check_choice(self) -> Self:
        if len(given := self.changed("characters", "tokens", "file", "sentencepiece")) > 1:
            raise ValueError(f"`{given[0]}` and `{given[1]}` both say what the tokens are; keep one")
        if self.ids == "keep" and (not given or (self.sentencepiece and self.sentencepiece.size)):
            raise ValueError(
                "`ids: keep` needs ids to keep; give the model's `file`, `tokens` or `sentencepiece` model"
            )
        return self


class SpeechSettings(FeatureSettings):
    store: Literal["logmel", "pcm", "flac"] = setting(
        "logmel", "Log-mels are float16, PCM is int16 and FLAC has 16 bits."
    )
    speeds: Annotated[list[Annotated[float, Field(ge=0.5, le=2)]], OneOrMore, Field(min_length=1, max_length=16)] = (
        setting([1.0], "Stores [a copy of each training example](icefall.md#speeds) at each: `[0.9, 1, 1.1]`.")
    )
    vocabulary: VocabularySettings = setting(
        VocabularySettings(), "[How text becomes tokens](#preprocessspeechvocabulary)."
    )

    @field_validator("speeds")
    @classmethod
    def _check_speeds(cls, speeds: list[float]) -> list[float]:
        if 1 not in speeds or len({f"{speed:g}" for speed in speeds}) < len(speeds):
            raise ValueError("list each speed once, and 1 among them, as in [0.9, 1, 1.1]")
        return speeds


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


class CropSettings(Section):
    short_for = "seconds"

    seconds: Annotated[float, Field(ge=0.001, le=3600)] = Field(description="The length of every row.")
    short: Literal["pad", "repeat"] = setting("pad", "A shorter clip ends in zeros, or starts over.")


class ProcessorSettings(Section):
    short_for = "name"

    name: Annotated[str, Field(min_length=1)] = Field(description="On Hugging Face's hub, or a folder.")
    language: str | None = setting(
        None, "For Whisper a name or a code, such as `de`. For MMS, a vocabulary's name.", unset="the tokenizer's own"
    )
    task: Literal["transcribe", "translate"] | None = setting(None, "For Whisper.", unset="the tokenizer's own")
    language_field: str | None = setting(None, "Instead of `language`: the field that holds each example's.")
    task_field: str | None = setting(None, "The same for `task`.")

    @field_validator("name", mode="before")
    @classmethod
    def _find_folder(cls, given: Any) -> Any:
        if not isinstance(given, str | os.PathLike) or not str(given).strip():
            return given
        path = folder_of(given) / os.path.expanduser(given)
        is_path = os.path.isdir(path) or isinstance(given, os.PathLike) or given.startswith(("/", ".", "~"))
        return os.path.abspath(path) if is_path else given

    @model_validator(mode="after")
    def _check_choice(self) -> Self:
        for key in ("language", "task"):
            if len(self.changed(key, f"{key}_field")) == 2:
                raise ValueError(f"give `{key}` or `{key}_field`, not both")
        return self


class SpeechPipelineSettings(PipelineSettings):
    output: Literal["features", "audio", "both"] = setting(
        "features", "`audio` is the float32 waveform. It needs `pcm` or `flac` shards."
    )
    processor: ProcessorSettings | None = setting(
        None, "The [pretrained model](pretrained.md) whose inputs and labels batches are to have. A bare name will do."
    )
    crop: CropSettings | None = setting(
        None, "Serves [clips of one length](clips.md): at random in training, and otherwise from the middle."
    )
    deltas: Deltas = setting(0, "`1` appends the first differences to each frame, and `2` the second too.")
    stack: Stacking = setting(Stacking(frames=1), "Joins frames. A bare number is `frames`.")
    min_seconds: Annotated[float, Field(ge=0)] = setting(
        0, "Training leaves out shorter examples. `feedline inspect` counts them."
    )
    max_seconds: Annotated[float, Field(gt=0)] | None = setting(None, "The same for longer examples.")
    max_tokens: Positive | None = setting(
        None, "The same for examples with more tokens, or with `processor` more labels."
    )
    ctc_stride: Positive = setting(
        1,
        "How much the model shortens time, after `stack`. Training leaves out text that CTC then cannot align, "
        "with a warning.",
    )

    @model_serializer(mode="wrap")
    def _leave_last_to_the_processor(self, serialize: Any) -> Any:
        """Its default depends on the model, and a config that is written out must load as the same one."""
        dumped = serialize(self)
        if self.processor and "batch" in dumped and "last" not in self.batch.model_fields_set:
            dumped["batch"]["last"] = None
        return dumped

    @model_validator(mode="after")
    def _check_speech_keys(self) -> Self:
        if self.max_seconds and self.min_seconds > self.max_seconds:
            raise ValueError("min_seconds is above max_seconds, which leaves nothing; correct one")
        if self.processor and (clashes := self.changed("normalize", "deltas", "stack", "ctc_stride")):
            raise ValueError(f"`processor` makes the inputs that its model expects; remove `{clashes[0]}`")
        if self.crop and self.max_tokens:
            raise ValueError("a cropped clip has no tokens; remove `max_tokens` or `crop`")
        for_features = self.changed("dtype", "deltas", "stack")
        for_features += [f"normalize: {self.normalize}"] if self.normalize not in ("none", "utterance") else []
        for_features += sorted({step.name for step in self.augment if step.name in FEATURE_STEPS})
        if self.output == "audio" and (keys := " and ".join(for_features)):
            raise ValueError(f"`output: audio` gives the plain float32 waveform; remove {keys}, which act on features")
        return self
