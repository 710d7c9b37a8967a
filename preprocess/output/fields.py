"""Writes the examples' fields into the index, which is the only place that holds them."""

import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from feedline.preprocess.sources.fields import GROUP_FIELDS, FieldValues
from feedline.preprocess.spill.arrow import in_batches
from feedline.store.fields import FIELD_PREFIX, Fields, FieldValue, encode_field


def with_fields(table: Any, of_rows: Iterable[FieldValues], published: Fields | None, notes: Counter[str]) -> Any:
    """The index with a column for each field. Classes that the `published` dataset has keep their ids.

    A shard keeps the speaker or subject that it was written with, so the index's copy is brought up to date here.
    """
    in_shards = [name for name in GROUP_FIELDS if name in table.column_names and table[name].type == pa.large_string()]
    ids = table["id"]
    given = _values_by_name(table, of_rows, in_shards)
    for name in sorted({*given, *in_shards}):
        classes = (published.get(name, "").classes if published and name in published.names else None) or ()
        if name in given:
            column = encode_field(name, given[name], lambda row: ids[row].as_py(), classes)
        else:  # A large corpus has few speakers, and needs no Python object for each example.
            distinct = table[name].unique()
            texts = distinct.to_pylist()
            column = encode_field(name, texts, texts.__getitem__, classes).take(
                pc.index_in(table[name], distinct).combine_chunks()
            )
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


def _values_by_name(
    table: Any, of_rows: Iterable[FieldValues], in_shards: list[str]
) -> dict[str, list[FieldValue | None]]:
    """Where a row is not given a field, it keeps what its shard holds. Equal texts are in memory once."""
    columns: dict[str, list[FieldValue | None]] = {}
    for row, fields in enumerate(of_rows):
        for name, value in fields.items():
            if name in in_shards and name not in columns:
                columns[name] = [sys.intern(text) for batch in in_batches(table[name]) for text in batch.to_pylist()]
            elif name not in columns:
                columns[name] = [None] * len(table)
            columns[name][row] = sys.intern(value) if type(value) is str else value
    return columns
