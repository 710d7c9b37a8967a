"""Manifests with a row an utterance: NeMo's, any table with mapped columns, and Parquet that holds the audio itself."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from feedline.config.source import Columns, SourceSettings
from feedline.errors import BadFile, ConfigError
from feedline.preprocess.sources.discovery import CHECK, NO_FIELDS, Discovery
from feedline.preprocess.sources.field_columns import FieldColumns
from feedline.preprocess.sources.fields import FieldValues
from feedline.preprocess.sources.locate import locate
from feedline.preprocess.sources.split_names import split_in_cell, split_of
from feedline.preprocess.sources.table import Row, Table, find_header, is_parquet, open_parquet, read_table
from feedline.preprocess.sources.walk import folder_of
from feedline.preprocess.speech import utterances
from feedline.preprocess.speech.files import is_audio
from feedline.preprocess.speech.records import is_json, read_records
from feedline.preprocess.speech.utterances import ParquetCell, Span, parse_seconds, segment_id
from feedline.utils.formatting import column_name
from feedline.utils.textfile import read_head

MARKER = "a CSV, TSV, JSON or Parquet table with columns of audio and text"
_AUDIO_FOLDERS = ("clips", "wav", "wavs", "audio")
_USUAL_NAMES = {
    "audio": (
        *("audio_filepath", "audio", "audio_path", "audio_file", "wav_filename", "wav_path", "wav"),
        *("file_path", "filepath", "file_name", "filename", "path", "file"),
    ),
    "text": ("text", "transcript", "transcription", "sentence", "normalized_text", "wrd"),
    "speaker": ("speaker", "speaker_id", "spk_id", "spk", "client_id"),
    "id": ("id", "utt_id", "utterance_id", "audio_id"),
    "split": ("split",),
    "start": ("start", "offset", "start_time"),
    "end": ("end", "end_time"),
    "duration": ("duration",),
}


class ManifestTable(NamedTuple):
    path: Path
    table: Table
    roles: dict[str, str]
    """The name of the column for each of audio, text, speaker and so on that there is."""
    embedded: dict[int, ParquetCell]
    """Where the audio lies, by line, if a Parquet file holds it."""
    uses: Counter[str | None]
    """How many rows name each audio file."""
    fields: dict[int, FieldValues]
    """By line, if any are asked for."""


def recognises(source: SourceSettings, files: list[Path]) -> bool:
    return bool(_manifests(source, files))


def discover(source: SourceSettings, files: list[Path], found: Discovery) -> None:
    root = folder_of(source)
    splits = {path: split_of(path, root) for path in _manifests(source, files)}
    for path, split in splits.items():
        # A table of everything often lies beside those of the splits.
        if split is None and any(splits.values()):
            found.notes[f"{CHECK}tables that name no split, unlike others, and were not read: {path.name!r}"] += 1
        else:
            _add_rows(_read_manifest(path, source.columns, found), root, split, found)
    for path in utterances.unlisted_audio(files, found):
        found.reject(path, "has no transcript: no manifest names it; add it, or give the manifest itself as the source")


def _manifests(source: SourceSettings, files: list[Path]) -> list[Path]:
    if source.root.is_file():
        return files if is_manifest(source.root) or (source.changed("columns") and not is_audio(source.root)) else []
    stems = {path.with_suffix("") for path in files if is_audio(path)}
    needed = {"audio"} if source.changed("columns", "layout") or not stems else {"audio", "text"}
    tables = (path for path in files if is_manifest(path) and path.with_suffix("") not in stems)
    roles = {path: peek_roles(path, source.columns) for path in tables}
    fitting = [path for path in roles if needed <= roles[path].keys()]
    # One damaged part of a Parquet dataset must be named, not passed over.
    damaged = [path for path in roles if is_parquet(path) and not roles[path]] if any(map(is_parquet, fitting)) else []
    return sorted(fitting + damaged)


def _add_rows(manifest: ManifestTable, root: Path, split: str | None, found: Discovery) -> None:
    used = {*manifest.roles.values(), *(column_name(name) for fields in manifest.fields.values() for name in fields)}
    others = [name for name in manifest.table.columns if name and name not in used]
    if "text" not in manifest.roles and others:
        advice = f"if it is among {', '.join(others):.100}, name it in `preprocess.source.columns.text`"
        found.notes[f"{CHECK}tables with no column of text; {advice}"] += 1
    for row in manifest.table.rows:
        with found.rejecting_bad_files():
            _add_row(manifest, row, root, split, found)


def _add_row(manifest: ManifestTable, row: Row, root: Path, split: str | None, found: Discovery) -> None:
    listing = manifest.path
    cells = {role: row.cells.get(name) for role, name in manifest.roles.items()}
    cell = manifest.embedded.get(row.line)
    name = cells["audio"]
    if row.surplus:
        raise BadFile(listing, f"line {row.line} has more cells than the header; put quotes around the text")
    if cell:
        path = listing
        own = f"{_id_of(listing, root)}/{row.line:07}"
        own = PureWindowsPath(name).stem if name and manifest.uses[name] == 1 else own
    elif name:
        path = locate(listing, row.line, name, _AUDIO_FOLDERS)
        own = _id_of(path, root)
    else:
        raise BadFile(listing, f"line {row.line} names no audio; fill it in, or remove the line")
    if "text" in cells and not cells["text"]:
        raise BadFile(path, f"has no transcript in line {row.line} of {listing.name}; add it, or remove the line")
    split = split_in_cell(cells.get("split"), listing, row.line) or split
    # Embedded audio is already cut, and its times tell where it came from.
    span = Span() if cell else _span(manifest, row.line, cells)
    is_part = span.listed_seconds is None and (span.start or span.end)
    example_id = cells.get("id") or (segment_id(own, span.start, span.end) if is_part else own)
    fields = manifest.fields.get(row.line, NO_FIELDS)
    utterances.add_utterance(
        found, example_id, path, cells.get("text"), cells.get("speaker"), split, span, cell, fields
    )


def _span(manifest: ManifestTable, line: int, cells: dict[str, str | None]) -> Span:
    def seconds(role: str) -> float | None:
        return parse_seconds(cells[role], manifest.path, line) if cells.get(role) else None

    start = seconds("start")
    end = seconds("end")
    duration = seconds("duration")
    if start is None and "start" in cells and (end is not None or manifest.uses[cells["audio"]] > 1):
        raise BadFile(manifest.path, f"line {line} is a segment with no start; fill it in, or remove the line")
    if start is None and end is None:
        return Span(listed_seconds=duration)
    start = start or 0
    if end is None and duration:
        # `offset: 0` often stands in front of the length of a whole file.
        alone = not start and manifest.uses[cells["audio"]] == 1
        return Span(start, start + duration, listed_seconds=duration if alone else None)
    return Span(start, end)


def _id_of(path: Path, root: Path) -> str:
    """Below the source, or else below the nearest folder that holds both."""
    home = next(folder for folder in (root, *root.parents) if path.is_relative_to(folder))
    return path.relative_to(home).with_suffix("").as_posix()


def is_manifest(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv") or is_json(path) or is_parquet(path)


def peek_roles(path: Path, mapped: Columns) -> dict[str, str]:
    """The roles that a file's columns have, from its start alone."""
    if is_parquet(path):
        try:
            with open_parquet(path) as file:
                return _roles(list(map(column_name, file.schema_arrow.names)), mapped)
        except BadFile:
            return {}
    if is_json(path):
        return _roles([column_name(key) for key in re.findall(r'"([^"]+)"\s*:', read_head(path))], mapped)
    header = find_header(read_head(path).split("\n"), lambda columns: "audio" in _roles(columns, mapped))
    return _roles(header.columns, mapped) if header else {}


