"""Kaldi data directories: `wav.scp`, with `text`, `segments` and `utt2spk` where they exist."""

import os
import re
from collections.abc import Container, Iterator
from itertools import compress
from pathlib import Path

import numpy as np

from feedline.config.source import SourceSettings
from feedline.config.splits import TRAIN
from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import CHECK, Discovery
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.locate import composed, locate
from feedline.preprocess.sources.split_names import split_in_name
from feedline.preprocess.speech.columns import as_clutter
from feedline.preprocess.speech.files import AUDIO_SUFFIXES, audio_files
from feedline.preprocess.speech.pipes import read_pipe
from feedline.preprocess.speech.utterances import Span, add_utterance, parse_seconds
from feedline.preprocess.spill.containers import SpillingDict, SpillingList
from feedline.preprocess.spill.hash_index import HashIndex
from feedline.utils.textfile import read_lines

MARKER = "wav.scp"
_FIELD_FILE = re.compile(r"(utt|spk)2(?!utt$)\w+")
_MAIN_FILES = (MARKER, "text", "segments", "utt2spk")
# The default of Kaldi's extract-segments.
_MAX_OVERSHOOT = 0.5
# What Kaldi's and ESPnet's scripts compute, in a data directory and beside it.
_COMPUTED = re.compile(
    r"spk2utt|utt2(dur|num_frames|num_samples|uniq)|reco2\w+|(feats|cmvn|vad)\.scp|frame_shift|feats_type|audio_format"
    r"|stm|glm|ctm|conf|log|data|split\d+\w*"
)
_LANGUAGE_FOLDER = re.compile(r"lang(_.*)?|local")


def recognises(source: SourceSettings, files: FileList) -> bool:
    return bool(files.named(MARKER))


def discover(source: SourceSettings, files: FileList, found: Discovery) -> None:
    found.layout = "kaldi"
    lists = {path.parent: path for path in files.named(MARKER)}
    for folder, path in lists.items():
        # Kaldi keeps copies for parallel jobs in split4/1 and the like.
        if not (re.fullmatch(r"split\d+\w*", folder.parent.name) and folder.parent.parent in lists):
            _add_directory(path, found)
    others = files.without(audio_files(files).hashes())
    homes = {folder.parent for folder in lists}
    for path in others:
        if any(_is_computed(each, lists, homes) for each in (path, *path.parents)):
            found.mark_clutter([path])
        elif path.parent not in lists and path.name.lower() in ("text", "segments"):
            found.leave_unread([path], f"a data directory with no {MARKER} is not read; add one", warn=True)


def _is_computed(path: Path, directories: Container[Path], homes: Container[Path]) -> bool:
    """`homes` are the folders that hold the data directories."""
    if path.parent in directories:
        return bool(_COMPUTED.fullmatch(path.name))
    return path.parent in homes and bool(_LANGUAGE_FOLDER.fullmatch(path.name))


class _KeyValueFile:
    """A file of `KEY VALUE` lines."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines = SpillingList[tuple[int, str, str]]()
        # Ids that come from the names of files may have decomposed accents, unlike those that were typed.
        self._spellings = SpillingDict[str]()
        self._index = HashIndex(self._read())
        self._is_first = self._index.is_first()
        self._clashes: dict[str, int] = {}
        for number, key, value in map(self._lines.__getitem__, np.flatnonzero(~self._is_first).data):
            if self._entry(key)[2].split() != value.split():
                self._clashes[key] = number

    def _read(self) -> Iterator[str]:
        """Stores the lines, and yields the key of each."""
        for number, line in enumerate(read_lines(self.path), start=1):
            if line.strip():
                key, value = (*line.strip().split(None, 1), "")[:2]
                self._lines.append((number, key, value))
                if not key.isascii():
                    self._spellings[composed(key)] = key
                yield key

    def entries(self) -> Iterator[tuple[int, str, str]]:
        """The number, the key and the value of each key's first line."""
        return compress(self._lines, self._is_first.data)

    def ids(self) -> Iterator[str]:
        return (key for _, key, _ in self.entries())

    def __contains__(self, key: str) -> bool:
        return key in self._index or composed(key) in self._spellings

    def _entry(self, key: str) -> tuple[int, str, str]:
        """With the key as it is written here. The value is empty if no line has it."""
        places = self._index.find(key) or self._index.find(self._spellings.get(composed(key), key))
        return self._lines[places[0]] if places else (0, key, "")

    def get(self, key: str) -> tuple[int, str]:
        line, key, value = self._entry(key)
        if key in self._clashes:
            raise BadFile(self.path, f"duplicate id: lines {line} and {self._clashes[key]} give {key!r}; keep one")
        if not value:
            what = "transcript" if self.path.name.lower() == "text" else "entry"
            raise BadFile(self.path, f"has no {what} for {key!r:.80}; add a line that starts with it")
        return line, value

    def about(self, utterance: str, speaker: str | None) -> str | None:
        """The value of a file such as utt2lang or spk2gender, if it has one."""
        key = speaker if self.path.name.lower().startswith("spk2") else utterance
        return self.get(key)[1] if key and self._entry(key)[2] else None


