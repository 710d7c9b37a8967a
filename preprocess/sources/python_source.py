"""Runs the user's own source once, and keeps what it yields in a work file until it is converted."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

from feedline.batch import EnterStage
from feedline.config.code import UserCode, describe_error
from feedline.config.source import SourceSettings
from feedline.config.values import check_name
from feedline.errors import BadFile, ConfigError, DataError
from feedline.metrics.stats import USER_STAGE
from feedline.preprocess.sources.discovery import LOSS, Discovery, check_encodable
from feedline.preprocess.sources.fields import FieldValues, check_field_name, field_value
from feedline.preprocess.sources.source import Source
from feedline.preprocess.sources.source_table import SourceTable
from feedline.store.fields import is_missing, type_of
from feedline.utils.formatting import column_name

Arrays = dict[str, NDArray[Any]]
_MAX_EARLIER_FORMS = 32


@dataclass(frozen=True, slots=True)
class SpooledSource(Source):
    """An example of a Python source. Its text is in `labels`, and its arrays lie at `offset` in the file `spool`."""

    spool: str = ""
    offset: int = 0
    names: tuple[str, ...] = ()
    field_arrays: tuple[str, ...] = ()
    """Those of `names` that are fields, and so no part of `content`."""

    def files(self) -> list[Path]:
        return [Path(self.spool)]

    def arrays(self) -> Arrays:
        with open(self.spool, "rb") as file:
            file.seek(self.offset)
            return {name: np.load(file) for name in self.names}

    def earlier_forms(self) -> Iterator[Self]:
        """Before there were fields, `content` covered every number that the source gave. Some may be new since."""
        arrays = self.arrays() if self.field_arrays else {}
        counts = range(len(self.field_arrays))
        added = itertools.chain.from_iterable(itertools.combinations(self.field_arrays, count) for count in counts)
        for names in itertools.islice(added, _MAX_EARLIER_FORMS):
            yield replace(self, content=_content_digest(arrays, names))


class PythonExample(NamedTuple):
    """One dict that a Python source gave."""

    id: str
    name: str
    """What messages call it."""
    split: str | None
    values: dict[str, Any]
    """Without the id and the split."""
    file: BinaryIO

    def fields(
        self, own_keys: Container[str], reserved: Container[str], notes: Counter[str] | None = None
    ) -> FieldValues:
        """Every value but those under the kind's own keys. One that cannot be a field is noted, or raises BadFile."""
        fields = {}
        for key, value in self.values.items():
            if key not in own_keys and value is not None:
                try:
                    check_field_name(key, reserved)
                    fields[key] = field_value(key, value)
                except ValueError as error:
                    if notes is None:
                        raise BadFile(self.name, f"its key {key!r:.60} {error}") from None
                    notes[f"{LOSS}values of the key {key!r:.60}, which {error}"] += 1
        return fields

    def spooled(self, fields: FieldValues) -> SpooledSource:
        """Write the arrays to the work file. These of the values are fields, and the other texts become labels."""
        given = {key: value for key, value in self.values.items() if not _is_text_field(value, fields.get(key))}
        texts, arrays = texts_and_arrays(given, self.name)
        offset = self.file.tell()
        for array in arrays.values():
            np.save(self.file, array)
        size = self.file.tell() - offset
        place = (self.file.name, offset, tuple(arrays), tuple(key for key in arrays if key in fields))
        content = _content_digest(arrays, fields)
        return SpooledSource(self.id, self.name, texts, size, 0, self.split, *place, content=content).with_fields(
            fields
        )


RunPython = Callable[[Callable[[PythonExample], Source]], None]
"""Runs the user's source, and adds the `Source` that the given function makes of each example."""


def python_examples(
    source: SourceSettings, spool: Path, enter: EnterStage, found: Discovery, make: Callable[[PythonExample], Source]
) -> None:
    code = cast(UserCode, source.examples)
    with spool.open("wb") as file:
        for number, given in _numbered_examples(code, source.args, enter):
            with found.rejecting_bad_files():
                example = _checked(given, number, f"example {number} of `{code.name}`", file)
                found.sources.append(make(example))
                found.columns.offer(column_name(key) for key in example.values)
    if not found.sources and not found.rejected:
        raise DataError(
            f"`{code.name}` gave no example. A generator runs only once, so give the function that makes it."
        )


