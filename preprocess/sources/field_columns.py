"""Fields from the columns of tables: which ones `source.fields` asks for, and what type each column has."""

import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from feedline.errors import ConfigError
from feedline.preprocess.sources.fields import GROUP_FIELDS, FieldValues, field_value
from feedline.preprocess.sources.table import UNNAMED, parse_number
from feedline.preprocess.spill.containers import SpillingDict
from feedline.store.fields import FieldValue
from feedline.utils.formatting import column_name, nearest

_KEY = "`preprocess.source.fields`"
_UNNAMED_ADVICE = "they have no header, and may hold the rest of a text; name them, or put quotes around each text"
_NO_VALUE = ("na", "nan", "n/a", "#n/a", "<na>", "null", "none")
_BOOLEANS = {"true": True, "false": False}
_WHOLE_NUMBER = re.compile(r"[-+\u2212]?\d+")
_LEADING_ZERO = re.compile(r"0\d")
_MAX_DIGITS = 18
_LIKE_THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}")
_MAY_CUT = re.compile(
    r"((seg|segment|clip|utt|utterance|audio|time|t)_?)?(start|begin|onset|offset|stop|end)"
    r"(_?(time|s|secs?|seconds?|ms|samples?|frames?|slice))?|from|to|channel"
)
_MAY_SELECT = re.compile(
    r"(\w+_)?(split|subset|partition|fold)|set|usage|(is_)?(exclude|include|ignore|discard)d?|keep|skip|use"
    r"|is_(train|valid|val|test)\w*"
)

CellParser = Callable[[str], FieldValue | None]


class Cell(str):
    """Text from a table, which becomes a number or a boolean if its whole column does."""

    __slots__ = ()


@dataclass
class FieldColumns:
    """Takes the columns in `source.fields` from the rows of one source's tables."""

    wanted: list[str] | str | None = None
    """Names, or `all`."""
    reserved: Container[str] = ()
    warnings: dict[str, None] = field(default_factory=dict)
    _unread: dict[str, tuple[str, bool] | None] = field(default_factory=dict)
    """With a layout's own advice and whether to warn, if it gave any."""
    _offered: dict[str, None] = field(default_factory=dict)
    _chosen: dict[str, None] = field(default_factory=dict)
    _filled: set[str] = field(default_factory=set)

    def offer(self, columns: Iterable[str]) -> None:
        """Record names that `source.fields` may hold."""
        if self.wanted:
            self._offered |= dict.fromkeys(filter(None, columns))

    def choose(self, columns: Iterable[str], taken: Mapping[str, str]) -> dict[str, str]:
        """The column of each field that a table has.

        Args:
            columns: The table's, as `column_name` spells them.
            taken: The columns that are read anyway, such as that of the audio, by their roles. `all` leaves them out.
                A column that is neither among them nor chosen is recorded as unread.
        """
        present = dict.fromkeys(filter(None, columns))
        unused = [name for name in present if name not in taken.values()]
        further = [name for name in unused if not name.startswith(UNNAMED)]
        if len(further) < len(unused):  # Some layouts call this for every record.
            index = set(itertools.takewhile(lambda name: name.startswith(UNNAMED), present))
            unnamed = (name for name in unused if name.startswith(UNNAMED) and not name.startswith(f"{UNNAMED}0"))
            self.leave_unread((name for name in unnamed if name not in index), _UNNAMED_ADVICE, warn=True)
        if self.wanted != "all":
            for name in further:
                self._unread.setdefault(name)
        if not self.wanted:
            return {}
        groups = [role for role in taken if role in GROUP_FIELDS]
        self.offer([*present, *groups])
        if self.wanted == "all":
            for name in further:
                if name in self.reserved or name in groups:
                    self.leave_out(name, "feedline uses that name itself")
            chosen = {name: name for name in further if name not in self.reserved and name not in groups}
        else:
            chosen = {name: column_name(name) for name in self.wanted if column_name(name) in present}
            chosen = {name: column for name, column in chosen.items() if name not in groups}
        self._chosen |= dict.fromkeys(chosen)
        return chosen

    def leave_unread(self, columns: Iterable[str], advice: str, *, warn: bool) -> None:
        """For columns that another setting than `source.fields` would use."""
        self._unread |= dict.fromkeys(columns, (advice, warn))

    def unread(self) -> dict[tuple[str, bool], list[str]]:
        """The columns that nothing uses, by their advice and whether reading them could change the result."""
        fields = set(map(column_name, self._chosen))
        groups = defaultdict(list)
        for name, advice in self._unread.items():
            if name not in fields:
                groups[advice or _general_advice(name)].append(name)
        return groups

    def leave_out(self, column: str, cause: str) -> None:
        """For a column that cannot be a field. That is an error if it was asked for by name."""
        if self.wanted != "all":
            raise ConfigError(f"{_KEY}: the column {column!r} cannot be a field, since {cause}. Remove it.")
        self.warnings[f"the column {column!r} is not stored as a field, since {cause}"] = None
        self._chosen.pop(column, None)

    def of_row(self, chosen: Mapping[str, str], row: Mapping[str, Any], *, typed: bool = False) -> FieldValues:
        """The fields of one row. With `typed`, the table's format has types, so that its text stays text."""
        fields: dict[str, FieldValue | None] = {}
        for name, column in chosen.items():
            value = row.get(column)
            if isinstance(value, list | dict | bytes):
                try:
                    fields[name] = field_value(name, value or None)
                except ValueError:
                    self.leave_out(column, "it holds something other than text, numbers or short lists of numbers")
            elif value is not None and value == value and (text := " ".join(str(value).split())):
                fields[name] = _cell(name, text, is_text=typed and isinstance(value, str))
        self._filled.update(fields)
        return fields

    def check(self, source: object, has_examples: bool) -> None:
        """Call this once all tables of the source are read. A column need only be in one of them."""
        if not self.wanted or not (has_examples or self._offered):
            return
        if not self._offered:
            raise ConfigError(
                f"{_KEY} names columns, and {source} is not read from a table, so it has none. Give a table as the "
                "source, or take fields from the names of files and folders with `id_pattern`, as in '{word}/*'."
            )
        for name in () if self.wanted == "all" else self.wanted:
            if column_name(name) not in self._offered:
                hint = (
                    f"Did you mean {match!r}?" if (match := nearest(name, self._offered)) else "Correct or remove it."
                )
                raise ConfigError(
                    f"{_KEY}: {source} has no column {name!r}; it has: {', '.join(self._offered):.300}. {hint}"
                )
        if self.wanted != "all" and has_examples:
            for name in self._chosen:
                if name not in self._filled:
                    self.warnings[f"the column {name!r} is empty, and gives no field"] = None


