"""Dates as people write them, as microseconds since 1970 in UTC. The order of day and month is never guessed."""

import datetime
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline.preprocess.series.raw_table import RawTable

# What a column of times may be called, the likeliest first. A weak name may also be that of an ordinary value.
WEAK_TIME_NAMES = ("day", "month", "year", "step", "t")
TIME_NAMES = ("datetime", "date_time", "timestamp", "time_stamp", "date", "ds", "time", *WEAK_TIME_NAMES)

_ORDERS = ("dmy", "mdy", "ymd")
_MONTHS = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
]
_PARTS = r"^(?P<day>.*?)(?:(?:^|[T_,\s]+)(?P<clock>\d{1,2}:\d\d.*|\d{1,2} ?[aApP][mM]))?$"
_CLOCK = re.compile(
    r"(\d{1,2})(?::([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?)?\s*(?:([ap])\.?m\.?)?\s*(?:z|utc|gmt)?(?:([-+]\d\d):?(\d\d)?)?"
)
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s+")
_DAY = 86_400_000_000
_SERIAL_DAY_OF_1970 = 25569
_EPOCH = datetime.date(1970, 1, 1).toordinal()
# As in POSIX, 69 is 1969 and 68 is 2068.
_FIRST_SHORT_YEAR = 1969


def is_time(text: str) -> bool:
    """A date, a time of day, or both."""
    return _is_date(text) or is_time_of_day(text)


def _is_date(text: str) -> bool:
    parts = re.match(_PARTS, text, re.DOTALL)
    if not parts or (re.fullmatch(r"[-+\d.,eE]*", text) and text.count(".") != 2 and not re.match(r"\d+-\d", text)):
        return False
    return any(_day_number(parts["day"], order) is not None for order in _ORDERS) and bool(parts["day"])


def is_compact_date(text: str) -> bool:
    return len(text) == 8 and text.isdecimal() and _day_number(text, "ymd") is not None


def is_time_of_day(text: str) -> bool:
    return ":" in text and _time_of_day(text) is not None


def parse_dates(raw: RawTable, column: int, cells: Any, order: str | None) -> NDArray[np.int64]:
    """Each distinct day and time of day is parsed once."""
    parts = pc.extract_regex(cells.fill_null("?"), f"(?s){_PARTS}")
    days, clocks = (parts.field(name).dictionary_encode() for name in ("day", "clock"))
    spellings = days.dictionary.to_pylist()
    places = np.asarray(days.indices)
    orders = [order] if order else _ORDERS
    readings = {each: [_day_number(text, each, stated=bool(order)) for text in spellings] for each in orders}
    best = min(readings.values(), key=lambda numbers: numbers.count(None))
    times = [_time_of_day(text) for text in clocks.dictionary.to_pylist()]
    for values, indices in ((best, places), (times, np.asarray(clocks.indices))):
        if None in values:
            row = int(np.argmax(indices == values.index(None)))
            raise raw.fault(column, row, "which is no date like the others; correct it, or remove the line")
    possible = [each for each, numbers in readings.items() if None not in numbers]
    for other in (readings[each] for each in possible):
        if other != best:
            row = int(np.argmax(np.not_equal(np.array(other), np.array(best))[places]))
            advice = f"set `preprocess.series.date_order` to {' or '.join(possible)}"
            raise raw.fault(column, row, f"which can be read in more than one way; {advice}")
    return np.asarray(np.array(best, np.int64)[places] * _DAY + np.array(times, np.int64)[np.asarray(clocks.indices)])


def are_serial_days(name: str, numbers: NDArray[Any]) -> bool:
    """What a spreadsheet leaves of dates from 1954 to 2064 once their format is lost."""
    return "date" in name.lower() and bool(20_000 <= numbers.min() <= numbers.max() <= 60_000)


def from_serial_days(numbers: NDArray[Any]) -> NDArray[np.int64]:
    return np.asarray(np.rint((numbers - _SERIAL_DAY_OF_1970) * 86_400).astype(np.int64) * 1_000_000)


def as_micros(column: Any) -> NDArray[np.int64]:
    """Of an Arrow column of dates or timestamps."""
    zone = getattr(column.type, "tz", None)
    return np.asarray(column.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64()))


def _day_number(text: str, order: str, *, stated: bool = False) -> int | None:
    """Days since 1970. `order` counts only where the text itself leaves it open."""
    text = re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", _WEEKDAY.sub("", text.strip().lower()))
    if not text:
        return 0
    words = re.findall(r"\d+|[a-z]+", text)
    if compact := re.fullmatch(r"(\d{4})(\d\d)(\d\d)", text):
        words = list(compact.groups())
    if quarter := re.fullmatch(r"(\d{4})[- ]?q([1-4])", text):
        words = [quarter[1], str(3 * int(quarter[2]) - 2), "1"]
    if len(words) == 2:  # A month.
        words = [*words, "1"] if words[0].isdecimal() and len(words[0]) == 4 else ["1", *words]
        order = "dmy"
    if len(words) != 3 or re.search(r"[^-/.,\s\w]", text) or max(map(len, words)) > 9:
        return None
    if words[0].isdecimal() and len(words[0]) == 4:
        order = "ymd"
    elif words[0].isalpha():
        order = "mdy"
    elif not stated and (words[1].isalpha() or "." in text):  # Nobody puts the month first and writes points.
        order = "dmy"
    elif not stated and order == "ymd" and "-" not in text:
        return None
    elif words[1].isalpha() and order == "mdy":
        order = "dmy"
    year, month, day = (words[order.index(part)] for part in "ymd")
    try:
        named = [number for number, name in enumerate(_MONTHS, start=1) if len(month) >= 3 and name.startswith(month)]
        full = {2: _FIRST_SHORT_YEAR + (int(year) - _FIRST_SHORT_YEAR) % 100, 4: int(year)}[len(year)]
        return datetime.date(full, named[0] if named else int(month), int(day)).toordinal() - _EPOCH
    except (ValueError, KeyError):
        return None


def _time_of_day(text: str) -> int | None:
    if not text:
        return 0
    if not (match := _CLOCK.fullmatch(text.strip().lower())) or int(match[1]) > (12 if match[4] else 24):
        return None
    hour = int(match[1]) % 12 + 12 * (match[4] == "p") if match[4] else int(match[1])
    zone = int(match[5]) * 60 + int(match[5][0] + (match[6] or "0")) if match[5] else 0
    seconds = float((match[3] or "0").replace(",", "."))
    return (hour * 60 + int(match[2] or 0) - zone) * 60_000_000 + round(seconds * 1e6)
