"""The series of a file, each in the order of time, and what is done to one before it is split."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import BadFile
from feedline.preprocess.series.columns import interpret
from feedline.preprocess.series.raw_table import RawTable, is_text, without_missing
from feedline.preprocess.series.row_order import in_order, rises
from feedline.preprocess.series.time_columns import DATES, ROWS
from feedline.preprocess.sources.discovery import CHECK, check_encodable
from feedline.preprocess.sources.field_columns import FieldColumns
from feedline.preprocess.sources.source import Source, digest
from feedline.preprocess.transforms import Transforms
from feedline.runtime.user_functions import TransformError
from feedline.series.config import SeriesSettings
from feedline.utils.formatting import column_name


@dataclass(frozen=True, slots=True)
class SeriesSource(Source):
    """A series that has been read, or the part of one that lies in one split."""

    names: tuple[str, ...] = ()
    clock: str = ""
    values: NDArray[np.float64] = field(default_factory=lambda: np.empty((0, 0)), compare=False)
    times: NDArray[Any] = field(default_factory=lambda: np.empty(0), compare=False)
    history: int = 0
    """Of a part: the unbroken rows of the part before it that lead up to its first."""

    @property
    def stamp(self) -> str:
        content = hashlib.sha256(np.ascontiguousarray(self.values).data)
        content.update(np.ascontiguousarray(self.times).data)
        return digest([self.id, self.labels, self.names, self.clock, self.history, content.hexdigest()])


def series_of_tables(
    tables: Mapping[str, RawTable],
    name: str,
    settings: SeriesSettings,
    notes: Counter[str],
    *,
    is_only_file: bool = False,
    columns: FieldColumns | None = None,
    chosen: Mapping[str, str] = {},
) -> list[SeriesSource]:
    """The series of one file. Ids start with its `name`, unless it is the only file and has ids of its own.

    `chosen` is the column of each field, which `columns` reads.
    """
    result = []
    spellings: dict[str, str] = {}
    for key, raw in tables.items():
        path = raw.path
        if not len(raw.lines):
            raise BadFile(path, "has no rows; fill it in, or remove it")
        notes.update(raw.notes)
        table = interpret(raw, settings, notes, chosen.values())
        if columns:
            for column, advice in table.unread.items():
                columns.leave_unread([column], advice, warn=False)
        for listed_id, rows in table.grouping.series():
            own = listed_id or key
            series_id = own if own and is_only_file else "/".join(filter(None, (name, own)))
            check_encodable(path, series_id)
            times, rows = in_order(table, rows, notes)
            values = table.values if len(rows) == len(table.values) and rises(rows) else table.values[rows]
            plain = unicodedata.normalize("NFKC", series_id).casefold().rstrip(".")
            if (similar := spellings.setdefault(plain, series_id)) != series_id:
                notes[f"{CHECK}series kept apart though their ids are nearly alike, {similar!r} and {series_id!r}"] += 1
            series = SeriesSource(series_id, str(path), names=tuple(table.names), clock=table.clock)
            if columns and chosen:
                cells = {column: _only_value(raw, column, rows, settings) for column in chosen.values()}
                series = series.with_fields(columns.of_row(chosen, cells, typed=raw.noun == "row"))
            result.append(replace(series, values=values, times=times))
    return result


def _only_value(raw: RawTable, name: str, rows: NDArray[np.int64], settings: SeriesSettings) -> Any:
    """The value that a column has in these rows. Some of them may leave it out."""
    column = list(map(column_name, raw.names)).index(name)
    cells = raw.columns[column].take(rows)
    plain = without_missing(cells, settings.missing_values) if is_text(cells) else cells
    filled = np.flatnonzero(~np.asarray(plain.is_null(nan_is_null=True)))
    if not len(filled):  # Where the other series have text, a word such as "None" is a class.
        word = (cells[0].as_py() or "") if is_text(cells) else ""
        return word if word.strip().isalpha() and word.strip() not in settings.missing_values else None
    values = plain.take(filled).to_pylist() if plain.type.num_fields else plain.take(filled).unique().to_pylist()
    if others := [value for value in values if value != values[0]]:
        row = rows[plain.to_pylist().index(others[0])]
        cause = f"and an earlier row of its series has {values[0]!r:.60}; a field has one value for each series"
        raise raw.fault(column, int(row), f"{cause}, so correct it, or leave it out of `preprocess.source.fields`")
    return values[0]


def unbroken_runs(series: SeriesSource, max_gap: float | None) -> NDArray[np.int64]:
    """[start, stop] of each run of rows with no missing value, and no gap in time above `max_gap`."""
    whole = np.asarray(~np.isnan(series.values).any(axis=1))
    joined = whole[:-1] & whole[1:]
    if max_gap:
        joined &= np.diff(series.times) <= max_gap * (1e6 if series.clock == DATES else 1)
    starts = whole & ~np.append(False, joined)
    ends = whole & ~np.append(joined, False)
    return np.stack([np.flatnonzero(starts), np.flatnonzero(ends) + 1], axis=1)


def filled_forward(values: NDArray[np.float64]) -> NDArray[np.float64]:
    latest = np.maximum.accumulate(np.where(np.isnan(values), 0, np.arange(len(values))[:, None]), axis=0)
    return np.take_along_axis(values, latest, axis=0)


def transformed(series: SeriesSource, transforms: Transforms) -> SeriesSource:
    """Hand the whole series to the user's transforms, and check what they return."""
    times = series.times.astype("M8[us]" if series.clock == DATES else series.times.dtype)
    given = {"id": series.id, "values": series.values.copy(), "times": times, "columns": list(series.names)}
    transforms = transforms.for_example(series, series.fields)
    result = given | transforms(dict(given))
    try:
        values = np.array(result["values"], np.float64)
        names = tuple(map(str, result["columns"]))
        times = np.arange(len(values)) if series.clock == ROWS else np.asarray(result["times"], times.dtype)
        valid = values.shape == (len(times), len(set(names))) and values.size and (times[1:] > times[:-1]).all()
    except (ValueError, TypeError):
        valid = False
    if not valid:
        raise TransformError(
            f"a transform left {series.id!r} inconsistent; return `values` as [time, columns], a name in `columns` for "
            "each column, and rising `times`, one for each row"
        )
    values[np.isinf(values)] = np.nan
    series = replace(series, values=values, names=names, times=times.astype(series.times.dtype))
    return series.with_fields(transforms.changes)
