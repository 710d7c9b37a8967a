"""Detects the layout of a speech corpus, and lists its utterances."""

import contextlib
from itertools import chain
from pathlib import Path
from types import ModuleType

from feedline.config.source import SourceSettings
from feedline.errors import BadFile, ConfigError, DataError
from feedline.preprocess.sources.archive import sandbox_of
from feedline.preprocess.sources.discovery import Discovery, size_and_time
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.packs import refuse_if_remote
from feedline.preprocess.sources.source import digest
from feedline.preprocess.sources.table import is_parquet, table_suffix
from feedline.preprocess.sources.walk import describe_files, folder_of, list_files, walk_source
from feedline.preprocess.speech.files import AUDIO_SUFFIXES
from feedline.preprocess.speech.layouts import (
    common_voice,
    folder,
    huggingface,
    kaldi,
    known,
    lhotse,
    manifest,
    patterns,
    shtooka,
    tedlium,
    tfrecord,
    webdataset,
)
from feedline.preprocess.speech.layouts.corpus import Corpus
from feedline.preprocess.speech.utterances import Packed, Utterance
from feedline.preprocess.spill.containers import SpillingList
from feedline.preprocess.spill.texts import hashes_of
from feedline.utils.textfile import read_head

_PACKED: list[Corpus | ModuleType] = [huggingface, tfrecord, webdataset]
_ONE_TAR = "A single tar is unpacked; to read it as WebDataset does, give its folder or a glob such as *.tar."
_READ_WHOLE = (tfrecord, webdataset)
# They describe packed data, with keys such as "audio" and "text" that would make them pass for manifests.
_DESCRIPTIONS = (*huggingface.OWN_NAMES, "features.json")
# Tried in this order, so the most general comes last. A table or a .txt file that the user has added to a corpus
# counts for more than the corpus's own transcripts.
_DETECTED: list[Corpus | ModuleType] = [
    *(known.LIBRISPEECH, kaldi, common_voice, lhotse, tedlium, known.VYSTADIAL, shtooka, manifest),
    *(known.TIMIT, known.TEXT_BESIDE_AUDIO),
    *(known.LIBRITTS, known.VCTK, known.LJSPEECH, known.MLS, known.AISHELL, known.WEBDATASET, folder),
    *_PACKED,
]


def _name_of(layout: Corpus | ModuleType) -> str:
    return layout.name if isinstance(layout, Corpus) else layout.__name__.rpartition(".")[2]


def _describe(layouts: list[Corpus | ModuleType]) -> str:
    markers = {_name_of(each): each.marker if isinstance(each, Corpus) else each.MARKER for each in layouts}
    return ", ".join(f"{name} ({marker})" for name, marker in markers.items())


LAYOUTS = {_name_of(layout): layout for layout in _DETECTED} | dict.fromkeys(("nemo", "csv"), manifest)
WHAT_IS_READ = f"speech as {_describe(_DETECTED)}"


def names_audio(source: SourceSettings, files: FileList) -> bool:
    """Whether files that hold no audio of their own are the lists of a speech corpus."""

    def is_list(path: Path) -> bool:
        if is_parquet(path):
            return "audio" in manifest.peek_roles(path, source.columns)
        return manifest.is_manifest(path) and any(suffix in read_head(path).lower() for suffix in AUDIO_SUFFIXES)

    tables = files.with_endings(*manifest.TABLE_ENDINGS, ".npy")
    has_tables = any(
        table_suffix(path) in (".csv", ".tsv") or path.suffix.lower() == ".npy" or is_parquet(path) for path in tables
    )
    layouts = (LAYOUTS[name] for name in ("librispeech", "kaldi", "lhotse", "tedlium", "shtooka", "aishell"))
    return (
        any(layout.recognises(source, files) for layout in layouts)
        or any(map(is_list, tables))
        or bool(_ljspeech_files(source, Discovery()))
        # Beside tables, which may be time series, only a tar shows what it holds.
        or any(layout.recognises(source, files) for layout in ([webdataset] if has_tables else _PACKED))
    )


