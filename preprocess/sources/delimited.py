"""The one reader of CSV and TSV text, for every kind of data.

Python's `csv` reads the quotes. Arrow's reader and DuckDB's are quicker, but they drop the quotes from `"Hi" he said`
or whole rows without a word, and Arrow's tells no line numbers.
"""

import csv
import re
from collections.abc import Callable, Iterator, Sequence

_WHOLLY_QUOTED = re.compile(r'^\s*"([^"]*)"\s*$')


def parse_rows(
    lines: Sequence[str],
    delimiter: str,
    start: int = 0,
    *,
    width: int = 0,
    on_open_quote: Callable[[int], None] | None = None,
) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row from `lines[start]` on, with the index of its first line. An empty line has no cells.

    A quoted cell may run over several lines, but never swallows one that could be a row of `width` cells. Quotes that
    are not valid CSV are part of the text, and `on_open_quote` is told each line that leaves one open.
    """
    while start < len(lines):
        first = start
        rest = (lines[number] + "\n" for number in range(first, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                stop = first + reader.line_num
                if stop > start + 1 and _swallows_a_row(lines[start:stop], delimiter, width or len(cells)):
                    break
                yield start, cells
                start = stop
            else:
                return
        except csv.Error:
            pass
        # The reader starts again where it stopped, which may be a valid row, so that the time stays linear.
        stop = max(first + reader.line_num - 1, start + 1)
        for number in range(start, stop):
            if (
                (valid := _valid_cells(lines[number], delimiter)) is None
                and on_open_quote
                and lines[number].count('"') % 2
            ):
                on_open_quote(number)
            yield number, valid or [_WHOLLY_QUOTED.sub(r"\1", cell) for cell in lines[number].split(delimiter)]
        start = stop


def _valid_cells(line: str, delimiter: str) -> list[str] | None:
    # `csv` allows spaces before a quoted cell, but none after it.
    for text in (line, re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', line)):
        try:
            return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            continue
    return None


def _swallows_a_row(lines: Sequence[str], delimiter: str, width: int) -> bool:
    """Two lone quotes in different rows make valid CSV, in which the rows between them are one cell."""
    # A comma before a space is punctuation, unless the row's own cells are spaced like that.
    is_spaced = delimiter != "," or ", " in lines[0].partition('"')[0] or ', "' in lines[0]
    later = lines[1:] if is_spaced else [line.replace(", ", "") for line in lines[1:]]
    return any(line.count(delimiter) >= width - 1 and delimiter in line.partition('"')[0] for line in later)
