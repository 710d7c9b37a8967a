"""Deltas and frame stacking, which are applied to features at run time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Floats, kernel
from feedline.compiled.floats import store
from feedline.speech.config import Stacking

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

    def shape(self, frames: int, width: int) -> tuple[int, int]:
        return self.length(frames), width * self.widening

    def apply(self, features: Floats, lengths: NDArray[np.int32], out: NDArray[Any]) -> None:
        """From [rows, frames, values] into `out`, which is zero past each row's new length."""
        _deltas_and_stack(features, lengths, self._filters, self._stack.frames, self._stack.step, out)


@kernel(release_gil=True)
def _deltas_and_stack(
    features: Floats, lengths: NDArray[np.int32], filters: Floats, stacked: int, step: int, out: NDArray[Any]
) -> None:
    """Beyond either end of an utterance, its first or last frame repeats."""
    width = features.shape[2]
    radius = filters.shape[1] // 2
    total = np.empty(width, np.float32)
    for slot, length in enumerate(lengths):
        for output_frame in range(out.shape[1]):
            for part in range(stacked * len(filters)):
                frame = min(output_frame * step + part // len(filters), length - 1)
                taps = filters[part % len(filters)]
                for band in range(width):
                    total[band] = 0
                for tap in range(len(taps) if output_frame * step < length else 0):
                    if taps[tap]:
                        weight = taps[tap]
                        values = features[slot, min(max(frame + tap - radius, 0), length - 1)]
                        for band in range(width):
                            total[band] += weight * values[band]
                target = out[slot, output_frame, part * width :]
                for band in range(width):
                    store(target, band, total[band])
