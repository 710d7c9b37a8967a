"""Writes the examples' fields into the index, which is the only place that holds them."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from feedline.preprocess.sources.fields import GROUP_FIELDS, FieldValues
from feedline.store.fields import FIELD_PREFIX, Fields, encode_field


def with_fields(table: Any, by_id: Mapping[str, FieldValues], published: Fields | None, notes: Counter[str]) -> Any:
    """The index with a column for each field. Classes that the `published` dataset has keep their ids.

    A shard keeps the speaker or subject that it was written with, so the index's copy is brought up to date here.
    """
    in_shards = [name for name in GROUP_FIELDS if name in table.column_names and table[name].type == pa.large_string()]
    given = {name for fields in by_id.values() for name in fields}
    ids = table["id"].to_pylist() if given else []
    for name in sorted(given.union(in_shards)):
        classes = (published.get(name, "").classes if published and name in published.names else None) or ()
        if name in given:
            stored = table[name].to_pylist() if name in in_shards else [None] * len(ids)
            values = [by_id.get(example_id, {}).get(name, own) for example_id, own in zip(ids, stored, strict=True)]
            column = encode_field(name, values, ids, classes)
        else:  # A large corpus has few speakers, and needs no Python object for each example.
            distinct = table[name].unique()
            texts = distinct.to_pylist()
            column = encode_field(name, texts, texts, classes).take(pc.index_in(table[name], distinct).combine_chunks())
        has_values = column.null_count < len(column)
        if name in in_shards and name in given:
            place = table.column_names.index(name)
            table = table.remove_column(place)
            if has_values:
                table = table.add_column(place, name, column.cast(pa.large_string()).fill_null(""))
        if has_values:
            table = table.append_column(FIELD_PREFIX + name, column)
        if has_values and column.null_count and name not in in_shards:
            notes[f"examples with no value for the field {name!r}"] = column.null_count
    return table
