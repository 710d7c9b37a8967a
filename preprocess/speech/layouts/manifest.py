"""Manifests with a row an utterance: NeMo's, SpeechBrain's, any table with mapped columns, and Parquet with audio."""

import os
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import compress
from pathlib import Path, PureWindowsPath

import numpy as np
from numpy.typing import NDArray

from feedline.config.source import Columns, SourceSettings
from feedline.config.splits import TRAIN
from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import CHECK, Discovery
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.locate import as_listed, locate
from feedline.preprocess.sources.source import NO_FIELDS
from feedline.preprocess.sources.split_names import split_in_cell, split_of, split_of_folder
from feedline.preprocess.sources.table import Row, find_header, is_parquet, open_parquet, table_suffix
from feedline.preprocess.sources.walk import folder_of
from feedline.preprocess.speech.columns import Unit, has_several_values, roles_by_name
from feedline.preprocess.speech.files import AUDIO_FOLDERS, audio_files, is_audio
from feedline.preprocess.speech.manifest_table import ManifestTable, read_manifest
from feedline.preprocess.speech.records import JSON_SUFFIXES, is_json
from feedline.preprocess.speech.segment_times import durations_tell_the_ends, span_of, time_unit
from feedline.preprocess.speech.tarred import SHARDED_MANIFESTS, TarredAudio, folder_of_tars
from feedline.preprocess.speech.utterances import (
    ParquetCell,
    Span,
    TargetAudio,
    TarMember,
    add_utterance,
    segment_id,
    unlisted_audio,
)
from feedline.preprocess.spill.containers import SpillingList
from feedline.preprocess.spill.texts import hashes_of, is_among, is_repeated
from feedline.utils.formatting import column_name
from feedline.utils.textfile import read_head

MARKER = "a CSV, TSV, JSON or Parquet table with columns of audio and text"
TABLE_ENDINGS = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet", ".pq", *JSON_SUFFIXES)
_AS_THE_SOURCE = "to read one, give it as `preprocess.source.path`"


def recognises(source: SourceSettings, files: FileList) -> bool:
    if source.root.is_file():
        return bool(_manifests(source, files))
    return any(fits for _, _, fits in _tables(source, files))


def discover(source: SourceSettings, files: FileList, found: Discovery) -> None:
    found.layout = "manifest"
    root = folder_of(source)
    manifests = _manifests(source, files)
    _name_other_tables(files, manifests, root, found)
    tarred = {folder: TarredAudio(folder, found) for folder in set(map(folder_of_tars, manifests))}
    own_ids = SpillingList[tuple[int, str]]()
    for path, split in _tables_to_read(manifests, root, found).items():
        found.mark_read(path)
        rows = _Rows(read_manifest(path, source.columns, found), root, tarred[folder_of_tars(path)], found)
        rows.add_all(source.columns, split)
        if not source.columns.id:
            own_ids.extend(rows.own_ids)
    _tell_ids_apart(own_ids, found)
    for tars in tarred.values():
        tars.account_for(files)
    for path in unlisted_audio(files, found):
        found.reject(path, "has no transcript: no manifest names it; add it, or give the manifest itself as the source")


def is_manifest(path: Path) -> bool:
    return table_suffix(path) in (".csv", ".tsv") or is_json(path) or is_parquet(path)


def peek_roles(path: Path, mapped: Columns) -> dict[str, str]:
    """The roles that a file's columns have, from its start alone."""
    if is_parquet(path):
        try:
            with open_parquet(path) as file:
                return roles_by_name(list(map(column_name, file.schema_arrow.names)), mapped)
        except BadFile:
            return {}
    if is_json(path):
        return roles_by_name([column_name(key) for key in re.findall(r'"([^"]+)"\s*:', read_head(path))], mapped)
    header = find_header(read_head(path).split("\n"), lambda columns: "audio" in roles_by_name(columns, mapped))
    return roles_by_name(header.columns, mapped) if header else {}


def _manifests(source: SourceSettings, files: FileList) -> list[Path]:
    if source.root.is_file():
        return (
            list(files) if is_manifest(source.root) or (source.changed("columns") and not is_audio(source.root)) else []
        )
    tables = list(_tables(source, files))
    fitting = [path for path, _, fits in tables if fits]
    # One damaged part of a Parquet dataset must be named, not passed over.
    damaged = [path for path, has_roles, _ in tables if is_parquet(path) and not has_roles]
    return sorted(fitting + damaged if any(map(is_parquet, fitting)) else fitting)


def _tables(source: SourceSettings, files: FileList) -> Iterator[tuple[Path, bool, bool]]:
    """Those that are not named after an audio file, with whether any column has a role, and all that are needed do."""
    if not (tables := files.with_endings(*TABLE_ENDINGS)):
        return
    audio = audio_files(files)
    needed = {"audio"} if source.changed("columns", "layout") or not audio else {"audio", "text"}
    for path in filter(is_manifest, tables.take(~is_among(_stem_hashes(tables), _stem_hashes(audio)))):
        roles = peek_roles(path, source.columns)
        yield path, bool(roles), needed <= roles.keys()


