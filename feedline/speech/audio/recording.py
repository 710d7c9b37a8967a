"""Decodes a recording, whole or not at all."""

import hashlib
import io
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.errors import BadFile
from feedline.speech.audio import headers
from feedline.speech.audio.decoders import (
    Damaged,
    Decoding,
    Encoded,
    Refused,
    has_ffmpeg,
    with_dr_flac,
    with_ffmpeg,
    with_libsndfile,
)

Decoder = Callable[[Encoded], AbstractContextManager[Decoding]]

# Over all channels: 37 hours of 16 kHz mono, or 6 hours of 48 kHz stereo.
MAX_SAMPLES = 2**31 - 1
# A stream of unknown length that passes this is counted to its end before any more of it is kept.
_KEPT_UNCOUNTED = 2**26
# Resampling from a nonsense rate could multiply a file's size by thousands.
LOWEST_RATE = 1000
# A decoder drops the index frame and the encoder's delay and padding, in every file of a concatenation.
_MP3_DROPPED_SAMPLES = 4 * 1152
_MP3_DROPPED_SHARE = 0.001
REPLACE = "replace or remove the file"


@dataclass(frozen=True)
class Recording:
    frames: NDArray[Any]
    """[time, channels]: int16 if the file has 16 bits at most, else float32 in ±1."""
    rate: int
    plain_flac: bytes | None = None
    """The file, if it is 16-bit FLAC that dr_flac decodes to the MD5 in its header."""


class _Claims(NamedTuple):
    start: int
    flac: headers.FlacInfo | None
    frames: int | None
    mp3_samples: int


def read_recording(encoded: Encoded, name: object = None) -> Recording:
    """`name` is for errors, where the sound is not a file of its own."""
    name = name or encoded
    try:
        with io.BytesIO(encoded) if isinstance(encoded, bytes) else encoded.open("rb") as file:
            if recording := _read_plain_flac(file):
                return recording
            file.seek(0)
            claims = _read_claims(file, name)
            if claims.start:
                file.seek(claims.start)
                encoded = file.read()
        frames, rate = _decode_with_either(encoded, claims, name)
    except OSError as error:
        raise BadFile(name, f"cannot be read ({error.strerror}); check the path and its permissions") from None
    except Damaged as error:
        raise BadFile(name, f"truncated or damaged ({error}); {REPLACE}") from None

    flac = claims.flac
    if flac and flac.md5 and flac.md5 != _md5_of(frames, flac.bits):
        raise BadFile(name, f"damaged: the samples do not match the MD5 in the FLAC header; {REPLACE}")
    if frames.dtype == np.int32:
        frames = np.multiply(frames, 2.0**-31, dtype=np.float32)
    elif frames.dtype != np.int16 and not np.isfinite(frames).all():
        raise BadFile(name, f"holds NaN or infinite samples; {REPLACE}")
    return Recording(frames, rate)


def check_length(name: object, samples: float) -> None:
    if samples > MAX_SAMPLES:
        raise BadFile(
            name, f"is too long: it has more than {MAX_SAMPLES:,} samples over all channels; split it, or {REPLACE}"
        )


def _read_plain_flac(file: BinaryIO) -> Recording | None:
    """The quick way. Whatever is unusual or wrong is left to the other decoders, which can name a cause."""
    flac = headers.flac_info(file)
    if not (flac and flac.bits == 16 and flac.md5 and 0 < flac.frames <= _KEPT_UNCOUNTED):
        return None
    file.seek(0)
    frames, rate = with_dr_flac(data := file.read())
    exact = len(frames) == flac.frames and rate >= LOWEST_RATE and _md5_of(frames, flac.bits) == flac.md5
    return Recording(frames, rate, data) if exact else None


def _read_claims(file: BinaryIO, name: object) -> _Claims:
    start = headers.skip_id3(file)

    def from_start() -> BinaryIO:
        file.seek(start)
        return file

    if missing := headers.missing_bytes(from_start()):
        raise BadFile(name, f"truncated: {missing:,} bytes of sound are missing; {REPLACE}")
    mp3 = headers.mp3_frames(from_start())
    if fault := headers.ogg_fault(from_start()):
        raise BadFile(name, fault)
    if mp3 and mp3.is_cut:
        raise BadFile(name, f"truncated: it stops before the end of its stream; {REPLACE}")
    flac = headers.flac_info(from_start())
    frames = (flac.frames or None) if flac else headers.sphere_frames(from_start())
    return _Claims(start, flac, frames, mp3.samples if mp3 else 0)


def _decode_with_either(encoded: Encoded, claims: _Claims, name: object) -> tuple[NDArray[Any], int]:
    try:
        return _decode(with_libsndfile, encoded, claims, name)
    except Refused as error:
        cause = str(error)
    if not has_ffmpeg():
        raise BadFile(
            name,
            f"is damaged, or in a form that libsndfile does not decode ({cause}); "
            "pip install 'feedline[codecs]' adds a decoder for most others",
        )
    try:
        return _decode(with_ffmpeg, encoded, claims, name)
    except Refused:
        raise BadFile(name, f"is damaged, or is not audio ({cause}); {REPLACE}") from None


def _decode(decoder: Decoder, encoded: Encoded, claims: _Claims, name: object) -> tuple[NDArray[Any], int]:
    with decoder(encoded) as sound:
        if sound.rate < LOWEST_RATE:
            raise BadFile(name, f"claims a sample rate of {sound.rate} Hz, too low for sound; {REPLACE}")
        promised = claims.frames or sound.frames
        check_length(name, (promised or claims.mp3_samples) * sound.channels)
        blocks = []
        count = 0
        keep = (promised or claims.mp3_samples) * sound.channels or _KEPT_UNCOUNTED
        for block in sound.blocks:
            count += len(block)
            check_length(name, count * sound.channels)
            if count * sound.channels <= keep:
                blocks.append(block)

    if count < claims.mp3_samples * (1 - _MP3_DROPPED_SHARE) - _MP3_DROPPED_SAMPLES:
        raise Refused(f"it stops after {count:,} of about {claims.mp3_samples:,} samples")
    if not count:
        raise BadFile(name, f"holds no samples; {REPLACE}")
    if promised and promised != count:
        raise BadFile(name, f"truncated or damaged: {count:,} of {promised:,} samples decode; {REPLACE}")
    if count * sound.channels > keep:
        return _decode(decoder, encoded, claims._replace(frames=count), name)
    return np.ascontiguousarray(blocks[0] if len(blocks) == 1 else np.concatenate(blocks)), sound.rate


def _md5_of(frames: NDArray[Any], bits: int) -> bytes:
    """FLAC's checksum: interleaved little-endian integers in as few bytes as hold them."""
    if bits != 8 * frames.itemsize:
        integers = frames >> (8 * frames.itemsize - bits)
        frames = np.ascontiguousarray(integers.reshape(-1, 1).view(np.uint8)[:, : -(-bits // 8)])
    return hashlib.md5(frames.data, usedforsecurity=False).digest()
