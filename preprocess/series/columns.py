"""What each column of a table looks like, and its cells as numbers or times."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline.errors import BadFile
from feedline.preprocess.series import dates, numbers
from feedline.preprocess.series.frame import Frame, is_text, without_missing
from feedline.series.config import SeriesSettings
from feedline.utils.formatting import column_name, nearest

_CELLS_EXAMINED = 20


class Columns:
    """A column is given by its number."""

    def __init__(self, frame: Frame, settings: SeriesSettings) -> None:
        self._frame = frame
        self._settings = settings
        self._cells = [
            without_missing(each, settings.missing_values) if is_text(each) else each for each in frame.columns
        ]
        self.names = list(map(column_name, frame.names))
        self.places = {name: number for number, name in reversed(list(enumerate(self.names)))}
        """Of two columns with one name, the first."""

    def named(self, name: str, key: str) -> int:
        if column_name(name) not in self.places:
            match = nearest(name, self.places)
            advice = f"did you mean {match!r}?" if match else f"it has: {', '.join(self._frame.names):.200}"
            raise BadFile(self._frame.path, f"has no column {name!r} for `preprocess.series.{key}`; {advice}")
        return self.places[column_name(name)]

    def is_filled(self, column: int) -> bool:
        return bool(self._cells[column].null_count < len(self._cells[column]))

    def is_numeric(self, column: int) -> bool:
        """Mostly, so that a stray word among numbers is an error and not a lost column."""
        cells = self._cells[column]
        if is_text(cells):
            return 2 * numbers.count_numbers(numbers.bare(cells)) >= len(cells.drop_null())
        return any(
            test(cells.type)
            for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
        )

    def is_dated(self, column: int) -> bool:
        cells = self._cells[column]
        if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
            return True
        compact = self.names[column] in ("date", "day", "ds")
        return self._mostly(
            column,
            lambda text: dates.is_date(text) or dates.is_clock(text) or (compact and dates.is_compact_date(text)),
        )

    def is_row_number(self, column: int) -> bool:
        """The index that pandas or R wrote."""
        name = self.names[column]
        if not (name.startswith("unnamed") or name in ("", "index", "id")) or self._cells[column].null_count:
            return False
        return not self.repeats(column) and self._mostly(column, str.isdecimal)

    def is_clock(self, column: int) -> bool:
        """Times of day, with no date."""
        return self._mostly(column, dates.is_clock)

    def repeats(self, column: int) -> bool:
        return bool(pc.count_distinct(self._cells[column]).as_py() < len(self._cells[column]))

    def lacks_clock(self, column: int) -> bool:
        return pa.types.is_date(self._cells[column].type) or not self._mostly(column, lambda text: ":" in text)

    def complete(self, column: int, purpose: str) -> Any:
        cells = self._frame.columns[column]
        cells = pc.utf8_trim_whitespace(cells) if is_text(cells) else cells
        if (empty := np.asarray(pc.equal(cells, "").fill_null(True) if is_text(cells) else cells.is_null())).any():
            raise self._frame.fault(column, int(empty.argmax()), f"{purpose}; fill it in, or remove the line")
        return cells

    def numbers(self, columns: list[int]) -> dict[int, NDArray[np.float64]]:
        written = {column: numbers.bare(self._cells[column]) for column in columns if is_text(self._cells[column])}
        parsed = numbers.parse_numbers(self._frame, written, self._settings.decimal)
        for column in set(columns) - set(written):
            if not self.is_numeric(column):
                raise self._frame.fault(column, 0, "which is no number; leave the column out")
            parsed[column] = np.asarray(self._cells[column].cast(pa.float64(), safe=False).fill_null(np.nan))
        markers = [float(text) for text in self._settings.missing_values if re.fullmatch(r"-?\d+(\.\d+)?", text)]
        return {
            column: np.where(np.isfinite(each) & ~np.isin(each, markers), each, np.nan)
            for column, each in parsed.items()
        }

    def times(self, columns: list[int], parsed: dict[int, NDArray[np.float64]]) -> NDArray[Any]:
        first, *others = (self.complete(column, "where a time belongs") for column in columns)
        if not others and not self.is_dated(columns[0]):
            if (absent := np.isnan(parsed[columns[0]])).any():
                raise self._frame.fault(columns[0], int(absent.argmax()), "where a time belongs; fill it in")
            try:  # Nanoseconds have more digits than a float.
                return np.asarray(first.cast(pa.int64()))
            except pa.ArrowInvalid:
                return parsed[columns[0]]
        if not others and (pa.types.is_timestamp(first.type) or pa.types.is_date(first.type)):
            return dates.as_micros(first)
        parts = [part.cast(pa.large_string()) for part in (first, *others)]
        if len(parts) > 3:  # Year, month, day and then hours and minutes.
            clock = pc.binary_join_element_wise(*(pc.utf8_lpad(part, 2, "0") for part in parts[3:]), _text(":"))
            parts[3:] = [pc.replace_substring_regex(clock, r"^(\d+)$", r"\1:00")]
        joined = pc.binary_join_element_wise(*parts, _text(" "))
        return dates.parse_dates(self._frame, columns[0], joined, self._settings.date_order)

    def _mostly(self, column: int, test: Callable[[str], object]) -> bool:
        sample = self._cells[column].drop_null()[:_CELLS_EXAMINED].to_pylist()
        return 2 * sum(bool(test(str(cell))) for cell in sample) > len(sample)


def _text(value: str) -> Any:
    return pa.scalar(value, pa.large_string())
