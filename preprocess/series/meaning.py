"""Decides which columns are the time, the series' id and the values."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.errors import BadFile
from feedline.preprocess.preprocessor import LOSS
from feedline.preprocess.series import dates
from feedline.preprocess.series.columns import Columns
from feedline.preprocess.series.frame import Frame
from feedline.series.config import SeriesSettings
from feedline.utils.formatting import column_name

DATES = "dates"
NUMBERS = "numbers"
ROWS = "rows"

_ID_NAMES = ("unique_id", "item_id", "series_id", "series", "ticker", "symbol", "id")
# Any of these may be a value like the others, so it is the time only if it never repeats.
_WEAK_TIME_NAMES = ("day", "month", "year", "step", "t")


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
    table = Columns(frame, settings)
    id_column = _id_column(table, settings)
    time_columns = _time_columns(table, settings, id_column)
    texts: list[str] = []
    if settings.columns:
        wanted = [table.named(name, "columns") for name in settings.columns]
    else:
        wanted, texts = _numbers_and_texts(frame, table, [id_column, *time_columns], notes)
    names = [frame.names[column] or f"column_{column}" for column in wanted]
    if repeated := [name for name, uses in Counter(map(column_name, names)).items() if uses > 1]:
        raise BadFile(frame.path, f"has two columns named {repeated[0]!r}; rename one")

    by_number = len(time_columns) == 1 and not table.is_dated(time_columns[0])
    parsed = table.numbers(wanted + time_columns if by_number else wanted)
    times = table.times(time_columns, parsed) if time_columns else None
    ids = None
    if id_column is not None:
        ids = table.complete(id_column, "where the series' id belongs").cast(pa.large_string())
    clock = NUMBERS if by_number else DATES if time_columns else ROWS
    if by_number and times is not None and dates.are_serial_days(frame.names[time_columns[0]], times):
        times = dates.from_serial_days(times)
        clock = DATES
        notes["tables whose dates were read as a spreadsheet's day numbers"] += 1
    return Readings(names, np.stack([parsed[column] for column in wanted], axis=1), times, clock, ids, texts)


def _id_column(table: Columns, settings: SeriesSettings) -> int | None:
    if settings.id:
        return None if settings.id.lower() == "none" else table.named(settings.id, "id")
    values = _named_as_values(settings)
    candidates = (table.places[name] for name in _ID_NAMES if name in table.places and name not in values)
    # Ids that never repeat only number the rows.
    return next(filter(table.repeats, candidates), None)


def _time_columns(table: Columns, settings: SeriesSettings, id_column: int | None) -> list[int]:
    if settings.time:
        return [] if settings.time[0].lower() == "none" else [table.named(name, "time") for name in settings.time]
    values = _named_as_values(settings)
    free = [n for n, name in enumerate(table.names) if n != id_column and name not in values and table.is_filled(n)]
    named = {table.places[name]: name for name in dates.TIME_NAMES if table.places.get(name) in free}
    clock = list(filter(table.is_clock, free))[:1]

    # The best is a date, with the time of day from another column if it has none.
    for column in (*named, *free):
        if table.is_dated(column) and not table.is_clock(column):
            return [column, *clock] if table.lacks_clock(column) else [column]
    # Then a time of day alone, and last a column that is only named like a time.
    if clock:
        return clock
    for column, name in named.items():
        if name not in _WEAK_TIME_NAMES or (table.is_numeric(column) and not table.repeats(column)):
            return [column]
    return []


def _numbers_and_texts(
    frame: Frame, table: Columns, taken: list[int | None], notes: Counter[str]
) -> tuple[list[int], list[str]]:
    """The columns that hold values, and the names of those that hold text."""
    others = [column for column in range(len(frame.names)) if column not in taken and table.is_filled(column)]
    wanted = [column for column in others if table.is_numeric(column) and not table.is_row_number(column)]
    if not wanted:
        raise BadFile(frame.path, f"has no column of numbers; it has: {', '.join(frame.names):.200}")
    texts = [frame.names[column] for column in others if not table.is_numeric(column)]
    empty = [name for column, name in enumerate(frame.names) if name and not table.is_filled(column)]
    notes.update(f"{LOSS}tables whose column {name!r:.60} holds no numbers, and is left out" for name in texts)
    notes.update(f"{LOSS}tables whose column {name!r:.60} is empty, and is left out" for name in empty)
    return wanted, texts


def _named_as_values(settings: SeriesSettings) -> set[str]:
    return set(map(column_name, settings.columns or ()))
