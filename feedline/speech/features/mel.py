"""Log-mels and MFCCs: Kaldi's, Whisper's, or with librosa's centred frames, Hann window and Slaney filters."""

import math
from typing import Any, NamedTuple

import numpy as np

from feedline.compiled import Floats, Integers, kernel, simd
from feedline.compiled.memory import address_of, copy_bytes
from feedline.compiled.simd import VECTOR_SIZE, broadcast
from feedline.errors import ConfigError
from feedline.speech.config import FeatureSettings
from feedline.speech.features import kaldi, whisper
from feedline.speech.features.fft import FftTables, power_spectra

# Slaney's scale is linear up to 1 kHz and logarithmic above.
_KNEE_HZ = 1000.0
_KNEE_MEL = 15.0
_MELS_PER_LOG = 27 / np.log(6.4)


def frame_count(samples: Any, settings: FeatureSettings) -> Any:
    """For a number of samples, or an array of them. Kaldi gives no frame to audio that is too short."""
    if settings.kaldi:
        return kaldi.frame_count(samples, settings, settings.kaldi)
    if settings.whisper:
        return whisper.frame_count(samples, settings)
    return 1 + (samples - settings.fft_length % 2) // settings.hop


class _Filters(NamedTuple):
    weights: Floats
    """The weights that are not zero, one mel after another."""
    spans: Integers
    """Each mel's first frequency, and the one after its last."""
    floor: float
    of_magnitudes: bool
    log_scale: float
    """Multiplies the natural logarithm."""


class MelTransform:
    def __init__(self, settings: FeatureSettings) -> None:
        self._settings = settings
        self._fft_tables = FftTables.of_size(settings.fft_length)
        if style := settings.kaldi:
            self._framing = kaldi.framing(settings, style)
            filters = kaldi.mel_filters(settings)
            floor = kaldi.POWER_FLOOR
        else:
            self._framing = kaldi.Framing(
                (settings.fft_length - settings.window) // 2 - settings.fft_length // 2,
                settings.hop,
                hann_window(settings),
                reflects=settings.edges == "reflect" or bool(settings.whisper),
                least_samples=whisper.padded_samples(settings),
            )
            filters = mel_filters(settings)
            floor = settings.floor
        used = filters > 0
        if not used.any(axis=1).all():
            raise ConfigError(
                f"`preprocess.speech`: {settings.mels} mels are too many for a window of {settings.window} samples at "
                f"{settings.sample_rate} Hz, so some would always be empty. Lower mels or raise window_ms."
            )
        firsts = used.argmax(axis=1)
        spans = np.stack([firsts, firsts + used.sum(axis=1)], axis=1)
        log_scale = 1 / math.log(10) if settings.log == "log10" or settings.whisper else 1.0
        self._filters = _Filters(filters[used], spans, float(floor), settings.spectrum == "magnitude", log_scale)

    def __call__(self, samples: Floats) -> Floats:
        """[frames, values] from contiguous mono samples; at least one frame."""
        total = max(int(frame_count(len(samples), self._settings)), 1)
        features = np.empty((total, self._settings.mels), np.float32)
        energy = np.empty(total, np.float32)
        framing = self._framing
        if 0 < framing.least_samples < len(samples):  # Too long for Whisper, so it has no end to be reflected at.
            framing = framing._replace(least_samples=len(samples) + 2 * self._settings.fft_length)
        _log_mels(samples, framing, self._fft_tables, self._filters, features, energy)
        if self._settings.whisper:
            whisper.compress_range(features.reshape(-1))
        return self._cepstra(features, energy) if self._settings.mfcc else features

    def _cepstra(self, log_mels: Floats, energy: Floats) -> Floats:
        import scipy.fft  # Slow to import, and seldom needed.

        style = self._settings.kaldi
        cepstra: Floats = np.ascontiguousarray(scipy.fft.dct(log_mels, norm="ortho")[:, : self._settings.width])
        if style and style.lifter:
            cepstra *= kaldi.lifter(self._settings.width, style).astype(np.float32)
        if style and style.energy:
            cepstra[:, 0] = np.log(np.maximum(energy, self._filters.floor))
        return cepstra


def hann_window(settings: FeatureSettings) -> Floats:
    """With an even FFT size, frame t starts at the sample `t * hop - (window + 1) // 2`."""
    return np.array(0.5 - 0.5 * np.cos(2 * np.pi * np.arange(settings.window) / settings.window), np.float32)


