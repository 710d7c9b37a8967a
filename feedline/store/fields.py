"""Fields: the small values of each example, such as its class or its speaker, which the index holds.

The field NAME is the index's column `field:NAME`, with a null where an example has no value. Text is
dictionary-encoded, and the dictionary's order gives the class ids. The text columns that shards have too, such as
`speaker`, are fields as well.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.errors import ConfigError, DataError
from feedline.store.index import Index
from feedline.utils.formatting import nearest

FieldValue = str | bool | int | float | NDArray[Any]
FIELD_PREFIX = "field:"
_TEXT_THAT_IS_NO_FIELD = ("id", "follows")


class Field(NamedTuple):
    """One field of every row of a dataset."""

    name: str
    values: NDArray[Any]
    """Class ids for text. Zero where the value is missing."""
    present: NDArray[np.bool_]
    classes: list[str] | None = None
    """For text, its values by id."""

    @property
    def type(self) -> str:
        if self.values.ndim > 1:
            return f"array {list(self.values.shape[1:])}"
        return (
            "text"
            if self.classes is not None
            else {"b": "boolean", "f": "float"}.get(self.values.dtype.kind, "integer")
        )

    def label(self, value: Any) -> str:
        """One of `values`, as a config would write it."""
        return str(value).lower() if self.classes is None else self.classes[value]


class Fields:
    """The fields of a dataset, or of several that are mixed. A column is read only when it is asked for."""

    def __init__(self, indexes: Sequence[Index], folder: object) -> None:
        self._parts = [(len(index), field_columns(index.columns)) for index in indexes]
        self._first_index = indexes[0]
        self._folder = folder
        self._read: dict[str, Field] = {}
        self.names = sorted({name for _, columns in self._parts for name in columns})

    def get(self, name: str, key: str) -> Field:
        """`key` is the config key or call that asks for it, for the error."""
        if name not in self.names:
            raise ConfigError(
                f"{key}: {self._folder} has no field {name!r}; it has {', '.join(self.names) or 'none'}. "
                f"{self._advice(name)}"
            )
        if name not in self._read:
            self._read[name] = self._joined(name)
        return self._read[name]

    def of_row(self, row: int) -> dict[str, FieldValue]:
        """The values that one example has."""
        for length, columns in self._parts:
            if row < length:
                values = {name: _value(column, row) for name, column in columns.items()}
                return {name: value for name, value in values.items() if value is not None}
            row -= length
        raise IndexError(row)

    def _advice(self, name: str) -> str:
        if f"{name}_offset" in self._first_index and self._first_index.value(f"{name}_bytes", 0):
            return (
                f"{name!r} is one of its arrays. If that is a single number, run `feedline preprocess` or "
                "prepare(update=True), which makes it a field too."
            )
        hint = f"Did you mean {match!r}? " if (match := nearest(name, self.names)) else ""
        return (
            f"{hint}To add one, name its column in `preprocess.source.fields` or put it in `id_pattern`, and run "
            "`feedline preprocess`."
        )

    def _joined(self, name: str) -> Field:
        """The first dataset's classes keep their ids."""
        parts = [_decode(name, columns[name]) if name in columns else None for _, columns in self._parts]
        known = [part for part in parts if part]
        first = known[0]
        if len(parts) == 1:
            return first
        if len(types := {part.type.replace("integer", "float") for part in known}) > 1:
            raise ConfigError(
                f"`pipeline.mix`: the field {name!r} is {' in one dataset and '.join(sorted(types))} in another. "
                "Preprocess them alike."
            )
        ids = {text: None for part in known for text in part.classes or ()}
        numbers = {text: number for number, text in enumerate(ids)}
        values = []
        present = []
        for part, (length, _) in zip(parts, self._parts, strict=True):
            own = part.values if part else np.zeros((length, *first.values.shape[1:]), first.values.dtype)
            values.append(
                np.array([numbers[text] for text in part.classes], np.int32)[own] if part and part.classes else own
            )
            present.append(part.present if part else np.zeros(length, bool))
        return Field(
            name, np.concatenate(values), np.concatenate(present), None if first.classes is None else list(ids)
        )