def leave_out_mixed_fields(found: Discovery) -> None:
    """Remove, with a note, each field that does not have one type and shape in all examples."""
    types: dict[str, dict[str, None]] = {}
    for example in found.sources:
        for name, value in example.fields.items():
            if value is not None and not is_missing(value):
                types.setdefault(name, {})[type_of(value)] = None
    for name, own in types.items():
        if len(own) > 1:
            cause = f"which are {' and '.join(list(own)[:2])}; a field has one type and shape"
            found.notes[f"{LOSS}values of the key {name!r:.60}, {cause}"] = sum(
                name in each.fields for each in found.sources
            )
            found.sources = SourceTable(
                replace(each, fields={key: value for key, value in each.fields.items() if key != name})
                for each in found.sources
            )


def texts_and_arrays(example: Mapping[str, Any], name: str) -> tuple[dict[str, str], Arrays]:
    """Sort an example's values into text and arrays. Raises BadFile for a value that is neither."""
    texts = {}
    arrays = {}
    for key, value in example.items():
        if not isinstance(key, str) or not key.isidentifier():
            raise BadFile(name, f"has the key {key!r:.60}; name it with letters, digits and _")
        if isinstance(value, str):
            check_encodable(name, value)
            texts[key] = str(value)
        elif value is not None:
            try:
                array = np.asarray(value)
            except (ValueError, TypeError, RuntimeError):
                array = np.empty(0, object)
            if array.dtype.kind not in "biuf" or array.itemsize > 8:
                advice = "give text, or an array of real numbers"
                raise BadFile(name, f"has a {type(value).__name__} under {key!r}; {advice}")
            arrays[key] = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    return dict(sorted(texts.items())), dict(sorted(arrays.items()))


def _numbered_examples(code: UserCode, args: dict[str, Any], enter: EnterStage) -> Iterator[tuple[int, Any]]:
    given = code.resolve()
    if not any(hasattr(given, method) for method in ("__call__", "__iter__", "__getitem__")):
        raise ConfigError(f"`preprocess.source` is a {type(given).__name__}; give a path, an iterable or a function")
    number = 0
    last_id = None
    try:
        enter(USER_STAGE + code.name)
        for example in given(**args) if callable(given) and not hasattr(given, "__iter__") else given:
            enter("discover")
            last_id = example.get("id") if isinstance(example, Mapping) else None
            yield number, example
            number += 1
            enter(USER_STAGE + code.name)
    except Exception as error:
        after = f", the one after {last_id!r}" if last_id else ""
        raise DataError(
            f"the source `{code.name}` raised {describe_error(error)} on example {number}{after}. Fix it and run again."
        ) from error
    enter("discover")


def _checked(example: Any, number: int, name: str, file: BinaryIO) -> PythonExample:
    if not isinstance(example, Mapping):
        raise BadFile(name, f"is a {type(example).__name__}; yield a dict, such as {{'x': x, 'y': y}}")
    given_id = example.get("id")
    split = example.get("split")
    example_id = f"{number:09}" if given_id is None else str(given_id)
    check_encodable(name, example_id)
    name += "" if given_id is None else f" ({example_id!r})"
    try:
        split = None if split is None else check_name(str(split))
    except ValueError as error:
        raise BadFile(name, str(error)) from None
    values = {key: example[key] for key in example if key not in ("id", "split")}
    return PythonExample(example_id, name, split, values, file)


def _is_text_field(given: Any, field: Any) -> bool:
    return isinstance(field, str) and np.asarray(given).dtype.kind in "SU"


def _content_digest(arrays: Arrays, left_out: Container[str]) -> str:
    content = hashlib.sha256()
    for key, array in arrays.items():
        if key not in left_out:
            content.update(f"{key}{array.dtype}{array.shape}".encode())
            content.update(array.reshape(-1).data)
    return content.hexdigest()[:16]