def mel_filters(settings: FeatureSettings) -> Floats:
    """Triangles of equal area, [mels, frequencies]."""
    hz = np.array([settings.min_hz, settings.top_hz])
    above = _KNEE_MEL + np.log(np.maximum(hz, _KNEE_HZ) / _KNEE_HZ) * _MELS_PER_LOG
    low, high = np.where(hz < _KNEE_HZ, hz * _KNEE_MEL / _KNEE_HZ, above)
    mel = np.linspace(low, high, settings.mels + 2)
    corners = np.where(
        mel < _KNEE_MEL, mel * _KNEE_HZ / _KNEE_MEL, _KNEE_HZ * np.exp((mel - _KNEE_MEL) / _MELS_PER_LOG)
    )
    frequencies = np.fft.rfftfreq(settings.fft_length, 1 / settings.sample_rate)
    triangles = [
        np.interp(frequencies, (left, peak, right), (0, 2 / (right - left), 0))
        for left, peak, right in zip(corners, corners[1:], corners[2:], strict=False)
    ]
    return np.array(triangles, np.float32)


@kernel(release_gil=True)
def _log_mels(
    samples: Floats, framing: kaldi.Framing, fft_tables: FftTables, filters: _Filters, out: Floats, energy: Floats
) -> None:
    """Eight frames at a time go all the way from samples to logarithms, without leaving the nearest cache."""
    size = -(-len(fft_tables.twiddles) // VECTOR_SIZE) * VECTOR_SIZE
    mels = out.shape[1]
    frames = simd.aligned_zeros(VECTOR_SIZE, size)
    by_time = simd.aligned_zeros(size, VECTOR_SIZE)
    power = simd.aligned_zeros(size, VECTOR_SIZE)
    by_mel = simd.aligned_zeros(mels + VECTOR_SIZE, VECTOR_SIZE)
    by_frame = simd.aligned_zeros(VECTOR_SIZE, mels + VECTOR_SIZE)
    for first in range(0, len(out), VECTOR_SIZE):
        count = min(len(out) - first, VECTOR_SIZE)
        start = framing.first_sample + first * framing.hop
        if framing.like_kaldi:
            kaldi.cut_frames(samples, start, framing, frames[:count], energy[first:])
        else:
            _cut_frames(samples, start, framing, frames[:count])
        for time in range(0, size, VECTOR_SIZE):
            simd.transpose_square(frames, (0, time), by_time, (time, 0))
        power_spectra(by_time, fft_tables, power)
        _filter(power, filters, by_mel)
        for mel in range(0, mels, VECTOR_SIZE):
            simd.transpose_square(by_mel, (mel, 0), by_frame, (0, mel))
        for frame in range(count):
            copy_bytes(address_of(out[first + frame]), address_of(by_frame[frame]), out.strides[0])


@kernel(inner=True)
def _cut_frames(samples: Floats, start: int, framing: kaldi.Framing, frames: Floats) -> None:
    window = framing.window
    period = max(2 * max(len(samples), framing.least_samples) - 2, 1)
    # The window sits at the left of each frame rather than in its middle: a shift leaves the power as it is.
    for number in range(len(frames)):
        origin = start + number * framing.hop
        low = min(max(-origin, 0), len(window))
        high = max(min(len(samples) - origin, len(window)), low)
        if high - low < len(window):
            for position in range(len(window)):
                place = (origin + position) % period
                place = min(place, period - place)
                is_mirrored = framing.reflects and place < len(samples)
                frames[number, position] = samples[place] * window[position] if is_mirrored else 0
        for position in range(np.uint64(low), np.uint64(high)):
            frames[number, position] = samples[np.uint64(origin + np.int64(position))] * window[position]


@kernel(inner=True)
def _filter(power: Floats, filters: _Filters, out: Floats) -> None:
    weights, spans, floor, of_magnitudes, log_scale = filters
    for frequency in range(spans[-1, 1] if of_magnitudes else 0):
        simd.store_vector(power, frequency, simd.sqrt(simd.load_vector(power, frequency)))
    used = np.uint64(0)
    for mel in range(len(spans)):
        total = broadcast(0)
        for frequency in range(spans[mel, 0], spans[mel, 1]):
            total = total + broadcast(weights[used]) * simd.load_vector(power, frequency)
            used += np.uint64(1)
        simd.store_vector(out, mel, simd.maximum(total, broadcast(floor)))
    for mel in range(len(spans)):
        simd.store_vector(out, mel, simd.log(simd.load_vector(out, mel)) * broadcast(log_scale))
