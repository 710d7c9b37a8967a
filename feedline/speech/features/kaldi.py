"""What Kaldi's `compute-fbank-feats` and `compute-mfcc-feats` do in their own way: frames, window and filters."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import kernel
from feedline.speech.config import FeatureSettings, KaldiSettings

Floats = NDArray[np.float32]

POWER_FLOOR = float(np.finfo(np.float32).eps)


def frame_count(samples: Any, settings: FeatureSettings, kaldi: KaldiSettings) -> Any:
    if kaldi.snip_edges:
        return np.maximum(1 + (samples - settings.window) // settings.hop, 0)
    return (samples + settings.hop // 2) // settings.hop


def first_sample(settings: FeatureSettings, kaldi: KaldiSettings) -> int:
    return 0 if kaldi.snip_edges else settings.hop // 2 - settings.window // 2


def window(settings: FeatureSettings, kaldi: KaldiSettings) -> Floats:
    shapes = {"hamming": np.hamming(settings.window), "hanning": np.hanning(settings.window)}
    return np.array(shapes.get(kaldi.window, np.abs(shapes["hanning"]) ** 0.85), np.float32)


def mel_filters(settings: FeatureSettings) -> Floats:
    """Triangles of height 1 on the HTK mel scale, [mels, frequencies]."""
    low, high = _mel(np.array([settings.min_hz, settings.top_hz]))
    corners = np.linspace(low, high, settings.mels + 2)
    places = _mel(np.fft.rfftfreq(settings.fft_size, 1 / settings.sample_rate))
    return np.array([np.interp(places, corners[mel : mel + 3], (0, 1, 0)) for mel in range(settings.mels)], np.float32)


def lifter(coefficients: int, kaldi: KaldiSettings) -> NDArray[np.float64]:
    if not kaldi.lifter:
        return np.ones(coefficients)
    return 1 + kaldi.lifter / 2 * np.sin(np.pi * np.arange(coefficients) / kaldi.lifter)


def _mel(hz: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(1127 * np.log1p(hz / 700))


@kernel(inner=True, fastmath={"reassoc"})
def cut_frames(
    samples: Floats, start: int, hop: int, weights: Floats, shaping: tuple[float, float], frames: Floats, energy: Floats
) -> None:
    """`shaping` is (scale, pre-emphasis). `energy` gets each frame's, as it is before pre-emphasis and window."""
    size = len(weights)
    scale = np.float32(shaping[0])
    emphasis = np.float32(shaping[1])
    raw = np.empty(size, np.float32)
    for number in range(len(frames)):
        origin = start + number * hop
        source = samples[max(origin, 0) : origin + size]
        if len(source) < size:  # The sound is mirrored at its ends.
            for position in range(size):
                place = (origin + position) % (2 * len(samples))
                raw[position] = samples[min(place, 2 * len(samples) - 1 - place)]
            source = raw
        total = power = np.float32(0)
        for position in range(size):
            total += source[position]
        mean = total / np.float32(size)
        for position in range(size):
            raw[position] = (source[position] - mean) * scale
        for position in range(size):
            power += raw[position] * raw[position]
        energy[number] = power
        frame = frames[number, 1:]
        later = raw[1:]
        later_weights = weights[1:]
        frames[number, 0] = (raw[0] - emphasis * raw[0]) * weights[0]
        for position in range(size - 1):
            frame[position] = (later[position] - emphasis * raw[position]) * later_weights[position]
