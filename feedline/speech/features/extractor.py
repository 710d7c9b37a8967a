"""The feature function, for use on one file or array."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline.config.document import Document
from feedline.config.load import validate
from feedline.errors import ConfigError
from feedline.speech.audio.recording import read_recording
from feedline.speech.audio.samples import as_frames, conform
from feedline.speech.config import Deltas, FeatureSettings, Stacking
from feedline.speech.features.deltas import DeltasAndStacking, normalize_each
from feedline.speech.features.mel import MelTransform


class _AllSettings(FeatureSettings):
    per_utterance: bool = False
    deltas: Deltas = 0
    stack: Stacking = Stacking(frames=1)


class LogMel:
    """Turns sound into features with the code that preprocessing and the pipeline use.

    `settings` are the feature keys of `preprocess.speech`, and `deltas` and `stack` as in `pipeline`. The features
    are normalised with `mean` and `std`, one value a mel, or with `per_utterance=True` by their own.
    `builder.feature_extractor()` gives the one that matches a pipeline.
    """

    def __init__(self, *, mean: ArrayLike | None = None, std: ArrayLike | None = None, **settings: Any) -> None:
        self._settings = validate(_AllSettings, Document("LogMel", settings))
        self._transform = MelTransform(self._settings)
        self._context = DeltasAndStacking(self._settings.deltas, self._settings.stack)
        self._statistics: dict[str, NDArray[np.float32]] = {}
        if mean is not None or std is not None:
            self._statistics = {"mean": np.asarray(mean, np.float32), "std": np.asarray(std, np.float32)}
            shapes = {values.shape for values in self._statistics.values()}
            if shapes != {(self._settings.width,)} or not (self._statistics["std"] > 0).all():
                raise ConfigError(f"LogMel: give both mean and a positive std, each with {self._settings.width} values")

    def __call__(
        self, audio: str | os.PathLike[str] | ArrayLike, sample_rate: int | None = None
    ) -> NDArray[np.float32]:
        """[frames, values] for an audio file, or for samples: float in ±1 or int16, [time] or [time, channels].

        `sample_rate` is the rate of the samples, if it is not the features' own.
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
        features = self._transform(samples)
        if self._statistics:
            features -= self._statistics["mean"]
            features *= 1 / self._statistics["std"]
        lengths = np.array([len(features)], np.int32)
        if self._settings.per_utterance:
            normalize_each(features[None], lengths)
        if not self._context.changes_shape:
            return features
        out = np.empty((self._context.length(len(features)), features.shape[1] * self._context.widening), np.float32)
        self._context.apply(features[None], lengths, out[None])
        return out

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, to save beside a model: `LogMel(**saved)` is the same function."""
        return self._settings.model_dump() | {name: values.tolist() for name, values in self._statistics.items()}


def feature_keys(speech_settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in speech_settings.items() if key in FeatureSettings.model_fields}
