"""Kaldi data directories: `wav.scp`, with `text`, `segments` and `utt2spk` where they exist."""

import re
from pathlib import Path

from feedline.config.source import SourceSettings
from feedline.config.splits import TRAIN
from feedline.errors import BadFile
from feedline.preprocess.preprocessor import Discovery
from feedline.preprocess.sources.locate import locate
from feedline.preprocess.sources.split_names import split_in_name
from feedline.preprocess.speech.pipes import read_pipe
from feedline.preprocess.speech.utterances import Span, add_utterance, note_unlisted_audio, parse_seconds
from feedline.utils.textfile import read_text

SIGN = "wav.scp"


def recognises(source: SourceSettings, files: list[Path]) -> bool:
    return any(path.name.lower() == SIGN for path in files)


def discover(source: SourceSettings, files: list[Path], found: Discovery) -> None:
    lists = {path.parent: path for path in files if path.name.lower() == SIGN}
    for folder, path in lists.items():
        # Kaldi keeps copies for parallel jobs in split4/1 and the like.
        if not (re.fullmatch(r"split\d+\w*", folder.parent.name) and folder.parent.parent in lists):
            _Directory(path, found).add_all()
    note_unlisted_audio(files, found)


class _Map:
    """A file of `KEY VALUE` lines."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: dict[str, tuple[int, str]] = {}
        self._clashes: dict[str, int] = {}
        for number, line in enumerate(read_text(path).split("\n"), start=1):
            if line.strip():
                key, value = (*line.strip().split(None, 1), "")[:2]
                if self.entries.setdefault(key, (number, value))[1].split() != value.split():
                    self._clashes[key] = number

    def get(self, key: str) -> tuple[int, str]:
        line, value = self.entries.get(key, (0, ""))
        if key in self._clashes:
            raise BadFile(self.path, f"duplicate id: lines {line} and {self._clashes[key]} give {key!r}; keep one")
        if not value:
            what = "transcript" if self.path.name.lower() == "text" else "entry"
            raise BadFile(self.path, f"has no {what} for {key!r:.80}; add a line that starts with it")
        return line, value


class _Directory:
    def __init__(self, recordings: Path, found: Discovery) -> None:
        self._found = found
        self._recordings = _Map(recordings)
        present = {path.name.lower(): path for path in recordings.parent.iterdir() if path.is_file()}
        self._texts, self._segments, self._speakers = (
            _Map(present[name]) if name in present else None for name in ("text", "segments", "utt2spk")
        )
        name = recordings.parent.name
        # Names such as test_dev93 and test_eval92 tell sets apart.
        self._split = split_in_name(name) and (TRAIN if split_in_name(name) == TRAIN else re.sub(r"\W", "-", name)[:64])

    def add_all(self) -> None:
        utterances = (self._segments or self._recordings).entries
        for example_id in utterances:
            try:
                self._add(example_id)
            except BadFile as error:
                self._found.reject(error.path, error.reason)
        for example_id, (line, _) in self._texts.entries.items() if self._texts else ():
            if self._texts and example_id not in utterances:
                self._found.reject(
                    self._texts.path, f"line {line}: {example_id!r:.80} has no audio; add it or remove it"
                )

    def _add(self, example_id: str) -> None:
        recording, span = self._segment(self._segments, example_id) if self._segments else (example_id, Span())
        listing = self._recordings.path
        (line, value) = self._recordings.get(recording)
        if value.endswith("|"):
            if not (conversion := read_pipe(value[:-1])):
                raise BadFile(
                    listing,
                    f"line {line}: {example_id!r} comes from a shell command, which is never run; only plain flac, sox "
                    "and sph2pipe conversions are understood. Write its output to a file, and name that",
                )
            value = conversion[0]
            span = span._replace(channel=conversion[1])
        elif re.search(r"\.ark:\d+$", value):
            raise BadFile(listing, f"line {line}: {example_id!r} lies in an .ark archive; extract it with wav-copy")
        text = self._texts.get(example_id)[1] if self._texts else None
        speaker = self._speakers.get(example_id)[1] if self._speakers and example_id in self._speakers.entries else None
        path = locate(listing, line, value.strip("\"'"))
        add_utterance(self._found, example_id, path, text, speaker, self._split, span)

    @staticmethod
    def _segment(segments: _Map, example_id: str) -> tuple[str, Span]:
        line, value = segments.get(example_id)
        fields = value.split()
        if len(fields) not in (3, 4) or not (fields[3:] or ["0"])[0].isdecimal():
            raise BadFile(segments.path, f"line {line} is not `UTTERANCE RECORDING START END`; correct it")
        start, end = (parse_seconds(field, segments.path, line) for field in fields[1:3])
        return fields[0], Span(start, None if end == -1 else end, int(fields[3][:3]) if fields[3:] else None)
