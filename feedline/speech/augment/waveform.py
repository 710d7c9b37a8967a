"""Augmentation of the waveform: speed, gain, reverberation and noise."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np

from feedline.compiled import Doubles, Integers
from feedline.config.storage import StorageSettings
from feedline.errors import ConfigError
from feedline.plan.order import AUGMENT, uniforms
from feedline.plan.plan import BatchIndices
from feedline.speech.audio.samples import Samples, change_speed, length_at_speed, to_float
from feedline.speech.augment.settings import Noise, SpeechAugmentStep
from feedline.speech.stored import StoredSpeech, open_speech
from feedline.store.reader import Store

Draws = dict[int, Doubles]
"""[rows, 4] for each step, by its position in `augment`."""


class WaveformSteps:
    def __init__(self, speech: StoredSpeech, augment: list[SpeechAugmentStep], seed: int) -> None:
        self._seed = seed
        self._rate = speech.feature_settings.sample_rate
        # Noise can be mixed into stored features too.
        names = ("speed", "gain", "reverb") if speech.stored_as == "logmel" else ("speed", "gain", "reverb", "noise")
        # A step's position in the whole list seeds its random numbers.
        self._steps = {number: step for number, step in enumerate(augment) if step.name in names}
        if self._steps and speech.stored_as == "logmel":
            name = next(iter(self._steps.values())).name
            copies = ", or store copies with `preprocess.speech.speeds`" if name == "speed" else ""
            raise ConfigError(
                f"{speech.store.folder} stores features, and `{name}` acts on the waveform. "
                f"Preprocess with `store: pcm` or `store: flac`{copies}."
            )
        self._speeds = {number: step.speed.factors for number, step in self._steps.items() if step.speed}
        self.speeds = list(self._speeds.values())
        self._recordings = {
            number: _open_recordings(step.settings.dataset, step.name, self._rate, speech.store.storage)
            for number, step in self._steps.items()
            if (step.noise or step.reverb) and step.settings.dataset
        }

    def __bool__(self) -> bool:
        return bool(self._steps)

    def longest(self, samples: Any) -> Any:
        return functools.reduce(length_at_speed, map(min, self.speeds), samples)

    def shortest(self, samples: Any) -> Any:
        return functools.reduce(length_at_speed, map(max, self.speeds), samples)

    def draw(self, indices: BatchIndices) -> Draws:
        return {
            number: uniforms((self._seed, indices.epoch, AUGMENT, number), indices.items, 4) for number in self._steps
        }

    def lengths_after(self, samples: Integers, draws: Draws) -> Integers:
        return functools.reduce(length_at_speed, self._factors(draws), samples)

    def lengths_before(self, samples: Integers, draws: Draws) -> Integers:
        """The fewest that give at least so many."""
        for factors in reversed(self._factors(draws)):
            samples = np.ceil(samples * factors).astype(np.int64)
        return samples

    def __call__(self, signals: list[Samples], draws: Draws, slot: int) -> list[Samples]:
        """`signals` is the audio, and perhaps its target, which keeps the same speed and level, and stays clean."""
        for number, step in self._steps.items():
            own = draws[number][slot]
            if step.speed:
                factor = step.speed.factors[int(own[0] * len(step.speed.factors))]
                signals = [change_speed(each, factor, self._rate) for each in signals]
            elif own[0] >= step.settings.probability:
                continue
            elif step.gain:
                signals = [each * np.float32(10 ** (step.gain.db * (2 * own[1] - 1) / 20)) for each in signals]
            elif step.noise:
                signals[0] = _with_noise(signals[0], step.noise, self._recordings.get(number), own)
            else:
                signals[0] = _reverberated(signals[0], self._recordings[number], own)
        return signals

    def _factors(self, draws: Draws) -> list[Doubles]:
        return [np.take(own, (draws[number][:, 0] * len(own)).astype(int)) for number, own in self._speeds.items()]


def _open_recordings(dataset: Path, step: str, rate: int, storage: StorageSettings) -> Store:
    advice = (
        "Make one with: feedline preprocess --source FOLDER --out DATASET "
        f"--set 'preprocess.speech={{store: pcm, sample_rate: {rate}}}'"
    )
    speech = open_speech(dataset, f"{step}.dataset", advice, storage)
    if speech.stored_as != "pcm" or speech.feature_settings.sample_rate != rate:
        raise ConfigError(f"`{step}.dataset`: {dataset} does not store pcm at {rate} Hz. {advice}")
    return speech.store


def _with_noise(samples: Samples, step: Noise, store: Store | None, draws: Doubles) -> Samples:
    noise = _excerpt(store, len(samples), draws)
    if not (noise_power := _power(noise)):
        return samples
    ratio = 10 ** ((step.snr_db[0] + draws[1] * (step.snr_db[-1] - step.snr_db[0])) / 10)
    return np.asarray(samples + noise * np.float32(math.sqrt(_power(samples) / noise_power / ratio)))


def _excerpt(store: Store | None, length: int, draws: Doubles) -> Samples:
    if store is None:
        return np.random.default_rng(int(draws[2] * 2**53)).standard_normal(length, np.float32)
    row = int(draws[2] * len(store.index))
    available = store.index.value("samples", row)
    if available < length:
        return np.resize(np.roll(to_float(store.read("pcm", row)), int(draws[3] * available)), length)
    start = int(draws[3] * (available - length + 1))
    return to_float(store.read("pcm", row, range(start, start + length)))


def _reverberated(samples: Samples, store: Store, draws: Doubles) -> Samples:
    """As in Kaldi, the response's peak is the direct sound, and is not delayed."""
    import scipy.fft  # Slow to import, and seldom needed.

    response = to_float(store.read("pcm", int(draws[1] * len(store.index))))
    size = scipy.fft.next_fast_len(len(samples) + len(response) - 1, real=True)
    convolved = scipy.fft.irfft(scipy.fft.rfft(samples, size) * scipy.fft.rfft(response, size), size)
    echoed: Samples = convolved[np.abs(response).argmax() :][: len(samples)]
    power = _power(echoed)
    return echoed * np.float32(math.sqrt(_power(samples) / power)) if power else samples


def _power(samples: Samples) -> float:
    return float(np.square(samples).sum(dtype=np.float64))
