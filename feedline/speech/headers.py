"""The few facts about WAV and FLAC files that libsndfile knows but does not tell."""

import os
from typing import BinaryIO, Literal

# What recorders and pipes write when they cannot go back to fill in the length.
_UNKNOWN_WAV_SIZES = (0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF)


def skip_id3(file: BinaryIO) -> int:
    """Move past any ID3v2 tags at the start, and return the position."""
    start = 0
    while (head := file.read(10))[:3] == b"ID3" and len(head) == 10:
        size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(reversed(head[6:])))
        footer = 10 if head[5] & 0x10 else 0
        start = file.seek(start + 10 + size + footer)
    return file.seek(start)


def flac_md5(file: BinaryIO) -> bytes | None:
    """The checksum of the samples, if the encoder wrote one. `file` is at the start of the stream."""
    head = file.read(42)
    return head[26:] if head.startswith(b"fLaC") and any(head[26:]) else None


def missing_wav_bytes(file: BinaryIO) -> int:
    """How much less sound the file holds than its header promises; libsndfile just returns the shorter signal."""
    magic = file.read(12)[:4]
    if magic not in (b"RIFF", b"RIFX", b"RF64"):
        return 0
    order: Literal["big", "little"] = "big" if magic == b"RIFX" else "little"
    size_64 = None
    while len(head := file.read(8)) == 8:
        size, body = int.from_bytes(head[4:], order), file.tell()
        if head[:4] == b"ds64":
            size_64 = int.from_bytes(file.read(16)[8:], order)
        elif head[:4] == b"data":
            if size_64 is None and size in _UNKNOWN_WAV_SIZES:
                return 0
            return max((size if size_64 is None else size_64) - (file.seek(0, os.SEEK_END) - body), 0)
        file.seek(body + size + size % 2)
    return 0
