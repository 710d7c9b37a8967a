"""Common Voice: `clips/` with a TSV file for each split, or Spontaneous Speech's `audios/` with one for them all."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from feedline.config.source import SourceSettings
from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.locate import as_listed, locate
from feedline.preprocess.sources.split_names import split_in_cell
from feedline.preprocess.sources.table import Row, Table, find_header, read_table
from feedline.preprocess.speech.files import is_audio, unquoted
from feedline.preprocess.speech.utterances import add_utterance, unlisted_audio
from feedline.preprocess.spill.containers import SpillingList
from feedline.utils.textfile import read_head

MARKER = "train.tsv with clips/, or ss-corpus-*.tsv with audios/"
_SPLITS = ("train", "dev", "test")
_SCRIPTED = {"audio": "path", "text": "sentence", "speaker": "client_id"}
_SPONTANEOUS = {"audio": "audio_file", "text": "transcription", "speaker": "client_id", "split": "split"}
_AUDIO_FOLDERS = ("clips", "audios")
_VOTES = ("up_votes", "down_votes", "votes")
_OTHER_LISTS = ("validated.tsv", "invalidated.tsv", "other.tsv")
_CLUTTER = re.compile(
    r"(reported|clip_durations|(un)?validated_sentences|ss-reported-audios-.*)\.tsv|.*\.qa-summary\.json"
)


def recognises(source: SourceSettings, files: FileList) -> bool:
    return not source.changed("columns") and bool(_tables(source.root, files))


def discover(source: SourceSettings, files: FileList, found: Discovery) -> None:
    found.layout = "common_voice"
    tables = _tables(source.root, files)
    found.mark_read(*tables)
    for path in tables:
        _add_table(path, found)
    for path in files.with_endings(".tsv", ".json"):
        if path not in tables:
            _pass_over(path, tables, found)
    folders = {path.parent / name for path in tables for name in _AUDIO_FOLDERS}
    clips = (path for path in unlisted_audio(files, found) if path.parent in folders)
    advice = "clips that are in no split; to read those of another list, give that list as `preprocess.source.path`"
    found.leave_unread(clips, advice, warn=False)


def _pass_over(path: Path, tables: list[Path], found: Discovery) -> None:
    name = path.name.lower()
    if _CLUTTER.fullmatch(name):
        found.mark_clutter([path])
    elif name in _OTHER_LISTS:
        advice = "lists beside those of the splits; to read one instead, give it as `preprocess.source.path`"
        found.leave_unread([path], advice, warn=False)
    elif path.stem.lower() in _SPLITS or _is_spontaneous(path):
        # A small language has splits with no rows, but a release that has splits at all has a train split.
        is_empty = "\n" not in read_head(path).strip()
        if is_empty and (name != "train.tsv" or path.with_stem("validated") in tables):
            found.mark_read(path)
        else:
            advice = "it has no row of client_id, path and sentence; name its columns in `preprocess.source.columns`"
            found.leave_unread([path], advice, warn=True)


def _add_table(path: Path, found: Discovery) -> None:
    # The format has no quoting, and its sentences are full of lone quotes.
    is_native = _is_native(path)
    if not (table := read_table(path, _is_header, quoting=not is_native)):
        return
    roles = _roles(table.columns)
    chosen = _field_columns(table.columns, roles, found)
    rows = _whole_rows(path, table, roles, found)
    for row in _validated(rows, found) if roles is _SPONTANEOUS else rows:
        with found.rejecting_bad_files():
            name = row.cells.get(roles["audio"])
            text = row.cells.get(roles["text"], "")
            text = unquoted(text) if is_native else text
            if not name or not text:
                raise BadFile(path, f"line {row.line} lacks its {roles['text' if name else 'audio']}; fix or remove it")
            if roles is _SPONTANEOUS:
                split = split_in_cell(row.cells["split"], path, row.line) if _is_assigned(row) else None
            else:
                split = path.stem.lower() if path.stem.lower() in _SPLITS else None
            clip = locate(path, row.line, name, _AUDIO_FOLDERS)
            fields = found.columns.of_row(chosen, row.cells)
            speaker = row.cells.get("client_id")
            add_utterance(found, as_listed(clip.stem, name), clip, text, speaker, split, fields=fields)


def _whole_rows(path: Path, table: Table, roles: dict[str, str], found: Discovery) -> Sequence[Row]:
    """Reject the rows whose text a tab or a line break has cut short."""
    after_text = table.columns[table.columns.index(roles["text"]) + 1 :]
    votes = [name for name in after_text if name in _VOTES]
    after_votes = after_text[after_text.index(votes[-1]) + 1 :] if votes else []
    rows = SpillingList[Row]()
    rows_above, rows_below = itertools.tee(table.rows)
    for row, below in itertools.zip_longest(rows_above, itertools.islice(rows_below, 1, None)):
        cells = row.cells
        # A tab shifts the votes to the right. The row is no wider if its last, empty cell was left off.
        are_votes_shifted = after_votes and cells.get(after_votes[0], "").isdecimal() and not _is_count(row, votes[0])
        ends_early = after_text and cells.keys().isdisjoint(after_text)
        if row.surplus or are_votes_shifted:
            found.reject(path, f"line {row.line} has a tab in its text, or a cell too many; fix it")
        elif ends_early and below and not is_audio(Path(below.cells.get(roles["audio"], ""))):
            found.reject(path, f"line {row.line} has a line break in its text; join it with the next line")
        else:
            rows.append(row)
    return rows


def _is_count(row: Row, column: str) -> bool:
    return row.cells.get(column, "").isdecimal()


def _validated(rows: Sequence[Row], found: Discovery) -> Sequence[Row]:
    """Spontaneous Speech lists every recording, and gives a split to those whose transcription was validated."""
    has_splits = any(map(_is_assigned, rows))

    def is_pending(row: Row) -> bool:
        is_done = _is_assigned(row) if has_splits else "transcription" in row.cells
        return not is_done and is_audio(Path(row.cells.get("audio_file", "")))

    kept = SpillingList(itertools.filterfalse(is_pending, rows))
    if count := len(rows) - len(kept):
        cause = "are in no split, since no transcription of theirs is validated" if has_splits else "have no text yet"
        found.notes[f"recordings that {cause}, left out"] += count
    return kept


def _is_assigned(row: Row) -> bool:
    return row.cells.get("split", "unassigned").lower() != "unassigned"


def _field_columns(columns: list[str], roles: dict[str, str], found: Discovery) -> dict[str, str]:
    """Later releases call the column `accent` `accents`, so either name finds it."""
    wanted = found.columns.wanted
    renamed: dict[str, str] = {}
    for name, other in (("accent", "accents"), ("accents", "accent")):
        if wanted and wanted != "all" and name not in columns and other in columns:
            renamed |= dict.fromkeys(found.columns.choose([name], {"renamed": name}), other)
    return found.columns.choose(columns, roles | renamed) | renamed


def _tables(root: Path, files: FileList) -> list[Path]:
    def fits(path: Path) -> bool:
        lines = read_head(path).strip().split("\n")
        header = find_header(lines, _is_header)
        return header is not None and len(lines) > header.number + 1

    files = files.with_endings(".tsv")
    if root.is_file():
        return list(filter(fits, files))
    official = [path for path in files if (path.stem.lower() in _SPLITS or _is_spontaneous(path)) and fits(path)]
    # A delta release has no splits.
    done = {path.parent for path in official}
    return official + [p for p in files if p.stem.lower() == "validated" and p.parent not in done and fits(p)]


def _is_spontaneous(path: PurePath) -> bool:
    return path.name.lower().startswith("ss-corpus-")


def _roles(columns: list[str]) -> dict[str, str]:
    """Empty if they are not Common Voice's."""
    if set(_SCRIPTED.values()) <= set(columns):
        return _SCRIPTED
    return _SPONTANEOUS if {"client_id", "audio_file", "prompt_id", "transcription"} <= set(columns) else {}


def _is_header(columns: list[str]) -> bool:
    return bool(_roles(columns))


def _is_native(path: Path) -> bool:
    """Not saved again with commas, or with quotes round every cell."""
    lines = read_head(path).split("\n")
    header = find_header(lines, _is_header)
    return header is not None and header.delimiter == "\t" and '"' not in lines[header.number]
