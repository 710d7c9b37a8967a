"""Turns the records of tars, TFRecords and Arrow files into utterances, as if they were a manifest's rows."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from feedline.config.source import SourceSettings
from feedline.errors import BadFile, ConfigError
from feedline.preprocess.sources.discovery import CHECK, Discovery
from feedline.preprocess.sources.locate import locate
from feedline.preprocess.sources.split_names import split_folders, split_in_cell
from feedline.preprocess.sources.walk import folder_of
from feedline.preprocess.speech.channels import COUNTED_FROM_0, numbering_of
from feedline.preprocess.speech.columns import (
    AUDIO_NAMES,
    TARGET_NAMES,
    as_clutter,
    is_clutter,
    roles_by_name,
    unit_in_name,
)
from feedline.preprocess.speech.files import AUDIO_FOLDERS
from feedline.preprocess.speech.reading import audio_of, read_unit
from feedline.preprocess.speech.segment_times import span_of
from feedline.preprocess.speech.utterances import Packed, Span, TargetAudio, Utterance, add_utterance
from feedline.preprocess.spill.containers import SpillingList
from feedline.preprocess.spill.texts import hashes_of, is_repeated
from feedline.utils.formatting import column_name

OPAQUE = {"opaque": True}
"""Stands for a value that can be neither a text nor a field, such as a file or a long list."""

_SUFFIX = re.compile(r"\.(tar|tgz|arrow|tfrec\w*|records?)(\.gz)?$")
# Not `original_sample_rate` or the like, which tells where the audio came from.
_RATE = re.compile(r"(.*/|audio[_.])?sampl(e|ing)_?rate|(.*/|audio[_.])sr")
# These may also name a rating or the like, so they count only where their value looks like a sample rate.
_AMBIGUOUS_RATES = ("sr", "fs", "rate")
_HERTZ = re.compile(r"[1-9]\d{3,6}(\.0*)?")
_CHANNEL_COUNT = re.compile(r"(.*/)?(num_|n_)?channels")
_FACTS = ("sample_rate", "sampling_rate")
_UNREAD_AUDIO = "they hold audio; name one as `audio` or `target` in `preprocess.source.columns`"


class Record(NamedTuple):
    """One example of a pack. Its columns are named as `column_name` spells them."""

    place: str
    """What messages call it, such as `record 3`."""
    values: dict[str, Any]
    """Of every column."""
    blobs: Mapping[str, Packed]
    """The columns that could be read as audio."""
    sounds: tuple[str, ...]
    """The columns that are known to be audio, whatever they are called."""
    key: str = ""
    """Its id, in a format that gives each record one."""
    number: int = 0
    """Else its place in the pack, from 1."""
    file_names: Mapping[str, str] = {}
    """The file that the audio of a column was packed from."""


class _Name(NamedTuple):
    """The ids that an example may get."""

    given: str | None
    own: str | None
    """The record's key, or the name of its audio."""
    unique: str


class _Schema(NamedTuple):
    roles: dict[str, str]
    chosen: dict[str, str]


