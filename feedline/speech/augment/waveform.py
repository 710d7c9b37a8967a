"""Augmentation of the waveform: speed, gain and noise."""

import functools
import math
from typing import Any

import numpy as np
import soxr

from feedline.compiled import Doubles
from feedline.errors import ConfigError
from feedline.plan.order import AUGMENT, uniforms
from feedline.speech.audio.samples import Samples, to_float
from feedline.speech.config import Noise, SpeechAugmentStep, Speed
from feedline.speech.stored import StoredSpeech
from feedline.store.reader import Store


class WaveformSteps:
    def __init__(self, speech: StoredSpeech, augment: list[SpeechAugmentStep], seed: int) -> None:
        self._seed = seed
        self._rate = speech.feature_settings.sample_rate
        # A step's position in the whole list seeds its random numbers.
        self._steps = {number: step for number, step in enumerate(augment) if not step.spec_augment}
        if self._steps and speech.stored_as == "logmel":
            raise ConfigError(
                f"{speech.store.folder} stores features, and `{next(iter(self._steps.values())).name}` acts on the "
                "waveform. Preprocess with `store: pcm` or `store: flac`."
            )
        self.speeds = [step.speed.factors for step in self._steps.values() if step.speed]
        self._noises = {
            number: _NoiseSource(step.noise, self._rate) for number, step in self._steps.items() if step.noise
        }

    def __bool__(self) -> bool:
        return bool(self._steps)

    def longest(self, samples: Any) -> Any:
        return functools.reduce(_at_speed, map(min, self.speeds), samples)

    def shortest(self, samples: Any) -> Any:
        return functools.reduce(_at_speed, map(max, self.speeds), samples)

    def __call__(self, samples: Samples, row: int, epoch: int) -> Samples:
        for number, step in self._steps.items():
            draws = uniforms((self._seed, epoch, AUGMENT, number), np.array([row]), 4)[0]
            if step.speed:
                samples = _change_speed(samples, step.speed, draws, self._rate)
            elif step.gain and draws[0] < step.gain.probability:
                samples = samples * np.float32(10 ** (step.gain.db * (2 * draws[1] - 1) / 20))
            elif step.noise and draws[0] < step.noise.probability:
                samples = self._noises[number].mix(samples, draws)
        return samples


def _at_speed(samples: Any, factor: float) -> Any:
    return np.maximum(np.rint(samples / factor), 1).astype(np.int64)


def _change_speed(samples: Samples, step: Speed, draws: Doubles, rate: int) -> Samples:
    """Pitch changes too, as with `sox speed`."""
    factor = step.factors[int(draws[0] * len(step.factors))]
    if factor == 1:
        return samples
    resampled = soxr.resample(samples, rate * factor, rate)
    changed = np.zeros(_at_speed(len(samples), factor), "f")
    changed[: len(resampled)] = resampled[: len(changed)]
    return changed


class _NoiseSource:
    def __init__(self, step: Noise, rate: int) -> None:
        self._low_db = step.snr_db[0]
        self._high_db = step.snr_db[-1]
        self._store = None
        if step.dataset:
            advice = (
                "Make one with: feedline preprocess --source NOISE_FOLDER --out DATASET "
                f"--set 'preprocess.speech={{store: pcm, sample_rate: {rate}}}'"
            )
            try:
                speech = StoredSpeech(Store(step.dataset))
            except ConfigError:
                raise ConfigError(f"`noise.dataset`: {step.dataset} is not a dataset of audio. {advice}") from None
            if speech.stored_as != "pcm" or speech.feature_settings.sample_rate != rate:
                raise ConfigError(f"`noise.dataset`: {step.dataset} does not store pcm at {rate} Hz. {advice}")
            self._store = speech.store

    def mix(self, samples: Samples, draws: Doubles) -> Samples:
        noise = self._excerpt(len(samples), draws)
        if not (noise_power := _power(noise)):
            return samples
        ratio = 10 ** ((self._low_db + draws[1] * (self._high_db - self._low_db)) / 10)
        return np.asarray(samples + noise * np.float32(math.sqrt(_power(samples) / noise_power / ratio)))

    def _excerpt(self, length: int, draws: Doubles) -> Samples:
        if self._store is None:
            return np.random.default_rng(int(draws[2] * 2**53)).standard_normal(length, np.float32)
        row = int(draws[2] * len(self._store.index))
        available = self._store.index.value("samples", row)
        if available < length:
            return np.resize(np.roll(to_float(self._store.read("pcm", row)), int(draws[3] * available)), length)
        start = int(draws[3] * (available - length + 1))
        return to_float(self._store.read("pcm", row, range(start, start + length)))


def _power(samples: Samples) -> float:
    return float(np.square(samples).sum(dtype=np.float64))
