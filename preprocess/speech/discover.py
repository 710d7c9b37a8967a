"""Detects the layout of a speech corpus. A new layout is a module in layouts/, and a name in `_DETECTED`."""

import importlib
from pathlib import Path
from types import ModuleType

from feedline.config.source import SourceSettings
from feedline.errors import DataError
from feedline.preprocess.sources.table import is_parquet
from feedline.preprocess.sources.walk import describe_files
from feedline.preprocess.speech.files import AUDIO_SUFFIXES
from feedline.preprocess.speech.layouts.manifest import is_manifest, peek_roles
from feedline.utils.textfile import read_head

# Tried in this order, so the most general comes last.
_DETECTED = ["librispeech", "kaldi", "common_voice", "lhotse", "tedlium", "vystadial", "shtooka", "manifest", "folder"]
LAYOUTS = {name: importlib.import_module(f"{__package__}.layouts.{name}") for name in _DETECTED}
LAYOUTS |= dict.fromkeys(("nemo", "csv"), LAYOUTS["manifest"])


def _describe(names: list[str]) -> str:
    return ", ".join(f"{name} ({LAYOUTS[name].MARKER})" for name in names)


WHAT_IS_READ = f"speech as {_describe(_DETECTED)}"


def names_audio(source: SourceSettings, files: list[Path]) -> bool:
    """Whether files that hold no audio of their own are the lists of a speech corpus."""

    def is_list(path: Path) -> bool:
        if is_parquet(path):
            return "audio" in peek_roles(path, source.columns)
        return is_manifest(path) and any(suffix in read_head(path).lower() for suffix in AUDIO_SUFFIXES)

    layouts = (LAYOUTS[name] for name in ("librispeech", "kaldi", "lhotse", "tedlium", "shtooka"))
    return any(layout.recognises(source, files) for layout in layouts) or any(map(is_list, files))


def choose_layout(source: SourceSettings, files: list[Path]) -> ModuleType:
    """The layout that the source names, or else the first that recognises its files."""
    names = [source.layout.lower()] if source.layout else ["manifest"] if source.changed("columns") else _DETECTED
    for name in names:
        if LAYOUTS[name].recognises(source, files):
            return LAYOUTS[name]
    raise DataError(
        f"{source.root} holds no corpus of the layouts looked for: {_describe(names)}. It has {describe_files(files)}. "
        "Check the path, or name a table's columns in `preprocess.source.columns`."
    )
