"""The base of every config section, and values that people write with units."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar, cast, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    SerializationInfo,
    model_validator,
)
from pydantic_core import PydanticCustomError

from feedline.config.document import Scalar
from feedline.config.path_pattern import PathPatterns, has_wildcard, parse_patterns
from feedline.utils.url import Location, Url, location_of

PORTABLE = "portable"
"""The context of a dump that names files without saying where they lie."""
UNSET = "unset"
"""In a field's extras: its default in words, where that is not one fixed value."""

T = TypeVar("T")

_BYTE_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def setting(default: T | Callable[[], Any], meaning: str, *, unset: str | None = None) -> T:
    """A key and its line in docs/config.md. Attribute docstrings would double the time to import the schema.

    A callable `default` makes the default when it is needed.
    """
    given: Any = {"default_factory" if callable(default) else "default": default}
    return cast(T, Field(**given, description=meaning, json_schema_extra={UNSET: unset} if unset else None))


class Section(BaseModel):
    # Deferred, since the sections that kinds of data subclass are only used once they are joined.
    model_config = ConfigDict(
        defer_build=True, extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )
    short_for: ClassVar[str | None] = None
    """The key that a bare value stands for, as in `stack: 3`."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if cls.short_for and not isinstance(given, dict | cls):
            given = {cls.short_for: given}
        if not isinstance(given, dict):
            return given
        if cls.model_config["extra"] == "forbid":
            for key in given:
                if key not in cls.model_fields:
                    raise PydanticCustomError("unknown_key", "", {"key": str(key), "valid": list(cls.model_fields)})
        # A key with nothing after it means the default.
        return {key: cls._fold_case(key, value) for key, value in given.items() if value is not None}

    def changed(self, *keys: str) -> list[str]:
        """Those of the keys that differ from their defaults."""
        fields = type(self).model_fields
        return [key for key in keys if getattr(self, key) != fields[key].get_default(call_default_factory=True)]

    @classmethod
    def _fold_case(cls, key: str, value: Any) -> Any:
        """People write `FLAC` and `TFRecord`."""
        kind = cls.model_fields[key].annotation if key in cls.model_fields else None
        is_choice = any(get_origin(option) is Literal for option in (kind, *get_args(kind)))
        return value.lower() if is_choice and isinstance(value, str) else value


def parse_fraction(value: Any) -> float:
    """`5%` or `0.05`. A bare `1` or `5` could be either a count or a percentage, so it is refused."""
    match = re.fullmatch(r"(\d+(?:[.,]\d*)?(?:e-?\d+)?|\.\d+)\s*(%?)", str(value).strip())
    if match:
        fraction = float(match[1].replace(",", ".")) / (100 if match[2] else 1)
        if fraction <= 1 and match[0] != "1":
            return fraction
    raise ValueError("write a percentage up to 100% (5%) or a fraction (0.05)")


def _parse_probability(value: Any) -> float:
    return 1.0 if str(value).strip() == "1" else parse_fraction(value)


def _for_each_axis(value: Any) -> Any:
    values = [value] * 3 if isinstance(value, str | int | float) else value
    if isinstance(values, list | tuple) and len(values) != 3:
        raise ValueError("write one number, or one for each of the three axes")
    return values


def _switch_section(value: Any) -> Any:
    """`true` stands for a section with its defaults, and `false` for none."""
    meanings: dict[str, Any] = {"true": {}, "yes": {}, "false": None, "no": None}
    return meanings.get(str(value).lower(), value)


def _parse_bytes(value: Any) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", str(value).strip().lower())
    if not match:
        raise ValueError("write a size such as 256MB or 1GiB")
    base = 1024 if match[3] else 1000
    return int(float(match[1]) * base ** _BYTE_UNITS[match[2] or ""])


def folder_of(value: Any) -> Path:
    """What a path in this value is relative to."""
    return value.folder if isinstance(value, Scalar) else Path.cwd()


def check_name(name: str) -> str:
    # It becomes part of a file name.
    if not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise ValueError(f"{name!r} cannot name a split or a source; use letters, digits, - and _")
    return name


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _write_path(path: Path, info: SerializationInfo) -> str:
    return path.name if info.context == PORTABLE else str(path)


def _parse_path(value: Any) -> Path:
    return Path(os.path.realpath(_written_path(value)))


def _written_path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise ValueError("write a path")
    text = os.fspath(value)
    if "://" in text:
        raise ValueError("this must be on a local or mounted disk; copy it there and give its path")
    folder = folder_of(value)
    path = folder / os.path.expanduser(text)
    if "\\" in text and not os.path.exists(path):
        path = folder / os.path.expanduser(text.replace("\\", "/"))
    return path


def _parse_location(value: Any) -> Location:
    return location_of(value) if isinstance(value, Url) or "://" in str(value) else _parse_path(value)


def _parse_source(value: Any) -> Location:
    location = _parse_location(value)
    if isinstance(location, Path) and os.path.isfile(location) and not location.suffix:
        # Hugging Face's cache links each file to a name without an extension, in another folder.
        link = _written_path(value)
        return Path(os.path.realpath(link.parent), link.name) if link.suffix else location
    return location


def _write_location(location: Location) -> str:
    return location.text if isinstance(location, Url) else str(location)


def _parse_location_or_patterns(value: Any) -> Location | PathPatterns:
    if isinstance(value, list | tuple | dict):
        return parse_patterns(value)
    location = _parse_source(value)
    # A folder may have braces or a star in its name.
    may_be_pattern = isinstance(value, str) and has_wildcard(value) and isinstance(location, Path)
    return parse_patterns(value) if may_be_pattern and not os.path.exists(str(location)) else location


def _write_location_or_patterns(value: Location | PathPatterns) -> str | list[str]:
    return list(map(str, value)) if isinstance(value, PathPatterns) else _write_location(value)


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("write a number")
    return value


PerAxis = BeforeValidator(_for_each_axis)
Switch = BeforeValidator(_switch_section)
Probability = Annotated[float, BeforeValidator(_parse_probability)]
Proportion = Annotated[float, BeforeValidator(parse_fraction)]
ByteSize = Annotated[int, BeforeValidator(_parse_bytes)]
LocalPath = Annotated[Path, BeforeValidator(_parse_path), PlainSerializer(_write_path)]
PathOrUrl = Annotated[Location, PlainValidator(_parse_location), PlainSerializer(_write_location)]
# A layout only ever sees a Path here, since a job first mirrors what is behind a URL.
SourcePath = Annotated[Any, PlainValidator(_parse_source), PlainSerializer(_write_location)]
SourcePatterns = Annotated[Any, PlainValidator(parse_patterns), PlainSerializer(_write_location_or_patterns)]
SourcePathOrPatterns = Annotated[
    Any, PlainValidator(_parse_location_or_patterns), PlainSerializer(_write_location_or_patterns)
]
Name = Annotated[str, AfterValidator(check_name)]
OneOrMore = BeforeValidator(_listed)
Names = Annotated[list[str], OneOrMore, Field(min_length=1)]
Count = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_refuse_bool)]
Positive = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_refuse_bool)]
Amount = Annotated[float, Field(ge=0, le=1e6)]
Extent = Annotated[Positive, Field(le=4096)]
Size = Annotated[tuple[Extent, Extent, Extent], PerAxis]
