"""TFRecord shards of `tf.train.Example`, with DALI's `.idx` beside each.

The messages are encoded here because the offset of each array must be known and aligned, which no protobuf library
offers, and because preprocessing must not import TensorFlow.
"""

import struct
from pathlib import Path

import google_crc32c

from feedline.store.example import DoesNotFit, Example, shape_of

# Protobuf parsers refuse a message of 2 GiB or more.
MAX_RECORD_BYTES = 2**31 - 1
ALIGNMENT = 64

_RECORD_HEADER_BYTES = 12
_EXAMPLE_HEADER_BYTES = 6
_BYTES_LIST = 1
_INT64_LIST = 3


class TFRecordWriter:
    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")
        self._offsets: dict[str, list[int]] = {}
        self._index_lines: list[str] = []
        self.size = 0

    def add(self, example: Example) -> None:
        if example.size + 4096 > MAX_RECORD_BYTES:
            raise DoesNotFit(f"takes {example.size:,} bytes, too many for one TFRecord; use `format: arrow`")
        scalars: dict[str, str | int] = {"id": example.id, **example.labels}
        parts = [
            _bytes_entry(name, value.encode()) if isinstance(value, str) else _ints_entry(name, [value])
            for name, value in scalars.items()
        ]
        parts += [_ints_entry(f"{name}_shape", shape_of(payload)) for name, payload in example.arrays.items()]
        features_start = self.size + _RECORD_HEADER_BYTES + _EXAMPLE_HEADER_BYTES
        for name, payload in example.arrays.items():
            raw = payload if isinstance(payload, bytes) else payload.tobytes()
            head = _entry_head(name, _BYTES_LIST, len(raw))
            unpadded = features_start + sum(map(len, parts)) + len(head)
            padding = _padding_entry(f"{name}_padding", unpadded)
            self._offsets.setdefault(name, []).append(unpadded + len(padding))
            parts += [padding, head, raw]
        # The length has a fixed width, so that offsets are known before the message's size is.
        length = _varint(sum(map(len, parts)), _EXAMPLE_HEADER_BYTES - 1)
        self._write_record(b"".join([b"\x0a", length, *parts]))

    def _write_record(self, message: bytes) -> None:
        length = struct.pack("<Q", len(message))
        parts = (length, masked_crc(length), message, masked_crc(message))
        self._file.writelines(parts)
        written = sum(map(len, parts))
        self._index_lines.append(f"{self.size} {written}\n")
        self.size += written

    def finish(self) -> tuple[dict[str, list[int]], dict[str, bytes]]:
        self._file.close()
        return self._offsets, {".idx": "".join(self._index_lines).encode()}

    def close(self) -> None:
        self._file.close()


def masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _varint(number: int, width: int = 1) -> bytes:
    number &= 2**64 - 1
    groups = max(width, -(-number.bit_length() // 7))
    return bytes((number >> 7 * group & 0x7F) | (0x80 if group < groups - 1 else 0) for group in range(groups))


def _field_head(field: int, length: int) -> bytes:
    return bytes([field << 3 | 2]) + _varint(length)


def _entry_head(name: str, list_field: int, length: int) -> bytes:
    """Everything in a feature's map entry that comes before its `length` bytes of values."""
    head = _field_head(1, length)
    head = _field_head(list_field, len(head) + length) + head
    head = _field_head(2, len(head) + length) + head
    head = _field_head(1, len(name.encode())) + name.encode() + head
    return _field_head(1, len(head) + length) + head


def _bytes_entry(name: str, value: bytes) -> bytes:
    return _entry_head(name, _BYTES_LIST, len(value)) + value


def _ints_entry(name: str, values: list[int]) -> bytes:
    packed = b"".join(map(_varint, values))
    return _entry_head(name, _INT64_LIST, len(packed)) + packed


def _padding_entry(name: str, offset: int) -> bytes:
    """A feature of zeros, sized so that inserting it moves `offset` to a multiple of ALIGNMENT."""
    zeros = -(offset + len(_entry_head(name, _BYTES_LIST, 0))) % ALIGNMENT
    return _bytes_entry(name, bytes(zeros))
