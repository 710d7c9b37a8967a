"""Reads the wire format of protocol buffers. JAX's profiles and programs are in it, but JAX has no classes for them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

_VARINT = 0
_LENGTH_PREFIXED = 2
_FIXED_SIZES = {1: 8, 5: 4}


class Message:
    """The fields of a message, by their numbers."""

    def __init__(self, data: bytes) -> None:
        self._values = defaultdict[int, list[Any]](list)
        for number, value in fields(data):
            self._values[number].append(value)

    def integer(self, number: int) -> int:
        return int(self._last(number, 0))

    def data(self, number: int) -> bytes:
        return bytes(self._last(number, b""))

    def text(self, number: int) -> str:
        return self.data(number).decode(errors="replace")

    def message(self, number: int) -> "Message":
        return Message(self.data(number))

    def repeated(self, number: int) -> list[bytes]:
        return self._values[number]

    def messages(self, number: int) -> list["Message"]:
        return list(map(Message, self._values[number]))

    def packed_integers(self, number: int) -> list[int]:
        data = b"".join(self._values[number])
        values = []
        position = 0
        while position < len(data):
            value, position = _varint(data, position)
            values.append(value)
        return values

    def _last(self, number: int, default: Any) -> Any:
        return self._values[number][-1] if self._values[number] else default


def fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number and value, which is an integer or bytes."""
    position = 0
    while position < len(data):
        key, position = _varint(data, position)
        if key & 7 == _VARINT:
            value, position = _varint(data, position)
            yield key >> 3, value
            continue
        if key & 7 == _LENGTH_PREFIXED:
            size, position = _varint(data, position)
        else:
            size = _FIXED_SIZES[key & 7]
        yield key >> 3, data[position : position + size]
        position += size


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """The value, and the position after it."""
    value = data[position]
    if value < 0x80:
        return value, position + 1
    value = 0
    shift = 0
    while (byte := data[position]) >= 0x80:
        value |= (byte & 0x7F) << shift
        shift += 7
        position += 1
    return value | byte << shift, position + 1
