"""Detects a corpus's layout and lists its examples. A new layout is a module in `LAYOUTS`."""

from dataclasses import replace
from pathlib import Path
from typing import Protocol

from feedline.config.schema import SourceSettings
from feedline.errors import DataError
from feedline.preprocess.id_pattern import compile_id_pattern, label_from_ids
from feedline.preprocess.recipe import Discovery
from feedline.preprocess.speech import folder, librispeech
from feedline.preprocess.speech.files import OTHER_AUDIO_SUFFIXES, tidy
from feedline.preprocess.walk import describe_files, list_files


class Layout(Protocol):
    def recognises(self, files: list[Path]) -> bool: ...

    def discover(self, root: Path, files: list[Path], found: Discovery) -> None: ...


# Tried in this order, so the most general comes last.
LAYOUTS: dict[str, Layout] = {"librispeech": librispeech, "folder": folder}


def discover(source: SourceSettings) -> Discovery:
    pattern = None if source.id_pattern is None else compile_id_pattern(source.id_pattern, ("text", "speaker"))
    found = Discovery()
    files = list_files(source.root, found)
    names = [source.layout.lower()] if source.layout else list(LAYOUTS)
    layout = next((LAYOUTS[name] for name in names if LAYOUTS[name].recognises(files)), None)
    if layout is None:
        raise DataError(
            f"{source.root} holds no corpus of the layouts looked for ({', '.join(names)}). "
            f"It has {describe_files(files)}. "
            "Give a folder of .flac or .wav files, or LibriSpeech with its .trans.txt files."
        )

    layout.discover(source.root, files, found)
    for path in files:
        if path.suffix.lower() in OTHER_AUDIO_SUFFIXES:
            found.reject(path, f"{path.suffix} is not a supported format; convert it to FLAC or WAV")
    if pattern:
        label_from_ids(found, pattern)
    for number, entry in enumerate(found.sources):
        if text := tidy(source.text_map.get(entry.labels.get("text", ""), "")):
            found.sources[number] = replace(entry, labels=entry.labels | {"text": text})
    found.settle()
    return found