def _read_manifest(path: Path, mapped: Columns, found: Discovery) -> ManifestTable:
    embedded: dict[int, ParquetCell] = {}
    if is_parquet(path):
        table = _parquet_table(path, mapped, embedded)
    elif is_json(path):
        records = list(read_records(path, found))
        names = dict.fromkeys(column_name(key) for _, record in records for key in record)
        table = Table(list(names), [_row(line, record) for line, record in records])
    else:
        first_line = re.split(r"[,;\t|]", read_head(path).strip().partition("\n")[0])  # To show if it is no header.
        table = read_table(path, lambda columns: "audio" in _roles(columns, mapped)) or Table(first_line, [])
    roles = _roles(table.columns, mapped)
    for role, name in mapped:
        if role not in roles and (name or role == "audio"):
            raise ConfigError(
                f"{path} has no column {f'named {name!r}' if name else 'of audio'}; it has: "
                f"{', '.join(table.columns):.300}. Name the right one in `preprocess.source.columns.{role}`."
            )
    fields = {}
    if chosen := found.columns.choose(table.columns, roles):
        rows: Iterable[tuple[int, dict[str, Any]]]
        if is_parquet(path):
            rows = enumerate(_parquet_records(path, chosen, found.columns), start=1)
        else:
            rows = records if is_json(path) else [(row.line, row.cells) for row in table.rows]
        for line, record in rows:
            values = {column_name(key): value for key, value in record.items()}
            fields[line] = found.columns.of_row(chosen, values, typed=is_parquet(path))
    uses = Counter(row.cells.get(roles["audio"]) for row in table.rows)
    return ManifestTable(path, table, roles, embedded, uses, fields)


