"""Works out the patterns that would read the files that a source's layout leaves over."""

import json
import re
from collections import defaultdict
from collections.abc import Container, Iterable
from itertools import chain
from pathlib import Path

from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.leftovers import extension_of, is_clutter
from feedline.preprocess.sources.locate import composed
from feedline.preprocess.speech.files import listed_stem, stem_of
from feedline.preprocess.speech.text_lists import names_audio_with_text
from feedline.preprocess.speech.transcripts import TIMED_SUFFIXES, is_json_with_text, most_are
from feedline.preprocess.spill.hash_index import HashIndex
from feedline.preprocess.spill.texts import hashes_of
from feedline.utils.textfile import read_head

TEXT_SUFFIXES = ("", ".txt", ".text", ".lab", ".trn", ".trans", ".list", ".lst", ".data", ".json", ".wrd", ".phn")
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx", ".xls", ".csv.gz", ".tsv.gz", ".jsonl.gz")
IF_TRANSCRIPTS = "if they are transcripts, give their pattern in `preprocess.source.transcripts`"
_SEGMENTS = "they hold times; list their segments in a table of audio, start, end and text, and give that as the source"
_NOT_A_LETTER = re.compile(r"[\W_]|$")
_FILES_TO_OPEN = 200
_LISTS_TO_SPELL_OUT = 5

_Parts = tuple[str, ...]


def name_audio_passed_over(paths: Iterable[Path], root: Path, cause: str, name: str, found: Discovery) -> None:
    """`cause` leads up to the pattern, in which `name` stands for the file's stem."""
    groups = defaultdict(list)
    for path in paths:
        parts = _parts(path, root)
        groups[len(parts), path.suffix].append(path)
    for (_, suffix), members in groups.items():
        pattern = _pattern([_parts(path, root) for path in members], name + suffix)
        found.leave_unread(members, f"{cause} {_quoted(pattern)}", warn=True)


def name_text_beside_audio(files: FileList, root: Path, found: Discovery, *, has_labels: bool) -> None:
    """For a source whose examples have no text. With `has_labels` it is likely to be one for a classifier."""
    known = hashes_of(chain(found.accounted_for, found.unread, (each.path for each in found.rejected)))
    left = files.without(found.sources.path_hashes()).without(known)
    suffixes = (*TEXT_SUFFIXES, *TABLE_SUFFIXES, *TIMED_SUFFIXES)
    texts = [path for path in left if extension_of(path.name) in suffixes and not is_clutter(path.name)]
    if not texts:
        return
    audio = FileList(example.path for example in found.sources)
    stems = HashIndex(composed(stem_of(path)) for path in audio.names())
    are_unique = bool(stems.is_first().all())
    namesakes = defaultdict(list)
    others = []
    for path in texts:
        if (ending := _after_stem(path, stems)) is not None:
            namesakes[ending, len(path.parts)].append(path)
        else:
            others.append(path)

    for (ending, _), members in namesakes.items():
        if ending.lower().endswith(TIMED_SUFFIXES):
            found.leave_unread(members, _SEGMENTS, warn=not has_labels)
        elif ending.lower() == ".json" and not most_are(is_json_with_text, members):
            advice = "they are not valid JSON with a text; if its key is unusual, set `preprocess.source.columns.text`"
            found.leave_unread(members, advice, warn=not has_labels)
        else:
            settings = _settings_for_namesakes(members, ending, audio, are_unique, root)
            found.leave_unread(members, f"if they are the transcripts, add {settings} to the source", warn=True)
    _name_lists(others, audio, stems, are_unique, root, found, has_labels)


