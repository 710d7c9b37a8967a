"""Detects the layout of a speech corpus, and lists its utterances."""

from pathlib import Path
from types import ModuleType

from feedline.config.source import SourceSettings
from feedline.errors import ConfigError, DataError
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.table import is_parquet
from feedline.preprocess.sources.walk import describe_files, list_files
from feedline.preprocess.speech.files import AUDIO_SUFFIXES
from feedline.preprocess.speech.layouts import (
    common_voice,
    folder,
    kaldi,
    known,
    lhotse,
    manifest,
    patterns,
    shtooka,
    tedlium,
)
from feedline.preprocess.speech.layouts.corpus import Corpus
from feedline.utils.textfile import read_head

# Tried in this order, so the most general comes last. A table or a .txt file that the user has added to a corpus
# counts for more than the corpus's own transcripts.
_DETECTED: list[Corpus | ModuleType] = [
    *(known.LIBRISPEECH, kaldi, common_voice, lhotse, tedlium, known.VYSTADIAL, shtooka, manifest),
    *(known.TIMIT, known.TEXT_BESIDE_AUDIO),
    *(known.LIBRITTS, known.VCTK, known.LJSPEECH, known.MLS, known.AISHELL, known.WEBDATASET, folder),
]


def _name_of(layout: Corpus | ModuleType) -> str:
    return layout.name if isinstance(layout, Corpus) else layout.__name__.rpartition(".")[2]


def _describe(layouts: list[Corpus | ModuleType]) -> str:
    markers = {_name_of(each): each.marker if isinstance(each, Corpus) else each.MARKER for each in layouts}
    return ", ".join(f"{name} ({marker})" for name, marker in markers.items())


LAYOUTS = {_name_of(layout): layout for layout in _DETECTED} | dict.fromkeys(("nemo", "csv"), manifest)
WHAT_IS_READ = f"speech as {_describe(_DETECTED)}"


def names_audio(source: SourceSettings, files: list[Path]) -> bool:
    """Whether files that hold no audio of their own are the lists of a speech corpus."""

    def is_list(path: Path) -> bool:
        if is_parquet(path):
            return "audio" in manifest.peek_roles(path, source.columns)
        return manifest.is_manifest(path) and any(suffix in read_head(path).lower() for suffix in AUDIO_SUFFIXES)

    layouts = (LAYOUTS[name] for name in ("librispeech", "kaldi", "lhotse", "tedlium", "shtooka", "aishell"))
    return (
        any(layout.recognises(source, files) for layout in layouts)
        or any(map(is_list, files))
        or bool(_ljspeech_files(source, Discovery()))
    )


def discover(source: SourceSettings, files: list[Path], found: Discovery) -> None:
    layout: Corpus | ModuleType
    if any(map(source.patterns, patterns.KEYS)):
        layout = patterns
    elif with_audio := _ljspeech_files(source, found):
        layout = known.LJSPEECH
        files = with_audio
    else:
        layout = _choose_layout(source, files)
    found.layout = _name_of(layout)
    layout.discover(source, files, found)
    _refuse_unused_columns(source, found)


def _refuse_unused_columns(source: SourceSettings, found: Discovery) -> None:
    """Lists of transcripts have columns too, and take no notice of these."""
    for role in source.columns.changed("channel", "target"):
        if found.layout != "manifest":
            advice = "give a table as the source" + (", or a pattern in `target`" if role == "target" else "")
            raise ConfigError(
                f"`preprocess.source.columns.{role}` does not apply to {source}, which has the layout {found.layout}. "
                f"Remove it, and {advice}."
            )


def _ljspeech_files(source: SourceSettings, found: Discovery) -> list[Path]:
    """If the source is LJSpeech's list itself, that and the audio beside it."""
    path = source.root
    wavs = path.parent / "wavs"
    if not path.is_file() or not wavs.is_dir() or (source.layout or "ljspeech").lower() != "ljspeech":
        return []
    if source.changed("columns") or manifest.peek_roles(path, source.columns) or not known.is_ljspeech_list(path):
        return []
    return [path, *list_files(wavs, found)]


def _choose_layout(source: SourceSettings, files: list[Path]) -> Corpus | ModuleType:
    """The layout that the source names, or else the first that recognises its files."""
    layouts = _DETECTED
    if source.layout:
        layouts = [LAYOUTS[source.layout.lower()]]
    elif source.changed("columns"):
        layouts = [manifest] if source.columns.audio else [manifest, known.LJSPEECH, known.WEBDATASET]
    for layout in layouts:
        if layout.recognises(source, files):
            return layout
    raise DataError(
        f"{source.root} holds no corpus of the layouts looked for: {_describe(layouts)}. "
        f"It has {describe_files(files)}. Check the path, name a table's columns in `preprocess.source.columns`, "
        "or give patterns in `audio` and `transcripts`."
    )
