"""Reads text files in any Unicode encoding and with any line ends."""

import codecs
import gzip
import zlib
from pathlib import Path

from feedline.errors import BadFile
from feedline.utils.formatting import byte_size

_HEAD_BYTES = 1 << 16
# UTF-32 first: its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_text(path: Path, *, most_bytes: int | None = None) -> str:
    """The file's text, with Unix line ends and no byte order mark. A legacy code page is refused, never guessed."""
    try:
        with path.open("rb") as file:
            data = file.read(-1 if most_bytes is None else most_bytes + 1)
    except OSError as error:
        raise BadFile(path, f"cannot be read ({error.strerror}); check the path and its permissions") from None
    if most_bytes is not None and len(data) > most_bytes:
        raise BadFile(path, f"is larger than {byte_size(most_bytes)}, the limit for such a file; is it the right one?")
    encoding = _encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadFile(path, f"line {line} is not valid {encoding.upper()}; save the file as UTF-8") from None
    if "\0" in text:
        raise BadFile(path, "holds binary data where text was expected; save the file as UTF-8 text")
    return _tidied(text)


def read_head(path: Path) -> str:
    """The start of a file, perhaps gzipped, to tell what it is. Empty if it cannot be read."""
    try:
        if not path.is_file():  # Opening a pipe would wait for ever.
            return ""
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            data = file.read(_HEAD_BYTES)
    except (OSError, EOFError, zlib.error):
        return ""
    return _tidied(data.decode(_encoding_of(data), errors="replace"))


def _tidied(text: str) -> str:
    # Byte order marks turn up mid-file in concatenated files, and old Windows tools end a file with Ctrl-Z.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _encoding_of(data: bytes) -> str:
    for encoding, marks in _BYTE_ORDER_MARKS.items():
        if data.startswith(marks):
            return encoding
    even = data[0::2].count(0)
    odd = data[1::2].count(0)
    if max(even, odd) > len(data) / 4 and min(even, odd) == 0:
        return "utf-16-le" if odd else "utf-16-be"
    return "utf-8"
