"""The feature function, for use on one file or array."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from feedline.compiled import Floats
from feedline.config.document import Document
from feedline.config.load import validate
from feedline.errors import ConfigError
from feedline.speech.audio.recording import read_recording
from feedline.speech.audio.samples import as_frames, conform
from feedline.speech.config import Deltas, FeatureSettings, Stacking
from feedline.speech.features.deltas import DeltasAndStacking
from feedline.speech.features.mel import MelTransform
from feedline.speech.features.normalization import normalize, normalize_each


class _AllSettings(FeatureSettings):
    per_utterance: bool = False
    deltas: Deltas = 0
    stack: Stacking = Stacking(frames=1)


class LogMel:
    """Computes features with the code that preprocessing and the pipeline use, for inference.

    `builder.feature_extractor()` gives the one that matches a pipeline.

    Args:
        mean: With `std`, normalises the features. One value for each mel, or for each MFCC.
        std: The standard deviations that go with `mean`.
        **settings: The feature keys of `preprocess.speech`, such as `sample_rate`, `mels` and `kaldi`; `deltas` and
            `stack` as in `pipeline`; and `per_utterance=True` to normalise each utterance by its own statistics.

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
        self._deltas = DeltasAndStacking(self._settings.deltas, self._settings.stack)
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
            A float32 array [frames, values], with at least one frame.

        Raises:
            ConfigError: If the samples have another dtype or shape, or are not finite.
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
        features = self._transform(samples)
        if self._statistics:
            scale = np.reciprocal(self._statistics["std"])
            normalize(features.reshape(-1), self._statistics["mean"], scale, None, None)
        lengths = np.array([len(features)], np.int32)
        if self._settings.per_utterance:
            normalize_each(features[None], lengths)
        if not self._deltas.changes_shape:
            return features
        out = np.empty((self._deltas.length(len(features)), features.shape[1] * self._deltas.widening), np.float32)
        self._deltas.apply(features[None], lengths, out[None])
        return out

    def to_dict(self) -> dict[str, Any]:
        """The constructor's arguments, to save beside a model.

        Returns:
            Plain JSON values. `LogMel(**saved)` is the same function.
        """
        return self._settings.model_dump() | {name: values.tolist() for name, values in self._statistics.items()}


def feature_keys(speech_settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in speech_settings.items() if key in FeatureSettings.model_fields}
