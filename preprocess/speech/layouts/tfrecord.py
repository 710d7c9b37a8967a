"""Other people's TFRecords of `tf.train.Example`, plain or gzipped. A feature is a column."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from feedline.config.source import SourceSettings
from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.fields import MAX_ARRAY_VALUES
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.mirror import is_placeholder
from feedline.preprocess.sources.packs import is_gzipped, open_pack, reject_missing_parts
from feedline.preprocess.sources.split_names import split_of
from feedline.preprocess.sources.tf_examples import (
    TFRecord,
    features_of,
    is_named_like_tfrecord,
    numbers_in,
    read_tfrecords,
    starts_with_record,
    values_in,
)
from feedline.preprocess.sources.walk import folder_of
from feedline.preprocess.speech.files import AUDIO_SUFFIXES, starts_like_audio
from feedline.preprocess.speech.packed_rows import OPAQUE, PackedRows, Record
from feedline.preprocess.speech.utterances import Packed
from feedline.utils.formatting import column_name

MARKER = "TFRecords of tf.train.Example"
_NUMBERED = re.compile(r".*\d-of-\d+(\.gz)?")
_LONGEST_NUMBER_BYTES = 11


def recognises(source: SourceSettings, files: FileList) -> bool:
    return any(_packs(source, files))


def discover(source: SourceSettings, files: FileList, found: Discovery) -> None:
    packs = list(_packs(source, files))
    rows = PackedRows(source, found, typed=True)
    for path in packs:
        rows.add(path, split_of(path, folder_of(source)), _records(path, found))
    rows.finish()
    reject_missing_parts(packs if source.root.is_dir() else (), found)
    found.mark_clutter(path for path in files.with_endings(".idx", ".index") if path.suffix in (".idx", ".index"))


def _packs(source: SourceSettings, files: FileList) -> Iterator[Path]:
    """A file without a usual name counts if it starts as one, and was named as the source or with the layout."""
    is_named = not source.root.is_dir() or (source.layout or "").lower() == "tfrecord"
    if not is_named:  # Most files of a large folder end in these, and no usual name does.
        files = files.without(files.with_endings(*AUDIO_SUFFIXES, ".txt", ".json").hashes())
    for path in files.names():
        name = os.path.basename(path)
        if is_named_like_tfrecord(name) or ((is_named or _NUMBERED.fullmatch(name)) and _starts_as_one(Path(path))):
            yield Path(path)


def _starts_as_one(path: Path) -> bool:
    if not is_placeholder(path):
        with contextlib.suppress(BadFile), open_pack(path) as stream:
            return starts_with_record(stream)
    return False


def _records(path: Path, found: Discovery) -> Iterator[Record]:
    with open_pack(path) as stream:
        for record in read_tfrecords(stream, path):
            if not record.is_intact:
                found.reject(path, f"record {record.number} is damaged, and fails its checksum; replace the file")
                continue
            try:
                parsed = _parse(record, is_gzipped(stream))
            except ValueError as error:
                found.reject(path, f"record {record.number} is no tf.train.Example ({error!s:.100}); write it as one")
            else:
                yield parsed


def _parse(record: TFRecord, gzipped: bool) -> Record:
    message = record.message
    place = f"record {record.number}"
    values: dict[str, Any] = {}
    blobs = {}
    sounds = []
    # A map's order differs from one record to the next.
    for name, feature in sorted(features_of(message).items()):
        column = column_name(name)
        if feature is None:
            values[column] = None
            continue
        kind, start, end = feature
        if kind == "bytes_list":
            parts = values_in(message, feature)
            values[column] = _text(message[slice(*parts[0])]) if len(parts) == 1 else OPAQUE if parts else None
            if values[column] is not OPAQUE or len(parts) > 1:
                continue
            ((start, end),) = parts
            sounds += [column] if starts_like_audio(message[start : start + 12]) else []
        elif end - start > MAX_ARRAY_VALUES * _LONGEST_NUMBER_BYTES:
            values[column] = OPAQUE
        else:
            numbers = numbers_in(message[start:end], kind).tolist()
            values[column] = numbers[0] if len(numbers) == 1 else numbers or None
            if len(numbers) <= 1:
                continue
        encoding = "file" if kind == "bytes_list" else kind
        blobs[column] = Packed(f"{place}/{name}", record.offset + start, end - start, gzipped, encoding)
    return Record(place, values, blobs, tuple(sounds), number=record.number)


def _text(data: bytes) -> Any:
    try:
        return OPAQUE if b"\0" in data else data.decode()
    except UnicodeError:
        return OPAQUE
