"""Reads a manifest with a row an utterance, from CSV, TSV, JSON or Parquet, and tells what its columns mean."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from feedline.config.source import Columns
from feedline.errors import BadFile, ConfigError
from feedline.preprocess.preprocessor import Discovery
from feedline.preprocess.sources.parquet import is_parquet, open_parquet
from feedline.preprocess.sources.table import Row, Table, find_header, read_table
from feedline.preprocess.speech.records import is_json, read_records
from feedline.preprocess.speech.utterances import Cell
from feedline.utils.formatting import column_name
from feedline.utils.textfile import read_head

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


class Manifest(NamedTuple):
    table: Table
    roles: dict[str, str]
    embedded: dict[int, Cell]
    """Where the sound lies, by line, if a Parquet file holds it."""


def is_manifest(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv") or is_json(path) or is_parquet(path)


def peek(path: Path, mapped: Columns) -> dict[str, str]:
    """The roles that a file's columns have, from its start alone."""
    if is_parquet(path):
        try:
            with open_parquet(path) as file:
                return _roles(list(map(column_name, file.schema_arrow.names)), mapped)
        except BadFile:
            return {}
    if is_json(path):
        return _roles([column_name(key) for key in re.findall(r'"([^"]+)"\s*:', read_head(path))], mapped)
    header = find_header(read_head(path).split("\n"), lambda columns: _is_header(columns, mapped))
    return _roles(header.columns, mapped) if header else {}


def read_manifest(path: Path, mapped: Columns, found: Discovery) -> Manifest:
    embedded: dict[int, Cell] = {}
    if is_parquet(path):
        table = _parquet_table(path, mapped, embedded)
    elif is_json(path):
        records = list(read_records(path, found))
        names = dict.fromkeys(column_name(key) for _, record in records for key in record)
        table = Table(list(names), [_row(line, record) for line, record in records])
    else:
        table = read_table(path, lambda columns: _is_header(columns, mapped)) or _first_line(path)
    roles = _roles(table.columns, mapped)
    for role, name in mapped:
        if role not in roles and (name or role == "audio"):
            raise ConfigError(
                f"{path} has no column {f'named {name!r}' if name else 'of audio'}; it has: "
                f"{', '.join(table.columns):.300}. Name the right one in `preprocess.source.columns.{role}`."
            )
    return Manifest(table, roles, embedded)


def _roles(columns: list[str], mapped: Columns) -> dict[str, str]:
    given = {role: column_name(name) for role, name in mapped if name}
    options = {
        role: [given[role]] if role in given else [name for name in names if name not in given.values()]
        for role, names in _USUAL_NAMES.items()
    }
    return {role: match for role, names in options.items() if (match := next((n for n in names if n in columns), ""))}


def _is_header(columns: list[str], mapped: Columns) -> bool:
    return "audio" in _roles(columns, mapped)


def _first_line(path: Path) -> Table:
    return Table(re.split(r"[,;\t|]", read_head(path).strip().partition("\n")[0]), [])


def _row(line: int, record: dict[str, Any]) -> Row:
    # Hugging Face nests a file's name as {"path": ...}.
    values = {
        column_name(key): value.get("path") if isinstance(value, dict) else value for key, value in record.items()
    }
    cells = {key: str(value).strip() for key, value in values.items() if value is not None and value == value}
    return Row(line, {key: cell for key, cell in cells.items() if cell}, 0)


def _parquet_table(path: Path, mapped: Columns, embedded: dict[int, Cell]) -> Table:
    with open_parquet(path) as file:
        spelt = {column_name(name): name for name in file.schema_arrow.names}
        roles = _roles(list(spelt), mapped)
        if "audio" not in roles:
            return Table(list(spelt), [])
        audio = spelt[roles["audio"]]
        kind = file.schema_arrow.field(audio).type
        parts = [kind.field(number).name for number in range(kind.num_fields)]
        holds_sound = "binary" in str(kind) or "array" in parts
        wanted = {spelt[name] for name in roles.values()} - ({audio} if holds_sound else set())
        wanted |= {f"{audio}.path"} if holds_sound and "path" in parts else set()
        rows: list[Row] = []
        for group in range(file.num_row_groups):
            facts = file.metadata.row_group(group)
            records = file.read_row_group(group, sorted(wanted)).to_pylist() if wanted else [{}] * facts.num_rows
            for number, record in enumerate(records):
                rows.append(_row(len(rows) + 1, record))
                if holds_sound:
                    embedded[len(rows)] = Cell(audio, group, number, facts.total_byte_size)
    return Table(list(spelt), rows)
