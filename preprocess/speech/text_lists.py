"""Reads lists in which each line has the name of an audio file and then its text."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feedline.config.source import Columns
from feedline.errors import BadFile
from feedline.preprocess.sources.delimited import parse_rows
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.table import find_header, read_table
from feedline.preprocess.speech.columns import roles_by_name
from feedline.preprocess.speech.files import numbered_lines, unquoted
from feedline.preprocess.speech.transcripts import Transcript
from feedline.preprocess.spill.containers import SpillingList
from feedline.preprocess.spill.texts import hashes_of
from feedline.utils.textfile import read_head, read_lines

_SEPARATORS = "|\t,;: "
_WITH_QUOTING = ",;"
_FESTIVAL_LINE = re.compile(r'\(\s*(\S+)\s+"(.*)"\s*\)')
_ADD_A_HEADER = "name the columns in a first line, such as `id|text|speaker`"
_COLUMNS = ("id", "original_text", "text")

_Rows = Sequence[tuple[int, list[str]]]


class Line(NamedTuple):
    number: int
    name: str
    transcript: Transcript
    fault: str = ""
    """Why its text cannot be used, to follow "line 7 of the list"."""


IsAudioName = Callable[[str], bool]
ReadList = Callable[[Path, IsAudioName, Columns, Discovery], Iterable[Line]]
"""Raises BadFile."""


def read_spaced_list(path: Path, is_audio_name: IsAudioName, columns: Columns, found: Discovery) -> Iterator[Line]:
    """`ID TEXT`, with any white space."""
    for number, line in numbered_lines(path):
        name, _, text = line.partition(" ")
        yield Line(number, name, Transcript(text))


def read_any_list(
    path: Path, is_audio_name: IsAudioName, columns: Columns, found: Discovery, *, is_ljspeech: bool = False
) -> Iterable[Line]:
    """The separator is the one that leaves the names of audio files in front of it."""
    if (with_header := _read_with_header(path, is_audio_name, columns, found)) is not None:
        return with_header
    if columns.text:
        raise BadFile(path, f"has no header with a column {columns.text!r}; {_ADD_A_HEADER}, or remove `columns`")
    counts = _count_names(read_lines(path), is_audio_name)
    separator = max(_SEPARATORS, key=counts.__getitem__)
    if not counts[separator]:
        separator = "|" if is_ljspeech else " "
    if separator in ": ":
        return (_split_once(number, line, separator) for number, line in numbered_lines(path))
    rows = SpillingList((number, cells) for number, cells in _split_into_cells(path, separator) if any(cells))
    return _lines_of_rows(rows, separator, path, found, is_ljspeech)


def read_ljspeech_list(path: Path, is_audio_name: IsAudioName, columns: Columns, found: Discovery) -> Iterable[Line]:
    return read_any_list(path, is_audio_name, columns, found, is_ljspeech=True)


def names_audio_with_text(lines: list[str], is_audio_name: IsAudioName) -> bool:
    """Whether any of the lines would be read as a name and a text."""
    rewritten = [" ".join(match.groups()) if (match := _FESTIVAL_LINE.match(line)) else line for line in lines]
    return any(_count_names(rewritten, is_audio_name).values())


def _count_names(lines: Iterable[str], is_audio_name: IsAudioName) -> Counter[str]:
    """For each separator, the lines that have the name of an audio file before it and some text after it."""
    counts = Counter[str]()
    for line in map(str.strip, lines):
        for separator in _SEPARATORS:
            name, _, text = line.partition(separator)
            if text and is_audio_name(name.strip(' "')):
                counts[separator] += 1
    return counts


def _split_once(number: int, line: str, separator: str) -> Line:
    if match := _FESTIVAL_LINE.fullmatch(line):
        return Line(number, match[1], Transcript(match[2].replace('\\"', '"').strip()))
    name, _, text = line.partition(separator)
    return Line(number, name.strip(), Transcript(text.strip()))


def _split_into_cells(path: Path, separator: str) -> Iterator[tuple[int, list[str]]]:
    if separator in _WITH_QUOTING:
        for index, cells in parse_rows(SpillingList(read_lines(path)), separator):
            yield index + 1, [cell.strip() for cell in cells]
        return
    for number, line in enumerate(read_lines(path), start=1):
        cells = [cell.strip() for cell in line.lstrip().split(separator)]
        yield number, [unquoted(cell, are_all_quoted=cells[0].startswith('"')) for cell in cells]


def _lines_of_rows(rows: _Rows, separator: str, path: Path, found: Discovery, is_ljspeech: bool) -> Iterator[Line]:
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    usual = min(widths, key=lambda width: (-widths[width], width), default=2)
    # Spreadsheets add empty columns.
    width = max((place + 1 for _, cells in rows for place, cell in enumerate(cells[:usual]) if cell), default=2)
    if width > 2 and separator in _WITH_QUOTING:
        raise BadFile(path, f"has {width} columns and no header; put quotes around each text, or {_ADD_A_HEADER}")
    if width > len(_COLUMNS):
        raise BadFile(path, f"has {width} columns and no header, so it is unclear which is the text; {_ADD_A_HEADER}")
    chosen = {}
    if width == len(_COLUMNS):
        _check_two_texts(rows, path, found, is_ljspeech)
        chosen = found.columns.choose(_COLUMNS, {"id": "id", "text": "text"})
    for number, cells in rows:
        if separator == "\t" and width <= 2:  # Further tabs are white space.
            yield Line(number, cells[0], Transcript(" ".join(cells[1:]).strip()))
        elif any(cells[max(width, 2) :]):
            advice = "put quotes around the text" if separator in _WITH_QUOTING else f"remove the stray {separator!r}"
            yield Line(number, cells[0], Transcript(""), f"has more cells than the other lines; {advice}")
        else:
            # Copies of LJSpeech's format often leave one of the two texts empty.
            text = next(filter(None, reversed(cells[1:])), "")
            fields = found.columns.of_row(chosen, dict(zip(_COLUMNS, cells, strict=False)))
            yield Line(number, cells[0], Transcript(text, fields=fields))


def _check_two_texts(rows: _Rows, path: Path, found: Discovery, is_ljspeech: bool) -> None:
    """LJSpeech has the text as written and then as spoken. Other lists have a speaker in the place of either."""
    second = SpillingList[str]()
    third = SpillingList[str]()
    for _, cells in rows:
        if len(cells) > 2 and cells[1] and cells[2]:
            if cells[1].casefold() == cells[2].casefold():
                return
            second.append(cells[1])
            third.append(cells[2])
    if not second:
        return
    if _are_labels(third, second):
        cause = f"its last column, with values like {third[0]!r:.40}, does not look like the text"
        raise BadFile(path, f"has no header, and {cause}; {_ADD_A_HEADER}")
    if _are_labels(second, third) or not is_ljspeech:
        advice = f"the text is the third column of {path.name}; if it is the second, or that is the speaker, "
        found.columns.leave_unread([_COLUMNS[1]], advice + _ADD_A_HEADER, warn=True)


def _are_labels(cells: Sequence[str], texts: Sequence[str]) -> bool:
    """Whether the cells are single words that say less than the texts beside them."""
    if any(" " in cell for cell in cells):
        return False
    are_numbers = all(cell.replace(".", "").isdigit() for cell in cells)
    if are_numbers or any(" " in text for text in texts):
        return True
    return len(np.unique(hashes_of(cells))) < len(np.unique(hashes_of(texts)))


def _read_with_header(
    path: Path, is_audio_name: IsAudioName, columns: Columns, found: Discovery
) -> Iterable[Line] | None:
    def is_header(names: list[str]) -> bool:
        # A text can be a word like "file", so without a column of text only the first cell counts.
        roles = roles_by_name(names, columns)
        roles = roles if "text" in roles else roles_by_name(names[:1], columns)
        return len(names) > 1 and ("audio" in roles or "id" in roles) and not is_audio_name(names[0])

    header = find_header(read_head(path).split("\n"), is_header)
    quoting = header is not None and header.delimiter != "|"
    if not header or not (table := read_table(path, is_header, quoting=quoting)):
        return None
    roles = roles_by_name(table.columns, columns)
    if "text" not in roles:
        names = ", ".join(table.columns)
        raise BadFile(path, f"has no column of text; it has {names:.200}. Name it in `preprocess.source.columns.text`")
    name = roles.get("audio") or roles["id"]
    taken = {"audio": name} | {role: roles[role] for role in ("text", "speaker") if role in roles}
    chosen = found.columns.choose(table.columns, taken)
    lines = SpillingList[Line]()
    for row in table.rows:
        speaker = row.cells.get(roles["speaker"]) if "speaker" in roles else None
        text = row.cells.get(roles["text"], "")
        transcript = Transcript(text if quoting else unquoted(text), speaker, found.columns.of_row(chosen, row.cells))
        fault = "has more cells than the header; put quotes around the text" if row.surplus else ""
        lines.append(Line(row.line, row.cells.get(name, ""), transcript, fault))
    return lines
