"""Reads a manifest of any format as a table, with the role of each column and the fields of each row."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

from feedline.config.source import Columns
from feedline.errors import BadFile, ConfigError
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.field_columns import FieldColumns
from feedline.preprocess.sources.fields import FieldValues
from feedline.preprocess.sources.table import UNNAMED, Row, Table, is_parquet, open_parquet, read_table, table_of
from feedline.preprocess.speech.channels import ChannelColumn, Numbering
from feedline.preprocess.speech.columns import (
    as_clutter,
    is_clutter,
    may_have_role,
    named_fields,
    roles_by_content,
    roles_by_name,
)
from feedline.preprocess.speech.records import column_of_key, is_json, read_records
from feedline.preprocess.speech.utterances import ParquetCell
from feedline.preprocess.spill.containers import SpillingList
from feedline.utils.formatting import column_name
from feedline.utils.textfile import read_head

# The columns that the times of SpeechBrain's {"wav": {"file": ..., "start": ..., "stop": ...}} become.
_NESTED_TIMES = {"start": "start_sample", "stop": "stop_sample"}
_PARQUET_BATCH_ROWS = 1024


class ManifestTable(NamedTuple):
    path: Path
    table: Table
    roles: dict[str, str]
    """The name of the column for each of audio, text, speaker and so on that there is."""
    embedded: Sequence[ParquetCell]
    """Where each row's audio lies, if a Parquet file holds it."""
    fields: Sequence[FieldValues]
    """Of each row, if any are asked for."""
    unread: list[str]
    """The named columns that have no role, are no field and are not known clutter."""
    embedded_target: str | None
    """The column of a Parquet file that holds the targets themselves, as the file spells it."""
    numbering: Numbering


def read_manifest(path: Path, mapped: Columns, found: Discovery) -> ManifestTable:
    embedded = SpillingList[ParquetCell]()
    nested: dict[str, str] = {}
    embedded_target = None
    if is_parquet(path):
        table, embedded_target = _parquet_table(path, mapped, embedded)
    elif is_json(path):
        table = _json_table(path, nested, found)
    else:
        first_line = re.split(r"[,;\t|]", read_head(path).strip().partition("\n")[0])  # To show if it is no header.
        table = read_table(path, lambda columns: "audio" in roles_by_name(columns, mapped)) or Table(first_line, [])
    roles = _checked_roles(path, table.columns, mapped) | nested
    roles = roles_by_content(table, roles, mapped, can_cut=not embedded)
    channels = ChannelColumn(path, table, roles, is_embedded=bool(embedded))
    # `fields: all` goes on storing a column of channels that the config does not name.
    taken = dict(roles)
    if not mapped.channel and "channel" not in named_fields(found) and channels.picks_channels(found):
        roles["channel"] = "channel"
        found.notes["rows that take the one channel that their column `channel` names"] += len(table.rows)
        taken |= as_clutter(["channel"], found)

    # Hugging Face's datasets repeat the name of embedded audio in a column of its own.
    clutter = [name for name in table.columns if is_clutter(name) or (embedded and name in ("path", "file"))]
    fields = SpillingList[FieldValues]()
    if chosen := found.columns.choose(table.columns, taken | as_clutter(clutter, found)):
        typed = is_parquet(path)
        for record in _records_with_fields(path, table, chosen, found.columns):
            values = {column_of_key(key): value for key, value in record.items()}
            fields.append(found.columns.of_row(chosen, values, typed=typed))
    used = {"", *roles.values(), *chosen.values(), *clutter}
    unread = [name for name in table.columns if name not in used and not name.startswith(UNNAMED)]
    numbering = channels.numbering(found) if "channel" in roles else Numbering(0, True)
    return ManifestTable(path, table, roles, embedded, fields, unread, embedded_target, numbering)


def _checked_roles(path: Path, columns: list[str], mapped: Columns) -> dict[str, str]:
    roles = roles_by_name(columns, mapped)
    for role, name in mapped:
        if role not in roles and (name or role == "audio"):
            headerless = "" if name else " A list with no header goes into `preprocess.source.transcripts`."
            raise ConfigError(
                f"{path} has no column {f'named {name!r}' if name else 'of audio'}; it has: "
                f"{', '.join(columns):.300}. Name the right one in `preprocess.source.columns.{role}`.{headerless}"
            )
    return roles


