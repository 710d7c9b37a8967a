"""The decoders: dr_flac for plain FLAC, libsndfile for the rest, and FFmpeg through PyAV for what that refuses."""

import contextlib
import importlib.util
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
from numpy.typing import NDArray

Encoded = Path | bytes

_BLOCK_VALUES = 1 << 21
_UNKNOWN_LENGTH = 2**63 - 1
_SIXTEEN_BITS_AT_MOST = ("PCM_16", "PCM_S8", "PCM_U8", "ULAW", "ALAW")
# FFmpeg also reads playlists, which would make it open other files and addresses.
_FFMPEG_OPTIONS = {
    "format_whitelist": "flac,wav,w64,nistsphere,shn,mp3,aac,ogg,mov,matroska,asf,aiff,amr,caf",
    "protocol_whitelist": "none",
}


class UnknownFormat(Exception):
    """The decoder does not know the format."""


class DecodeError(Exception):
    """The decoder knows the format, but fails part of the way through."""


class AudioStream(NamedTuple):
    rate: int
    channels: int
    frames: int | None
    """The length in the file's header, where that is exact."""
    blocks: Iterator[NDArray[Any]]
    """[time, channels]: int16, int32 or float32, each at its full scale."""


class _ForwardOnly(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile seeks after every read, which is slow in FLAC and fails when the header gives no length."""

    def seekable(self) -> bool:
        return False


def with_dr_flac(data: bytes) -> tuple[NDArray[np.int16], int]:
    """[time, channels] and the rate, in 0.6 of libsndfile's time. It skips damaged frames, so check the result."""
    import miniaudio

    try:
        audio = miniaudio.flac_read_s16(data)
    except (miniaudio.DecodeError, ZeroDivisionError):  # It divides by the rate.
        return np.empty((0, 1), np.int16), 0
    return np.frombuffer(audio.samples, np.int16).reshape(-1, audio.nchannels), audio.sample_rate


@contextlib.contextmanager
def with_libsndfile(encoded: Encoded) -> Iterator[AudioStream]:
    try:
        audio = _ForwardOnly(io.BytesIO(encoded) if isinstance(encoded, bytes) else os.fsencode(encoded))
    except (soundfile.LibsndfileError, TypeError) as error:  # TypeError: it takes a `.raw` for bare samples.
        raise UnknownFormat(_cause(error)) from None
    dtype = "int16" if audio.subtype in _SIXTEEN_BITS_AT_MOST else "int32" if audio.format == "FLAC" else "float32"

    def blocks() -> Iterator[NDArray[Any]]:
        # A header may claim any length, so memory is only taken a block at a time.
        remaining = audio.frames
        block_frames = _BLOCK_VALUES // audio.channels
        try:
            while remaining and len(block := audio.read(min(remaining, block_frames), dtype=dtype, always_2d=True)):
                remaining -= len(block)
                yield block
        except soundfile.LibsndfileError as error:
            raise DecodeError(_cause(error)) from None

    with audio:
        exact = audio.frames != _UNKNOWN_LENGTH and audio.format != "MP3"
        yield AudioStream(audio.samplerate, audio.channels, audio.frames if exact else None, blocks())


def has_ffmpeg() -> bool:
    return importlib.util.find_spec("av") is not None


@contextlib.contextmanager
def with_ffmpeg(encoded: Encoded) -> Iterator[AudioStream]:
    import av

    # From version 19 it always ignores a badly encoded tag, and lacks the option.
    tag_options = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    with io.BytesIO(encoded) if isinstance(encoded, bytes) else encoded.open("rb") as file:
        try:
            container = av.open(file, "r", options=_FFMPEG_OPTIONS, **tag_options)
        except (av.FFmpegError, OSError, ValueError) as error:
            raise UnknownFormat(_cause(error)) from None
        with container:
            if not container.streams.audio or not (codec := container.streams.audio[0].codec_context):
                raise UnknownFormat("it has no audio in a known codec")
            codec.options = {"err_detect": "crccheck+explode"}
            rate = codec.sample_rate
            channels = codec.layout.nb_channels
            yield AudioStream(rate, channels, None, _ffmpeg_blocks(container, rate, channels))


def _ffmpeg_blocks(container: Any, rate: int, channels: int) -> Iterator[NDArray[Any]]:
    import av

    frames = 0
    try:
        for frame in container.decode(audio=0):
            if (frame.sample_rate, frame.layout.nb_channels) != (rate, channels):
                raise DecodeError("its rate or number of channels changes midway")
            values = frame.to_ndarray()
            values = values.T if frame.format.is_planar else values.reshape(-1, channels)
            frames += len(values)
            if values.dtype == np.uint8:
                values = (values.astype(np.int16) - 128) << 8
            yield values if values.dtype in (np.int16, np.int32) else values.astype(np.float32)
    except (av.FFmpegError, ValueError) as error:
        raise DecodeError(_cause(error)) from None
    # These containers state their length, give or take the encoder's padding. Others only let FFmpeg guess it.
    stated = container.format.name.startswith(("mov", "matroska")) and len(container.streams) == 1
    if stated and frames / rate < (container.duration or 0) / av.time_base - 8192 / rate:
        raise DecodeError(f"{frames / rate:.2f} s of {container.duration / av.time_base:.2f} s decode")


def _cause(error: Exception) -> str:
    cause = getattr(error, "error_string", None) or getattr(error, "strerror", None) or str(error)
    return str(cause).removeprefix("Error : ").rstrip(".")
