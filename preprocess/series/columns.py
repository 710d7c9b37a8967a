"""Decides which columns are the time, the series' id and the values, and parses them."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline.errors import BadFile
from feedline.preprocess.series import dates, numbers
from feedline.preprocess.series.raw_table import RawTable, is_text, without_missing
from feedline.preprocess.sources.discovery import LOSS
from feedline.series.config import SeriesSettings
from feedline.utils.formatting import column_name, nearest

_CELLS_EXAMINED = 20
_NUMERIC_TYPES = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
DATES = "dates"
NUMBERS = "numbers"
ROWS = "rows"

_ID_NAMES = ("unique_id", "item_id", "series_id", "series", "ticker", "symbol", "id")


class TypedTable:
    """Answers questions about the columns of a raw table, each of which is given by its number."""

    def __init__(self, raw: RawTable, settings: SeriesSettings) -> None:
        self.raw = raw
        self._settings = settings
        missing = settings.missing_values
        self._cells = [without_missing(each, missing) if is_text(each) else each for each in raw.columns]
        self.names = list(map(column_name, raw.names))
        self.places = {name: number for number, name in reversed(list(enumerate(self.names)))}
        """Of two columns with one name, the first."""

    def named(self, name: str, key: str) -> int:
        """The column that the user names under this key of `preprocess.series`."""
        if column_name(name) not in self.places:
            match = nearest(name, self.places)
            advice = f"did you mean {match!r}?" if match else f"it has: {', '.join(self.raw.names):.200}"
            raise BadFile(self.raw.path, f"has no column {name!r} for `preprocess.series.{key}`; {advice}")
        return self.places[column_name(name)]

    def is_filled(self, column: int) -> bool:
        """Whether it has any value."""
        return bool(self._cells[column].null_count < len(self._cells[column]))

    def is_numeric(self, column: int) -> bool:
        """Whether most of its values are numbers, so that a stray word is an error and not a lost column."""
        cells = self._cells[column]
        if is_text(cells):
            return 2 * numbers.count_numbers(numbers.without_currency(cells)) >= len(cells.drop_null())
        return any(test(cells.type) for test in _NUMERIC_TYPES)

    def holds_dates(self, column: int) -> bool:
        cells = self._cells[column]
        if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
            return True
        # 20240131 is a date only under a name that says so.
        compact = self.names[column] in ("date", "day", "ds")
        return self._mostly(column, lambda text: dates.is_time(text) or (compact and dates.is_compact_date(text)))

    def is_row_number(self, column: int) -> bool:
        """The index that pandas or R wrote."""
        name = self.names[column]
        if not (name.startswith("unnamed") or name in ("", "index", "id")) or self._cells[column].null_count:
            return False
        return not self.repeats(column) and self._mostly(column, str.isdecimal)

    def is_time_of_day(self, column: int) -> bool:
        """Times of day, with no date."""
        return self._mostly(column, dates.is_time_of_day)

    def repeats(self, column: int) -> bool:
        return bool(pc.count_distinct(self._cells[column]).as_py() < len(self._cells[column]))

    def is_constant(self, column: int, ids: Any) -> bool:
        """Whether the rows of each id have at most one value."""
        cells = self._cells[column]
        if pa.types.is_nested(cells.type):
            return False
        counts = pa.table({"id": ids, "cell": cells}).group_by("id").aggregate([("cell", "count_distinct")])
        return bool(pc.max(counts["cell_count_distinct"]).as_py() <= 1)

    def lacks_time_of_day(self, column: int) -> bool:
        return pa.types.is_date(self._cells[column].type) or not self._mostly(column, lambda text: ":" in text)

    def without_gaps(self, column: int, purpose: str) -> Any:
        """The cells of a column in which an empty one is a fault."""
        cells = self.raw.columns[column]
        cells = pc.utf8_trim_whitespace(cells) if is_text(cells) else cells
        if (empty := np.asarray(pc.equal(cells, "").fill_null(True) if is_text(cells) else cells.is_null())).any():
            raise self.raw.fault(column, int(empty.argmax()), f"{purpose}; fill it in, or remove the line")
        return cells

    def numbers(self, columns: list[int]) -> dict[int, NDArray[np.float64]]:
        """These columns as floats, with NaN for each missing value."""
        texts = [column for column in columns if is_text(self._cells[column])]
        written = {column: numbers.without_currency(self._cells[column]) for column in texts}
        parsed = numbers.parse_numbers(self.raw, written, self._settings.decimal)
        for column in set(columns) - set(written):
            if not self.is_numeric(column):
                raise self.raw.fault(column, 0, "which is no number; leave the column out")
            parsed[column] = np.asarray(self._cells[column].cast(pa.float64(), safe=False).fill_null(np.nan))
        markers = [float(text) for text in self._settings.missing_values if re.fullmatch(r"-?\d+(\.\d+)?", text)]
        for column, values in parsed.items():
            parsed[column] = np.where(np.isfinite(values) & ~np.isin(values, markers), values, np.nan)
        return parsed

    def times(self, columns: list[int], parsed: dict[int, NDArray[np.float64]]) -> NDArray[Any]:
        """The time of each row: microseconds for dates, which may span several columns, else the number itself."""
        first, *others = (self.without_gaps(column, "where a time belongs") for column in columns)
        if not others and not self.holds_dates(columns[0]):
            if (absent := np.isnan(parsed[columns[0]])).any():
                raise self.raw.fault(columns[0], int(absent.argmax()), "where a time belongs; fill it in")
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
        return dates.parse_dates(self.raw, columns[0], joined, self._settings.date_order)

    def _mostly(self, column: int, test: Callable[[str], object]) -> bool:
        sample = self._cells[column].drop_null()[:_CELLS_EXAMINED].to_pylist()
        return 2 * sum(bool(test(str(cell))) for cell in sample) > len(sample)


def _text(value: str) -> Any:
    return pa.scalar(value, pa.large_string())


class InterpretedTable(NamedTuple):
    names: list[str]
    values: NDArray[np.float64]
    times: NDArray[Any] | None
    clock: str
    """What the times are: DATES, NUMBERS or ROWS."""
    ids: Any
    """An Arrow column of text, or None."""
    texts: list[str]
    """The columns that were left out for holding text."""


def interpret(
    raw: RawTable, settings: SeriesSettings, notes: Counter[str], fields: Collection[str] = ()
) -> InterpretedTable:
    """Choose the id, time and value columns, by the settings or else by their names and cells, and parse them.

    The columns in `fields` are not taken for times or values.
    """
    table = TypedTable(raw, settings)
    # Only a column that the user has not asked for as a value can be taken for the id or the time.
    asked_for = set(map(column_name, settings.columns or ()))
    id_column = _id_column(table, settings.id, asked_for)
    time_columns = _time_columns(table, settings.time, asked_for.union(fields), id_column)
    texts: list[str] = []
    if settings.columns:
        wanted = [table.named(name, "columns") for name in settings.columns]
    else:
        taken = [id_column, *time_columns, *(table.places[name] for name in fields)]
        wanted, texts = _numbers_and_texts(table, taken, notes)
    names = [raw.names[column] or f"column_{column}" for column in wanted]
    if repeated := [name for name, uses in Counter(map(column_name, names)).items() if uses > 1]:
        raise BadFile(raw.path, f"has two columns named {repeated[0]!r}; rename one")

    time_is_number = len(time_columns) == 1 and not table.holds_dates(time_columns[0])
    parsed = table.numbers(wanted + time_columns if time_is_number else wanted)
    times = table.times(time_columns, parsed) if time_columns else None
    ids = None
    if id_column is not None:
        ids = table.without_gaps(id_column, "where the series' id belongs").cast(pa.large_string())
    clock = NUMBERS if time_is_number else DATES if time_columns else ROWS
    if time_is_number and times is not None and dates.are_serial_days(raw.names[time_columns[0]], times):
        times = dates.from_serial_days(times)
        clock = DATES
        notes["tables whose dates were read as a spreadsheet's day numbers"] += 1
    return InterpretedTable(names, np.stack([parsed[column] for column in wanted], axis=1), times, clock, ids, texts)


def classify_columns(raw: RawTable, settings: SeriesSettings) -> dict[str, bool]:
    """For each column with any value, whether it could be a field: it is constant within each series."""
    table = TypedTable(raw, settings)
    asked_for = set(map(column_name, settings.columns or ()))
    id_column = _id_column(table, settings.id, asked_for)
    claimed = asked_for.union(map(column_name, settings.time or ()))
    ids = np.zeros(len(raw.lines), np.int8) if id_column is None else raw.columns[id_column]
    return {
        name: column != id_column and name not in claimed and table.is_constant(column, ids)
        for name, column in table.places.items()
        if table.is_filled(column)
    }


def _id_column(table: TypedTable, setting: str | None, asked_for: set[str]) -> int | None:
    """The column that the user names, or else the first with a usual name in which some value repeats."""
    if setting:
        return None if setting.lower() == "none" else table.named(setting, "id")
    candidates = (table.places[name] for name in _ID_NAMES if name in table.places and name not in asked_for)
    # Ids that never repeat only number the rows.
    return next(filter(table.repeats, candidates), None)


def _time_columns(
    table: TypedTable, setting: list[str] | None, asked_for: set[str], id_column: int | None
) -> list[int]:
    """The columns that the user names, or else the best guess. With none, the order of the rows is the time."""
    if setting:
        return [] if setting[0].lower() == "none" else [table.named(name, "time") for name in setting]
    unclaimed = [column for column, name in enumerate(table.names) if column != id_column and name not in asked_for]
    candidates = list(filter(table.is_filled, unclaimed))
    named_like_time = [table.places[name] for name in dates.TIME_NAMES if table.places.get(name) in candidates]
    time_of_day = list(filter(table.is_time_of_day, candidates))[:1]

    # First choice: a column of dates, with the time of day from another column if it has none.
    for column in named_like_time + candidates:
        if table.holds_dates(column) and not table.is_time_of_day(column):
            return [column, *time_of_day] if table.lacks_time_of_day(column) else [column]
    # Second: a time of day with no date.
    if time_of_day:
        return time_of_day
    # Last: a column that is only named like a time. Under a weak name, it must hold numbers that never repeat.
    for column in named_like_time:
        if table.names[column] not in dates.WEAK_TIME_NAMES or (table.is_numeric(column) and not table.repeats(column)):
            return [column]
    return []


def _numbers_and_texts(table: TypedTable, taken: list[int | None], notes: Counter[str]) -> tuple[list[int], list[str]]:
    """The columns that hold values, and the names of those that hold text."""
    raw = table.raw
    others = [column for column in range(len(raw.names)) if column not in taken and table.is_filled(column)]
    wanted = [column for column in others if table.is_numeric(column) and not table.is_row_number(column)]
    if not wanted:
        raise BadFile(raw.path, f"has no column of numbers; it has: {', '.join(raw.names):.200}")
    texts = [raw.names[column] for column in others if not table.is_numeric(column)]
    empty = [name for column, name in enumerate(raw.names) if name and not table.is_filled(column)]
    notes.update(f"{LOSS}tables whose column {name!r:.60} holds no numbers, and is left out" for name in texts)
    notes.update(f"{LOSS}tables whose column {name!r:.60} is empty, and is left out" for name in empty)
    return wanted, texts
