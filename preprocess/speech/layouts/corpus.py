"""A layout that is described by path patterns."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from feedline.config.path_pattern import PathPattern
from feedline.config.source import SourceSettings
from feedline.errors import DataError
from feedline.preprocess.sources.archive import sandbox_of
from feedline.preprocess.sources.discovery import Discovery, Unread
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.patterns import Match
from feedline.preprocess.sources.split_names import split_folders, split_of
from feedline.preprocess.sources.walk import folder_of
from feedline.preprocess.speech.advice import name_audio_passed_over
from feedline.preprocess.speech.files import is_audio
from feedline.preprocess.speech.pairing import Pairing, grouped, key_of
from feedline.preprocess.speech.text_lists import ReadList
from feedline.preprocess.speech.transcripts import ReadTranscript, most_are, read_plain
from feedline.preprocess.speech.utterances import add_utterance

# Among a match's values: the folder in which the pattern starts. Files only go together within one.
_TOP = "top folder"
_pattern = cache(PathPattern)


@dataclass(frozen=True)
class Corpus:
    """Its patterns fit the end of a path, so it may lie at any depth, and the source may be a part of it."""

    name: str
    marker: str
    """What it is recognised by, for messages."""
    audio: tuple[str, ...]
    """Without the extension, since corpora are often converted. The first that fits a file counts."""
    transcripts: tuple[str, ...]
    """They all have the same names."""
    without_text: str
    """Why audio without a transcript is rejected, as `Pairing.advice`."""
    read: ReadTranscript = read_plain
    read_list: ReadList | None = None
    """Takes the place of `read` if the transcripts are lists."""
    is_own: Callable[[Path], bool] | None = None
    """Looks inside a transcript, where names alone would fit other corpora too."""
    has_own_names: bool = False
    """Whether the name of a transcript is enough to detect it."""
    has_subsets: bool = False
    """Whether folders like train-clean-100 give the splits. Otherwise only those that are named just like one do."""
    has_one_list: bool = False
    """Whether one list covers all subsets. It then lies above a subset that is given alone."""
    stem_is_id: bool = False
    """Otherwise the id is the path, as in a plain folder."""
    speaker: Callable[[Path], str | None] | None = None
    """For a speaker that is not a name in the patterns."""
    copies: Unread | None = None
    """If it has an utterance several times, the first by name is taken, and this is said of the others."""
    unused: Mapping[str, str] = field(default_factory=dict)
    """Advice for files that are not read, by pattern."""
    clutter: tuple[str, ...] = ()
    """A pattern with `{speaker}` counts only for the speakers whose audio is read."""
    without_audio: str = ""
    """An error for a download whose audio is still packed."""

    def recognises(self, source: SourceSettings, files: FileList) -> bool:
        transcripts = self._transcripts(source, files)
        if not transcripts or self.has_own_names or (source.layout or "").lower() == self.name:
            return bool(transcripts)
        if self.without_audio and not any(map(is_audio, files)):
            return transcripts[0].path.is_relative_to(source.root)
        return self.has_pairs(source, files)

    def has_pairs(self, source: SourceSettings, files: FileList) -> bool:
        """Whether some audio file has a transcript of this corpus's kind."""
        transcripts = self._transcripts(source, files)
        keys = {key_of(match, self._names) for match in self._audio(files)} if transcripts else set()
        paired = [match.path for match in transcripts if key_of(match, self._names) in keys]
        return most_are(self.is_own, paired) if self.is_own and not source.changed("columns") else bool(paired)

    def discover(self, source: SourceSettings, files: FileList, found: Discovery) -> None:
        root = folder_of(source)
        audio = list(self._audio(files))
        if not audio and self.without_audio:
            raise DataError(f"{source.root} {self.without_audio}")
        self._account_for(files, audio, root, found)
        audio = self._without_copies(audio, found)
        transcripts = [each for each in self._transcripts(source, files) if str(each.path) not in found.accounted_for]
        splits = self._splits(audio, transcripts, root)
        pairing = Pairing(found, source.columns, self._names, self.without_text, partial_lists=self.has_one_list)
        if self.read_list:
            pairs = pairing.with_lists(audio, transcripts, self.read_list)
        else:
            pairs = pairing.with_files(audio, transcripts, self.read)
        for (path, values), _, transcript in pairs:
            speaker = transcript.speaker or (self.speaker(path) if self.speaker else values.get("speaker"))
            example_id = path.stem if self.stem_is_id else id_from_path(path, root)
            add_utterance(found, example_id, path, transcript.text, speaker, splits.get(path), fields=transcript.fields)

    @property
    def _names(self) -> tuple[str, ...]:
        return _TOP, *_pattern(self.transcripts[0]).names

    def _audio(self, files: FileList) -> Iterator[Match]:
        for path in filter(is_audio, files):
            if values := _match_end(self.audio, str(path).rpartition(".")[0]):
                yield Match(path, values)

    def _transcripts(self, source: SourceSettings, files: FileList) -> list[Match]:
        transcripts = list(_find(self.transcripts, files))
        # A source whose labels come from its ids asks for the audio alone. Nothing lies above an archive.
        if transcripts or not self.has_one_list or source.id_pattern or sandbox_of(source.root / "_"):
            return transcripts
        above = (folder / name for folder in source.root.parents[:3] for name in self.transcripts)
        return list(_find(self.transcripts, filter(os.path.isfile, above)))

    def _account_for(self, files: FileList, audio: list[Match], root: Path, found: Discovery) -> None:
        speakers = {None} | {match.values.get("speaker") for match in audio}
        found.mark_clutter(path for path, values in _find(self.clutter, files) if values.get("speaker") in speakers)
        for pattern, advice in self.unused.items():
            found.leave_unread((match.path for match in _find((pattern,), files)), advice, warn=False)
        taken = {str(match.path) for match in audio}
        outside = [path for path in files if str(path) not in taken and is_audio(path)]
        cause = f"they lie outside the layout {self.name}; to read them, add a source with the same `path` and `audio:`"
        name_audio_passed_over(outside, root, cause, "*", found)

    def _without_copies(self, audio: list[Match], found: Discovery) -> list[Match]:
        if not self.copies:
            return audio
        groups = grouped(audio, self._names).values()
        others = (match.path for group in groups for match in group[1:])
        found.leave_unread(others, self.copies.advice, warn=self.copies.warn)
        return [group[0] for group in groups]

    def _splits(self, audio: list[Match], transcripts: list[Match], root: Path) -> Mapping[Path, str | None]:
        paths = [match.path for match in audio]
        if not self.has_subsets:
            return split_folders(paths, root)
        # A folder's first file speaks for all, since reading every name would take longer than listing them.
        firsts: dict[str, str] = {}
        for match in (*audio, *transcripts):
            folder, _, name = str(match.path).rpartition("/")
            firsts[folder] = min(firsts.get(folder, name), name)
        folders = [str(path).rpartition("/")[0] for path in paths]
        splits = {folder: split_of(Path(folder, firsts[folder]), root) for folder in set(folders)}
        return dict(zip(paths, map(splits.get, folders), strict=True))


def id_from_path(path: Path, root: Path) -> str:
    """The path below the source, without its extension."""
    return str(path)[len(str(root).rstrip("/")) + 1 :].removesuffix(path.suffix)


def _find(patterns: tuple[str, ...], files: Iterable[Path]) -> Iterator[Match]:
    # Every layout is tried on every source, and most files fail this quick test.
    endings = tuple(re.split("[*}]", pattern)[-1].lower() for pattern in patterns)
    for path in files:
        if str(path).lower().endswith(endings) and (values := _match_end(patterns, str(path))):
            yield Match(path, values)


def _match_end(patterns: tuple[str, ...], path: str) -> dict[str, str] | None:
    for pattern in patterns:
        top = path.rsplit("/", pattern.count("/") + 1)[0] + "/"
        if (values := _pattern(pattern).match(path[len(top) :])) is not None:
            values[_TOP] = top
            return values
    return None
