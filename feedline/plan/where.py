"""`pipeline.where`: keeps the examples whose fields meet conditions."""

import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.config.fields import Condition
from feedline.errors import ConfigError, warn
from feedline.plan.order import Numbers
from feedline.store.fields import Field
from feedline.store.reader import Store
from feedline.utils.formatting import nearest

_CLASSES_SHOWN = 12
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def filter_rows(store: Store, rows: Numbers, conditions: Mapping[str, Condition], split: str) -> Numbers:
    for name, condition in conditions.items():
        key = f"`pipeline.where.{name}`"
        field = store.fields.get(name, "`pipeline.where`")
        present = field.present[rows]
        kept = present & _meets(field, condition, key)[rows]
        if condition.missing:
            kept |= ~present
        if not kept.any():
            raise ConfigError(
                f"{store.folder}: {key} leaves no example of {split}. Before it there are {len(rows):,}, "
                f"with {_describe(field, rows[present])}. Loosen the condition."
            )
        if condition.missing is None and not present.all():
            warn(
                f"{store.folder}: {int((~present).sum()):,} of {len(rows):,} examples of {split} have no {name!r}, "
                f"such as {store.index.value('id', int(rows[~present][0]))!r}, and are left out. To confirm that, "
                f"add `missing: false` to {key}; `missing: true` keeps them."
            )
        if condition.one_of and (unmatched := _unmatched(field, condition.one_of, key)):
            match = nearest(unmatched[0], field.classes or ())
            hint = f"Did you mean {match!r}?" if match else "Correct or remove it."
            warn(f"{store.folder}: {key} lists {', '.join(map(repr, unmatched)):.200}, which no example has. {hint}")
        rows = rows[kept]
    return rows


def _meets(field: Field, condition: Condition, key: str) -> NDArray[np.bool_]:
    """For every row of the dataset."""
    meets = np.ones(len(field.values), bool)
    if field.values.ndim > 1 and condition.changed("one_of", "min", "max"):
        raise ConfigError(f"{key}: {field.name!r} holds arrays, which cannot be compared. Use another field.")
    if condition.one_of:
        meets &= np.isin(field.values, _wanted(field, condition.one_of, key))
    if condition.changed("min", "max"):
        numbers = field.values
        if field.classes:  # Such as an age that was taken from file names.
            numbers = np.array([_number(text, f"{key} has a range") for text in field.classes])[numbers]
        if condition.min is not None:
            meets &= numbers >= condition.min
        if condition.max is not None:
            meets &= numbers <= condition.max
    return meets


def _wanted(field: Field, texts: list[str], key: str) -> list[Any]:
    if field.classes is not None:
        listed = set(map(_composed, texts))
        return [number for number, text in enumerate(field.classes) if _composed(text) in listed]
    if field.type == "boolean":
        if others := [text for text in texts if text.lower() not in _BOOLEANS]:
            raise ConfigError(f"{key} compares booleans, but lists {others[0]!r:.60}. Write true or false.")
        return [_BOOLEANS[text.lower()] for text in texts]
    return [_number(text, f"{key} compares {field.type} values") for text in texts]


def _unmatched(field: Field, texts: list[str], key: str) -> list[str]:
    """The listed values that no example of any split has."""
    if field.classes is not None:
        classes = set(map(_composed, field.classes))
        return [text for text in texts if _composed(text) not in classes]
    found = np.isin(_wanted(field, texts, key), field.values[field.present])
    return [text for text, is_found in zip(texts, found, strict=True) if not is_found]


def _composed(text: str) -> str:
    """In a folder name from macOS, an accent may be a character of its own."""
    return unicodedata.normalize("NFC", text)


def _number(text: str, subject: str) -> float:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        raise ConfigError(f"{subject}, but {text!r:.60} is not a number. List values that the field has.") from None


def _describe(field: Field, rows: Numbers) -> str:
    distinct = np.unique(field.values[rows])
    if not len(distinct):
        return f"no {field.name!r} at all"
    if field.classes is None:
        return f"values from {field.label(distinct[0])} to {field.label(distinct[-1])}"
    shown = ", ".join(f"{field.label(value)!r:.60}" for value in distinct[:_CLASSES_SHOWN])
    return f"the values {shown}{' and more' if len(distinct) > _CLASSES_SHOWN else ''}"