def _add_directory(scp: Path, found: Discovery) -> None:
    recordings = _KeyValueFile(scp)
    with os.scandir(scp.parent) as entries:  # The audio may lie here too.
        others = [scp.with_name(each.name) for each in entries if not each.name.lower().endswith(AUDIO_SUFFIXES)]
    present = {path.name.lower(): path for path in others if path.is_file()}
    texts = _KeyValueFile(present["text"]) if "text" in present else None
    segments = _KeyValueFile(present["segments"]) if "segments" in present else None
    speakers = _KeyValueFile(present["utt2spk"]) if "utt2spk" in present else None
    split = split_in_name(scp.parent.name)
    if split not in (None, TRAIN):  # Names such as test_dev93 and test_eval92 tell sets apart.
        split = re.sub(r"\W", "-", scp.parent.name)[:64]

    # Such files as spk2gender and utt2lang are the columns of a data directory.
    lists = {name[4:]: path for name, path in sorted(present.items()) if _FIELD_FILE.fullmatch(name)}
    computed = [column for column, path in lists.items() if _COMPUTED.fullmatch(path.name)]
    chosen = found.columns.choose(lists, ({"speaker": "spk"} if speakers else {}) | as_clutter(computed, found))
    columns = {column: _KeyValueFile(lists[column]) for column in chosen.values()}

    found.mark_read(*lists.values(), *(present[name] for name in _MAIN_FILES if name in present))
    _name_other_versions(present, found)

    utterances = segments or recordings
    for example_id in utterances.ids():
        with found.rejecting_bad_files():
            recording, span = _segment(segments, example_id) if segments else (example_id, Span())
            line, value = recordings.get(recording)
            name, span = _audio_file(value, span, scp, f"line {line}: {example_id!r}")
            text = texts.get(example_id)[1] if texts else None
            speaker = speakers.get(example_id)[1] if speakers and example_id in speakers else None
            row = {column: entries.about(example_id, speaker) for column, entries in columns.items()}
            path = locate(scp, line, name.strip("\"'"))
            add_utterance(found, example_id, path, text, speaker, split, span, fields=found.columns.of_row(chosen, row))
    if texts:
        for line, example_id, _ in texts.entries():
            if example_id not in utterances:
                found.reject(texts.path, f"line {line}: {example_id!r:.80} has no audio; add it or remove it")
    if speakers and (unknown := sum(example_id not in speakers for example_id in utterances.ids())):
        found.notes[f"{CHECK}utterances that have no line in `utt2spk`, and so no speaker"] += unknown
    if segments:
        used = HashIndex(composed(name) for _, _, value in segments.entries() for name in value.split()[:1])
        if unused := sum(composed(name) not in used for name in recordings.ids()):
            found.notes[f"{CHECK}recordings in {MARKER} that have no line in `segments`, left out"] += unused


def _name_other_versions(present: dict[str, Path], found: Discovery) -> None:
    """Such as ESPnet's text.lc.en, or the segments.txt that an editor has saved."""
    for name, path in present.items():
        main = re.split(r"[._]", name)[0]
        if main in _MAIN_FILES and name != main:
            found.leave_unread([path], f"only the file named `{main}` is read; rename it", warn=main not in present)


def _audio_file(value: str, span: Span, scp: Path, subject: str) -> tuple[str, Span]:
    """The file that an entry of wav.scp names, and the span with the channel that its command picks."""
    if re.search(r"\.ark:\d+$", value):
        raise BadFile(scp, f"{subject} lies in an .ark archive; extract it with wav-copy")
    if not value.endswith("|"):
        return value, span
    if conversion := read_pipe(value[:-1]):
        return conversion[0], span._replace(channel=conversion[1])
    raise BadFile(
        scp,
        f"{subject} comes from a shell command, which is never run; only plain conversions by flac, sox, sph2pipe "
        "and ffmpeg are understood. Write its output to a file, and name that",
    )


def _segment(segments: _KeyValueFile, example_id: str) -> tuple[str, Span]:
    line, value = segments.get(example_id)
    fields = value.split()
    if len(fields) not in (3, 4) or not (fields[3:] or ["0"])[0].isdecimal():
        raise BadFile(segments.path, f"line {line} is not `UTTERANCE RECORDING START END`; correct it")
    start = parse_seconds(fields[1], segments.path, line)
    end = parse_seconds(fields[2], segments.path, line)
    channel = int(fields[3][:3]) if fields[3:] else None
    return fields[0], Span(start, None if end == -1 else end, channel, max_overshoot=_MAX_OVERSHOOT)