def _stem_hashes(files: FileList) -> NDArray[np.int64]:
    return hashes_of(name.rpartition(".")[0] for name in files.names())


def _name_other_tables(files: FileList, manifests: list[Path], root: Path, found: Discovery) -> None:
    """Plain JSON is left to the general advice, since most of it is no table."""
    advice = f"tables with no known column of audio or of text; {_AS_THE_SOURCE}, with `columns`"
    tables = files.with_endings(*TABLE_ENDINGS)
    for path in filter(is_manifest, tables.without(hashes_of(map(str, manifests)))):
        names_split = bool(split_of(root / path.name, root))
        if names_split or path.suffix.lower() != ".json":
            found.leave_unread([path], advice, warn=names_split)


def _tables_to_read(manifests: list[Path], root: Path, found: Discovery) -> dict[Path, str | None]:
    """Each with the split that its name or its folder tells."""
    folders = {path.parent for path in manifests}
    parts = {path for path in manifests if path.parent.name == SHARDED_MANIFESTS and path.parent.parent in folders}
    found.mark_clutter(parts)
    splits = {path: split_of(path, root) for path in manifests if path not in parts}
    if not any(splits.values()):
        return splits
    # A table of everything often lies beside those of the splits.
    advice = f"tables that name no split, unlike those that were read; {_AS_THE_SOURCE}"
    found.leave_unread((path for path, split in splits.items() if not split), advice, warn=True)
    return {path: split for path, split in splits.items() if split}


def _tell_ids_apart(own_ids: SpillingList[tuple[int, str]], found: Discovery) -> None:
    """In Parquet datasets such as FLEURS, `id` numbers the sentences, and several speakers read each."""
    repeats = is_repeated(hashes_of(found.sources.id_at(place) for place, _ in own_ids))
    for place, own in compress(own_ids, repeats):
        example = found.sources[place]
        found.sources[place] = replace(example, id=f"{example.id}-{own}")
        found.notes["rows whose id repeats, and got the name of their audio added to it"] += 1


