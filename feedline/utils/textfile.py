"""Reads text files, gzipped or not, in any Unicode encoding and with any line ends."""

import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from feedline.errors import BadFile
from feedline.utils.formatting import byte_size

_HEAD_BYTES = 1 << 16
_GZIP_MARK = b"\x1f\x8b"
_CHUNK_BYTES = 1 << 22
# A small gzip file can unpack to more than the memory. Real tables grow 3 to 30 times.
_MAX_GROWTH = 100
_ALWAYS_UNPACKED_BYTES = 64_000_000
_LONGEST_LINE = 256_000_000


def read_text(path: Path, *, most_bytes: int | None = None) -> str:
    """The file's text, with Unix line ends and no byte order mark. A legacy code page is refused, never guessed."""
    try:
        data = _read_bytes(path, None if most_bytes is None else most_bytes + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadFile(path, f"is damaged or cut short ({error}); replace it") from None
    except OSError as error:
        raise BadFile(path, f"cannot be read ({error.strerror}); check the path and its permissions") from None
    if most_bytes is not None and len(data) > most_bytes:
        raise BadFile(path, f"is larger than {byte_size(most_bytes)}, the limit for such a file; is it the right one?")
    return decode_text(data, path)


def read_lines(path: Path) -> Iterator[str]:
    """The same lines as splitting `read_text` at its line ends, one at a time. Errors come before the first line."""
    # A small file is quicker to read whole, a pipe can be read only once, and `read_text` says where a fault is.
    if not (os.path.isfile(path) and path.stat().st_size > _HEAD_BYTES and _is_sound_text(path)):
        yield from read_text(path).split("\n")
        return
    last = ""
    with path.open("rb") as file, _as_text(file, path) as text:
        for line in text:
            if line.endswith("\n"):
                yield line[:-1].replace("\ufeff", "")
            else:
                last = _tidied(line)
    yield last


def decode_text(data: bytes | bytearray, path: Path) -> str:
    """As `read_text` gives it, for the content of a file that is at hand."""
    encoding = _encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        name = encoding.removesuffix("-sig").upper()
        raise BadFile(path, f"line {line} is not valid {name}; save the file as UTF-8") from None
    if "\0" in text:
        raise BadFile(path, "holds binary data where text was expected; save the file as UTF-8 text")
    return _tidied(text)


def read_head(path: Path) -> str:
    """The start of a file, to tell what it is. Empty if it cannot be read."""
    try:
        # Opening a pipe would wait for ever.
        data = _read_bytes(path, _HEAD_BYTES) if path.is_file() else b""
    except (OSError, EOFError, zlib.error):
        return ""
    return _tidied(data.decode(_encoding_of(data), errors="replace"))


def read_gzipped_lines(path: Path) -> Iterator[str]:
    """One at a time, since a manifest of millions of records may unpack to more than the memory."""
    try:
        packed_bytes = path.stat().st_size
        longest = min(_LONGEST_LINE, max(_ALWAYS_UNPACKED_BYTES, _MAX_GROWTH * packed_bytes) + 1)
        characters = 0
        with gzip.open(path, "rt", encoding=_encoding_of(_read_bytes(path, _HEAD_BYTES))) as file:
            while line := file.readline(longest):
                characters += len(line)
                _check_growth(path, characters, packed_bytes)
                if len(line) == _LONGEST_LINE:
                    raise BadFile(path, f"has a line of more than {_LONGEST_LINE:,} characters; write a record a line")
                yield _tidied(line)
    except UnicodeError:
        raise BadFile(path, "is not valid Unicode text; save the file as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise BadFile(path, f"is damaged or cut short ({error}); replace it") from None


def _is_sound_text(path: Path) -> bool:
    try:
        with path.open("rb") as file, _as_text(file, path) as text:
            while chunk := text.read(_HEAD_BYTES):
                _check_growth(path, text.buffer.tell(), file.tell())
                if "\0" in chunk:
                    return False
    except (UnicodeError, OSError, EOFError, zlib.error):
        return False
    return True


def _as_text(file: io.BufferedReader, path: Path) -> TextIO:
    encoding = _encoding_of(_read_bytes(path, _HEAD_BYTES))
    if file.peek().startswith(_GZIP_MARK):
        return gzip.open(file, "rt", encoding=encoding)
    return io.TextIOWrapper(file, encoding=encoding)


def _read_bytes(path: Path, count: int | None) -> bytes | bytearray:
    with path.open("rb") as file:
        if not file.peek().startswith(_GZIP_MARK):
            return file.read(count)
        with gzip.open(file) as unpacked:
            if count is not None:
                return unpacked.read(count)
            data = bytearray()
            while chunk := unpacked.read(_CHUNK_BYTES):
                data += chunk
                _check_growth(path, len(data), file.tell())
            return data


def _check_growth(path: Path, unpacked_bytes: int, packed_bytes: int) -> None:
    if unpacked_bytes > max(_ALWAYS_UNPACKED_BYTES, _MAX_GROWTH * packed_bytes):
        advice = "if it is the right file, unpack it yourself"
        raise BadFile(path, f"unpacks to more than {_MAX_GROWTH} times its size, the limit; {advice}")


def _tidied(text: str) -> str:
    # Byte order marks turn up mid-file in concatenated files, and old Windows tools end a file with Ctrl-Z.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _encoding_of(data: bytes | bytearray) -> str:
    """By the rule of RFC 4627, which holds for any text. Statistical detectors take short UTF-8 files for others."""
    encoding = json.detect_encoding(data)
    # The rule misses UTF-16 that has no byte order mark and starts with a character such as a curly quote.
    if encoding == "utf-8" and 4 * data.count(0) > len(data) and b"\0\0" not in data:
        return "utf-16-le" if data.index(0) % 2 else "utf-16-be"
    return encoding
