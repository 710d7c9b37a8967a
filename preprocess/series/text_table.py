"""Finds the delimiter, the header and the rows of a CSV file whose columns are not known in advance."""

import io
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from feedline.errors import BadFile
from feedline.preprocess.series.dates import TIME_NAMES, is_time
from feedline.preprocess.series.raw_table import MISSING, RawTable, check_size
from feedline.preprocess.sources.table import cells_of
from feedline.utils.formatting import column_name
from feedline.utils.textfile import read_text

# Commas come last, since beside any other separator they are decimal commas.
_DELIMITERS = "\t;|,"
_LINES_EXAMINED = 200
_BLANK = ' \t,;|"\xa0'
_LIKE_A_NUMBER = re.compile(r"[-+\u2212(]?[$€£¥]? ?[.,]?\d(.*[^a-zA-Z])?")
_YFINANCE_ROWS = {"price", "ticker"}


def read_text_table(path: Path, named: list[str]) -> RawTable:
    lines = read_text(path).split("\n")
    numbers = [number for number, line in enumerate(lines) if line.strip(_BLANK) and not line.startswith("#")]
    if not numbers:
        raise BadFile(path, "is empty; fill it in, or remove it")
    delimiter, width = _delimiter_of([lines[number] for number in numbers[:_LINES_EXAMINED]])
    if width == 1 and _is_separated_by_spaces([lines[number] for number in numbers[:_LINES_EXAMINED]]):
        lines = [re.sub(r"(?<=[^#\s]) +(?=\S)", "\t", line.strip()) for line in lines]
        delimiter, width = _delimiter_of([lines[number] for number in numbers[:_LINES_EXAMINED]])
    rows = [[cell.strip() for cell in cells_of(lines[number], delimiter)] for number in numbers[:_LINES_EXAMINED]]
    names, start = _header_of(rows, width, named)
    if start == 0 and numbers[0] > 0:  # NumPy's savetxt writes the header as a comment.
        commented = [cell.strip() for cell in cells_of(lines[numbers[0] - 1].lstrip("# "), delimiter)]
        names = commented if len(commented) == width and all(commented) else names
    # Files that were joined repeat their header.
    headers = {lines[number] for number, row in zip(numbers[:start], rows, strict=False) if not _is_value(row[-1])}
    numbers = [number for number in numbers[start:] if lines[number] not in headers]
    if width == 1 and numbers:  # With one column, an empty line is a missing value.
        numbers = [n for n in range(numbers[0], numbers[-1] + 1) if lines[n] not in headers and lines[n][:1] != "#"]
    if not numbers:
        raise BadFile(path, "has no row of numbers; check the file")
    check_size(path, len(numbers) * width)
    columns = _columns(path, [lines[number] for number in numbers], numbers, delimiter, width)
    return RawTable(path, names, columns, np.array(numbers) + 1, "line", delimiter)


def _delimiter_of(lines: list[str]) -> tuple[str, int]:
    body = lines[len(lines) // 2 :]
    for delimiter in _DELIMITERS:
        width = Counter(len(cells_of(line, delimiter)) for line in body).most_common(1)[0][0]
        one_name = "," not in lines[0] and all(re.fullmatch(r"\s*-?[\d.]+(,\d+)?\s*", line) for line in lines[1:])
        if width > 1 and not (delimiter == "," and one_name):
            return delimiter, width
    return ";", 1


def _is_separated_by_spaces(lines: list[str]) -> bool:
    """As NumPy's savetxt writes, and unlike one column of numbers such as 1 200."""
    body = [line.strip() for line in lines[len(lines) // 2 :]]
    are_thousands = all(re.fullmatch(r"-?\d{1,3}( \d{3})+([.,]\d+)?", line) for line in body)
    return all(" " in line for line in body) and not are_thousands


def _header_of(rows: list[list[str]], width: int, named: list[str]) -> tuple[list[str], int]:
    """The names, and the first row of values."""
    body = [row for row in rows[len(rows) // 2 :] if len(row) == width]
    valued = [
        column
        for column in range(width)
        if 2 * sum(_is_value(row[column]) for row in body) > sum(_is_word(row[column]) for row in body)
    ]

    def is_data(row: list[str]) -> bool:
        cells = [row[column] for column in valued if column < len(row)]
        return 2 * sum(map(_is_value, cells)) > len(valued) and not any(map(_is_word, cells))

    start = next((number for number, row in enumerate(rows) if is_data(row)), len(rows))
    counted = [str(number) for number in range(width)]
    if start == 0 and rows[0] in (counted, ["", *counted[:-1]]) and width > 1:  # What pandas calls unnamed columns.
        return rows[0], 1
    above = [(number, [*row, *[""] * width][:width]) for number, row in enumerate(rows[:start])]
    if joined := _yfinance_names([row for _, row in above[-3:]]):
        return joined, start

    def header_score(candidate: tuple[int, list[str]]) -> tuple[bool, bool, bool, int]:
        number, row = candidate
        spelt = set(map(column_name, row))
        known = bool(spelt & {*map(column_name, named), *TIME_NAMES})
        return 2 * sum(map(bool, row)) > len(valued), known, not any(map(_is_value, row)), number

    if not above:
        return counted, 0
    number, names = max(above, key=header_score)
    if sum(map(bool, names)) == 1 < len(valued) - 1:  # A title, and no header.
        return counted, start
    # Below the header, a row of units is skipped, but one with any value in it has to be valid.
    first = next((later for later in range(number + 1, start) if any(map(_is_value, rows[later]))), start)
    return names, first


def _yfinance_names(rows: list[list[str]]) -> list[str] | None:
    """`Price,Close,High`, `Ticker,AAPL,AAPL` and `Date,,`."""
    parts = {row[0].lower(): row[1:] for row in rows[:2]}
    if len(rows) < 3 or parts.keys() != _YFINANCE_ROWS or any(rows[2][1:]):
        return None
    several = len(set(filter(None, parts["ticker"]))) > 1
    pairs = zip(parts["price"], parts["ticker"], strict=True)
    return [rows[2][0], *(f"{price} {ticker}".strip() if several else price for price, ticker in pairs)]


def _is_value(cell: str) -> bool:
    return bool(_LIKE_A_NUMBER.fullmatch(cell)) or is_time(cell)


def _is_word(cell: str) -> bool:
    return not _is_value(cell) and cell.lower() not in MISSING


def _columns(path: Path, lines: list[str], numbers: list[int], delimiter: str, width: int) -> list[Any]:
    names = [str(number) for number in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            io.BytesIO("\n".join([*lines, ""]).encode()),
            pyarrow.csv.ReadOptions(column_names=names),
            pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
        if len(table) == len(lines):
            return [column.combine_chunks() for column in table.columns]
    except pa.ArrowInvalid:
        pass
    # Arrow is quick, but takes no ragged row and names no line.
    rows = [cells_of(line, delimiter) for line in lines]
    for number, row in zip(numbers, rows, strict=True):
        if any(map(str.strip, row[width:])):
            advice = "put quotes round a number with a comma in it"
            raise BadFile(path, f"line {number + 1} has {len(row)} cells where the others have {width}; {advice}")
        if len(row) < width and (len(row) == 1 or number == numbers[-1]):
            raise BadFile(path, f"line {number + 1} has {len(row)} of {width} cells; complete it, or remove it")
    return [
        pa.array([row[column] if column < len(row) else "" for row in rows], pa.large_string())
        for column in range(width)
    ]
