"""Decides which columns are the time, the series' id and the values, and parses them."""

import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline.config.series import SeriesSettings
from feedline.errors import BadFile
from feedline.preprocess.recipe import LOSS
from feedline.preprocess.series import dates, numbers
from feedline.preprocess.series.frame import Frame, is_text, without_missing
from feedline.wording import column_name, nearest

DATES, NUMBERS, ROWS = "dates", "numbers", "rows"

_ID_NAMES = ("unique_id", "item_id", "series_id", "series", "ticker", "symbol", "id")
# Any of these may be a value like the others, so it is the time only if it never repeats.
_WEAK_TIME_NAMES = ("day", "month", "year", "step", "t")
_CELLS_EXAMINED = 20


class Readings(NamedTuple):
    names: list[str]
    values: NDArray[np.float64]
    times: NDArray[Any] | None
    clock: str
    """What the times are: DATES, NUMBERS or ROWS."""
    ids: Any
    """An Arrow column of text, or None."""
    texts: list[str]
    """The columns that were left out for holding text."""


def interpret(frame: Frame, settings: SeriesSettings, notes: Counter[str]) -> Readings:
    table = _Columns(frame, settings)
    id_column = table.id_column()
    time_columns = table.time_columns(id_column)
    if settings.columns:
        wanted = [table.named(name, "columns") for name in settings.columns]
    else:
        others = [n for n in range(len(frame.names)) if n not in (id_column, *time_columns) and table.is_filled(n)]
        wanted = [column for column in others if table.is_numeric(column) and not table.is_row_number(column)]
    texts = [] if settings.columns else [frame.names[column] for column in others if not table.is_numeric(column)]
    if not wanted:
        raise BadFile(frame.path, f"has no column of numbers; it has: {', '.join(frame.names):.200}")
    notes.update(f"{LOSS}tables whose column {name!r:.60} holds no numbers, and is left out" for name in texts)
    if not settings.columns:
        empty = (name for number, name in enumerate(frame.names) if name and not table.is_filled(number))
        notes.update(f"{LOSS}tables whose column {name!r:.60} is empty, and is left out" for name in empty)
    names = [frame.names[column] or f"column_{column}" for column in wanted]
    if repeated := [name for name, uses in Counter(map(column_name, names)).items() if uses > 1]:
        raise BadFile(frame.path, f"has two columns named {repeated[0]!r}; rename one")

    by_number = len(time_columns) == 1 and not table.is_dated(time_columns[0])
    parsed = table.numbers([*wanted, *time_columns[:by_number]])
    times = table.times(time_columns, parsed) if time_columns else None
    ids = (
        None if id_column is None else table.complete(id_column, "where the series' id belongs").cast(pa.large_string())
    )
    clock = NUMBERS if by_number else DATES if time_columns else ROWS
    if by_number and times is not None and dates.are_serial_days(frame.names[time_columns[0]], times):
        times, clock = dates.from_serial_days(times), DATES
        notes["tables whose dates were read as a spreadsheet's day numbers"] += 1
    return Readings(names, np.stack([parsed[column] for column in wanted], axis=1), times, clock, ids, texts)


class _Columns:
    def __init__(self, frame: Frame, settings: SeriesSettings) -> None:
        self._frame, self._settings = frame, settings
        self._cells = [
            without_missing(each, settings.missing_values) if is_text(each) else each for each in frame.columns
        ]
        self._places = {column_name(name): number for number, name in reversed(list(enumerate(frame.names)))}

    def named(self, name: str, key: str) -> int:
        if column_name(name) not in self._places:
            match = nearest(name, self._places)
            advice = f"did you mean {match!r}?" if match else f"it has: {', '.join(self._frame.names):.200}"
            raise BadFile(self._frame.path, f"has no column {name!r} for `preprocess.series.{key}`; {advice}")
        return self._places[column_name(name)]

    def id_column(self) -> int | None:
        if given := self._settings.id:
            return None if given.lower() == "none" else self.named(given, "id")
        columns = (self._places[name] for name in _ID_NAMES if name in self._places)
        # Ids that never repeat only number the rows.
        return next((column for column in columns if self._repeats(column) and not self._is_wanted(column)), None)

    def time_columns(self, id_column: int | None) -> list[int]:
        if given := self._settings.time:
            return [] if given[0].lower() == "none" else [self.named(name, "time") for name in given]
        free = [n for n in range(len(self._cells)) if n != id_column and self.is_filled(n) and not self._is_wanted(n)]
        usual = {self._places[name]: name for name in dates.TIME_NAMES if self._places.get(name) in free}
        clocks = [column for column in free if self._mostly(column, dates.is_clock)][:1]
        for column in (*usual, *free):
            if self.is_dated(column) and not self._mostly(column, dates.is_clock):
                return [column, *clocks[: self._lacks_clock(column)]]
        strong = (column for column, name in usual.items() if name not in _WEAK_TIME_NAMES or not self._repeats(column))
        return (
            clocks
            or [column for column in strong if self.is_numeric(column) or usual[column] not in _WEAK_TIME_NAMES][:1]
        )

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
        compact = column_name(self._frame.names[column]) in ("date", "day", "ds")
        return self._mostly(
            column,
            lambda text: dates.is_date(text) or dates.is_clock(text) or (compact and dates.is_compact_date(text)),
        )

    def is_row_number(self, column: int) -> bool:
        """The index that pandas or R wrote."""
        name = column_name(self._frame.names[column])
        if not (name.startswith("unnamed") or name in ("", "index", "id")) or self._cells[column].null_count:
            return False
        return not self._repeats(column) and self._mostly(column, str.isdecimal)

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

    def _is_wanted(self, column: int) -> bool:
        return column_name(self._frame.names[column]) in map(column_name, self._settings.columns or ())

    def _repeats(self, column: int) -> bool:
        return bool(pc.count_distinct(self._cells[column]).as_py() < len(self._cells[column]))

    def _lacks_clock(self, column: int) -> bool:
        return pa.types.is_date(self._cells[column].type) or not self._mostly(column, lambda text: ":" in text)

    def _mostly(self, column: int, test: Any) -> bool:
        sample = self._cells[column].drop_null()[:_CELLS_EXAMINED].to_pylist()
        return 2 * sum(bool(test(str(cell))) for cell in sample) > len(sample)


def _text(value: str) -> Any:
    return pa.scalar(value, pa.large_string())
