"""Gives audio files their text, from a file each or from lists, and rejects what has no partner or has two."""

import re
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feedline.config.source import Columns
from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.labels import tidy
from feedline.preprocess.sources.locate import composed
from feedline.preprocess.speech.files import listed_stem, stem_of, without_suffix
from feedline.preprocess.speech.matches import MatchedFile, MatchedFiles
from feedline.preprocess.speech.text_lists import Line, ReadList
from feedline.preprocess.speech.transcripts import ReadTranscript, Transcript, is_json_with_text
from feedline.preprocess.spill.containers import SpillingList
from feedline.preprocess.spill.hash_index import HashIndex

_NOT_A_TRANSCRIPT = re.compile(r"readme|licen[cs]e|copying|notice|credits|changelog|citation", re.IGNORECASE)
_END_OF_A_WORD = re.compile(r"[\W_]|$")


class Pair(NamedTuple):
    audio: MatchedFile
    origin: MatchedFile
    """The file that the transcript comes from."""
    transcript: Transcript


class _Listed(NamedTuple):
    origin: MatchedFile
    line: Line


@dataclass
class Pairing:
    """Pairs the files of one source."""

    found: Discovery
    columns: Columns
    names: Sequence[str]
    """Those that the patterns of the audio and of the text have in common."""
    advice: str
    """For audio without text. It may hold `<stem>` and `<name>`, which stand for those of the audio file."""
    passed_over: Collection[Path] = ()
    """Audio that no pattern takes. Its text is not at fault for having no example."""
    partial_lists: bool = False
    """Whether the lists may cover more audio than there is. Such lines are counted, not rejected."""

    def with_files(self, audio: MatchedFiles, files: MatchedFiles, read: ReadTranscript) -> Iterator[Pair]:
        """For a transcript file for each audio file."""
        index = HashIndex(files.keys(self.names))
        is_used = np.zeros(len(files), bool)
        for match in audio:
            origins = []
            for place in index.find(match.key(self.names)):
                is_used[place] = True
                origins.append(files[place])
            self.found.mark_read(*(origin.path for origin in origins))
            try:
                versions = [read(Path(origin.path), self.columns, self.found) for origin in origins]
            except BadFile as error:
                self.found.reject(match.path, f"its transcript is unusable: {error}")
                continue
            if len(versions) > 1 and len({tidy(version.text) for version in versions}) > 1:
                places = " and ".join(origin.path for origin in origins[:3])
                self.found.reject(match.path, f"has different transcripts in {places}; keep one, or narrow the pattern")
            elif versions and versions[0].text:
                yield Pair(match, origins[0], versions[0])
            else:
                self._reject_untranscribed(match)
        for origin in files.take(~is_used):
            self._reject_unused(origin)

    def with_lists(self, audio: MatchedFiles, lists: MatchedFiles, read: ReadList) -> Iterator[Pair]:
        """For lists of names and texts. A list serves the audio files that have the same key."""
        for path in lists.files.names():
            self.found.mark_read(path)
        for group in HashIndex(chain(audio.keys(self.names), lists.keys(self.names))).groups():
            places = np.asarray(group)
            members = audio.take(places[places < len(audio)])
            own_lists = lists.take(places[places >= len(audio)] - len(audio))
            try:
                lines = self._lines_by_audio(members, own_lists, read)
            except BadFile as error:
                for match in members:
                    self.found.reject(match.path, f"its transcript is unusable: {error}")
                if not members:
                    self.found.reject(error.path, error.reason)
                continue
            for match, versions in zip(members, lines, strict=True):
                if pair := self._pair_of(match, versions):
                    yield pair

    def _lines_by_audio(self, audio: MatchedFiles, lists: MatchedFiles, read: ReadList) -> Iterator[list[_Listed]]:
        """The lines that name each audio file. All lists are read before this returns."""
        index = _AudioIndex(audio)
        lines = SpillingList[_Listed]()
        audio_of_line = array("I")
        unused: dict[str, _Listed] = {}
        ambiguous = set()
        for origin in lists:
            for line in read(Path(origin.path), index.has, self.columns, self.found):
                places = index.find(line.name)
                ends = [audio[places[0]].path, audio[places[-1]].path] if len(places) > 1 else []
                if ends and without_suffix(ends[0]) != without_suffix(ends[1]):
                    both = " and ".join(ends)
                    fault = f"could mean {both}; write its folder in that line, or a {{name}} for it in both patterns"
                    line = line._replace(fault=fault)
                    # With thousands of namesakes, each line would otherwise be kept for each of them.
                    if line.name in ambiguous:
                        continue
                    ambiguous.add(line.name)
                for place in places:
                    lines.append(_Listed(origin, line))
                    audio_of_line.append(place)
                if not places:
                    unused.setdefault(line.name, _Listed(origin, line))
        for name, (origin, line) in unused.items():
            if self.partial_lists:
                self.found.notes[f"lines of {origin.name} whose audio is not in the source"] += 1
            elif listed_stem(name) not in self._names_passed_over:
                reason = f"line {line.number}: {name!r:.80} has no audio file; add it, or remove the line"
                self.found.reject(origin.path, reason)
        return _by_owner(lines, audio_of_line, len(audio))

    def _pair_of(self, match: MatchedFile, versions: list[_Listed]) -> Pair | None:
        distinct: dict[str, _Listed] = {}
        for listed in versions:
            if listed.line.fault:
                self.found.reject(match.path, f"line {listed.line.number} of {listed.origin.path} {listed.line.fault}")
                return None
            distinct.setdefault(tidy(listed.line.transcript.text), listed)
        if len(distinct) > 1:
            self.found.reject(
                match.path, f"duplicate id: it has different transcripts at {_places(distinct.values())}; keep one"
            )
        elif not any(distinct):
            self._reject_untranscribed(match)
        elif len(versions) > 1 and len({listed.origin.values.get("split") for listed in versions}) > 1:
            self.found.reject(match.path, f"is in the lists of different splits, at {_places(versions)}; keep one")
        else:
            return Pair(match, versions[0].origin, versions[0].line.transcript)
        return None

    def _reject_untranscribed(self, match: MatchedFile) -> None:
        self.found.reject(match.path, self.advice.replace("<stem>", stem_of(match.path)).replace("<name>", match.name))

    def _reject_unused(self, origin: MatchedFile) -> None:
        path = Path(origin.path)
        if _NOT_A_TRANSCRIPT.match(path.stem) or (path.suffix.lower() == ".json" and not is_json_with_text(path)):
            return
        if origin.key(["id"])[0] in self._names_passed_over:
            self.found.leave_unread([path], "they are the transcripts of audio that is passed over", warn=False)
        else:
            reason = "is a transcript with no audio file of the same name; add it, or remove the transcript"
            self.found.reject(path, reason)

    @cached_property
    def _names_passed_over(self) -> set[str]:
        """With their beginnings, since `p280_001` is the text of `p280_001_mic1`."""
        stems = (composed(path.stem) for path in self.passed_over)
        return {stem[: end.start()] for stem in stems for end in _END_OF_A_WORD.finditer(stem)}


