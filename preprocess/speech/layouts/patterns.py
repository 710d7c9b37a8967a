"""The layout that the user describes in `audio`, `transcripts` and `target` of `preprocess.source`."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from feedline.config.path_pattern import PathPattern, has_wildcard
from feedline.config.source import SourceSettings
from feedline.config.splits import TRAIN
from feedline.errors import BadFile, ConfigError
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.fields import check_field_name
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.patterns import require_matches
from feedline.preprocess.sources.split_names import split_folder_finder, split_in_cell, split_in_name
from feedline.preprocess.sources.walk import describe_files, folder_of
from feedline.preprocess.speech.advice import name_audio_passed_over
from feedline.preprocess.speech.files import AUDIO_SUFFIXES, audio_files
from feedline.preprocess.speech.layouts.corpus import id_from_path
from feedline.preprocess.speech.matches import MatchedFile, MatchedFiles
from feedline.preprocess.speech.pairing import Pair, Pairing
from feedline.preprocess.speech.targets import TargetFiles
from feedline.preprocess.speech.text_lists import read_any_list
from feedline.preprocess.speech.transcripts import Transcript, reader_for
from feedline.preprocess.speech.utterances import add_utterance
from feedline.preprocess.spill.texts import hashes_of, is_among

KEYS = ("audio", "transcripts", "target")
_ROLES = ("id", "split", "speaker", "text")
# Among a match's values, where only its folder tells a file from its namesakes.
_FOLDER = "own folder"


def discover(source: SourceSettings, files: FileList, found: Discovery) -> None:
    _check(source, found)
    root = folder_of(source)
    audio, target_files = _audio_and_targets(source, root, files)
    targets = TargetFiles(target_files, _names_of_a_target(source)) if target_files else None
    if targets:
        targets.account_for(audio, found)
    left = files.without(audio.files.hashes())
    left = left.without(target_files.files.hashes()) if target_files else left
    passed_over = audio_files(left)
    name = "{id}" if "id" in _common_names(source.patterns("audio")) else "*"
    cause = "they fit no pattern of `preprocess.source.audio`; to read them, add to it"
    name_audio_passed_over(passed_over, root, cause, name, found)

    pairs: Iterable[Pair]
    if source.patterns("transcripts"):
        pairs = _pair(source, audio, left.without(passed_over.hashes()) or files, passed_over, found)
    else:
        pairs = (Pair(match, match, Transcript(match.values.get("text", ""))) for match in audio)
    split_of_file = split_folder_finder(audio.files.names(), root)
    for match, origin, transcript in pairs:
        values = origin.values | match.values
        fields = {name: value for name, value in values.items() if name not in (*_ROLES, _FOLDER)}
        with found.rejecting_bad_files():
            add_utterance(
                found,
                match.values.get("id") or id_from_path(match.path, root),
                match.path,
                transcript.text,
                values.get("speaker") or transcript.speaker,
                _split(values["split"], match.path) if "split" in values else split_of_file(match.path),
                fields={**transcript.fields, **fields},
                target=targets.of(match) if targets else None,
            )
    if "id" in _common_names(source.patterns("audio")):
        found.reject_duplicates("rename one, or give {id} another name in the patterns, so that ids are paths")


def _check(source: SourceSettings, found: Discovery) -> None:
    for key in KEYS:
        for pattern in source.patterns(key):
            if source.layout:
                raise ConfigError(f"`preprocess.source.layout` and `{key}` both say what the files are; keep one")
            for name in (name for name in pattern.names if name not in _ROLES and key != "target"):
                try:
                    check_field_name(name, found.columns.reserved)
                except ValueError as error:
                    raise ConfigError(f"`preprocess.source.{key}`: in {pattern.text!r}, {{{name}}} {error}") from None
                found.columns.offer([name])


def _audio_and_targets(source: SourceSettings, root: Path, files: FileList) -> tuple[MatchedFiles, MatchedFiles | None]:
    """`a_clean.wav` fits both `{id}.wav` and `{id}_clean.wav`. It goes to the pattern that spells out more of it."""
    audio = _find_audio(source, "audio", root, files)
    if not source.patterns("target"):
        return audio, None
    targets = _find_audio(source, "target", root, files)

    def letters(key: str, path: str) -> int:
        fitting = (each for each in source.patterns(key) if each.match(_below(root, path)) is not None)
        return max((len(re.sub(r"\{.*?\}|\*\*/|\*", "", each.text)) for each in fitting), default=-1)

    both = targets.files.take(is_among(targets.files.hashes(), audio.files.hashes()))
    leads = np.fromiter((letters("target", path) - letters("audio", path) for path in both.names()), int)
    audio = audio.take(~is_among(audio.files.hashes(), both.hashes()[leads >= 0]))
    targets = targets.take(~is_among(targets.files.hashes(), both.hashes()[leads <= 0]))
    if not audio or not targets or not leads.all():
        path = min(both.take(abs(leads) == abs(leads).min()))
        raise ConfigError(
            f"`preprocess.source`: {path} fits both `audio` and `target`. Write patterns that tell them apart, as in "
            '`audio: "noisy/{id}.wav", target: "clean/{id}.wav"`.'
        )
    return audio, targets


def _names_of_a_target(source: SourceSettings) -> list[str]:
    """Those that pair it with its audio. Without one for the file itself, the stems must be the same."""
    patterns = source.patterns("target")
    names = [
        name for name in _common_names(patterns) if name == "id" or name in _common_names(source.patterns("audio"))
    ]
    is_named = all(set(PathPattern(each.text.rpartition("/")[2]).names) & set(names) for each in patterns)
    return names if is_named or _tells_examples_apart(tuple(names), source.patterns("audio")) else [*names, "id"]


def _find_audio(source: SourceSettings, key: str, root: Path, files: FileList) -> MatchedFiles:
    sounds = audio_files(files)
    patterns = source.patterns(key)
    if not patterns:
        if not sounds:
            raise ConfigError(f"{root} holds no audio; it has {describe_files(files)}. Check `preprocess.source.path`.")
        return MatchedFiles(sounds, lambda path: {})
    # An extension that is spelt out is trusted, since FFmpeg reads more than is listed.
    open_ones = [each for each in patterns if "." not in each.text or has_wildcard(each.text.rpartition(".")[2])]

    def fit(pattern: PathPattern, path: str) -> dict[str, str] | None:
        is_barred = pattern in open_ones and not path.lower().endswith(AUDIO_SUFFIXES)
        return None if is_barred else pattern.match(_below(root, path))

    return _fitting(
        key, patterns, root, files, fit, lambda pattern: sounds if pattern in open_ones else sounds or files
    )


def _find_transcripts(patterns: Sequence[PathPattern], root: Path, files: FileList) -> MatchedFiles:
    def likely(pattern: PathPattern) -> FileList:
        suffix = Path(pattern.text).suffix.lower()
        return FileList(path for path in files if path.suffix.lower() == suffix) or files

    return _fitting(
        "transcripts", patterns, root, files, lambda pattern, path: pattern.match(_below(root, path)), likely
    )


def _fitting(
    key: str,
    patterns: Sequence[PathPattern],
    root: Path,
    files: FileList,
    fit: Callable[[PathPattern, str], dict[str, str] | None],
    likely: Callable[[PathPattern], FileList],
) -> MatchedFiles:
    """The files of each pattern in turn. The error for one that fits nothing shows some of the `likely` files."""
    places = []
    is_taken = np.zeros(len(files), bool)
    for pattern in patterns:
        fits = np.fromiter((fit(pattern, path) is not None for path in files.names()), bool)
        if not fits.any():
            require_matches(key, pattern, root, likely(pattern))
        places.append(np.flatnonzero(fits & ~is_taken))
        is_taken |= fits

    def values_of(path: str) -> dict[str, str] | None:
        return next((values for pattern in patterns if (values := fit(pattern, path)) is not None), None)

    return MatchedFiles(files.take(np.concatenate(places)), values_of)


def _below(root: Path, path: str) -> str:
    return path[len(str(root).rstrip("/")) + 1 :]


def _pair(
    source: SourceSettings, audio: MatchedFiles, files: FileList, passed_over: FileList, found: Discovery
) -> Iterator[Pair]:
    patterns = source.patterns("transcripts")
    transcripts = _find_transcripts(patterns, folder_of(source), files)
    of_audio = _common_names(source.patterns("audio"))
    names = [name for name in _common_names(patterns) if name in of_audio or name == "id"]
    are_files = {_tells_examples_apart(pattern.names, source.patterns("audio")) for pattern in patterns}
    if len(are_files) > 1:
        raise ConfigError("`preprocess.source.transcripts` names both lists and single transcripts; keep one sort")
    shown = " or ".join(repr(pattern.text) for pattern in patterns)

    if not are_files.pop():
        advice = f"has no transcript; add a line for it to a list that fits {shown}"
        pairing = Pairing(found, source.columns, names, advice, passed_over)
        hint = (
            "names lists, since it does not tell one example from another, and no line of them has both the name of "
            "an audio file and a text. Write them so, in that order. If each file is one transcript, write {id} in the "
            "pattern."
        )
        return _at_least_one(pairing.with_lists(audio, transcripts, read_any_list), shown, hint, len(audio), found)

    if "id" in names and "id" not in of_audio and _has_namesakes(audio, names):
        audio = _with_own_folders(audio)
        transcripts = _with_own_folders(transcripts)
        names.append(_FOLDER)
    advice = f"has no transcript; write its text in a file that fits {shown}"
    pairing = Pairing(found, source.columns, names, advice, passed_over)
    pairs = pairing.with_files(audio, transcripts, reader_for(transcripts.files))
    return _at_least_one(pairs, shown, _why_unpaired(audio[0], transcripts[0], names), len(audio), found)


def _common_names(patterns: tuple[PathPattern, ...]) -> list[str]:
    return [name for name in patterns[0].names if all(name in each.names for each in patterns)] if patterns else []


def _tells_examples_apart(names: tuple[str, ...], audio: tuple[PathPattern, ...]) -> bool:
    """Whether a pattern with these names has `{id}`, or all that varies in the audio file's own name."""

    def is_covered(pattern: PathPattern) -> bool:
        varying = [part for part in pattern.text.removesuffix(".*").split("/") if has_wildcard(part)]
        own = varying[-1] if varying else "*"
        return "*" not in own and set(PathPattern(own).names) <= set(names)

    return "id" in names or (bool(audio) and all(map(is_covered, audio)))