def packs_digest(source: SourceSettings) -> str | None:
    """Of the files of a source of tars or TFRecords, whose examples it takes a pass over all their bytes to list."""
    names = SpillingList[str]()
    for name in walk_source(source.root, Discovery()):
        if name.lower().endswith(AUDIO_SUFFIXES):
            return None
        names.append(name)
    files = FileList(names)
    if any(map(source.patterns, patterns.KEYS)) or not any(each.recognises(source, files) for each in _READ_WHOLE):
        return None
    if _choose_layout(source, files) not in _READ_WHOLE:
        return None
    facts = {}
    root = folder_of(source)
    for path in files:
        if webdataset.is_tar(path) or tfrecord.recognises(source, FileList([path])):
            with contextlib.suppress(BadFile):
                facts[path.relative_to(root).as_posix()] = size_and_time(path)
    return digest(facts) if facts else None  # A source that is not there is no changed one.


def discover(source: SourceSettings, files: FileList, found: Discovery) -> None:
    layout: Corpus | ModuleType
    if source.target and source.root.is_file():
        raise ConfigError(
            f"`preprocess.source.target` takes a pattern of files, and {source} is no folder. "
            "Name a table's column of targets in `preprocess.source.columns.target`."
        )
    if any(map(source.patterns, patterns.KEYS)):
        layout = patterns
    elif with_audio := _ljspeech_files(source, found):
        layout = known.LJSPEECH
        files = with_audio
    else:
        layout = _choose_layout(source, files)
    found.layout = _name_of(layout)
    layout.discover(source, files, found)
    _refuse_unused_settings(source, layout, found)


def _refuse_unused_settings(source: SourceSettings, layout: Corpus | ModuleType, found: Discovery) -> None:
    # Lists of transcripts have columns too, and take no notice of these.
    for role in source.columns.changed("channel", "target") if layout not in (manifest, lhotse, *_PACKED) else ():
        raise ConfigError(
            f"`preprocess.source.columns.{role}` does not apply to {source}, which is read as loose files. "
            f"Give a table as the source{', or a pattern in `target`' if role == 'target' else ''}. {_ONE_TAR}"
        )
    cells = (example.cell for example in found.sources if isinstance(example, Utterance))
    if source.sample_rate and found.sources and not any(isinstance(cell, Packed) and cell.rate for cell in cells):
        raise ConfigError(
            f"`preprocess.source.sample_rate` is for packed lists of numbers, and the audio of {source} is bytes or "
            "files. Remove it. To resample, set `preprocess.speech.sample_rate`. Bytes without a header do not tell "
            "their type, so read those in a Python source."
        )


def _ljspeech_files(source: SourceSettings, found: Discovery) -> FileList:
    """If the source is LJSpeech's list itself, that and the audio beside it."""
    path = source.root
    wavs = path.parent / "wavs"
    if not path.is_file() or not wavs.is_dir() or (source.layout or "ljspeech").lower() != "ljspeech":
        return FileList()
    if source.changed("columns") or manifest.peek_roles(path, source.columns) or not known.is_ljspeech_list(path):
        return FileList()
    return FileList(chain([path], list_files(wavs, found).names()))


def _choose_layout(source: SourceSettings, files: FileList) -> Corpus | ModuleType:
    """The layout that the source names, or else the first that recognises its files."""
    layouts = _DETECTED
    if source.layout:
        named = LAYOUTS[source.layout.lower()]
        layouts = [known.WEBDATASET, webdataset] if named is webdataset else [named]
    elif source.changed("columns"):
        loose = [] if source.columns.audio else [known.LJSPEECH, known.WEBDATASET]
        layouts = [lhotse, manifest, *loose, *_PACKED]
    others = files
    if not source.layout and any(layout.recognises(source, files) for layout in (huggingface, tfrecord)):
        descriptions = (str(path) for path in files.named(*_DESCRIPTIONS) if path.name in _DESCRIPTIONS)
        others = FileList() if source.root.is_file() else files.without(hashes_of(descriptions))
    for layout in layouts:
        if layout.recognises(source, files if layout in _PACKED else others):
            return layout
    refuse_if_remote(files)
    raise DataError(
        f"{source.root} holds no corpus of the layouts looked for: {_describe(layouts)}. "
        f"It has {describe_files(files)}. Check the path, name a table's columns in `preprocess.source.columns`, "
        "or give patterns in `audio` and `transcripts`." + (f" {_ONE_TAR}" if sandbox_of(source.root / "_") else "")
    )
