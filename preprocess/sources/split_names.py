"""A corpus's own splits, from what it calls its files, folders and rows."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path

from feedline.config.splits import TRAIN
from feedline.config.values import check_name
from feedline.errors import BadFile

_USUAL_NAMES = {"training": TRAIN, "val": "validation", "valid": "validation", "testing": "test"}
_SPLIT_WORD = r"train(?:ing)?|dev|val(?:id(?:ation)?)?|test(?:ing)?|eval"
_SPLIT_IN_NAME = re.compile(rf"(?<![a-z])({_SPLIT_WORD})(?![a-z])(?:[-_.](clean|other))?")
_SPLIT_FOLDER = re.compile(rf"({_SPLIT_WORD})([-_](clean|other|set|data))?([-_]?\d+)?")


def _usual_name(given: str) -> str:
    name = check_name(unicodedata.normalize("NFKC", given).lower())
    return _USUAL_NAMES.get(name, name)


def split_in_cell(cell: str | None, table: Path, line: int) -> str | None:
    """The split that a table's cell names, unless it is empty."""
    try:
        return _usual_name(cell) if cell else None
    except ValueError as error:
        raise BadFile(table, f"line {line}: {error}") from None


def split_in_name(name: str) -> str | None:
    """`train` for train-clean-100 or an4_train.json, and `dev-other` for cuts_dev-other.jsonl."""
    match = _SPLIT_IN_NAME.search(name.lower())
    if not match:
        return None
    split = _usual_name(match[1])
    return f"{split}-{match[2]}" if match[2] and split != TRAIN else split


def split_of(path: Path, root: Path) -> str | None:
    """From the nearest name that tells it below the source."""
    return next(filter(None, map(split_in_name, reversed(path.relative_to(root).parts))), None)


def is_split_name(name: str) -> bool:
    """Whether it is just a word such as `train`, `Validation` or `dev`."""
    return bool(re.fullmatch(_SPLIT_WORD, name.lower()))


def split_of_folder(names: Iterable[str]) -> str | None:
    """From the first of a path's folders that is named just like a split, or like LibriSpeech's `dev-clean`."""
    return next((split_in_name(name) for name in names if _SPLIT_FOLDER.fullmatch(name.lower())), None)


def split_folders(paths: Iterable[Path], root: Path) -> dict[Path, str]:
    """Each file's split, if all lie in folders that are named just like splits, and one of them is for training."""
    splits = {}
    for path in paths:
        if not (name := next(filter(is_split_name, path.relative_to(root).parts[:-1]), None)):
            return {}
        splits[path] = _usual_name(name)
    return splits if TRAIN in splits.values() else {}


def split_folder_finder(paths: Iterable[str], root: Path) -> Callable[[str], str | None]:
    """As `split_folders(paths, root).get`, without an entry for each file."""

    @lru_cache(maxsize=1)  # The files of a folder come one after another.
    def of_folder(folder: str) -> str | None:
        return next(map(_usual_name, filter(is_split_name, Path(folder).relative_to(root).parts)), None)

    def of_file(path: str) -> str | None:
        return of_folder(os.path.dirname(path))

    splits = set()
    for split in map(of_file, paths):
        if not split:
            return lambda path: None
        splits.add(split)
    return of_file if TRAIN in splits else lambda path: None