def _records_with_fields(
    path: Path, table: Table, chosen: dict[str, str], columns: FieldColumns
) -> Iterable[dict[str, Any]]:
    """One for each row. JSON and Parquet are read again, since a row's cells are only text."""
    if is_parquet(path):
        return _parquet_records(path, chosen, columns)
    if is_json(path):  # Its faulty lines are already rejected.
        return (_without_nesting(record, {}) for _, record in read_records(path, Discovery()))
    return (row.cells for row in table.rows)


def _json_table(path: Path, nested: dict[str, str], found: Discovery) -> Table:
    faults = len(found.rejected)
    keys: dict[str, Any] = {}
    rows = SpillingList[Row]()
    for line, record in read_records(path, found):
        flat = _without_nesting(record, nested)
        keys |= flat
        rows.append(_row(line, flat))
    if not rows and found.rejected[faults:]:
        raise BadFile(path, found.rejected[faults].reason)
    return table_of(list(dict.fromkeys(map(column_name, keys))), rows)


def _without_nesting(record: dict[str, Any], roles: dict[str, str]) -> dict[str, Any]:
    """Spread SpeechBrain's way to name part of a file over three columns, and add their roles to `roles`."""
    part = record.get("wav")
    if not isinstance(part, dict) or "file" not in part:
        return record
    roles |= {"start": _NESTED_TIMES["start"], "end": _NESTED_TIMES["stop"]}
    times = {column: part.get(key) for key, column in _NESTED_TIMES.items()}
    return record | times | {"wav": part["file"], _NESTED_TIMES["start"]: part.get("start", 0)}


def _row(line: int, record: dict[str, Any]) -> Row:
    # Hugging Face nests a file's name as {"path": ...}.
    values = {column_of_key(key): each.get("path") if isinstance(each, dict) else each for key, each in record.items()}
    filled = ((key, value) for key, value in values.items() if value is not None and value == value)
    return Row(line, {key: cell for key, value in filled if (cell := str(value).strip())}, 0)


def _parquet_table(path: Path, mapped: Columns, embedded: SpillingList[ParquetCell]) -> tuple[Table, str | None]:
    """Its rows have the cells that have a role, or may turn out to. With it comes the column of embedded targets."""
    with open_parquet(path) as file:
        spelt = {column_name(name): name for name in file.schema_arrow.names}
        roles = roles_by_name(list(spelt), mapped)
        if "audio" not in roles:
            return Table(list(spelt), []), None
        audio = spelt[roles["audio"]]
        parts = _parts_of(kind := file.schema_arrow.field(audio).type)
        holds_audio = _holds_audio(kind)
        target = spelt.get(roles.get("target", ""))
        target = target if target and _holds_audio(file.schema_arrow.field(target).type) else None
        if target and not holds_audio:
            raise ConfigError(
                f"{path} holds its targets itself, and only the names of its audio files. Store both in the same way."
            )
        wanted = {spelt[name] for name in spelt if name in roles.values() or may_have_role(name) or UNNAMED in name}
        wanted -= {target, audio if holds_audio else None}
        wanted |= {f"{audio}.path"} if holds_audio and "path" in parts else set()
        rows = SpillingList[Row]()
        for group in range(file.num_row_groups):
            facts = file.metadata.row_group(group)
            records = _in_rows(file, sorted(wanted), [group]) if wanted else repeat({}, facts.num_rows)
            for number, record in enumerate(records):
                rows.append(_row(len(rows) + 1, record))
                if holds_audio:
                    embedded.append(ParquetCell(audio, group, number, facts.total_byte_size))
    return table_of(list(spelt), rows), target


def _parts_of(kind: Any) -> list[str]:
    return [kind.field(number).name for number in range(kind.num_fields)]


def _holds_audio(kind: Any) -> bool:
    return "binary" in str(kind) or "array" in _parts_of(kind)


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
        yield from _in_rows(file, wanted) if wanted else ()


def _in_rows(file: Any, columns: list[str], groups: list[int] | None = None) -> Iterator[dict[str, Any]]:
    """In small batches, since a row group may have a million rows."""
    for batch in file.iter_batches(_PARQUET_BATCH_ROWS, groups, columns, use_threads=False):
        yield from batch.to_pylist()
