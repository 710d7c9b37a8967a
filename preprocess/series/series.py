"""The series of a file, each in the order of time."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import BadFile
from feedline.preprocess.preprocessor import CHECK, Source, check_encodable, digest
from feedline.preprocess.series.files import read_frames
from feedline.preprocess.series.frame import Frame
from feedline.preprocess.series.meaning import DATES, Readings, interpret
from feedline.series.config import SeriesSettings


@dataclass(frozen=True, slots=True)
class Series(Source):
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


def read_series(path: Path, name: str, settings: SeriesSettings, notes: Counter[str], *, alone: bool) -> list[Series]:
    """`name` is the file's. A file that is `alone` leaves it out of the ids that it has of its own."""
    named = [*(settings.columns or ()), *(settings.time or ())]
    result = []
    spellings: dict[str, str] = {}
    for key, frame in read_frames(path, named).items():
        if not len(frame.lines):
            raise BadFile(path, "has no rows; fill it in, or remove it")
        readings = interpret(frame, settings, notes)
        for own, rows in _groups(readings, key):
            series_id = own if own and alone else "/".join(filter(None, (name, own)))
            check_encodable(path, series_id)
            times, rows = _in_order(frame, readings, rows, notes)
            values = readings.values if len(rows) == len(readings.values) and _rises(rows) else readings.values[rows]
            plain = unicodedata.normalize("NFKC", series_id).casefold().rstrip(".")
            if (twin := spellings.setdefault(plain, series_id)) != series_id:
                notes[f"{CHECK}series kept apart though their ids are nearly alike, {twin!r} and {series_id!r}"] += 1
            result.append(
                Series(series_id, str(path), {}, 0, 0, None, tuple(readings.names), readings.clock, values, times)
            )
    return result


def unbroken_runs(series: Series, max_gap: float | None) -> NDArray[np.int64]:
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


def _groups(readings: Readings, key: str) -> Iterator[tuple[str, NDArray[np.int64]]]:
    if readings.ids is None:
        yield key, np.arange(len(readings.values))
        return
    encoded = readings.ids.dictionary_encode()
    numbers = np.asarray(encoded.indices)
    rows = np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers))[:-1])
    yield from zip(encoded.dictionary.to_pylist(), rows, strict=True)


def _rises(values: NDArray[Any]) -> bool:
    return bool((values[1:] > values[:-1]).all())


def _in_order(
    frame: Frame, readings: Readings, rows: NDArray[np.int64], notes: Counter[str]
) -> tuple[NDArray[Any], NDArray[np.int64]]:
    if readings.times is None:
        return np.arange(len(rows)), rows
    if not _rises(times := readings.times[rows]):
        rows = rows[np.argsort(times, kind="stable")]
        if len(repeats := np.flatnonzero(np.diff(times := readings.times[rows]) == 0)):
            first, second = frame.lines[rows[repeats[0] : repeats[0] + 2]]
            hint = f", perhaps {readings.texts[0]!r:.60}," if readings.texts else ""
            raise BadFile(
                frame.path,
                f"{frame.noun}s {first} and {second} have the same time; remove one, name the column that tells the "
                f"series apart{hint} in `preprocess.series.id`, or keep the rows as they are with `time: none`",
            )
        notes["series put in the order of time"] += 1
    if len(times) > 2 and (steps := np.diff(times)).max() > 1.5 * np.median(steps):
        notes["series with gaps in time, which windows span unless `max_gap` is set"] += 1
    return times, rows
