"""Converts audio to one channel at one rate."""

from typing import Any

import numpy as np
import soxr
from numpy.typing import ArrayLike, NDArray

from feedline.compiled.floats import PCM_SCALE
from feedline.errors import BadFile
from feedline.speech.audio.decoders import with_dr_flac
from feedline.speech.audio.recording import ADVICE, check_length
from feedline.speech.config import FeatureSettings

Samples = NDArray[np.float32]

_MAX_CHANNELS = 64


def decode_stored_flac(data: NDArray[np.uint8], samples: int, shard: object) -> NDArray[np.int16]:
    pcm, _ = with_dr_flac(data.tobytes())
    if pcm.shape != (samples, 1):
        raise BadFile(shard, "is damaged: stored FLAC does not decode. `feedline verify` lists all damaged shards.")
    return pcm[:, 0]


def to_float(samples: NDArray[Any]) -> Samples:
    if samples.dtype == np.int16:
        return np.asarray(samples * np.float32(1 / PCM_SCALE), np.float32)
    return np.asarray(samples, np.float32)


def length_at_speed(samples: Any, factor: Any) -> Any:
    return np.maximum(np.rint(samples / factor), 1).astype(np.int64)


def change_speed(samples: Samples, factor: float, rate: int) -> Samples:
    """Pitch changes too, as with `sox speed`."""
    if factor == 1:
        return samples
    resampled = soxr.resample(samples, rate * factor, rate)
    changed = np.zeros(length_at_speed(len(samples), factor), "f")
    changed[: len(resampled)] = resampled[: len(changed)]
    return changed


def as_frames(audio: ArrayLike) -> NDArray[Any]:
    """The user's own samples as [time, channels]. Raises ValueError."""
    samples = np.asarray(audio)
    if samples.dtype.kind != "f" and samples.dtype != np.int16:
        raise ValueError(f"samples are {samples.dtype}; pass floats in ±1, or int16")
    frames = samples[:, None] if samples.ndim == 1 else samples
    if frames.ndim != 2 or not 0 < frames.shape[1] <= _MAX_CHANNELS:
        raise ValueError(f"samples have the shape {samples.shape}; pass [time] or [time, channels]")
    if not np.isfinite(frames).all():
        raise ValueError("samples are NaN or infinite; pass finite ones")
    return frames


def conform(frames: NDArray[Any], rate: int, settings: FeatureSettings, name: object) -> Samples:
    """Mono float32 at the configured rate, from [time, channels]. `name` is for errors."""
    channels = frames.shape[1]
    channel = settings.channel if channels > 1 else 0
    if channel == "mix":
        mono = to_float(frames).mean(axis=1, dtype=np.float32)
    elif channel < channels:
        mono = to_float(frames[:, channel])
    else:
        raise BadFile(name, f"has channels 0 to {channels - 1}, so no channel {channel}; change `channel`")
    if rate != settings.sample_rate:
        check_length(name, len(mono) * settings.sample_rate / rate)
        mono = soxr.resample(mono, rate, settings.sample_rate, quality="HQ")
    if not len(mono):
        raise BadFile(name, f"holds no samples at {settings.sample_rate} Hz; {ADVICE}")
    return np.ascontiguousarray(mono)
