"""Runs the user's own source once, and keeps what it yields in a work file until it is converted."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
from numpy.typing import NDArray

from feedline.batch import EnterStage
from feedline.config.code import UserCode, describe_error
from feedline.config.source import SourceSettings
from feedline.config.values import check_name
from feedline.errors import BadFile, ConfigError, DataError
from feedline.metrics.stats import USER_STAGE
from feedline.preprocess.sources.discovery import Discovery, Source, check_encodable

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True, slots=True)
class SpooledSource(Source):
    """An example of a Python source. Its text is in `labels`, and its arrays lie at `offset` in the file `spool`."""

    spool: str = ""
    offset: int = 0
    names: tuple[str, ...] = ()

    def files(self) -> list[Path]:
        return [Path(self.spool)]

    def arrays(self) -> Arrays:
        with open(self.spool, "rb") as file:
            file.seek(self.offset)
            return {name: np.load(file) for name in self.names}


def spool_examples(source: SourceSettings, path: Path, enter: EnterStage) -> Discovery:
    found = Discovery()
    code = cast(UserCode, source.examples)
    with path.open("wb") as file:
        for number, example in _numbered_examples(code, source.args, enter):
            with found.rejecting_bad_files():
                found.sources.append(_spool(example, number, f"example {number} of `{code.name}`", file))
    if not found.sources and not found.rejected:
        raise DataError(
            f"`{code.name}` gave no example. A generator runs only once, so give the function that makes it."
        )
    return found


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


def _spool(example: Any, number: int, name: str, file: BinaryIO) -> SpooledSource:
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
    texts, arrays = texts_and_arrays({key: example[key] for key in example if key not in ("id", "split")}, name)
    offset = file.tell()
    content = hashlib.sha256()
    for key, array in arrays.items():
        np.save(file, array)
        content.update(f"{key}{array.dtype}{array.shape}".encode())
        content.update(array.reshape(-1).data)
    place = (file.name, offset, tuple(arrays))
    return SpooledSource(
        example_id, name, texts, file.tell() - offset, 0, split, *place, content=content.hexdigest()[:16]
    )
