"""What `save_to_disk` of Hugging Face's datasets writes, for a Dataset or a DatasetDict."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from feedline.config.source import SourceSettings
from feedline.config.splits import TRAIN
from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.split_names import split_in_cell, split_in_name, split_of
from feedline.preprocess.sources.walk import folder_of
from feedline.preprocess.speech.arrow_records import arrow_records
from feedline.preprocess.speech.packed_rows import PackedRows
from feedline.utils.textfile import read_text

MARKER = "a folder from save_to_disk"
_STATE = "state.json"
_INFO = "dataset_info.json"
_DICT = "dataset_dict.json"
OWN_NAMES = (_STATE, _INFO, _DICT)
_CACHE = re.compile(r"cache-.*\.arrow")
_SAVE_AGAIN = "copy or save the dataset again"


def recognises(source: SourceSettings, files: FileList) -> bool:
    if not source.root.is_dir() and all(path.suffix == ".arrow" for path in files):
        return bool(files)
    return bool(_folders(files))


def discover(source: SourceSettings, files: FileList, found: Discovery) -> None:
    rows = PackedRows(source, found, typed=True, has_paths=True)
    for path, split in _packs(source, files, found):
        rows.add(path, split, arrow_records(path))
    rows.finish()
    # What `map` and `filter` leave behind.
    candidates = files.with_endings(*OWN_NAMES, ".arrow")
    found.mark_clutter(path for path in candidates if path.name in OWN_NAMES or _CACHE.fullmatch(path.name))


def _folders(files: FileList) -> list[Path]:
    """Those of each saved Dataset."""
    states = files.with_endings(_STATE)
    return [path.parent for path in states if path.name == _STATE and path.with_name(_INFO).exists()]


def _packs(source: SourceSettings, files: FileList, found: Discovery) -> Iterator[tuple[Path, str | None]]:
    """Each with its split. Saving again leaves older files in place, so only those that are listed count."""
    root = folder_of(source)
    if not (folders := _folders(files)):
        yield from ((path, split_of(path, root)) for path in files)
        return
    splits = {folder: split_of(folder, root) for folder in folders}
    for listing in (path for path in files.with_endings(_DICT) if path.name == _DICT):
        with found.rejecting_bad_files():
            named = {listing.parent / name: _split(name, listing) for name in _names_in(listing, "splits")}
            splits = {folder: split for folder, split in splits.items() if folder.parent != listing.parent} | named
    advice = f"{_STATE} or {_DICT} does not list them; to read them, give them with a glob as the source"
    arrows = files.with_endings(".arrow")
    others = (path for path in arrows if path.suffix == ".arrow" and not path.name.startswith("cache-"))
    found.leave_unread(others, advice, warn=True)
    for folder, split in splits.items():
        with found.rejecting_bad_files():
            yield from ((folder / name, split) for name in _names_in(folder / _STATE, "_data_files"))


def _names_in(listing: Path, key: str) -> list[str]:
    """Of the files or folders beside it."""
    try:
        entries: Any = json.loads(read_text(listing))[key]
        names = [entry["filename"] if isinstance(entry, dict) else entry for entry in entries]
        if any("/" in name or "\0" in name or name.startswith(".") for name in names):
            raise ValueError("it names a file elsewhere")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise BadFile(listing, f"is not as save_to_disk writes it ({error!r:.100}); {_SAVE_AGAIN}") from None
    return names


def _split(name: str, listing: Path) -> str | None:
    """LibriSpeech's are `train.clean.100` and `test.other`. All training subsets are one split."""
    return TRAIN if split_in_name(name) == TRAIN else split_in_cell(name.replace(".", "-"), listing, 1)
