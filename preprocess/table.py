"""Reads CSV and TSV tables as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from feedline.errors import BadFile
from feedline.textfile import read_text

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20


class Row(NamedTuple):
    line: int
    cells: dict[str, str]
    """By column name, without the empty ones."""
    surplus: int
    """Filled cells past the header's last column."""


class Table(NamedTuple):
    columns: list[str]
    rows: list[Row]


def column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def read_table(path: Path, is_header: Callable[[list[str]], bool]) -> Table | None:
    """The table below the first line that `is_header` accepts, or None. That line also tells the delimiter."""
    lines = read_text(path).split("\n")
    for start, line in enumerate(lines[:_MOST_TITLE_LINES]):
        # A line of one cell reads the same with every delimiter; the comma then wins.
        for delimiter in sorted(_DELIMITERS, key=lambda delimiter: -line.count(delimiter)):
            columns = [column_name(cell) for _, cells in _records(path, [line], delimiter, 0) for cell in cells]
            if is_header(columns):
                if repeated := [name for name in columns if name and columns.count(name) > 1]:
                    raise BadFile(path, f"line {start + 1} has two columns named {repeated[0]!r}; rename one")
                records = _records(path, lines[start + 1 :], delimiter, start + 1)
                return Table(columns, [_row(*record, columns) for record in records if any(map(str.strip, record[1]))])
    return None


def parse_number(text: str) -> float:
    """With a decimal point or a decimal comma. Raises ValueError."""
    if not re.fullmatch(r"[-+\u2212]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", text := text.strip()):
        raise ValueError(text)
    return float(text.replace(",", ".").replace("\u2212", "-"))


def _records(path: Path, lines: list[str], delimiter: str, lines_before: int) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO("\n".join(lines)), delimiter=delimiter, skipinitialspace=True)
    records, line = [], lines_before + 1
    try:
        for cells in reader:
            if any("\n" in cell.strip() for cell in cells):
                raise BadFile(path, f"line {line} has a cell that runs over several lines; close its quotes")
            records.append((line, cells))
            line = lines_before + reader.line_num + 1
    except csv.Error as error:
        raise BadFile(path, f"line {line} is not valid CSV ({error}); check its quotes") from None
    return records


def _row(line: int, cells: list[str], columns: list[str]) -> Row:
    filled = {name: cell.strip() for name, cell in zip(columns, cells, strict=False) if cell.strip()}
    return Row(line, filled, sum(bool(cell.strip()) for cell in cells[len(columns) :]))
