"""Decodes FLAC and WAV, whole or not at all, and brings sound to one channel at one rate."""

import hashlib
import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from feedline.compiled.floats import PCM_SCALE
from feedline.config.speech import FeatureSettings
from feedline.errors import BadFile
from feedline.speech.headers import flac_md5, missing_wav_bytes, skip_id3

Samples = NDArray[np.float32]

_CONTAINERS = ("FLAC", "WAV", "WAVEX", "RF64")
_FLAC_BITS = {"PCM_S8": 8, "PCM_16": 16, "PCM_24": 24}
# Resampling from a nonsense rate could multiply a file's size by thousands.
_LOWEST_RATE = 1000
_UNKNOWN_LENGTH = 2**63 - 1
# A header may claim any length, so memory is only taken this many frames at a time.
_BLOCK_FRAMES = 1 << 20
_REPLACE = "replace or remove the file"


@dataclass(frozen=True)
class Recording:
    frames: NDArray[Any]
    """[time, channels]: int16 if the file is 16-bit, else float32 in ±1."""
    rate: int
    plain_flac: bool
    """A FLAC stream with nothing before it and its length in its header."""


class _ForwardOnly(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile seeks after every read, which is slow in FLAC and fails when the header gives no length."""

    def seekable(self) -> bool:
        return False


def read_recording(path: Path) -> Recording:
    try:
        with path.open("rb") as file:
            start = skip_id3(file)
            md5 = flac_md5(file)
            file.seek(start)
            if missing := missing_wav_bytes(file):
                raise BadFile(path, f"truncated: {missing:,} bytes of sound are missing; {_REPLACE}")
            file.seek(start)
            source = io.BytesIO(file.read()) if start else os.fsencode(path)
        with _ForwardOnly(source) as sound:
            if sound.format not in _CONTAINERS:
                raise BadFile(path, f"holds {sound.format}, whatever its name says; convert it to FLAC or WAV")
            if sound.samplerate < _LOWEST_RATE:
                raise BadFile(path, f"claims a sample rate of {sound.samplerate} Hz, too low for sound; {_REPLACE}")
            frames = _read_to_end(sound)
    except OSError as error:
        raise BadFile(path, f"cannot be read ({error.strerror}); check the path and its permissions") from None
    except soundfile.LibsndfileError as error:
        raise BadFile(path, _explain(error.error_string)) from None

    if not len(frames):
        raise BadFile(path, f"holds no samples; {_REPLACE}")
    if sound.frames not in (len(frames), _UNKNOWN_LENGTH):
        raise BadFile(path, f"truncated or damaged: {len(frames):,} of {sound.frames:,} samples decode; {_REPLACE}")
    if md5 and sound.subtype in _FLAC_BITS and md5 != _md5_of(frames, _FLAC_BITS[sound.subtype]):
        raise BadFile(path, f"damaged: the samples do not match the MD5 in the FLAC header; {_REPLACE}")
    if frames.dtype != np.int16 and not np.isfinite(frames).all():
        raise BadFile(path, f"holds NaN or infinite samples; {_REPLACE}")
    return Recording(frames, sound.samplerate, sound.format == "FLAC" and not start and sound.frames == len(frames))


def decode_stored_flac(data: NDArray[np.uint8], samples: int, shard: Path) -> NDArray[np.int16]:
    try:
        with _ForwardOnly(io.BytesIO(data.data)) as sound:
            pcm = sound.read(samples, dtype="int16")
    except soundfile.LibsndfileError:
        pcm = None
    if pcm is None or pcm.shape != (samples,):
        raise BadFile(shard, "is damaged: stored FLAC does not decode. `feedline verify` lists all damaged shards.")
    return np.asarray(pcm, np.int16)


def to_float(samples: NDArray[Any]) -> Samples:
    if samples.dtype == np.int16:
        return np.asarray(samples * np.float32(1 / PCM_SCALE), np.float32)
    return np.asarray(samples, np.float32)


def conform(frames: NDArray[Any], rate: int, settings: FeatureSettings, name: object) -> Samples:
    """Mono float32 at the configured rate, from [time, channels]. `name` is for errors."""
    channels = frames.shape[1]
    if channels == 1:
        mono = to_float(frames[:, 0])
    elif settings.channel == "mix":
        mono = to_float(frames).mean(axis=1, dtype=np.float32)
    elif settings.channel < channels:
        mono = to_float(frames[:, settings.channel])
    else:
        raise BadFile(name, f"has channels 0 to {channels - 1}, so no channel {settings.channel}; change `channel`")
    if rate != settings.sample_rate:
        mono = soxr.resample(mono, rate, settings.sample_rate, quality="HQ")
    if not len(mono):
        raise BadFile(name, f"holds no samples at {settings.sample_rate} Hz; {_REPLACE}")
    return np.ascontiguousarray(mono)


def _read_to_end(sound: Any) -> NDArray[Any]:
    dtype = "int16" if sound.subtype == "PCM_16" else "float32"
    blocks, remaining = [np.empty((0, sound.channels), dtype)], sound.frames
    while remaining and len(block := sound.read(min(remaining, _BLOCK_FRAMES), dtype=dtype, always_2d=True)):
        blocks.append(block)
        remaining -= len(block)
    return blocks[1] if len(blocks) == 2 else np.concatenate(blocks)


def _md5_of(frames: NDArray[Any], bits: int) -> bytes:
    """FLAC's checksum: interleaved little-endian integers in as few bytes as hold them."""
    if frames.dtype != np.int16:
        integers = (frames * 2.0 ** (bits - 1)).astype("<i4")
        frames = np.ascontiguousarray(integers.reshape(-1, 1).view(np.uint8)[:, : bits // 8])
    return hashlib.md5(frames.data, usedforsecurity=False).digest()


def _explain(cause: str) -> str:
    cause = cause.removeprefix("Error : ").rstrip(".")
    if "unimplemented" in cause:
        return f"has a bit depth or codec that libsndfile cannot decode ({cause}); convert it to 16 or 24 bits"
    return f"damaged, or not FLAC or WAV ({cause}); {_REPLACE}"
