"""Small helpers for messages and reports."""

import difflib
import re
from collections.abc import Iterable, Sequence

from feedline.utils.url_text import hide_secrets


def nearest(name: str, valid: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(name.lower(), list(valid), n=1, cutoff=0.6)
    return matches[0] if matches else None


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def byte_size(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def duration(seconds: float) -> str:
    if 0 < seconds < 1:
        return f"{1000 * seconds:.{2 if seconds < 0.001 else 1 if seconds < 0.01 else 0}f} ms"
    if seconds >= 3600:
        return f"{seconds / 3600:.2f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 120 else f"{seconds:.1f} s"


class _Lines(str):
    """Text that is already escaped, and whose line breaks are feedline's own."""

    def __str__(self) -> str:
        return self


def printable(text: str) -> str:
    """Escape control characters, so that a file name or transcript can neither drive the terminal nor forge a line.

    Every error, warning and report passes through here. Only the line breaks that `join_lines` made are kept.
    It also removes the signature and the password of any URL, wherever that came from.
    """
    if isinstance(text, _Lines) or (text := hide_secrets(text)).isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def join_lines(lines: Iterable[str]) -> str:
    """A message of several lines. Nest calls to add to one: inside an f-string, its line breaks get escaped."""
    return _Lines("\n".join(map(printable, lines)))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Plain columns: the first aligned left, the others right."""
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    return join_lines("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in cells)


def column_name(cell: str) -> str:
    """A column's name in lower case and with underscores, so that its spellings compare equal."""
    return re.sub(r"[\s-]+", "_", cell.strip().lower())