class _Rows:
    """Turns the rows of one manifest into utterances."""

    def __init__(self, manifest: ManifestTable, root: Path, tarred: TarredAudio, found: Discovery) -> None:
        self._manifest = manifest
        self._listing = manifest.path
        self._homes = [os.path.join(folder, "") for folder in (root, *root.parents)]
        self._tarred = tarred
        self._found = found
        self._roles = dict(manifest.roles)
        rows = manifest.table.rows
        self._shares_its_audio = is_repeated(hashes_of(row.cells.get(self._roles["audio"]) for row in rows))
        self._unit: Unit = "seconds"
        channel = self._roles.get("channel")
        self._has_other_channels = (
            has_several_values((self._part_of(row), row.cells.get(channel)) for row in rows)
            if channel
            else np.zeros(len(rows), bool)
        )
        """For each row, whether another has the same part of its recording, and a different channel."""
        self._is_parquet = is_parquet(manifest.path)
        self._folder_splits: list[str | None] = []
        self.own_ids = SpillingList[tuple[int, str]]()
        """The place in `found.sources` of each row of a Parquet file, and its id but for the column of ids."""

    def add_all(self, mapped: Columns, split: str | None) -> None:
        if "text" not in self._roles and self._manifest.unread:
            columns = ", ".join(self._manifest.unread)
            advice = f"if it is among {columns:.100}, name it in `preprocess.source.columns.text`"
            self._found.notes[f"{CHECK}tables with no column of text; {advice}"] += 1
        if not self._manifest.embedded:
            self._settle_times(mapped)
        for number, row in enumerate(self._manifest.table.rows):
            try:
                self._add(number, row, split)
            except BadFile as error:
                self._found.reject(error.path, error.reason)
        if not split and "split" not in self._roles:
            self._split_by_folders()

    def _settle_times(self, mapped: Columns) -> None:
        rows = self._manifest.table.rows
        self._unit, is_certain = time_unit(rows, self._roles)
        # Stored stamps of such tables cover the start and the duration, so those stay in use wherever they are right.
        is_end_inferred = "end" in self._roles and "end" not in roles_by_name(self._manifest.table.columns, mapped)
        if is_end_inferred and durations_tell_the_ends(rows, self._roles, self._unit, self._first_file()):
            del self._roles["end"]
            self._unit = "seconds"
        if not is_certain:
            self._found.notes[
                f"{CHECK}tables whose `start` and `stop` were read as samples, as SpeechBrain writes them; "
                "to give the unit, end both names in _sample, _ms or _s, and name them in `preprocess.source.columns`"
            ] += 1

    def _first_file(self) -> Path | None:
        try:
            row = self._manifest.table.rows[0]
            return locate(self._listing, row.line, row.cells[self._roles["audio"]], AUDIO_FOLDERS)
        except (LookupError, BadFile):
            return None

    def _add(self, number: int, row: Row, split: str | None) -> None:
        listing = self._listing
        if row.surplus:
            raise BadFile(listing, f"line {row.line} has more cells than the header; put quotes around the text")
        cells = {role: row.cells.get(name) for role, name in self._roles.items()}
        path, cell, own = self._audio(cells["audio"], number, row.line)
        try:
            target = self._target(cells.get("target"), number, row.line)
        except BadFile as error:
            raise BadFile(path, f"its target is unusable: {error}") from None
        if "target" in cells and not target:
            raise BadFile(path, f"has no target in line {row.line} of {listing.name}; add it, or remove the line")
        if "text" in cells and not cells["text"]:
            raise BadFile(path, f"has no transcript in line {row.line} of {listing.name}; add it, or remove the line")
        split = split_in_cell(cells.get("split"), listing, row.line) or split
        folder_split = None if cell or split else _split_of_folder(own.rpartition("/")[0])
        span = Span()
        if not isinstance(cell, ParquetCell):  # Embedded audio is already cut, and its times tell where it came from.
            span = span_of(cells, self._unit, listing, row.line, is_only_row=not self._shares_its_audio[number])
        if span.listed_seconds is None and (span.start or span.end):
            own = _id_of_part(own, span)
        if "channel" in cells:
            channel = self._manifest.numbering.channel_in(cells["channel"], listing, f"line {row.line}")
            span = span._replace(channel=channel)
            if channel is not None and self._has_other_channels[number]:
                own += f"-{cells['channel']}"
        place = len(self._found.sources)
        fields = self._manifest.fields[number] if self._manifest.fields else NO_FIELDS
        example_id = cells.get("id") or own
        text = cells.get("text")
        add_utterance(self._found, example_id, path, text, cells.get("speaker"), split, span, cell, fields, target)
        if len(self._found.sources) > place:
            self._folder_splits.append(folder_split)
            if self._is_parquet and cells.get("id"):
                self.own_ids.append((place, own))

    def _part_of(self, row: Row) -> Hashable:
        return tuple(row.cells.get(self._roles[role]) for role in ("audio", "start") if role in self._roles)

    def _target(self, name: str | None, number: int, line: int) -> TargetAudio | None:
        if column := self._manifest.embedded_target:
            return TargetAudio.at(self._listing, self._manifest.embedded[number]._replace(column=column))
        if not name:
            return None
        path = locate(self._listing, line, name, AUDIO_FOLDERS)
        self._found.mark_read(path)
        return TargetAudio.at(path)

    def _audio(self, name: str | None, number: int, line: int) -> tuple[Path, ParquetCell | TarMember | None, str]:
        """The file, the place in it that holds the audio if it holds more, and an id for that audio."""
        if self._manifest.embedded:
            cell = self._manifest.embedded[number]
            if name and not self._shares_its_audio[number]:
                return self._listing, cell, PureWindowsPath(name).stem
            return self._listing, cell, f"{self._id_of(self._listing)}/{line:07}"
        if not name:
            raise BadFile(self._listing, f"line {line} names no audio; fill it in, or remove the line")
        try:
            path = locate(self._listing, line, name, AUDIO_FOLDERS)
        except BadFile:
            if not self._tarred.tars:
                raise
            return *self._tarred.find(name, self._listing, line), PureWindowsPath(name).stem
        return path, None, as_listed(self._id_of(path), name)

    def _id_of(self, path: Path) -> str:
        """Below the source, or else below the nearest folder that holds both."""
        name = str(path)
        return name.removeprefix(next(filter(name.startswith, self._homes), "")).removesuffix(path.suffix)

    def _split_by_folders(self) -> None:
        """For one table over data/train/ and data/test/, as Hugging Face's AudioFolder has it."""
        counts = Counter(self._folder_splits)
        # Among many other folders, train/ and test/ are more likely two classes.
        if TRAIN not in counts or counts.keys() <= {TRAIN, None} or 2 * counts[None] > counts.total():
            return
        sources = self._found.sources
        for place, split in enumerate(self._folder_splits, start=len(sources) - len(self._folder_splits)):
            sources.set_split(place, split)
            if not split:
                advice = "give the table a column `split`"
                self._found.notes[f"{CHECK}files outside the folders of the splits, which go to train; {advice}"] += 1


def _id_of_part(recording: str, span: Span) -> str:
    if span.in_samples:
        return "-".join([recording, *(f"{sample:09.0f}" for sample in span[:2] if sample is not None)])
    return segment_id(recording, span.start, span.end)


@lru_cache(maxsize=1024)
def _split_of_folder(folder: str) -> str | None:
    return split_of_folder(folder.split("/"))
