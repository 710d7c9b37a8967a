"""The feature function, for use on one file or array."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import model_validator

from feedline.compiled import Floats
from feedline.config.document import Document
from feedline.config.load import validate
from feedline.errors import ConfigError
from feedline.speech.audio.recording import read_recording
from feedline.speech.audio.samples import as_frames, conform
from feedline.speech.config import NEWER_FEATURE_KEYS, Deltas, FeatureSettings, Stacking
from feedline.speech.features.deltas import DeltasAndStacking
from feedline.speech.features.mel import MelTransform
from feedline.speech.features.normalization import normalize, normalize_utterance, normalize_waveform
from feedline.speech.features.whisper import WhisperLayout, padded_samples


class _AllSettings(FeatureSettings):
    per_utterance: bool = False
    deltas: Deltas = 0
    stack: Stacking = Stacking(frames=1)
    model_input: Literal["input_features", "input_values"] | None = None

    @model_validator(mode="after")
    def _check_model_input(self) -> Self:
        if self.model_input == "input_features" and not self.whisper:
            raise ValueError("`input_features` are Whisper's; add whisper=True")
        if self.model_input and (keys := self.changed("deltas", "stack")):
            raise ValueError(f"`model_input` is what the model expects; remove `{keys[0]}`")
        return self


class LogMel:
    """Computes features with the code that preprocessing and the pipeline use, for inference.

    `builder.feature_extractor()` gives the one that matches a pipeline.

    Args:
        mean: With `std`, normalises the features. One value for each mel, or for each MFCC.
        std: The standard deviations that go with `mean`.
        **settings: The feature keys of `preprocess.speech`, such as `sample_rate`, `mels` and `kaldi`; `deltas` and
            `stack` as in `pipeline`; and `per_utterance=True` to normalise each utterance by its own statistics.
            `model_input` makes a row of that argument of a Hugging Face model: `"input_features"` for Whisper, or
            `"input_values"`, the waveform, for wav2vec2.

    Raises:
        ConfigError: If a setting is unknown or invalid, or `mean` and `std` do not fit the features.

    Example:
        >>> import numpy as np
        >>> log_mel = feedline.speech.LogMel(mels=40)
        >>> log_mel(np.zeros(16000, np.float32)).shape
        (101, 40)
    """

    def __init__(self, *, mean: ArrayLike | None = None, std: ArrayLike | None = None, **settings: Any) -> None:
        self._settings = validate(_AllSettings, Document("LogMel", settings))
        self._transform = MelTransform(self._settings)
        self._layout: WhisperLayout | DeltasAndStacking = DeltasAndStacking(self._settings.deltas, self._settings.stack)
        if self._settings.model_input == "input_features":
            self._layout = WhisperLayout(self._settings)
        self._statistics: dict[str, Floats] = {}
        if mean is not None or std is not None:
            self._statistics = {"mean": np.asarray(mean, np.float32), "std": np.asarray(std, np.float32)}
            shapes = {values.shape for values in self._statistics.values()}
            if shapes != {(self._settings.width,)} or not (self._statistics["std"] > 0).all():
                raise ConfigError(f"LogMel: give both mean and a positive std, each with {self._settings.width} values")

    def __call__(self, audio: str | os.PathLike[str] | ArrayLike, sample_rate: int | None = None) -> Floats:
        """Compute the features of one utterance.

        Args:
            audio: The path of an audio file, or samples: floats in ±1 or int16, shaped [time] or [time, channels].
            sample_rate: The rate of those samples, if it is not the features' own. They are then resampled.

        Returns:
            A float32 array [frames, values], with at least one frame. With `model_input`, it is [mels, frames] or
            [samples].

        Raises:
            ConfigError: If the samples have another dtype or shape, or are not finite, or too long for Whisper.
            DataError: If the file cannot be decoded, or the audio is empty or lacks the configured channel.
        """
        if isinstance(audio, str | os.PathLike):
            recording = read_recording(Path(audio))
            samples = conform(recording.frames, recording.rate, self._settings, audio)
        else:
            try:
                frames = as_frames(audio)
            except ValueError as error:
                raise ConfigError(f"LogMel: {error}") from None
            samples = conform(frames, sample_rate or self._settings.sample_rate, self._settings, "audio")
        if self._settings.model_input == "input_values":
            values = samples.copy()
            if self._settings.per_utterance:
                normalize_waveform(samples, values)
            return values
        if self._settings.model_input and len(samples) > padded_samples(self._settings):
            seconds, most = np.divide([len(samples), padded_samples(self._settings)], self._settings.sample_rate)
            raise ConfigError(f"LogMel: the audio has {seconds:.1f} s, and Whisper takes {most:g}; cut it into parts")
        features = self._transform(samples)
        if self._statistics:
            scale = np.reciprocal(self._statistics["std"])
            normalize(features.reshape(-1), self._statistics["mean"], scale, None, None)
        if self._settings.per_utterance:
            normalize_utterance(features)
        if not self._layout.changes_shape:
            return features
        out = np.empty(self._layout.shape(*features.shape), np.float32)
        self._layout.apply(features[None], np.array([len(features)], np.int32), out[None])
        return out

    def to_dict(self) -> dict[str, Any]:
        """The constructor's arguments, to save beside a model.

        Returns:
            Plain JSON values. `LogMel(**saved)` is the same function.
        """
        # So that an earlier release can load what uses nothing new.
        newer = {*NEWER_FEATURE_KEYS, "model_input"}
        settings = self._settings.model_dump(exclude=newer.difference(self._settings.changed(*newer)))
        return settings | {name: values.tolist() for name, values in self._statistics.items()}


def feature_keys(speech_settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in speech_settings.items() if key in FeatureSettings.model_fields}
