"""WebDataset's tars, read in place. The members whose names agree up to the first dot are one example."""

import contextlib
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from feedline.config.source import SourceSettings
from feedline.errors import BadFile, ConfigError
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.leftovers import is_clutter
from feedline.preprocess.sources.mirror import is_placeholder
from feedline.preprocess.sources.packs import is_gzipped, open_pack, reject_missing_parts, tar_entries
from feedline.preprocess.sources.split_names import split_of
from feedline.preprocess.sources.walk import folder_of
from feedline.preprocess.speech.columns import USUAL_NAMES
from feedline.preprocess.speech.files import AUDIO_SUFFIXES
from feedline.preprocess.speech.packed_rows import OPAQUE, PackedRows, Record
from feedline.preprocess.speech.records import column_of_key
from feedline.preprocess.speech.utterances import Packed
from feedline.utils.formatting import column_name
from feedline.utils.textfile import decode_text

MARKER = "tars of x.flac with x.txt or x.json"
_SUFFIXES = (".tar", ".tar.gz", ".tgz")
# The members that webdataset's own writer fills with a text or a number are all small.
_MOST_TEXT_BYTES = 1 << 24
_BINARY = (*AUDIO_SUFFIXES, ".npy", ".npz", ".pth", ".pyd", ".pickle", ".jpg", ".jpeg", ".png", ".mp4")
_IGNORED = re.compile(r"(^|/)(\.|__MACOSX/)|^__[^/]*__($|/)")
_CLUTTER = re.compile(r"sizes\.json|.*\.(idx|index)")
_CORPUS_LIST = re.compile(r".*(\.(trans\.txt|tsv|csv|stm|scp|jsonl)|transcripts?\.txt)", re.IGNORECASE)
_CHAPTER_LIST = re.compile(r".*\.trans\.(txt|tsv)")
_TARS_LOOKED_AT = 5
_MEMBERS_LOOKED_AT = 50


class _SamplePart(NamedTuple):
    cell: Packed
    content: bytes | None
    """If it may be text."""


def recognises(source: SourceSettings, files: FileList) -> bool:
    tars = files.with_endings(*_SUFFIXES)
    return bool(tars) if source.changed("layout", "columns") else any(map(_has_audio, tars[:_TARS_LOOKED_AT]))


def discover(source: SourceSettings, files: FileList, found: Discovery) -> None:
    tars = files.with_endings(*_SUFFIXES)
    rows = PackedRows(source, found, typed=False)
    for tar in tars:
        rows.add(tar, split_of(tar, folder_of(source)), _records(tar, rows.mapped, found))
    rows.finish()
    reject_missing_parts(tars if source.root.is_dir() else (), found)
    candidates = files.with_endings("sizes.json", ".idx", ".index")
    found.mark_clutter(path for path in candidates if _CLUTTER.fullmatch(path.name))


def is_tar(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES)


def _is_audio(name: str) -> bool:
    return name.lower().endswith(AUDIO_SUFFIXES)


def _has_audio(tar: Path) -> bool:
    if not is_placeholder(tar):
        with contextlib.suppress(BadFile), open_pack(tar) as stream:
            names = (entry.name for entry in itertools.islice(tar_entries(stream), _MEMBERS_LOOKED_AT))
            return any(_is_audio(name) or name.endswith(".audio.npy") for name in names)
    return False


def _records(tar: Path, mapped: dict[str, str], found: Discovery) -> Iterator[Record]:
    """None comes from a damaged tar, since its members have no checksums that would show which are sound."""
    samples = _samples(tar, found)
    _refuse_archive(tar, [[member.cell.name for member in members] for members in samples.values()])
    for key, members in samples.items():
        if len(members) == 1 and is_clutter(members[0].cell.name.rpartition("/")[2]):
            continue
        for own_key, own in _apart(key, members, mapped).items():
            with found.rejecting_bad_files():
                yield _record(tar, own_key, own, mapped)


def _refuse_archive(tar: Path, samples: list[list[str]]) -> None:
    """Its audio would be read without the text and the splits that its lists hold."""
    with_audio = [any(_is_audio(name) or name.endswith(".npy") for name in names) for names in samples]
    paired = [name for names in itertools.compress(samples, with_audio) if len(names) > 1 for name in names]
    if any(map(_CHAPTER_LIST.fullmatch, paired)):  # Then it is what the examples call their transcripts.
        return
    # Beside whole examples a table may be a stray one, but LibriTTS has both.
    pattern = _CHAPTER_LIST if paired else _CORPUS_LIST
    lone = (name for names, has_audio in zip(samples, with_audio, strict=True) if not has_audio for name in names)
    if listing := next(filter(pattern.fullmatch, lone), None):
        raise ConfigError(
            f"{tar} holds {listing}, and so is an archive of a corpus, not a part of a WebDataset. "
            "Give the archive itself as a source."
        )


