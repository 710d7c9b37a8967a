"""The feature function, for use on one file or array."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline.config.document import Document
from feedline.config.load import validate
from feedline.config.speech import FeatureSettings
from feedline.errors import ConfigError
from feedline.speech.audio import conform, read_recording
from feedline.speech.mel import MelTransform

_MAX_CHANNELS = 64


class LogMel:
    """Turns sound into features with the code that preprocessing and the pipeline use.

    `settings` are the feature keys of `preprocess.speech`. With `mean` and `std`, one value a mel, the features are
    normalised. `builder.feature_extractor()` gives the one that matches a pipeline.
    """

    def __init__(self, *, mean: ArrayLike | None = None, std: ArrayLike | None = None, **settings: Any) -> None:
        self._settings = validate(FeatureSettings, Document("LogMel", settings))
        self._transform = MelTransform(self._settings)
        self._statistics: dict[str, NDArray[np.float32]] = {}
        if mean is not None or std is not None:
            self._statistics = {"mean": np.asarray(mean, np.float32), "std": np.asarray(std, np.float32)}
            shapes = {values.shape for values in self._statistics.values()}
            if shapes != {(self._settings.mels,)} or not (self._statistics["std"] > 0).all():
                raise ConfigError(f"LogMel: give both mean and a positive std, each with {self._settings.mels} values")

    def __call__(
        self, audio: str | os.PathLike[str] | ArrayLike, sample_rate: int | None = None
    ) -> NDArray[np.float32]:
        """[frames, mels] for a FLAC or WAV file, or for samples: float in ±1 or int16, [time] or [time, channels].

        `sample_rate` is the rate of the samples, if it is not the features' own.
        """
        if isinstance(audio, str | os.PathLike):
            recording = read_recording(Path(audio))
            samples = conform(recording.frames, recording.rate, self._settings, audio)
        else:
            samples = conform(_as_frames(audio), sample_rate or self._settings.sample_rate, self._settings, "audio")
        features = self._transform(samples)
        if self._statistics:
            features -= self._statistics["mean"]
            features *= 1 / self._statistics["std"]
        return features

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, to save beside a model: `LogMel(**saved)` is the same function."""
        return self._settings.model_dump() | {name: values.tolist() for name, values in self._statistics.items()}


def feature_keys(speech_settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in speech_settings.items() if key in FeatureSettings.model_fields}


def _as_frames(audio: ArrayLike) -> NDArray[Any]:
    samples = np.asarray(audio)
    if samples.dtype.kind != "f" and samples.dtype != np.int16:
        raise ConfigError(f"LogMel: samples are {samples.dtype}; pass floats in ±1, or int16")
    frames = samples[:, None] if samples.ndim == 1 else samples
    if frames.ndim != 2 or not 0 < frames.shape[1] <= _MAX_CHANNELS:
        raise ConfigError(f"LogMel: samples have the shape {samples.shape}; pass [time] or [time, channels]")
    return frames