class PackedRows:
    """Call `add` for each pack of a source, and then `finish`."""

    def __init__(self, source: SourceSettings, found: Discovery, *, typed: bool, has_paths: bool = False) -> None:
        """With `typed`, the format tells text from numbers. With `has_paths`, a text may name an audio file."""
        self._source = source
        self._found = found
        self._typed = typed
        self._has_paths = has_paths
        self.mapped = {role: column_name(name) for role, name in source.columns if name}
        """The columns that the config names, by role."""
        self._schemas: dict[tuple[tuple[str, ...], ...], _Schema] = {}
        self._names = SpillingList[_Name]()
        self._channels = SpillingList[tuple[str | None, str]]()
        """The cell and the record's place for each of `found.sources`, if there is a column of channels."""

    def add(self, pack: Path, split: str | None, records: Iterable[Record]) -> None:
        self._found.mark_read(pack)
        pack_id = _SUFFIX.sub("", pack.relative_to(folder_of(self._source)).as_posix())
        with self._found.rejecting_bad_files():
            for record in records:
                try:
                    self._add(pack, split, record, f"{pack_id}/{record.key or f'{record.number:07}'}")
                except BadFile as error:  # The parsers of cells speak of a table's lines.
                    self._found.reject(error.path, error.reason.replace(f"line {record.number}", record.place, 1))

    def finish(self) -> None:
        self._check_columns()
        self._settle_ids()
        self._settle_splits()
        self._settle_channels()

    def _add(self, pack: Path, split: str | None, record: Record, unique_id: str) -> None:
        roles, chosen = self._schema_of(record)
        for role in ("audio", *self.mapped):
            if role not in roles:
                name = f"named {self.mapped[role]!r}" if role in self.mapped else "that is plainly its audio"
                cause = f"{record.place} has nothing {name}, only {', '.join(record.values):.200}"
                raise BadFile(pack, f"{cause}; add it, or set `preprocess.source.columns.{role}`")
        cells = {role: _text_in(record, roles[role], pack) for role in roles.keys() - {"audio", "target", "rate"}}
        if "text" in cells and not cells["text"]:
            raise BadFile(pack, f"{record.place} has no transcript; add it, or remove the record")
        path, cell = self._audio(pack, record, "audio", roles, cells)
        target = TargetAudio.at(*self._audio(pack, record, "target", roles, cells)) if "target" in roles else None
        span = Span()
        if self._cuts:
            unit = unit_in_name(roles.get("start", "")) or unit_in_name(roles.get("end", "")) or "seconds"
            span = span_of(cells, unit, pack, record.number, is_only_row=True)
        split = split_in_cell(cells.get("split"), pack, record.number) or split
        fields = self._found.columns.of_row(chosen, record.values, typed=self._typed)
        place = len(self._found.sources)
        add_utterance(
            self._found, unique_id, path, cells.get("text"), cells.get("speaker"), split, span, cell, fields, target
        )
        if len(self._found.sources) > place:
            file_name = record.file_names.get(roles["audio"]) if cell else path.name
            given = cells.get("id") if "id" in self.mapped or not record.key else None
            self._names.append(_Name(given, record.key or (file_name and PureWindowsPath(file_name).stem), unique_id))
            if "channel" in cells:
                self._channels.append((cells["channel"], record.place))

    @property
    def _cuts(self) -> bool:
        """Packed audio is mostly cut already, and its times only tell where it came from."""
        return "start" in self.mapped or "end" in self.mapped

    def _audio(
        self, pack: Path, record: Record, role: str, roles: dict[str, str], cells: dict[str, str | None]
    ) -> tuple[Path, Packed | None]:
        column = roles[role]
        if not (blob := record.blobs.get(column)):
            name = record.file_names.get(column) or record.values[column]
            if self._has_paths and name and isinstance(name, str):
                return locate(pack, record.number, name, AUDIO_FOLDERS), None
            cause = f"{record.place} has neither an audio file nor samples in {column!r}"
            raise BadFile(pack, f"{cause}; add them, or set `preprocess.source.columns.{role}`")
        if blob.encoding == "file":
            return pack, blob
        if blob.encoding != "npy" and cells.get("channel_count") not in (None, "1"):
            cause = f"{record.place} has the samples of several channels in one list, in an unknown order"
            raise BadFile(pack, f"{cause}; store the bytes of audio files instead")
        return pack, blob._replace(rate=blob.rate or self._rate_of(pack, record))

    def _rate_of(self, pack: Path, record: Record) -> int:
        free = [name for name in record.values if name not in self.mapped.values()]
        for column in filter(_RATE.fullmatch, free):
            if cell := _text_in(record, column, pack):
                if not re.fullmatch(r"[1-9]\d{0,6}(\.0*)?", cell):
                    cause = f"{record.place} has {cell!r:.40} in {column!r}, which is no sample rate"
                    raise BadFile(pack, f"{cause}; give a whole number of hertz, or leave it empty")
                return int(float(cell))
        for column in (name for name in _AMBIGUOUS_RATES if name in free):
            with contextlib.suppress(BadFile):  # Several values are no rate either.
                if _HERTZ.fullmatch(cell := _text_in(record, column, pack) or ""):
                    return int(float(cell))
        if not self._source.sample_rate:
            raise BadFile(pack, f"{record.place} has samples, and no rate; set `preprocess.source.sample_rate`")
        return self._source.sample_rate

    def _schema_of(self, record: Record) -> _Schema:
        key = tuple(record.values), tuple(record.blobs), record.sounds
        if key not in self._schemas:
            roles = self._roles_of(record)
            columns = self._found.columns
            # Audio often comes with the name that it had as a file, and with what its header says.
            clutter = (name for name in record.values if is_clutter(name) or name in (*AUDIO_NAMES, *_FACTS))
            taken = roles | as_clutter((name for name in clutter if name not in record.sounds), self._found)
            if unread := [name for name in record.sounds if name not in roles.values()]:
                columns.leave_unread(unread, _UNREAD_AUDIO, warn=True)
            taken |= {f"sound {name}": name for name in unread}
            self._schemas[key] = _Schema(roles, columns.choose(record.values, taken))
        return self._schemas[key]

    def _roles_of(self, record: Record) -> dict[str, str]:
        roles = roles_by_name(list(record.values), self._source.columns)
        for role in () if self._cuts else ("start", "end"):
            roles.pop(role, None)
        free = [name for name in record.values if name not in self.mapped.values()]
        for name in TARGET_NAMES:
            if name in free and name in record.sounds:
                roles.setdefault("target", name)
        if "audio" not in self.mapped:
            path_column = roles.pop("audio", None)
            sounds = [name for name in record.sounds if name in free and name != roles.get("target")]
            # `wav` and `flac` are both the usual member of a WebDataset, so neither is the obvious one.
            names = (name for name in (*AUDIO_NAMES, "waveform") if name in free and not (name == "wav" and sounds))
            usual = [name for name in names if name in record.blobs or name in sounds]
            if audio := usual or (sounds if len(sounds) == 1 else []):
                roles["audio"] = audio[0]
            elif self._has_paths and path_column and not sounds:
                roles["audio"] = path_column
        blobs = (record.blobs.get(roles.get(role, "")) for role in ("audio", "target"))
        has_samples = any(blob and blob.encoding != "file" for blob in blobs)
        for role, pattern in (("rate", _RATE), ("channel_count", _CHANNEL_COUNT)) if has_samples else ():
            if column := next(filter(pattern.fullmatch, free), None):
                roles[role] = column
        if has_samples and (column := next((name for name in _AMBIGUOUS_RATES if name in free), None)):
            roles.setdefault("rate", column)
        return roles

    def _check_columns(self) -> None:
        """A column that no record has is a fault of the config, and not one of each record."""
        columns = ", ".join(dict.fromkeys(name for names, *_ in self._schemas for name in names))
        roles = {role for schema in self._schemas.values() for role in schema.roles}
        for role in ("audio", *self.mapped) if self._schemas else ():
            if role not in roles:
                name = f"named {self.mapped[role]!r}" if role in self.mapped else "that is plainly the audio"
                raise ConfigError(
                    f"the records of {self._source} have nothing {name}; they have: {columns:.300}. "
                    f"Name the right one in `preprocess.source.columns.{role}`."
                )
        unread = ", ".join(name for names in self._found.columns.unread().values() for name in names)
        if unread and "text" not in roles and not self._source.fields:
            advice = f"if it is among {unread:.100}, name it in `preprocess.source.columns.text`"
            self._found.notes[f"{CHECK}sources with no column of text; {advice}"] += 1

    def _settle_ids(self) -> None:
        """Writers often number each pack's records from 0, and in FLEURS `id` numbers the sentences."""
        hashes = hashes_of(each for name in self._names for each in (name.given, name.own))
        given_repeats = is_repeated(hashes[::2])
        own_repeats = is_repeated(hashes[1::2])
        examples = self._found.take_sources()
        for place, (given, own, unique) in enumerate(self._names):
            example_id = own if own and not own_repeats[place] else unique
            if given and (not given_repeats[place] or "id" in self.mapped):
                example_id = given
            elif given or (own and own_repeats[place]):
                example_id = f"{given}-{example_id}" if given else example_id
                self._found.notes["records whose id repeats, and got one that also tells where they lie"] += 1
            forms = [each for each in (own, unique) if each]
            forms += [given, *(f"{given}-{each}" for each in forms)] if given else []
            self._found.other_ids.extend(each for each in forms if each != example_id)
            self._found.sources.append(replace(examples[place], id=example_id))

    def _settle_splits(self) -> None:
        sources = self._found.sources
        if not any(sources.splits()):  # The keys in a tar may be paths.
            splits = split_folders(map(_folder_of_key, self._names), Path("/"))
            for place, name in enumerate(self._names if splits else ()):
                sources.set_split(place, splits[_folder_of_key(name)])
        elif count := int(sources.is_in_split(None).sum()):
            advice = "give those files as a source of their own, with `split`"
            self._found.notes[f"{CHECK}records that name no split, unlike others, and go to train; {advice}"] += count

    def _settle_channels(self) -> None:
        last_places = {cell: place for place, (cell, _) in enumerate(self._channels) if cell}
        if not last_places:
            return
        examples = self._found.take_sources()
        counts = []
        for cell, place in last_places.items():
            with contextlib.suppress(BadFile):
                counts.append((cell, audio_of(examples[place], read_unit(examples[place]), []).frames.shape[1]))
        numbering = numbering_of(last_places, counts)
        if not numbering.is_certain:
            self._found.notes[COUNTED_FROM_0] += 1
        for example, (channel_cell, record) in zip(examples, self._channels, strict=True):
            assert isinstance(example, Utterance)
            with self._found.rejecting_bad_files():
                channel = numbering.channel_in(channel_cell, example.path, record)
                self._found.sources.append(replace(example, span=example.span._replace(channel=channel)))


def _folder_of_key(name: _Name) -> Path:
    """One path for all the keys of a folder, since they have one split."""
    return Path("/", name.own or "").parent / "_"


def _text_in(record: Record, column: str, pack: Path) -> str | None:
    value = record.values[column]
    if isinstance(value, list) and len(value) <= 1:  # LAION's datasets put their texts into a list.
        value = value[0] if value else None
    if isinstance(value, list | dict):
        cause = f"{record.place} has something other than one number or UTF-8 text in {column!r}"
        raise BadFile(pack, f"{cause}; correct it, or name another column in `preprocess.source.columns`")
    return None if value is None or value != value else str(value).strip()