def _by_owner(lines: Sequence[_Listed], owners: "array[int]", count: int) -> Iterator[list[_Listed]]:
    """For each number below `count`, the lines that have it as their owner."""
    order = iter(np.asarray(owners).argsort(kind="stable").data)
    for size in np.bincount(owners, minlength=count).data:
        yield [lines[place] for place in islice(order, size)]


def _places(versions: Iterable[_Listed]) -> str:
    return " and ".join(f"{origin.name}:{line.number}" for origin, line in versions)


def _names_of(audio: MatchedFile) -> set[str]:
    stem = composed(stem_of(audio.path))
    return {stem, audio.values.get("id", stem)}


class _AudioIndex:
    """Finds the audio files that a line of a list means by an id, a file's name, or a path."""

    def __init__(self, audio: MatchedFiles) -> None:
        self._audio = audio
        self._by_name = HashIndex.of_several(map(_names_of, audio))
        self._by_depth: dict[int, HashIndex] = {}

    def has(self, name: str) -> bool:
        return name in self._by_name or listed_stem(name) in self._by_name

    def find(self, name: str) -> Sequence[int]:
        places = self._by_name.find(name) or self._by_name.find(listed_stem(name))
        # Toolkits' lists have the folders of their authors' disks, so folders only decide between namesakes.
        folders = composed(name).replace("\\", "/").split("/")[:-1] if len(places) > 1 else []
        for depth in range(1, len(folders) + 1):
            deeper = self._by_folders(depth).find((*folders[-depth:], listed_stem(name)))
            places = deeper or places
            if len(deeper) <= 1:
                break
        return places

    def _by_folders(self, depth: int) -> HashIndex:
        """By that many folders above a file, and by its stem."""
        if depth not in self._by_depth:
            paths = (composed(path).split("/") for path in self._audio.files.names())
            self._by_depth[depth] = HashIndex((*parts[-depth - 1 : -1], listed_stem(parts[-1])) for parts in paths)
        return self._by_depth[depth]
