"""A layout that is described by path patterns."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from itertools import chain
from pathlib import Path

from feedline.config.path_pattern import PathPattern
from feedline.config.source import SourceSettings
from feedline.errors import DataError
from feedline.preprocess.sources.archive import sandbox_of
from feedline.preprocess.sources.discovery import Discovery, Unread
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.split_names import split_folder_finder, split_of
from feedline.preprocess.sources.walk import folder_of
from feedline.preprocess.speech.advice import name_audio_passed_over
from feedline.preprocess.speech.files import audio_files, stem_of, without_suffix
from feedline.preprocess.speech.matches import MatchedFile, MatchedFiles
from feedline.preprocess.speech.pairing import Pairing
from feedline.preprocess.speech.text_lists import ReadList
from feedline.preprocess.speech.transcripts import ReadTranscript, most_are, read_plain
from feedline.preprocess.speech.utterances import add_utterance
from feedline.preprocess.spill.hash_index import HashIndex
from feedline.preprocess.spill.texts import hashes_of

# Among a match's values: the folder in which the pattern starts. Files only go together within one.
_TOP = "top folder"
_FIRST_FILES = 1000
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
    speaker: Callable[[str], str | None] | None = None
    """Takes the path of the audio, for a speaker that is not a name in the patterns."""
    copies: Unread | None = None
    """If it has an utterance several times, the first by name is taken, and this is said of the others."""
    unused: Mapping[str, str] = field(default_factory=dict)
    """Advice for files that are not read, by pattern."""
    clutter: tuple[str, ...] = ()
    """A pattern with `{speaker}` counts only for the speakers whose audio is read."""
    without_audio: str = ""
    """An error for a download whose audio is still packed."""

    def recognises(self, source: SourceSettings, files: FileList) -> bool:
        candidates = self._transcript_candidates(source, files)
        first = next(_find(self.transcripts, candidates), None)
        if not first or self.has_own_names or (source.layout or "").lower() == self.name:
            return bool(first)
        if self.without_audio and not audio_files(files):
            return Path(first.path).is_relative_to(source.root)
        return self.has_pairs(source, files)

    def has_pairs(self, source: SourceSettings, files: FileList) -> bool:
        """Whether some audio file has a transcript of this corpus's kind."""
        paired = self._paired(self._transcript_candidates(source, files), audio_files(files))
        return most_are(self.is_own, paired) if self.is_own and not source.changed("columns") else any(paired)

    def discover(self, source: SourceSettings, files: FileList, found: Discovery) -> None:
        root = folder_of(source)
        audio = MatchedFiles.among(audio_files(files), self._audio_values)
        if not audio and self.without_audio:
            raise DataError(f"{source.root} {self.without_audio}")
        self._account_for(files, audio, root, found)
        audio = self._without_copies(audio, found)
        candidates = self._transcript_candidates(source, files).without(hashes_of(found.accounted_for))
        transcripts = MatchedFiles.among(candidates, partial(_match_end, self.transcripts))
        split_of_file = self._split_finder(audio.files, transcripts.files, root)
        pairing = Pairing(found, source.columns, self._names, self.without_text, partial_lists=self.has_one_list)
        if self.read_list:
            pairs = pairing.with_lists(audio, transcripts, self.read_list)
        else:
            pairs = pairing.with_files(audio, transcripts, self.read)
        for (path, values), _, transcript in pairs:
            speaker = transcript.speaker or (self.speaker(path) if self.speaker else values.get("speaker"))
            example_id = stem_of(path) if self.stem_is_id else id_from_path(path, root)
            split = split_of_file(path)
            add_utterance(found, example_id, path, transcript.text, speaker, split, fields=transcript.fields)

    @property
    def _names(self) -> tuple[str, ...]:
        return _TOP, *_pattern(self.transcripts[0]).names

    def _audio_values(self, path: str) -> dict[str, str] | None:
        return _match_end(self.audio, path.rpartition(".")[0])

    def _transcript_candidates(self, source: SourceSettings, files: FileList) -> FileList:
        """The files that end as a transcript does."""
        candidates = _with_endings_of(self.transcripts, files)
        if not self.has_one_list or any(_find(self.transcripts, candidates)):
            return candidates
        # A source whose labels come from its ids asks for the audio alone. Nothing lies above an archive.
        if source.id_pattern or sandbox_of(source.root / "_"):
            return candidates
        above = (folder / name for folder in source.root.parents[:3] for name in self.transcripts)
        return FileList(filter(os.path.isfile, above))

    def _paired(self, candidates: FileList, audio: FileList) -> Iterator[Path]:
        """The transcripts that have audio. The first audio files mostly settle that for the first transcripts."""

        @cache
        def keys(count: int) -> HashIndex:
            return HashIndex(MatchedFiles.among(audio[:count], self._audio_values).keys(self._names))

        for match in _find(self.transcripts, candidates):
            key = match.key(self._names)
            if key in keys(min(_FIRST_FILES, len(audio))) or key in keys(len(audio)):
                yield Path(match.path)

    def _account_for(self, files: FileList, audio: MatchedFiles, root: Path, found: Discovery) -> None:
        speakers = cache(lambda: {match.values.get("speaker") for match in audio})
        for path, values in _find(self.clutter, _with_endings_of(self.clutter, files)):
            if "speaker" not in values or values["speaker"] in speakers():
                found.mark_clutter([Path(path)])
        for pattern, advice in self.unused.items():
            unused = _find((pattern,), _with_endings_of((pattern,), files))
            found.leave_unread((Path(match.path) for match in unused), advice, warn=False)
        outside = audio_files(files).without(audio.files.hashes())
        cause = f"they lie outside the layout {self.name}; to read them, add a source with the same `path` and `audio:`"
        name_audio_passed_over(outside, root, cause, "*", found)

    def _without_copies(self, audio: MatchedFiles, found: Discovery) -> MatchedFiles:
        if not self.copies:
            return audio
        index = HashIndex(audio.keys(self._names))
        others = (audio.files[place] for group in index.groups() for place in group[1:])
        found.leave_unread(others, self.copies.advice, warn=self.copies.warn)
        return audio.take(index.is_first())

    def _split_finder(self, audio: FileList, transcripts: FileList, root: Path) -> Callable[[str], str | None]:
        if not self.has_subsets:
            return split_folder_finder(audio.names(), root)
        # A folder's first file speaks for all, since reading every name would take longer than listing them.
        firsts: dict[str, str] = {}
        for path in chain(audio.names(), transcripts.names()):
            folder, _, name = path.rpartition("/")
            firsts[folder] = min(firsts.get(folder, name), name)
        of_folder = lru_cache(maxsize=1)(lambda folder: split_of(Path(folder, firsts[folder]), root))
        return lambda path: of_folder(path.rpartition("/")[0])


def id_from_path(path: str, root: Path) -> str:
    """The path below the source, without its extension."""
    return without_suffix(path)[len(str(root).rstrip("/")) + 1 :]


def _with_endings_of(patterns: tuple[str, ...], files: FileList) -> FileList:
    """Every layout is tried on every source, and most files fail this quick test."""
    return files.with_endings(*(re.split("[*}]", pattern)[-1] for pattern in patterns))


def _find(patterns: tuple[str, ...], files: FileList) -> Iterator[MatchedFile]:
    return (MatchedFile(path, values) for path in files.names() if (values := _match_end(patterns, path)))


def _match_end(patterns: tuple[str, ...], path: str) -> dict[str, str] | None:
    for pattern in patterns:
        top = path.rsplit("/", pattern.count("/") + 1)[0] + "/"
        if (values := _pattern(pattern).match(path[len(top) :])) is not None:
            values[_TOP] = top
            return values
    return None