def _has_namesakes(audio: MatchedFiles, names: list[str]) -> bool:
    """Whether some key occurs in two folders."""
    with_folders = hashes_of((match.folder, match.key(names)) for match in audio)
    return len(np.unique(with_folders)) > len(np.unique(hashes_of(audio.keys(names))))


def _with_own_folders(matches: MatchedFiles) -> MatchedFiles:
    return MatchedFiles(matches.files, lambda path: (matches.values_of(path) or {}) | {_FOLDER: os.path.dirname(path)})


def _why_unpaired(audio: MatchedFile, transcript: MatchedFile, names: list[str]) -> str:
    if _FOLDER in names:
        return (
            "goes with no audio file, since their names repeat in several folders. Name that folder in both patterns, "
            'as in `audio: "wav/{speaker}/{clip}.wav", transcripts: "txt/{speaker}/{clip}.txt"`.'
        )

    def describe(match: MatchedFile) -> str:
        values = ", ".join(f"{name} {value!r}" for name, value in zip(names, match.key(names), strict=True))
        return f"{match.name} has {values}"

    return f"goes with no audio file: {describe(transcript)}, and {describe(audio)}. Make them the same in both."


def _at_least_one(pairs: Iterator[Pair], shown: str, hint: str, audio_count: int, found: Discovery) -> Iterator[Pair]:
    """If no audio file has any text, the pattern is at fault, and not each file."""
    before = len(found.rejected)
    if first := next(pairs, None):
        yield first
        yield from pairs
    elif sum(reason.startswith("has no transcript") for _, reason in found.rejected[before:]) == audio_count:
        raise ConfigError(f"`preprocess.source.transcripts`: {shown} {hint}")


def _split(name: str, path: str) -> str | None:
    """All training subsets are one split. The others keep their names, so that test_a and test_b stay apart."""
    if split_in_name(name) == TRAIN:
        return TRAIN
    try:
        return split_in_cell(name, Path(path), 0)
    except BadFile:
        raise BadFile(path, f"{{split}} is {name!r}, which cannot name a split; use letters, digits, - and _") from None
