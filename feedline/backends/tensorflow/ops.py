"""TensorFlow's `Ops`, for a device stage and inside a graph."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray


class TensorFlowOps:
    cast = staticmethod(tf.cast)
    constant = staticmethod(tf.constant)

    def spectrogram(self, audio: Any, window: NDArray[np.float32], hop: int, fft_size: int) -> Any:
        centred = tf.pad(audio, [[(len(window) + 1) // 2, len(window) // 2]])
        spectra = tf.signal.rfft(tf.signal.frame(centred, len(window), hop) * window, [fft_size])
        return tf.math.real(spectra) ** 2 + tf.math.imag(spectra) ** 2

    def mel_filter_bank(self, power: Any, filters: NDArray[np.float32], rate: int, band: tuple[float, float]) -> Any:
        return power @ filters.T

    def log(self, values: Any, floor: float) -> Any:
        return tf.math.log(tf.maximum(values, floor))
