"""Writes the examples' fields into the index, which is the only place that holds them."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from feedline.preprocess.sources.fields import GROUP_FIELDS, FieldValues
from feedline.store.fields import FIELD_PREFIX, Fields, encode_field


def with_fields(table: Any, by_id: Mapping[str, FieldValues], published: Fields | None, notes: Counter[str]) -> Any:
    """The index with a column for each field. Classes that the `published` dataset has keep their ids.

    A shard keeps the speaker or subject that it was written with, so the index's copy is brought up to date here.
    """
    in_shards = [name for name in GROUP_FIELDS if name in table.column_names and table[name].type == pa.large_string()]
    names = {name for fields in by_id.values() for name in fields}.union(in_shards)
    ids = table["id"].to_pylist() if names else []
    for name in sorted(names):
        stored = table[name].to_pylist() if name in in_shards else [None] * len(ids)
        values = [by_id.get(example_id, {}).get(name, value) for example_id, value in zip(ids, stored, strict=True)]
        classes = published.get(name, "").classes if published and name in published.names else None
        column = encode_field(name, values, ids, classes or ())
        if name in in_shards and values != stored:
            table = table.drop_columns(name)
            if column.null_count < len(column):
                table = table.append_column(name, pa.array([value or "" for value in values], pa.large_string()))
        if column.null_count < len(column):
            table = table.append_column(FIELD_PREFIX + name, column)
            if column.null_count and name not in in_shards:
                notes[f"examples with no value for the field {name!r}"] = column.null_count
    return table
