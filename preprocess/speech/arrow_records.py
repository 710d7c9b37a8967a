"""The rows of an Arrow stream that Hugging Face's datasets wrote. Audio is not read: a row tells where it lies."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.errors import BadFile
from feedline.preprocess.sources.fields import MAX_ARRAY_VALUES
from feedline.preprocess.sources.packs import open_pack, refuse_if_remote
from feedline.preprocess.speech.files import starts_like_audio
from feedline.preprocess.speech.packed_rows import OPAQUE, Record
from feedline.preprocess.speech.utterances import Packed
from feedline.utils.formatting import column_name

_END_MARK = b"\xff\xff\xff\xff\0\0\0\0"


class _Column(NamedTuple):
    """One column of a batch, with an entry for each row in each list that it has."""

    values: list[Any]
    blobs: list[Packed | None] | None = None
    file_names: list[str | None] | None = None
    is_sound: bool = False


def arrow_records(path: Path) -> Iterator[Record]:
    number = 0
    refuse_if_remote([path])
    try:
        with open_pack(path), pa.memory_map(str(path)) as file:
            whole = file.read_buffer()
            reader = pa.ipc.open_stream(whole)
            if whole[-len(_END_MARK) :].to_pybytes() != _END_MARK:  # Arrow takes a cut between batches for the end.
                raise ValueError("it has no end mark")
            features = json.loads((reader.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
            features = features.get("features", {})
            for batch in reader:
                batch.validate(full=True)
                columns = {
                    column_name(name): _column(array, features.get(name), whole)
                    for name, array in zip(batch.schema.names, batch.columns, strict=True)
                }
                for row in range(batch.num_rows):
                    number += 1
                    yield _record(columns, row, number)
    except (pa.ArrowException, ValueError) as error:
        cause = f"is damaged, cut short or no Arrow stream ({error!s:.100})"
        raise BadFile(path, f"{cause}; copy or save the dataset again") from None


def _record(columns: dict[str, _Column], row: int, number: int) -> Record:
    place = f"row {number}"
    values = {name: column.values[row] for name, column in columns.items()}
    blobs = {
        name: blob._replace(name=f"{place}/{name}")
        for name, column in columns.items()
        if column.blobs and (blob := column.blobs[row])
    }
    names = {name: text for name, column in columns.items() if column.file_names and (text := column.file_names[row])}
    sounds = tuple(name for name, column in columns.items() if column.is_sound)
    return Record(place, values, blobs, sounds, number=number, file_names=names)


def _column(array: Any, feature: Any, whole: Any) -> _Column:
    """`feature` is what the datasets library says of it, and `whole` is the mapped file."""
    feature = feature if isinstance(feature, dict) else {}
    opaque = [OPAQUE] * len(array)
    if feature.get("_type") == "ClassLabel":
        names = dict(enumerate(feature.get("names", ())))  # -1 is an example without a label.
        return _Column([names.get(number) for number in array.to_pylist()])
    if pa.types.is_struct(array.type):
        parts = dict(zip((part.name for part in array.type), array.flatten(), strict=True))
        file_names = parts["path"].to_pylist() if "path" in parts else None
        if "bytes" in parts:
            inner = _column(parts["bytes"], None, whole)
            return _Column(opaque, inner.blobs, file_names, inner.is_sound or feature.get("_type") == "Audio")
        if "array" in parts and "sampling_rate" in parts:
            pairs = zip(_blobs(parts["array"], whole), parts["sampling_rate"].to_pylist(), strict=True)
            return _Column(opaque, [blob and blob._replace(rate=rate or 0) for blob, rate in pairs], file_names, True)
        return _Column(opaque)
    if _is_binary(array.type):
        blobs = _blobs(array, whole)
        first = next(filter(None, blobs), None)
        return _Column(opaque, blobs, is_sound=bool(first and starts_like_audio(memoryview(whole)[first.offset :])))
    if _is_list(array.type):
        is_short = not array.type.value_type.num_fields and np.diff(_offsets(array)).max(initial=0) <= MAX_ARRAY_VALUES
        return _Column(array.to_pylist() if is_short else opaque, _blobs(array, whole))
    return _Column(opaque if array.type.num_fields or isinstance(array, pa.ExtensionArray) else array.to_pylist())


def _blobs(array: Any, whole: Any) -> list[Packed | None]:
    """Where each row's bytes or numbers lie in the file. The array is a view of it, so addresses tell."""
    if _is_binary(array.type):
        data = array.buffers()[2]
        encoding = "file"
        width = 1
    elif _is_list(array.type) and _are_samples(array.values):
        data = array.values.buffers()[1]
        dtype = np.dtype(array.values.type.to_pandas_dtype())
        encoding = dtype.str
        width = dtype.itemsize
    else:
        data = None
    if data is None or not data.size:
        return [None] * len(array)
    if not 0 <= (start := data.address - whole.address) < whole.size:
        raise ValueError("it is compressed")
    offsets = (start + width * _offsets(array)).tolist()
    return [
        Packed("", offsets[row], offsets[row + 1] - offsets[row], encoding=encoding) if is_valid else None
        for row, is_valid in enumerate(array.is_valid().to_pylist())
    ]


def _offsets(array: Any) -> Any:
    if pa.types.is_fixed_size_list(array.type):
        return np.arange(len(array) + 1) * array.type.list_size
    is_large = pa.types.is_large_binary(array.type) or pa.types.is_large_list(array.type)
    if not len(array):
        return np.zeros(1, np.int64)
    return np.frombuffer(array.buffers()[1], np.int64 if is_large else np.int32, len(array) + 1).astype(np.int64)


def _is_binary(kind: Any) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _are_samples(values: Any) -> bool:
    return bool(pa.types.is_floating(values.type) or pa.types.is_signed_integer(values.type)) and not values.null_count
