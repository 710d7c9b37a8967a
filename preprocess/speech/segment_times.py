"""The part of a recording that a row of a manifest stands for, and the unit of its times."""

import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import soundfile

from feedline.errors import BadFile
from feedline.preprocess.sources.table import Row, parse_number
from feedline.preprocess.speech.columns import Unit, unit_in_name
from feedline.preprocess.speech.utterances import Span, parse_seconds

# No utterance lasts this many seconds, and none has so few samples.
_MANY = 1000
# Clearly more than milliseconds. It is below any sample rate, since a row's duration may be that of its whole file.
_SURELY_SAMPLES_A_SECOND = 1100
# Lists round their times, mostly to 10 ms.
_SAME_SECONDS = 0.011
# A table has one unit, so this many rows, spread over it, are enough to tell it.
_ROWS_LOOKED_AT = 10_000
_LIKE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


class TimeUnit(NamedTuple):
    unit: Unit
    is_certain: bool = True


class _Times(NamedTuple):
    start: float
    end: float
    duration: float | None


def time_unit(rows: Sequence[Row], roles: dict[str, str]) -> TimeUnit:
    """That of a table's starts and ends. SpeechBrain's `start` and `stop` count samples, and other tools' seconds."""
    if unit := unit_in_name(roles.get("start", "")) or unit_in_name(roles.get("end", "")):
        return TimeUnit(unit)
    if "start" not in roles or "end" not in roles:
        return TimeUnit("seconds")
    places = range(0, len(rows), len(rows) // _ROWS_LOOKED_AT + 1)
    times = [each for place in places if (each := _times(rows[place], roles))]
    are_whole = all(each.start.is_integer() and each.end.is_integer() for each in times)
    if not times or not are_whole or statistics.median(each.end - each.start for each in times) < _MANY:
        return TimeUnit("seconds")
    if ratios := [(each.end - each.start) / each.duration for each in times if each.duration]:
        if statistics.median(ratios) >= _SURELY_SAMPLES_A_SECOND:
            return TimeUnit("samples")
        if all(abs(ratio / 1000 - 1) < 0.01 for ratio in ratios):
            return TimeUnit("milliseconds")
        if all(abs(ratio - 1) < 0.01 for ratio in ratios):
            return TimeUnit("seconds")
    return TimeUnit("samples", is_certain=False) if roles["end"] == "stop" else TimeUnit("seconds")


def _times(row: Row, roles: dict[str, str]) -> _Times | None:
    """If it has a start and an end in plain numbers."""

    def number(role: str) -> float | None:
        try:
            return parse_number(row.cells[roles[role]])
        except (KeyError, ValueError):
            return None

    start = number("start")
    end = number("end")
    return None if start is None or end is None else _Times(start, end, number("duration"))


def durations_tell_the_ends(rows: Sequence[Row], roles: dict[str, str], unit: Unit, first_file: Path | None) -> bool:
    """Whether each row's start and duration, taken as seconds, give the same audio as its start and end."""
    per_second = 1 if unit == "seconds" else 1000
    if unit != "seconds" and any(each.start for row in rows if (each := _times(row, roles))):
        return False
    if unit == "samples":
        try:
            per_second = soundfile.info(first_file).samplerate if first_file else 0
        except soundfile.SoundFileError:
            return False
    return bool(per_second) and all(
        each and each.duration and abs((each.end - each.start) / per_second - each.duration) < _SAME_SECONDS
        for each in (_times(row, roles) for row in rows)
    )


def span_of(cells: dict[str, str | None], unit: Unit, listing: Path, line: int, *, is_only_row: bool) -> Span:
    """`cells` are by role, and `is_only_row` says that no other row names the same audio."""

    def number(role: str) -> float | None:
        return parse_seconds(cells[role], listing, line) if cells.get(role) else None

    start = number("start")
    end = number("end")
    duration = number("duration")
    if start is None and "start" in cells and (end is not None or not is_only_row):
        raise BadFile(listing, f"line {line} is a segment with no start; fill it in, or remove the line")
    if start is None and end is None:
        return Span(listed_seconds=duration)
    start = start or 0
    doubtful = [cell for role in ("start", "end") if _LIKE_THOUSANDS.fullmatch(cell := cells.get(role) or "")]
    # A duration is that of the segment or of its whole file, so no segment is much longer.
    if doubtful and (unit != "seconds" or (end and duration and end - start > 2 * duration)):
        advice = "if that mark separates thousands, remove it" + ("" if unit == "seconds" else ", or else round it")
        raise BadFile(
            listing, f"line {line} has the time {doubtful[0]!r}, which is unlikely to be a fraction; {advice}"
        )
    if unit == "samples":
        # SpeechBrain reads to the end of the file if there is no stop, or if it equals the start.
        return Span(start, None if end == start else end, in_samples=True)
    if unit == "milliseconds":
        start /= 1000
        end = end and end / 1000
    if end is None and duration:
        # `offset: 0` often stands in front of the length of a whole file.
        return Span(start, start + duration, listed_seconds=duration if is_only_row and not start else None)
    return Span(start, end)
