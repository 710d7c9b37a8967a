"""Log-mels and MFCCs: as Kaldi makes them, or with librosa's centred frames, Hann window and Slaney filters."""

from typing import Any

import numpy as np
import scipy.fft
from numpy.typing import NDArray

from feedline.compiled import kernel
from feedline.config.speech import FeatureSettings
from feedline.errors import ConfigError
from feedline.speech import kaldi

Floats = NDArray[np.float32]

POWER_FLOOR = 1e-10
# Frames are transformed in blocks of about this many values, which stay in the processor's cache.
_BLOCK_VALUES = 1 << 16

# Slaney's scale is linear up to 1 kHz and logarithmic above.
_KNEE_HZ, _KNEE_MEL = 1000.0, 15.0
_MELS_PER_LOG = 27 / np.log(6.4)


def frame_count(samples: Any, settings: FeatureSettings) -> Any:
    """For a number of samples, or an array of them. Kaldi gives no frame to a sound that is too short."""
    return kaldi.frame_count(samples, settings, settings.kaldi) if settings.kaldi else 1 + samples // settings.hop


class MelTransform:
    def __init__(self, settings: FeatureSettings) -> None:
        self._settings, self._hop, self._fft_size = settings, settings.hop, settings.fft_size
        if style := settings.kaldi:
            self._window, self._filters = kaldi.window(settings, style), kaldi.mel_filters(settings)
            self._start, self._floor = kaldi.first_sample(settings, style), kaldi.POWER_FLOOR
        else:
            self._window, self._filters = hann_window(settings), mel_filters(settings)
            self._start, self._floor = -((settings.window + 1) // 2), POWER_FLOOR
        used = self._filters > 0
        if not used.any(axis=1).all():
            raise ConfigError(
                f"`preprocess.speech`: {settings.mels} mels are too many for a {settings.window_ms:g} ms window at "
                f"{settings.sample_rate} Hz, so some would always be empty. Lower mels or raise window_ms."
            )
        self._spans = np.stack([used.argmax(axis=1), used.shape[1] - used[:, ::-1].argmax(axis=1)], axis=1)

    def __call__(self, samples: Floats) -> Floats:
        """[frames, values] from contiguous mono samples; at least one frame."""
        settings, style = self._settings, self._settings.kaldi
        total = max(int(frame_count(len(samples), settings)), 1)
        features, energy = np.empty((total, settings.mels), np.float32), np.empty(total, np.float32)
        block = np.zeros((min(max(_BLOCK_VALUES // self._fft_size, 1), total), self._fft_size), np.float32)
        for first in range(0, total, len(block)):
            frames, start = block[: total - first], first * self._hop + self._start
            if style:
                shaping = (float(style.scale), float(style.preemphasis))
                kaldi.cut_frames(samples, start, self._hop, self._window, shaping, frames, energy[first:])
            else:
                _cut_frames(samples, start, self._hop, self._window, frames)
            spectrum = scipy.fft.rfft(frames).view(np.float32)
            _mel_power(spectrum, self._filters, self._spans, self._floor, features[first : first + len(frames)])
        np.log(features, out=features)
        return self._cepstra(features, energy) if settings.mfcc else features

    def _cepstra(self, log_mels: Floats, energy: Floats) -> Floats:
        count, style = self._settings.width, self._settings.kaldi
        cepstra: Floats = np.ascontiguousarray(scipy.fft.dct(log_mels, norm="ortho")[:, :count])
        if style:
            cepstra *= kaldi.lifter(count, style).astype(np.float32)
            if style.energy:
                cepstra[:, 0] = np.log(np.maximum(energy, self._floor))
        return cepstra


def hann_window(settings: FeatureSettings) -> Floats:
    """Frame t starts at the sample `t * hop - (window + 1) // 2`."""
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
    frequencies = np.fft.rfftfreq(settings.fft_size, 1 / settings.sample_rate)
    triangles = [
        np.interp(frequencies, (left, peak, right), (0, 2 / (right - left), 0))
        for left, peak, right in zip(corners, corners[1:], corners[2:], strict=False)
    ]
    return np.array(triangles, np.float32)


@kernel(release_gil=True)
def _cut_frames(samples: Floats, start: int, hop: int, window: Floats, frames: Floats) -> None:
    # The window sits at the left of each frame rather than in its middle: a shift leaves the power as it is.
    for number in range(len(frames)):
        origin = start + number * hop
        low = min(max(-origin, 0), len(window))
        high = max(min(len(samples) - origin, len(window)), low)
        frame = frames[number]
        frame[:low] = 0
        frame[high : len(window)] = 0
        target, source, weights = frame[low:high], samples[origin + low : origin + high], window[low:high]
        for position in range(len(target)):
            target[position] = source[position] * weights[position]


@kernel(release_gil=True)
def _mel_power(spectrum: Floats, filters: Floats, spans: NDArray[np.int64], floor: float, out: Floats) -> None:
    """`spectrum` is [frames, frequencies * (real, imaginary)]."""
    # Filters are only a few frequencies wide, so the vectorised loop has to run across frames.
    count, frequencies = len(spectrum), filters.shape[1]
    power = np.empty((frequencies, count + 8), np.float32)  # A stride of a power of two would thrash the cache.
    for frame in range(count):
        values = spectrum[frame]
        for frequency in range(frequencies):
            real, imaginary = values[2 * frequency], values[2 * frequency + 1]
            power[frequency, frame] = real * real + imaginary * imaginary
    total = np.empty(count, np.float32)
    for mel in range(len(filters)):
        total[:] = 0
        for frequency in range(spans[mel, 0], spans[mel, 1]):
            weight, row = filters[mel, frequency], power[frequency]
            for frame in range(count):
                total[frame] += weight * row[frame]
        for frame in range(count):
            out[frame, mel] = max(total[frame], np.float32(floor))
