"""The base of every config section, and values that people write with units."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from feedline.config.document import Scalar

_BYTE_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if cls.model_config["extra"] == "forbid":
            for key in given:
                if key not in cls.model_fields:
                    raise PydanticCustomError("unknown_key", "", {"key": str(key), "valid": list(cls.model_fields)})
        # A key with nothing after it means the default.
        return {key: cls._fold_case(key, value) for key, value in given.items() if value is not None}

    @classmethod
    def _fold_case(cls, key: str, value: Any) -> Any:
        """People write `FLAC` and `TFRecord`."""
        is_choice = key in cls.model_fields and get_origin(cls.model_fields[key].annotation) is Literal
        return value.lower() if is_choice and isinstance(value, str) else value


def parse_share(value: Any) -> float:
    """`5%` or `0.05`. A bare `1` or `5` could be either a count or a percentage, so it is refused."""
    match = re.fullmatch(r"(\d+(?:[.,]\d*)?(?:e-?\d+)?|\.\d+)\s*(%?)", str(value).strip())
    if match:
        share = float(match[1].replace(",", ".")) / (100 if match[2] else 1)
        if share <= 1 and match[0] != "1":
            return share
    raise ValueError("write a share as a percentage up to 100% (5%) or as a fraction (0.05)")


def _parse_bytes(value: Any) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", str(value).strip().lower())
    if not match:
        raise ValueError("write a size such as 256MB or 1GiB")
    base = 1024 if match[3] else 1000
    return int(float(match[1]) * base ** _BYTE_UNITS[match[2] or ""])


def _parse_path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise ValueError("write the path of a folder")
    text = os.fspath(value)
    if "://" in text:
        raise ValueError("URLs are not supported; copy the folder to a local or mounted disk and give its path")
    folder = value.folder if isinstance(value, Scalar) else Path.cwd()
    path = folder / os.path.expanduser(text)
    if "\\" in text and not os.path.exists(path):
        path = folder / os.path.expanduser(text.replace("\\", "/"))
    return Path(os.path.realpath(path))


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("write a number")
    return value


Share = Annotated[float, BeforeValidator(parse_share)]
ByteSize = Annotated[int, BeforeValidator(_parse_bytes)]
LocalPath = Annotated[Path, BeforeValidator(_parse_path)]
Count = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_refuse_bool)]
Positive = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_refuse_bool)]
