"""Mean and variance normalisation of features on the host."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import Floats, kernel
from feedline.compiled.floats import load, store

# Keeps a band that never varies, such as one above the bandwidth of upsampled audio, from blowing up.
SMALLEST_STD = 0.01
_WAVEFORM_EPSILON = 1e-7
# Separate sums let a loop be vectorised without being reordered, so that every processor gives the same.
_LANES = 256


@kernel(counts_references=False)
def normalize(values: NDArray[Any], mean: Floats, scale: Floats, bias: Floats | None, out: NDArray[Any] | None) -> None:
    """Set the flat array `out` to `(values - mean) * scale + bias`, converting as `load` and `store` do.

    `mean`, `scale` and `bias` repeat along `values`, whose length is a multiple of `len(mean)`.
    A `bias` of zeros is not the same as None: it turns -0.0 into 0.0.
    To work in place, give None for `out`: LLVM's vectorised loop does not run on two arrays that overlap.
    """
    for repeat in range(len(values) // len(mean)):
        source = values[repeat * len(mean) :]
        if out is not None:
            target = out[repeat * len(mean) :]
        for position in range(len(mean)):
            value = (load(source, position) - mean[position]) * scale[position]
            if bias is not None:
                value += bias[position]
            if out is None:
                store(source, position, value)
            else:
                store(target, position, value)


@kernel()
def normalize_utterance(features: Floats) -> None:
    """Normalise each band of [frames, bands] in place, by its own mean and standard deviation."""
    length, width = features.shape
    sums = np.zeros(width)
    squares = np.zeros(width)
    for frame in range(length):
        values = features[frame]
        for band in range(width):
            sums[band] += np.float64(values[band])
            squares[band] += np.float64(values[band]) * np.float64(values[band])
    mean = np.empty(width, np.float32)
    scale = np.empty(width, np.float32)
    for band in range(width):
        exact = sums[band] / max(length, 1)
        mean[band] = exact
        scale[band] = 1 / np.sqrt(max(squares[band] / max(length, 1) - exact * exact, SMALLEST_STD**2))
    normalize(features.reshape(-1), mean, scale, None, None)


@kernel(release_gil=True)
def normalize_waveform(samples: Floats, out: Floats) -> None:
    """To a mean of 0 and a variance of 1, as wav2vec2's extractor does."""
    sums = np.zeros(_LANES)
    squares = np.zeros(_LANES)
    for start in range(0, len(samples), _LANES):
        block = samples[start : start + _LANES]
        for lane in range(len(block)):
            sums[lane] += np.float64(block[lane])
            squares[lane] += np.float64(block[lane]) * np.float64(block[lane])
    exact = sums.sum() / len(samples)
    scale = np.float32(1 / np.sqrt(max(squares.sum() / len(samples) - exact * exact, 0) + _WAVEFORM_EPSILON))
    mean = np.float32(exact)
    for position in range(len(samples)):
        out[position] = (samples[position] - mean) * scale
