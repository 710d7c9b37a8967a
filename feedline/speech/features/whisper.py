"""What Whisper's extractor does in its own way. Only frames with audio are computed: the rest are one value."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Floats, kernel, simd
from feedline.compiled.floats import convert_row
from feedline.compiled.memory import address_of, fence
from feedline.compiled.simd import VECTOR_SIZE
from feedline.speech.config import FeatureSettings

# Whisper keeps this many powers of ten below an utterance's peak, and then takes (x + 4) / 4.
_RANGE = 8
_SILENCE = (np.log10(1e-10) + 4) / 4


def padded_samples(settings: FeatureSettings) -> int:
    return settings.whisper.seconds * settings.sample_rate if settings.whisper else 0


def padded_frames(settings: FeatureSettings) -> int:
    return padded_samples(settings) // settings.hop


def frame_count(samples: Any, settings: FeatureSettings) -> Any:
    """The frames whose window reaches the audio."""
    reached = -(-(samples + settings.fft_length // 2) // settings.hop)
    return np.where(samples <= padded_samples(settings), np.minimum(reached, padded_frames(settings)), reached)


class WhisperLayout:
    """Takes the place of `DeltasAndStacking`, as the last step of the features."""

    changes_shape = True

    def __init__(self, settings: FeatureSettings) -> None:
        self._frames = padded_frames(settings)

    def length(self, frames: Any) -> Any:
        return frames

    def shape(self, frames: int, width: int) -> tuple[int, int]:
        return width, self._frames

    def apply(self, features: Floats, lengths: NDArray[np.int32], out: NDArray[Any]) -> None:
        _pad_and_transpose(features, lengths, out)


@kernel(release_gil=True)
def compress_range(log_mels: Floats) -> None:
    """In place, on a flat array."""
    floor = _peak(log_mels) - np.float32(_RANGE)
    for position in range(len(log_mels)):
        value = log_mels[position]
        log_mels[position] = ((floor if value < floor else value) + np.float32(4)) / np.float32(4)


@kernel(release_gil=True)
def _pad_and_transpose(features: Floats, lengths: NDArray[np.int32], out: NDArray[Any]) -> None:
    """From [rows, frames, mels] to the model's [rows, mels, frames], each row going on as silence would."""
    mels = features.shape[2]
    bands = np.empty((VECTOR_SIZE, out.shape[2]), np.float32)
    for slot, length in enumerate(lengths):
        frames = features[slot]
        bands[:, length:] = max(_peak(frames[:length].reshape(-1)) - _RANGE / 4, _SILENCE)
        for first in range(0, mels, VECTOR_SIZE):
            count = min(mels - first, VECTOR_SIZE)
            in_squares = length - length % VECTOR_SIZE if count == VECTOR_SIZE else 0
            for frame in range(0, in_squares, VECTOR_SIZE):
                simd.transpose_square(frames, (frame, first), bands, (0, frame))
            for frame in range(in_squares, length):
                for band in range(count):
                    bands[band, frame] = frames[frame, first + band]
            convert_row(bands[:count].reshape(-1), out[slot, first : first + count].reshape(-1))
    fence()


@kernel(inner=True)
def _peak(values: Floats) -> np.float32:
    whole = len(values) - len(values) % VECTOR_SIZE
    highest = simd.broadcast(-np.inf)
    for start in range(0, whole, VECTOR_SIZE):
        highest = simd.maximum(highest, simd.load_at(address_of(values) + 4 * start))
    lanes = np.empty(VECTOR_SIZE, np.float32)
    simd.store_at(address_of(lanes), highest)
    peak = np.float32(-np.inf)
    for value in lanes:
        peak = max(peak, value)
    for value in values[whole:]:
        peak = max(peak, value)
    return peak
