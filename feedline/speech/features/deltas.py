"""What is done to an utterance's features at run time: its own normalisation, deltas and frame stacking."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import kernel
from feedline.compiled.floats import store
from feedline.speech.config import Stacking

Floats = NDArray[np.float32]

# Keeps a band that never varies, such as one above an upsampled corpus's own, from blowing up.
SMALLEST_STD = 0.01
# Kaldi's `add-deltas`: a regression over two frames to each side, and that filter applied to itself.
_SLOPE = np.arange(-2, 3) / 10
_FILTERS = np.array([np.pad([1.0], 4), np.pad(_SLOPE, 2), np.convolve(_SLOPE, _SLOPE)], np.float32)


class DeltasAndStacking:
    def __init__(self, deltas: int, stack: Stacking) -> None:
        self._filters = _FILTERS[: deltas + 1]
        self._stack = stack
        self.widening = (deltas + 1) * stack.frames
        self.changes_shape = self.widening > 1 or stack.step > 1

    def length(self, frames: Any) -> Any:
        return -(-frames // self._stack.step)

    def apply(self, features: Floats, lengths: NDArray[np.int32], out: NDArray[Any]) -> None:
        """From [rows, frames, values] into `out`, which is zero past each row's new length."""
        _add_context(features, lengths, self._filters, self._stack.frames, self._stack.step, out)


@kernel(release_gil=True)
def normalize_each(features: Floats, lengths: NDArray[np.int32]) -> None:
    width = features.shape[2]
    for slot, length in enumerate(lengths):
        sums = np.zeros(width)
        squares = np.zeros(width)
        for frame in range(length):
            values = features[slot, frame]
            for band in range(width):
                sums[band] += np.float64(values[band])
                squares[band] += np.float64(values[band]) * np.float64(values[band])
        mean = np.empty(width, np.float32)
        scale = np.empty(width, np.float32)
        for band in range(width):
            exact = sums[band] / max(length, 1)
            mean[band] = exact
            scale[band] = 1 / np.sqrt(max(squares[band] / max(length, 1) - exact * exact, SMALLEST_STD**2))
        for frame in range(length):
            values = features[slot, frame]
            for band in range(width):
                values[band] = (values[band] - mean[band]) * scale[band]


@kernel(release_gil=True)
def _add_context(
    features: Floats, lengths: NDArray[np.int32], filters: Floats, stacked: int, step: int, out: NDArray[Any]
) -> None:
    """Beyond either end of an utterance, its first or last frame repeats."""
    width = features.shape[2]
    reach = filters.shape[1] // 2
    total = np.empty(width, np.float32)
    for slot, length in enumerate(lengths):
        for place in range(out.shape[1]):
            for part in range(stacked * len(filters)):
                frame = min(place * step + part // len(filters), length - 1)
                taps = filters[part % len(filters)]
                for band in range(width):
                    total[band] = 0
                for tap in range(len(taps) if place * step < length else 0):
                    if taps[tap]:
                        weight = taps[tap]
                        values = features[slot, min(max(frame + tap - reach, 0), length - 1)]
                        for band in range(width):
                            total[band] += weight * values[band]
                target = out[slot, place, part * width :]
                for band in range(width):
                    store(target, band, total[band])
