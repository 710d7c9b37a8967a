"""A table's column of channels: whether it picks one, and how it counts them."""

import contextlib
import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import soundfile

from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import CHECK, Discovery
from feedline.preprocess.sources.locate import locate
from feedline.preprocess.sources.table import Row, Table
from feedline.preprocess.speech.columns import has_several_values
from feedline.preprocess.speech.files import AUDIO_FOLDERS

_LETTERS = {letter: number for number, letter in enumerate("abcdefgh")} | {"l": 0, "r": 1, "left": 0, "right": 1}
# A column of whole numbers with a gap is saved by pandas as 0.0 and 1.0.
_NUMBER = re.compile(r"(\d{1,3})([.,]0+)?")
_FILES_OPENED = 20
_WRITE_LETTERS = "write A for the first channel and B for the second"
COUNTED_FROM_0 = (
    f"{CHECK}tables whose channels may count from 0 or from 1, and were counted from 0, so that 1 is the second; "
    f"to be sure, {_WRITE_LETTERS}"
)
_IN_DOUBT = (
    "it may count channels from 0 or from 1, or tell how many there are, so it picks none; "
    f"{_WRITE_LETTERS}, or name it in `preprocess.source.columns.channel`"
)


class Numbering(NamedTuple):
    first: int
    """The number of the first channel."""
    is_certain: bool

    def channel_in(self, cell: str | None, listing: object, place: str) -> int | None:
        """From 0. An empty cell picks none."""
        if not cell:
            return None
        if (number := _number(cell)) is not None:
            return number - self.first
        if cell.lower() not in _LETTERS:
            raise BadFile(listing, f"{place} has {cell!r:.40} where a channel belongs; {_WRITE_LETTERS}")
        return _LETTERS[cell.lower()]


def numbering_of(cells: Collection[str], counts: Collection[tuple[str, int]] = ()) -> Numbering:
    """Lhotse counts from 0, and sox and NIST's tools from 1.

    Args:
        cells: The column's distinct values.
        counts: For some rows, the cell and the number of channels that the recording has.
    """
    numbers = {number for cell in cells if (number := _number(cell)) is not None}
    if not numbers or 0 in numbers:
        return Numbering(0, True)
    # Counted from 0, a recording of two channels has no number 2.
    is_from_1 = any(_number(cell) == count > 1 for cell, count in counts)
    return Numbering(int(is_from_1), is_from_1)


class ChannelColumn:
    """The column that `roles` has for the channel, or else the one that is called so."""

    def __init__(self, listing: Path, table: Table, roles: dict[str, str], *, is_embedded: bool) -> None:
        self._listing = listing
        self._audio = roles["audio"]
        self._is_embedded = is_embedded
        self._name = roles.get("channel", "channel")
        is_free = "channel" in roles or "channel" not in roles.values()
        self._rows = table.rows if is_free and self._name in table.columns else ()
        self._cells = Counter(cell for _, cell in self._filled_rows())

    def picks_channels(self, found: Discovery) -> bool:
        """Beside mono files it tells where they came from, and in a corpus of videos who has published them."""
        channel_rows = sum(uses for cell, uses in self._cells.items() if _is_channel(cell))
        if self._is_embedded or 2 * channel_rows <= self._cells.total():
            return False
        if not self._counts:  # The files lie behind a URL, or only FFmpeg reads them.
            if not has_several_values((row.cells.get(self._audio), cell) for row, cell in self._filled_rows()).any():
                return False
        elif all(count == 1 for _, count in self._counts):
            return False
        tells_the_count = self._counts and all(_number(cell) == count for cell, count in self._counts)
        if tells_the_count or not numbering_of(self._cells, self._counts).is_certain:
            if found.columns.wanted == "all":
                found.columns.warnings[f"the column 'channel' is only a field: {_IN_DOUBT}"] = None
            found.columns.leave_unread(["channel"], _IN_DOUBT, warn=True)
            return False
        return True

    def numbering(self, found: Discovery) -> Numbering:
        numbering = numbering_of(self._cells, self._counts)
        if not numbering.is_certain:
            found.notes[COUNTED_FROM_0] += 1
        return numbering

    def _filled_rows(self) -> Iterator[tuple[Row, str]]:
        return ((row, row.cells[self._name]) for row in self._rows if self._name in row.cells)

    @cached_property
    def _counts(self) -> set[tuple[str, int]]:
        """From the headers of some files, spread over the rows of each value."""
        steps = {cell: uses // _FILES_OPENED + 1 for cell, uses in self._cells.items() if _is_channel(cell)}
        seen = Counter[str]()
        counts = set()
        for row, cell in () if self._is_embedded else self._filled_rows():
            seen[cell] += 1
            if cell in steps and (seen[cell] - 1) % steps[cell] == 0:
                with contextlib.suppress(KeyError, BadFile, soundfile.SoundFileError, ValueError):
                    path = locate(self._listing, row.line, row.cells[self._audio], AUDIO_FOLDERS)
                    if path.is_file():  # Opening a pipe would wait for ever.
                        counts.add((cell, soundfile.info(path).channels))
        return counts


def _is_channel(cell: str) -> bool:
    return cell.lower() in _LETTERS or _number(cell) is not None


def _number(cell: str) -> int | None:
    return int(match[1]) if (match := _NUMBER.fullmatch(cell)) else None