def field_columns(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an index's columns that are fields, by the fields' names."""
    texts = {
        name: column
        for name, column in columns.items()
        if pa.types.is_large_string(column.type) and name not in _TEXT_THAT_IS_NO_FIELD
    }
    return texts | {name.removeprefix(FIELD_PREFIX): columns[name] for name in columns if name.startswith(FIELD_PREFIX)}


def encode_field(
    name: str, values: Sequence[FieldValue | None], id_at: Callable[[int], str], classes: Sequence[str] = ()
) -> Any:
    """The index's column for one value of each example. None, NaN and empty text are missing values.

    `classes` are those of the dataset's last version, which keep their ids. `id_at` names a row in errors.
    """
    given = [None if is_missing(value) else value for value in values]
    examples = {type_of(value): row for row in reversed(range(len(given))) if (value := given[row]) is not None}
    if len(examples) > 1:
        clash = " and ".join(f"{kind} in {id_at(row)!r}" for kind, row in examples.items())
        raise DataError(f"the field {name!r} is {clash}. Give it one type and shape in every example.")
    first = next((given[row] for row in examples.values()), "")
    if isinstance(first, str):
        ordered = [*classes, *_sorted_classes({str(value) for value in given if value is not None} - set(classes))]
        dictionary = pa.array(ordered, pa.large_string())
        return pa.DictionaryArray.from_arrays(_class_ids(pa.array(given, pa.large_string()), dictionary), dictionary)
    if not isinstance(first, np.ndarray):
        try:
            return pa.array(given)
        except (OverflowError, pa.ArrowInvalid):
            raise DataError(f"the field {name!r} has a number that does not fit 64 bits. Give it as text.") from None
    column = pa.array(np.stack([np.zeros_like(first) if value is None else value for value in given]).ravel())
    for size in reversed(first.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return pa.FixedSizeListArray.from_arrays(column, len(first), mask=pa.array([value is None for value in given]))


def is_missing(value: FieldValue | None) -> bool:
    return value is None or (isinstance(value, str) and not value) or (isinstance(value, float) and np.isnan(value))


def type_of(value: FieldValue) -> str:
    if isinstance(value, np.ndarray):
        return f"an array {list(value.shape)}"
    return "text" if isinstance(value, str) else "true or false" if isinstance(value, bool) else "a number"


def _sorted_classes(texts: Iterable[str]) -> list[str]:
    """Whole numbers go by value, so that class folders named 0 to 11 get those ids."""
    ordered = sorted(texts)
    return sorted(ordered, key=int) if all(text.isdecimal() and len(text) < 20 for text in ordered) else ordered


def _class_ids(texts: Any, dictionary: Any) -> Any:
    import pyarrow.compute  # Slow to import, and seldom needed at run time.

    return pyarrow.compute.index_in(texts, dictionary)


def _decode(name: str, column: Any) -> Field:
    if pa.types.is_large_string(column.type):
        dictionary = pa.array(_sorted_classes(filter(None, column.unique().to_pylist())), column.type)
        column = pa.DictionaryArray.from_arrays(_class_ids(column, dictionary), dictionary)
    present = column.is_valid().to_numpy(zero_copy_only=False)
    if pa.types.is_dictionary(column.type):
        return Field(name, column.indices.fill_null(0).to_numpy(), present, column.dictionary.to_pylist())
    shape = [len(column)]
    while pa.types.is_fixed_size_list(column.type):
        shape.append(column.type.list_size)
        column = column.values
    values = column.fill_null(pa.scalar(0).cast(column.type)) if column.null_count else column
    return Field(name, values.to_numpy(zero_copy_only=False).reshape(shape), present)


def _value(column: Any, row: int) -> FieldValue | None:
    value = column[row].as_py()
    if not isinstance(value, list):
        return None if value == "" else value
    while pa.types.is_fixed_size_list(column.type):
        column = column.values
    # Not `to_pandas_dtype`, which imports pandas in older versions of Arrow.
    return np.array(value, column[:0].to_numpy(zero_copy_only=False).dtype)