def _name_lists(
    paths: list[Path],
    audio: FileList,
    stems: Container[str],
    are_unique: bool,
    root: Path,
    found: Discovery,
    has_labels: bool,
) -> None:
    groups = defaultdict(list)
    for path in paths:
        groups[extension_of(path.name), len(path.parts)].append(path)
    for (suffix, _), members in groups.items():
        # A folder has a few lists among other text, or else a great many files of one sort.
        lists = [path for path in members[:_FILES_TO_OPEN] if _is_list(path, stems)]
        lists = members if len(lists) == _FILES_TO_OPEN else lists
        if suffix in TABLE_SUFFIXES:
            how = "save it as CSV and give that" if suffix.startswith(".xls") else "give it"
            advice = f"{members[0].name!r} was not read; if it has the text, {how} as the source, with `columns`"
        else:
            advice = _SEGMENTS if suffix in TIMED_SUFFIXES else IF_TRANSCRIPTS
        found.leave_unread(members, advice, warn=not has_labels)
        if lists and suffix not in TIMED_SUFFIXES:
            settings = _settings_for_lists(lists, len(lists) == len(members), audio, are_unique, root)
            advice = f"if they list the transcripts, add {settings} to the source"
            found.leave_unread(lists, advice, warn=not has_labels or suffix not in TABLE_SUFFIXES)


def _is_list(path: Path, stems: Container[str]) -> bool:
    lines = read_head(path).strip().split("\n")
    # A table with a header is better read as a manifest.
    lines = lines[:1] if extension_of(path.name) in TABLE_SUFFIXES else lines
    return names_audio_with_text(lines, lambda name: listed_stem(name) in stems)


def _after_stem(path: Path, stems: Container[str]) -> str | None:
    """The rest of a name that starts with the stem of an audio file."""
    name = composed(path.name)
    ends = [match.start() for match in _NOT_A_LETTER.finditer(name)]
    return next((name[end:] for end in reversed(ends) if name[:end] in stems), None)


def _settings_for_namesakes(texts: list[Path], ending: str, audio: FileList, are_unique: bool, root: Path) -> str:
    parts = [_parts(path, root) for path in texts]
    if are_unique or {path.parent for path in texts} <= {path.parent for path in audio}:
        return f"`transcripts: {_quoted(_pattern(parts, '{id}' + ending))}`"
    return _settings_with_named_folders(parts, "{name}" + ending, audio, "{name}", root)


def _settings_for_lists(lists: list[Path], are_all: bool, audio: FileList, are_unique: bool, root: Path) -> str:
    parts = [_parts(path, root) for path in lists]
    names = {path.name for path in lists}
    name = names.pop() if len(names) == 1 else "*" + extension_of(lists[0].name)
    if not are_unique and len(lists) > 1:
        return _settings_with_named_folders(parts, name, audio, "*", root)
    # A wildcard could take in the other text too.
    value = _pattern(parts, name) if are_all or len(lists) > _LISTS_TO_SPELL_OUT else list(map("/".join, parts))
    return f"`transcripts: {_quoted(value)}`"


def _settings_with_named_folders(texts: list[_Parts], name: str, audio: FileList, stem: str, root: Path) -> str:
    """Where stems repeat, the folders that the audio and its text have in common tell them apart."""
    depth = len(audio[0].parts)
    audio_columns = _folder_columns(_parts(path, root) for path in audio if len(path.parts) == depth)
    audio_names = list(map(_wildcard, audio_columns))
    text_names = []
    for column in _folder_columns(texts):
        place = next((place for place, other in enumerate(audio_columns) if len(other) > 1 and other & column), None)
        if place is not None:
            audio_names[place] = f"{{folder{place + 1}}}"
        text_names.append(_wildcard(column) if place is None else audio_names[place])
    of_audio = _quoted("/".join([*audio_names, stem + audio[0].suffix]))
    return f"`audio: {of_audio}, transcripts: {_quoted('/'.join([*text_names, name]))}`"


def _pattern(paths: list[_Parts], name: str) -> str:
    return "/".join([*map(_wildcard, _folder_columns(paths)), name])


def _folder_columns(paths: Iterable[_Parts]) -> list[set[str]]:
    """The names at each depth, for paths that are equally deep."""
    return [set(names) for names in zip(*{parts[:-1] for parts in paths}, strict=True)]


def _wildcard(names: set[str]) -> str:
    return next(iter(names)) if len(names) == 1 else "*"


def _parts(path: Path, root: Path) -> _Parts:
    return path.parts[len(root.parts) :]


def _quoted(value: str | list[str]) -> str:
    return json.dumps(value, ensure_ascii=False)
