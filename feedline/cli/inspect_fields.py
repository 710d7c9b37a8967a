"""What `feedline inspect` says of a dataset's fields."""

from typing import Any

import numpy as np

from feedline.store.fields import FIELD_PREFIX, Field
from feedline.store.reader import Store
from feedline.utils.formatting import counted

_MOST_CLASSES = 1000
_MOST_INTEGER_CLASSES = 20
_CLASSES_SHOWN = 12


def describe_fields(store: Store) -> dict[str, Any]:
    # Transcripts can serve as a field, but are seldom classes.
    names = [name for name in store.fields.names if name != "text" or FIELD_PREFIX + name in store.index]
    return {name: _describe(store.fields.get(name, "inspect")) for name in names}


def field_as_text(facts: dict[str, Any]) -> str:
    parts = [facts["type"]]
    if "min" in facts:
        parts.append(f"from {facts['min']:g} to {facts['max']:g}")
    if "classes" in facts:
        shown = [f"{name:.40} {count:,}" for name, count in list(facts["classes"].items())[:_CLASSES_SHOWN]]
        more = ", ..." if facts["distinct"] > len(shown) else ""
        parts.append(f"{counted(facts['distinct'], 'value')}: {', '.join(shown)}{more}")
    if facts["missing"]:
        parts.append(f"missing in {facts['missing']:,}")
    return "; ".join(parts).replace("\n", " ")


def _describe(field: Field) -> dict[str, Any]:
    values = field.values[field.present]
    facts: dict[str, Any] = {"type": field.type, "missing": len(field.values) - len(values)}
    if values.ndim > 1 or not len(values):
        return facts
    if field.type in ("integer", "float"):
        facts |= {"min": values.min().item(), "max": values.max().item()}
    distinct, counts = np.unique(values, return_counts=True)
    if field.type == "text" or (field.type != "float" and len(distinct) <= _MOST_INTEGER_CLASSES):
        commonest = np.argsort(-counts, kind="stable")[:_MOST_CLASSES]
        facts |= {"distinct": len(distinct), "classes": {field.label(distinct[n]): int(counts[n]) for n in commonest}}
    return facts
