"""From stored speech to features in a framework's own operations, so that speech crosses the bus as 16 bits."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.batch import Batch, DeviceStage, Ops, Tensors
from feedline.compiled.floats import PCM_SCALE
from feedline.speech.augment.spec_augment import Masks, kept
from feedline.speech.config import FeatureSettings
from feedline.speech.features.mel import hann_window, mel_filters


class DeviceFeatures(NamedTuple):
    """The one version of these steps beside the host's compiled kernels, which no device or graph can call."""

    from_pcm: bool
    log_mels: FeatureSettings | None
    """Those to compute, if any."""
    mean: NDArray[np.float32]
    """Empty, like `scale`, without normalisation."""
    scale: NDArray[np.float32]
    mask_fill: NDArray[np.float32]

    def unmasked(self, ops: Ops, stored: Any) -> Any:
        values = ops.cast(stored, np.dtype(np.float32))
        if self.from_pcm:
            values = values * (1 / PCM_SCALE)
        if settings := self.log_mels:
            power = ops.spectrogram(values, hann_window(settings), settings.hop, settings.fft_length)
            band = (settings.min_hz, settings.top_hz)
            values = ops.log(
                ops.mel_filter_bank(power, mel_filters(settings), settings.sample_rate, band), settings.floor
            )
        if len(self.mean):
            values = (values - ops.constant(self.mean)) * ops.constant(self.scale)
        return values

    def stage(self, key: str, dtype: np.dtype[Any], *, masked: bool) -> DeviceStage:
        def compute(ops: Ops, arrays: Tensors) -> Any:
            values = self.unmasked(ops, arrays[key])
            if masked:
                untouched = arrays["kept_frames"] * arrays["kept_bands"]
                values = values * untouched + ops.constant(self.mask_fill) * (arrays["real_frames"] - untouched)
            elif "real_frames" in arrays:
                values = values * arrays["real_frames"]  # Padding must be zero again.
            return ops.cast(values, dtype)

        if masked:
            return DeviceStage(key, (key, "real_frames", "kept_frames", "kept_bands"), compute)
        return DeviceStage(key, (key, "real_frames") if self.log_mels or len(self.mean) else (key,), compute)


def mask_arrays(lengths: NDArray[np.int32], frames: int, masks: Masks | None) -> Batch:
    """The stage's further inputs: small arrays of ones and zeros, which broadcast over the features."""
    real = (np.arange(frames) < lengths[:, None]).astype(np.float32)[:, :, None]
    arrays = {"real_frames": real}
    if masks:
        arrays["kept_frames"] = real * kept(masks.spans, frames)[:, :, None]
        arrays["kept_bands"] = kept(masks.bands, len(masks.fill))[:, None].astype(np.float32)
    return arrays
