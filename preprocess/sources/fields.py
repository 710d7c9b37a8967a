"""The names and values that a field may have, whichever source gives it."""

import json
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from feedline.store.fields import FieldValue

FieldValues = Mapping[str, FieldValue | None]
"""The fields of one example. None is a missing value."""

GROUP_FIELDS = ("speaker", "subject")
"""These are always text, and shards hold them too if they are known when an example is converted."""
RESERVED_NAMES = ("id", "split", "index", "weight", "global_weight")
MAX_ARRAY_VALUES = 1024


def check_field_name(name: Any, reserved: Container[str]) -> None:
    """Raises ValueError, with a message that goes after the name."""
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError("cannot name a field; use letters, digits and _")
    if name in reserved:
        raise ValueError("cannot name a field, since feedline uses that name itself; rename it")


def field_value(name: str, value: Any) -> FieldValue | None:
    """A Python value as the index stores it. Raises ValueError, with a message that goes after the name."""
    if value is None:
        return None
    if isinstance(value, bytes | str):  # HDF5 gives text as bytes.
        try:
            return (value if isinstance(value, bytes) else value.encode()).decode()
        except UnicodeError:
            raise ValueError("is not valid UTF-8; correct it") from None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        array = np.empty(0, object)
    if array.dtype.kind in "SU" and not array.ndim:
        return field_value(name, array.item())
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise ValueError(f"is a {type(value).__name__}; a field is text, a number, a boolean or an array of numbers")
    if not 0 < array.size <= MAX_ARRAY_VALUES:
        raise ValueError(f"does not have 1 to {MAX_ARRAY_VALUES:,} values, as a field must; leave it out")
    if array.ndim:
        return np.array(array, array.dtype.newbyteorder("="))
    number: bool | int | float = array.item()
    if name in GROUP_FIELDS and not np.isnan(number):
        return str(int(number) if float(number).is_integer() else number)
    return number


def fields_to_json(fields: Any) -> str:
    """For receipts and digests. `fields` may be nested in lists."""
    return json.dumps(fields, sort_keys=True, default=lambda array: [array.dtype.name, array.tolist()])


def fields_from_json(text: str) -> list[FieldValues]:
    """The fields of several examples."""
    return [
        {name: np.array(value[1], value[0]) if isinstance(value, list) else value for name, value in fields.items()}
        for fields in json.loads(text)
    ]