def _parquet_records(path: Path, chosen: dict[str, str], columns: FieldColumns) -> Iterator[dict[str, Any]]:
    """The chosen columns of each row. One that holds files or records is not read."""
    with open_parquet(path) as file:
        wanted = []
        for column in file.schema_arrow:
            if (name := column_name(column.name)) in chosen.values():
                if re.search("binary|struct|map<", str(column.type)):
                    columns.leave_out(name, f"it holds {column.type!s:.60}")
                else:
                    wanted.append(column.name)
        for batch in file.iter_batches(columns=wanted) if wanted else ():
            yield from batch.to_pylist()


def _roles(columns: list[str], mapped: Columns) -> dict[str, str]:
    given = {role: column_name(name) for role, name in mapped if name}
    roles = {}
    for role, usual in _USUAL_NAMES.items():
        names = [given[role]] if role in given else [name for name in usual if name not in given.values()]
        if present := [name for name in names if name in columns]:
            roles[role] = present[0]
    return roles


def _row(line: int, record: dict[str, Any]) -> Row:
    # Hugging Face nests a file's name as {"path": ...}.
    values = {key: value.get("path") if isinstance(value, dict) else value for key, value in record.items()}
    values = {column_name(key): value for key, value in values.items()}
    cells = {key: str(value).strip() for key, value in values.items() if value is not None and value == value}
    return Row(line, {key: cell for key, cell in cells.items() if cell}, 0)


def _parquet_table(path: Path, mapped: Columns, embedded: dict[int, ParquetCell]) -> Table:
    with open_parquet(path) as file:
        spelt = {column_name(name): name for name in file.schema_arrow.names}
        roles = _roles(list(spelt), mapped)
        if "audio" not in roles:
            return Table(list(spelt), [])
        audio = spelt[roles["audio"]]
        kind = file.schema_arrow.field(audio).type
        parts = [kind.field(number).name for number in range(kind.num_fields)]
        holds_audio = "binary" in str(kind) or "array" in parts
        wanted = {spelt[name] for name in roles.values()} - ({audio} if holds_audio else set())
        wanted |= {f"{audio}.path"} if holds_audio and "path" in parts else set()
        rows: list[Row] = []
        for group in range(file.num_row_groups):
            facts = file.metadata.row_group(group)
            records = file.read_row_group(group, sorted(wanted)).to_pylist() if wanted else [{}] * facts.num_rows
            for number, record in enumerate(records):
                rows.append(_row(len(rows) + 1, record))
                if holds_audio:
                    embedded[len(rows)] = ParquetCell(audio, group, number, facts.total_byte_size)
    return Table(list(spelt), rows)
