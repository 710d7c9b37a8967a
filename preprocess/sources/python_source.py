"""Runs the user's own source once, and keeps what it yields in a work file until it is converted."""

import hashlib
import itertools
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
from feedline.preprocess.preprocessor import Discovery, Source, check_encodable, digest

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True, slots=True)
class SpooledSource(Source):
    spool: str = ""
    offset: int = 0
    names: tuple[str, ...] = ()
    content: str = ""

    @property
    def stamp(self) -> str:
        return digest([self.id, self.labels, self.content])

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
        for number, example in enumerate(_examples(code, source.args, enter)):
            try:
                found.sources.append(_spool(example, number, f"example {number} of `{code.name}`", file))
            except BadFile as error:
                found.reject(error.path, error.reason)
    if not found.sources and not found.rejected:
        raise DataError(
            f"`{code.name}` gave no example. A generator runs only once, so give the function that makes it."
        )
    return found


def texts_and_arrays(example: Mapping[str, Any], name: str) -> tuple[dict[str, str], Arrays]:
    """Raises BadFile for a value that is neither."""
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
                raise BadFile(
                    name, f"has a {type(value).__name__} under {key!r}; give text, or an array of real numbers"
                )
            arrays[key] = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    return dict(sorted(texts.items())), dict(sorted(arrays.items()))


def _examples(code: UserCode, args: dict[str, Any], enter: EnterStage) -> Iterator[Any]:
    given = code.resolve()
    iterator = None
    last = None
    if not any(hasattr(given, method) for method in ("__call__", "__iter__", "__getitem__")):
        raise ConfigError(f"`preprocess.source` is a {type(given).__name__}; give a path, an iterable or a function")
    for number in itertools.count():
        enter(USER_STAGE + code.name)
        try:
            if iterator is None:
                iterator = iter(given(**args) if callable(given) and not hasattr(given, "__iter__") else given)
            example = next(iterator)
        except StopIteration:
            return
        except Exception as error:
            after = f", the one after {last!r}" if last else ""
            raise DataError(
                f"the source `{code.name}` raised {describe_error(error)} on example {number}{after}. "
                "Fix it and run again."
            ) from error
        finally:
            enter("discover")
        last = example.get("id") if isinstance(example, Mapping) else None
        yield example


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
    place = (file.name, offset, tuple(arrays), content.hexdigest()[:16])
    return SpooledSource(example_id, name, texts, file.tell() - offset, 0, split, *place)
