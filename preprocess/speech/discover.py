"""Detects a corpus's layout and lists its examples. A new layout is a module in `LAYOUTS`."""

from dataclasses import replace
from pathlib import Path
from typing import Protocol

from feedline.config.source import SourceSettings
from feedline.errors import DataError
from feedline.preprocess.preprocessor import Discovery
from feedline.preprocess.sources.id_pattern import compile_id_pattern, label_from_ids
from feedline.preprocess.sources.parquet import is_parquet
from feedline.preprocess.sources.split_names import split_in_name
from feedline.preprocess.sources.walk import Listing, describe_files
from feedline.preprocess.speech.files import AUDIO_SUFFIXES, tidy
from feedline.preprocess.speech.layouts import (
    common_voice,
    folder,
    kaldi,
    lhotse,
    librispeech,
    manifest,
    shtooka,
    tedlium,
    vystadial,
)
from feedline.preprocess.speech.manifests import is_manifest, peek
from feedline.utils.textfile import read_head


class Layout(Protocol):
    SIGN: str
    """What it is recognised by."""

    def recognises(self, source: SourceSettings, files: list[Path]) -> bool: ...

    def discover(self, source: SourceSettings, files: list[Path], found: Discovery) -> None: ...


# Tried in this order, so the most general comes last.
LAYOUTS: dict[str, Layout] = {
    "librispeech": librispeech,
    "kaldi": kaldi,
    "common_voice": common_voice,
    "lhotse": lhotse,
    "tedlium": tedlium,
    "vystadial": vystadial,
    "shtooka": shtooka,
    "manifest": manifest,
    "folder": folder,
    "nemo": manifest,
    "csv": manifest,
}
_DETECTED = list(LAYOUTS)[: list(LAYOUTS).index("folder") + 1]


def _signs(names: list[str]) -> str:
    return ", ".join(f"{name} ({LAYOUTS[name].SIGN})" for name in names)


WHAT_IS_READ = f"speech as {_signs(_DETECTED)}"


def names_audio(source: SourceSettings, files: list[Path]) -> bool:
    """Whether files that hold no audio of their own are the lists of a speech corpus."""

    def is_list(path: Path) -> bool:
        if is_parquet(path):
            return "audio" in peek(path, source.columns)
        return is_manifest(path) and any(suffix in read_head(path).lower() for suffix in AUDIO_SUFFIXES)

    layouts: list[Layout] = [librispeech, kaldi, lhotse, tedlium, shtooka]
    return any(layout.recognises(source, files) for layout in layouts) or any(map(is_list, files))


def discover(source: SourceSettings, listing: Listing, *, alone: bool) -> Discovery:
    found = Discovery()
    root = source.root
    files = listing.files(found.reject)
    names = [source.layout.lower()] if source.layout else ["manifest"] if source.changed("columns") else _DETECTED
    layout = next((LAYOUTS[name] for name in names if LAYOUTS[name].recognises(source, files)), None)
    if layout is None:
        raise DataError(
            f"{root} holds no corpus of the layouts looked for: {_signs(names)}. It has {describe_files(files)}. "
            "Check the path, or name a table's columns in `preprocess.source.columns`."
        )
    layout.discover(source, files, found)
    if len(splits := {entry.split for entry in found.sources}) == 1:
        # A single subset is simply the data at hand, whatever the corpus calls it, unless there are other sources.
        split = None if alone else splits.pop() or split_in_name(root.name)
        found.sources = [replace(entry, split=split) for entry in found.sources]
    relabel(source, found)
    return found


def relabel(source: SourceSettings, found: Discovery) -> None:
    if source.id_pattern is not None:
        label_from_ids(found, compile_id_pattern(source.id_pattern, ("text", "speaker")))
    for number, entry in enumerate(found.sources):
        if text := tidy(source.text_map.get(entry.labels.get("text", ""), "")):
            found.sources[number] = replace(entry, labels=entry.labels | {"text": text})
    found.settle()
