"""Reads CSV and TSV tables as spreadsheets save them, and opens Parquet files."""

import contextlib
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from feedline.errors import BadFile
from feedline.preprocess.sources.delimited import parse_rows
from feedline.preprocess.spill.containers import SpillingList
from feedline.utils.formatting import column_name
from feedline.utils.textfile import read_lines

DELIMITERS = ",;\t|"
UNNAMED = "unnamed:_"
"""With its number from 0, what pandas calls a column that has no name. The first is a saved index."""
_MAX_TITLE_LINES = 20


class Row(NamedTuple):
    line: int
    cells: dict[str, str]
    """By column name, without the empty ones."""
    surplus: int
    """Cells past the header's last column. Empty ones count only if they could have been pushed there."""


class Table(NamedTuple):
    columns: list[str]
    rows: Sequence[Row]
    """Those of a large table are on disk, so each pass over them counts."""


class Header(NamedTuple):
    number: int
    """Of its first line, from 0."""
    delimiter: str
    columns: list[str]
    stop: int
    """The number of the line below it."""


def find_header(lines: Sequence[str], is_header: Callable[[list[str]], bool]) -> Header | None:
    """The first row that `is_header` accepts. That row also tells the delimiter."""
    for number, line in enumerate(lines[:_MAX_TITLE_LINES]):
        # A line of one cell reads the same with every delimiter; the comma then wins.
        for delimiter in sorted(DELIMITERS, key=lambda delimiter: -line.count(delimiter)):
            _, cells = next(parse_rows(lines, delimiter, number))
            if is_header(columns := list(map(column_name, cells))):
                return Header(number, delimiter, columns, number + 1 + "".join(cells).count("\n"))
    return None


def read_table(path: Path, is_header: Callable[[list[str]], bool], *, quoting: bool = True) -> Table | None:
    """The table below the first row that `is_header` accepts, or None. The file may be gzipped."""
    lines = SpillingList(read_lines(path))
    if not (header := find_header(lines, is_header)):
        return None
    if repeated := [name for name, uses in Counter(header.columns).items() if name and uses > 1]:
        raise BadFile(path, f"line {header.number + 1} has two columns named {repeated[0]!r}; rename one")
    columns = [name or (f"{UNNAMED}{number}" if number else "") for number, name in enumerate(header.columns)]
    widths = Counter([len(columns)])
    rows = SpillingList[Row]()
    row_widths = array("I")
    for number, cells in _body(path, lines, header, quoting):
        widths[len(cells) or 1] += 1
        row = _row(number + 1, cells, columns)
        # Files that were joined repeat their header.
        if row.surplus or (row.cells and not _is_header(row)):
            row_widths.append(0 if row.surplus else len(cells))
            rows.append(row)
    # A stray delimiter makes its row wider than the others, though the cell that it pushes out may be empty.
    usual = max(widths.most_common(1)[0][0], len(columns))
    if max(row_widths, default=0) > usual:
        pairs = zip(rows, row_widths, strict=True)
        rows = SpillingList(row._replace(surplus=width - usual) if width > usual else row for row, width in pairs)
    return table_of(columns, rows)


def table_of(columns: list[str], rows: Sequence[Row]) -> Table:
    """A column that has neither a name of its own nor a value gets an empty name, and so needs no mention."""
    empty = {name for name in columns if name.startswith(UNNAMED) and not any(name in row.cells for row in rows)}
    return Table(["" if name in empty else name for name in columns], rows)


def read_rows(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and trimmed cells of each filled line, in a table that has no header and no quoting."""
    for number, line in enumerate(read_lines(path), start=1):
        if any(cells := [cell.strip() for cell in line.split(delimiter)]):
            yield number, cells


def parse_number(text: str) -> float:
    """With a decimal point or a decimal comma. Raises ValueError."""
    if not re.fullmatch(r"[-+\u2212]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", text := text.strip()):
        raise ValueError(text)
    return float(text.replace(",", ".").replace("\u2212", "-"))


def _body(path: Path, lines: Sequence[str], header: Header, quoting: bool) -> Iterator[tuple[int, list[str]]]:
    def refuse(number: int) -> None:
        cause = "opens a quote that is never closed, or that would swallow the rows below"
        raise BadFile(path, f"line {number + 1} {cause}; close its quotes on that line")

    if not quoting:
        return ((number, lines[number].split(header.delimiter)) for number in range(header.stop, len(lines)))
    # Many TSV files have no quoting, and a lone quote in one is just text.
    on_open_quote = None if header.delimiter == "\t" else refuse
    return parse_rows(lines, header.delimiter, header.stop, width=len(header.columns), on_open_quote=on_open_quote)


def _is_header(row: Row) -> bool:
    return len(row.cells) > 1 and all(column_name(cell) == name for name, cell in row.cells.items())


def _row(line: int, cells: list[str], columns: list[str]) -> Row:
    filled = {name: text for name, cell in zip(columns, cells, strict=False) if (text := cell.strip())}
    return Row(line, filled, sum(bool(cell.strip()) for cell in cells[len(columns) :]) if cells[len(columns) :] else 0)


def table_suffix(path: Path) -> str:
    """In lower case, and `.csv` for `a.csv.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


@contextlib.contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    """A fault while it is read is also a BadFile."""
    import pyarrow.parquet

    try:
        with path.open("rb") as file, pyarrow.parquet.ParquetFile(file, page_checksum_verification=True) as parquet:
            yield parquet
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise BadFile(path, f"is damaged, or is not Parquet ({error!s:.100}); replace it") from None
