"""Reads TFRecords of `tf.train.Example`.

The messages are parsed here because the place of each value in the file must be known, which no protobuf library
tells, and because preprocessing must not import TensorFlow.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.errors import BadFile
from feedline.store.tfrecord import MAX_RECORD_BYTES, masked_crc

ListKind = Literal["bytes_list", "float_list", "int64_list"]

# The format has no suffix of its own. TensorFlow Datasets and Beam end a name with the number of the part.
_NAME = re.compile(r".*\.(tfrec\w*|tfr|records?)([-_.]\d+(-of-\d+)?)?(\.gz)?", re.IGNORECASE)
_KINDS: dict[int, ListKind] = {1: "bytes_list", 2: "float_list", 3: "int64_list"}
_HEADER_BYTES = 12
_CRC_BYTES = 4
_VARINT = 0
_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_VARINT = 10


class TFRecord(NamedTuple):
    number: int
    """From 1."""
    offset: int
    message: bytes
    is_intact: bool


class Feature(NamedTuple):
    kind: ListKind
    start: int
    """With `end`, where its list lies in the message."""
    end: int


def is_named_like_tfrecord(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def starts_with_record(stream: BinaryIO) -> bool:
    return _length_in(stream.read(_HEADER_BYTES)) is not None


def read_tfrecords(stream: BinaryIO, path: Path) -> Iterator[TFRecord]:
    """Raises BadFile where the next record cannot be found."""
    number = 0
    offset = 0
    while header := stream.read(_HEADER_BYTES):
        number += 1
        length = _length_in(header)
        if length is None and len(header) == _HEADER_BYTES:
            cause = f"is damaged at record {number}, so that no more can be read"
            raise BadFile(path, f"{cause if offset else 'does not start as a TFRecord does'}; replace it")
        message = stream.read(length or 0)
        if len(checksum := stream.read(_CRC_BYTES)) < _CRC_BYTES:
            raise BadFile(path, f"is cut short in record {number}; download or write it again")
        yield TFRecord(number, offset + _HEADER_BYTES, message, masked_crc(message) == checksum)
        offset += _HEADER_BYTES + len(message) + _CRC_BYTES


def features_of(message: bytes) -> dict[str, Feature | None]:
    """By name, with None for one that has no list. Raises ValueError."""
    features: dict[str, Feature | None] = {}
    for number, start, end in _fields(message, 0, len(message)):
        if number != 1:
            raise ValueError("it may be a SequenceExample")
        for _, *entry in _fields(message, start, end):
            parts = {number: (start, end) for number, start, end in _fields(message, *entry)}
            name = message[slice(*parts.get(1, (0, 0)))].decode()
            features[name] = None
            for kind, *place in _fields(message, *parts.get(2, (0, 0))):
                if kind not in _KINDS:
                    raise ValueError(f"its feature {name!r:.60} has an unknown type")
                features[name] = Feature(_KINDS[kind], *place)
    return features


def values_in(message: bytes, feature: Feature) -> list[tuple[int, int]]:
    """The start and end of each value of a list of bytes. Raises ValueError."""
    return [(start, end) for _, start, end in _fields(message, feature.start, feature.end)]


def numbers_in(data: bytes, kind: str) -> NDArray[Any]:
    """Those of a `float_list` or an `int64_list`, whether they are packed or each has a tag. Raises ValueError."""
    joined = b"".join(data[start:end] for _, start, end in _fields(data, 0, len(data)))
    if kind == "float_list":
        return np.frombuffer(joined, "<f4")
    groups = np.frombuffer(joined, np.uint8)
    if len(groups) and groups[-1] >= 0x80:
        raise ValueError("a number is cut short")
    ends = np.flatnonzero(groups < 0x80) + 1
    lengths = np.diff(ends, prepend=0)
    numbers = np.zeros(len(ends), np.uint64)
    for place in range(min(lengths.max(initial=0), _LONGEST_VARINT)):
        longer = lengths > place
        numbers[longer] |= (groups[(ends - lengths)[longer] + place] & 0x7F).astype(np.uint64) << np.uint64(7 * place)
    return numbers.view(np.int64)


def _length_in(header: bytes) -> int | None:
    length = int.from_bytes(header[:8], "little")
    return length if masked_crc(header[:8]) == header[8:] and length <= MAX_RECORD_BYTES else None


def _fields(data: bytes, position: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The number of each field of a message, and the start and end of its value."""
    while position < end:
        tag, start = _varint(data, position)
        wire_type = tag & 7
        if wire_type == _DELIMITED:
            length, start = _varint(data, start)
            position = start + length
        elif wire_type == _VARINT:
            position = _varint(data, start)[1]
        elif wire_type in _FIXED_BYTES:
            position = start + _FIXED_BYTES[wire_type]
        if position > end or wire_type not in (_DELIMITED, _VARINT, *_FIXED_BYTES):
            raise ValueError("it is no protobuf message")
        yield tag >> 3, start, position


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """Its value, and the position after it."""
    value = 0
    for place, group in enumerate(data[position : position + _LONGEST_VARINT]):
        value |= (group & 0x7F) << 7 * place
        if group < 0x80:
            return value, position + place + 1
    raise ValueError("it is no protobuf message")