def _samples(tar: Path, found: Discovery) -> dict[str, list[_SamplePart]]:
    """By key. The members of one need not follow each other, as they do not after a plain `tar -c`."""
    samples = defaultdict(list)
    with open_pack(tar) as stream:
        for entry in tar_entries(stream):
            if _IGNORED.search(entry.name):
                continue
            if not entry.isfile() or entry.issparse():
                found.reject(tar / entry.name, "is a link, or no regular file; pack it with tar -h --hard-dereference")
                continue
            is_text = entry.size <= _MOST_TEXT_BYTES and not entry.name.lower().endswith(_BINARY)
            encoding = "npy" if entry.name.lower().endswith(".npy") else "file"
            cell = Packed(entry.name, entry.offset_data, entry.size, is_gzipped(stream), encoding)
            folder, slash, name = entry.name.rpartition("/")
            content = stream.read(entry.size) if is_text else None
            if content and b"\0" in content and not name.lower().endswith((".txt", ".json")):  # Those may be UTF-16.
                content = None
            samples[folder + slash + name.partition(".")[0]].append(_SamplePart(cell, content))
    if not samples:
        raise BadFile(tar, "holds no files; remove it")
    return samples


def _apart(key: str, members: list[_SamplePart], mapped: dict[str, str]) -> dict[str, list[_SamplePart]]:
    """`a.1.flac` with `a.1.txt` has a dot in its key, which the format forbids and yet is common."""
    by_stem = defaultdict(list)
    for member in members:
        by_stem[member.cell.name.rpartition(".")[0]].append(member)
    whole = sum(len(group) > 1 and any(_is_audio(each.cell.name) for each in group) for group in by_stem.values())
    are_examples = 2 * whole > len(by_stem)
    are_named = any(column_name(stem[len(key) + 1 :]) in _short_names(mapped) for stem in by_stem)
    return by_stem if are_examples and not are_named else {key: members}


def _short_names(mapped: dict[str, str]) -> Collection[str]:
    return {*USUAL_NAMES, *mapped.values()}


def _record(tar: Path, key: str, members: list[_SamplePart], mapped: dict[str, str]) -> Record:
    """A member's column is its name after the key. `clean.flac` may be called `clean`. JSON gives one for each key."""
    values: dict[str, Any] = {}
    of_json: dict[str, Any] = {}
    blobs = {}
    sounds = []
    if len({member.cell.name for member in members}) < len(members):
        raise BadFile(tar, f"has several examples with the key {key!r}; give each its own")
    for cell, content in sorted(members, key=lambda member: (member.content is not None, member.cell.name)):
        column = column_of_key(cell.name[len(key) + 1 :])
        short = "text" if column == "txt" and "text" not in mapped else column.rpartition(".")[0]
        if column not in mapped.values() and short not in values and short in _short_names(mapped):
            column = short
        if content is not None and cell.name.lower().endswith(".json"):
            of_json |= _json_values(tar / cell.name, content, column)
        elif content is not None:
            values[column] = _text(tar / cell.name, content)
        else:
            values[column] = OPAQUE
            blobs[column] = cell
        if _is_audio(cell.name):
            sounds.append(column)
    if not blobs:
        advice = "add that, or if the tar is an ordinary archive, give it alone as the source"
        raise BadFile(tar / members[0].cell.name, f"has no audio file of the same name; {advice}")
    for column, value in of_json.items():
        # A key that a member hides is named as unread, unless it says the same, or is the name of that audio.
        if column in values and column not in blobs and str(value).split() != str(values[column]).split():
            column = f"json.{column}"
        values.setdefault(column, value)
    return Record(f"the example {key!r}", values, blobs, tuple(sounds), key)


def _text(path: Path, content: bytes) -> Any:
    try:
        return decode_text(content, path)
    except BadFile:
        return OPAQUE  # That is an error only if the column is used.


def _json_values(path: Path, content: bytes, column: str) -> dict[str, Any]:
    try:
        value = json.loads(decode_text(content, path), strict=False)
    except (ValueError, RecursionError) as error:
        raise BadFile(path, f"is not valid JSON ({error}); correct it") from None
    return {column_of_key(key): each for key, each in value.items()} if isinstance(value, dict) else {column: value}