def _cell(name: str, text: str, *, is_text: bool) -> str:
    text = text.encode(errors="replace").decode()  # JSON can spell half a character, which no file can hold.
    return text if is_text or name in GROUP_FIELDS else Cell(text)


def _general_advice(column: str) -> tuple[str, bool]:
    if _MAY_CUT.fullmatch(column):
        return f"they may cut examples; give them a role in `preprocess.source.columns`, or list them in {_KEY}", True
    if _MAY_SELECT.fullmatch(column):
        return f"they may select examples; list them in {_KEY}, for `preprocess.splits.by` or `pipeline.where`", True
    return f"to store them, list them in {_KEY}", False


def column_types(examples: Iterable[FieldValues], warnings: Counter[str]) -> dict[str, CellParser]:
    """For each field that comes from a table, what gives the value of a cell. All examples decide the type together."""
    # A column of scores or of sentences has as many distinct cells as there are examples.
    cells = defaultdict[str, SpillingDict[int]](SpillingDict)
    texts = set()
    for fields in examples:
        for name, value in fields.items():
            if isinstance(value, Cell):
                cells[name][str(value)] = cells[name].get(value, 0) + 1
            elif isinstance(value, str):
                texts.add(name)
    parsers = {name: str if name in texts else _parser_of(name, counts, warnings) for name, counts in cells.items()}
    uses_commas = any("," in cell and _number(cell) is not None for counts in cells.values() for cell in counts)
    for name, counts in cells.items():
        if parsers[name] is _number:
            _warn_of_thousands(name, counts, warnings, uses_commas=uses_commas)
    return parsers


def _parser_of(name: str, counts: Mapping[str, int], warnings: Counter[str]) -> CellParser:
    kinds = Counter[str]()
    first_word = None
    are_codes = False
    for cell, count in counts.items():
        if _number(cell) is not None:
            kinds["number"] += count
            # Postal codes and serial numbers would lose their leading zeros or their last digits.
            are_codes |= bool(_LEADING_ZERO.match(cell)) or (cell.isdecimal() and len(cell) > _MAX_DIGITS)
        elif cell.lower() not in _NO_VALUE:
            kinds["boolean" if cell.lower() in _BOOLEANS else "word"] += count
            first_word = first_word or cell
    if kinds.keys() == {"boolean"}:
        return _boolean
    if kinds.keys() == {"number"} and not are_codes:
        return _number
    if 0 < (stray := kinds["boolean"] + kinds["word"]) < kinds["number"]:
        warnings[f"values that are no numbers, such as {first_word!r:.60}, and so make the field {name!r} text"] += (
            stray
        )
    spellings = SpillingDict[str]()
    for cell in counts:
        if (other := spellings.setdefault(unicodedata.normalize("NFKC", cell).casefold(), cell)) != cell:
            warnings[f"classes of the field {name!r} that are nearly alike, {other!r:.60} and {cell!r:.60}"] += 1
            break
    return str


def _warn_of_thousands(name: str, counts: Mapping[str, int], warnings: Counter[str], *, uses_commas: bool) -> None:
    # Three decimals are common, so a point is only in doubt beside whole numbers or decimal commas.
    in_doubt = uses_commas
    first_float = None
    floats = 0
    for cell, count in counts.items():
        if isinstance(number := _number(cell), int):
            in_doubt = True
        elif number is not None:
            if not _LIKE_THOUSANDS.fullmatch(cell):
                return
            first_float = first_float or cell
            floats += count
    if floats and in_doubt:
        doubt = f"values of the field {name!r} that may have thousands, and were read with decimals"
        warnings[f"{doubt}, such as {first_float!r}"] += floats


def _boolean(cell: str) -> bool | None:
    return _BOOLEANS.get(cell.lower())


def _number(cell: str) -> int | float | None:
    if _WHOLE_NUMBER.fullmatch(cell) and len(cell) <= _MAX_DIGITS + 1:
        return int(cell.replace("\u2212", "-"))
    try:
        return parse_number(cell)
    except ValueError:
        return None
