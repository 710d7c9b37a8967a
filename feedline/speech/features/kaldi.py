"""What Kaldi's `compute-fbank-feats` and `compute-mfcc-feats` do in their own way: frames, window and filters."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Doubles, Floats, kernel
from feedline.speech.config import FeatureSettings, KaldiSettings

POWER_FLOOR = float(np.finfo(np.float32).eps)


class Framing(NamedTuple):
    """How audio is cut into frames. Only Kaldi's way uses `scale` and `preemphasis`."""

    first_sample: int
    hop: int
    window: Floats
    like_kaldi: bool = False
    scale: np.float32 = np.float32(1)
    preemphasis: np.float32 = np.float32(0)
    reflects: bool = False
    least_samples: int = 0
    """Shorter audio is padded with zeros before its ends are reflected."""


def frame_count(samples: Any, settings: FeatureSettings, kaldi: KaldiSettings) -> Any:
    if kaldi.snip_edges:
        return np.maximum(1 + (samples - settings.window) // settings.hop, 0)
    return (samples + settings.hop // 2) // settings.hop


def framing(settings: FeatureSettings, kaldi: KaldiSettings) -> Framing:
    first_sample = 0 if kaldi.snip_edges else settings.hop // 2 - settings.window // 2
    shapes = {"hamming": np.hamming(settings.window), "hanning": np.hanning(settings.window)}
    window = np.array(shapes.get(kaldi.window, np.abs(shapes["hanning"]) ** 0.85), np.float32)
    return Framing(first_sample, settings.hop, window, True, np.float32(kaldi.scale), np.float32(kaldi.preemphasis))


def mel_filters(settings: FeatureSettings) -> Floats:
    """Triangles of height 1 on the HTK mel scale, [mels, frequencies]."""
    low, high = _mel(np.array([settings.min_hz, settings.top_hz]))
    corners = np.linspace(low, high, settings.mels + 2)
    bins = _mel(np.fft.rfftfreq(settings.fft_length, 1 / settings.sample_rate))
    return np.array([np.interp(bins, corners[mel : mel + 3], (0, 1, 0)) for mel in range(settings.mels)], np.float32)


def lifter(coefficients: int, kaldi: KaldiSettings) -> Doubles:
    return 1 + kaldi.lifter / 2 * np.sin(np.pi * np.arange(coefficients) / kaldi.lifter)


def _mel(hz: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(1127 * np.log1p(hz / 700))


@kernel(inner=True, fastmath={"reassoc"})
def cut_frames(samples: Floats, start: int, framing: Framing, frames: Floats, energy: Floats) -> None:
    """`energy` gets each frame's energy, as it is before pre-emphasis and the window."""
    _, hop, weights, _, scale, emphasis, _, _ = framing
    size = len(weights)
    raw = np.empty(size, np.float32)
    for number in range(len(frames)):
        origin = start + number * hop
        source = samples[max(origin, 0) : origin + size]
        if len(source) < size:  # The audio is mirrored at its ends.
            for position in range(size):
                index = (origin + position) % (2 * len(samples))
                raw[position] = samples[min(index, 2 * len(samples) - 1 - index)]
            source = raw
        total = np.float32(0)
        power = np.float32(0)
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
