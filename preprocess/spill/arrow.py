"""Arrow tables that are larger than memory. Each column is one array, mapped from temporary files."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.preprocess.spill.file import SpillFile, release_pages

_BATCH_ROWS = 8192
_WRITE_BYTES = 1 << 23


def spilled_table(parts: Iterable[Any]) -> Any:
    """Join tables of one schema. It may have numbers, `large_string`, and `large_list` of numbers."""
    columns: dict[str, _SpilledColumn] = {}
    for part in parts:
        columns = columns or {field.name: _SpilledColumn(field.type) for field in part.schema}
        for name, column in columns.items():
            for chunk in part[name].chunks:
                column.append(chunk)
    return pa.table({name: column.finish() for name, column in columns.items()})


def in_batches(rows: Any) -> Iterator[Any]:
    """Slices of a table or an array. Going through a spilled table in this way keeps little of it in memory."""
    for start in range(0, len(rows), _BATCH_ROWS):
        yield rows[start : start + _BATCH_ROWS]
        release_pages()


def write_spilled_table(table: Any, path: Path) -> None:
    """As one uncompressed record batch, so that a reader can use its columns where they lie."""
    with _ReleasingWriter(io.FileIO(path, "wb")) as file, pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table.combine_chunks())


class _ReleasingWriter(io.BufferedWriter):
    def write(self, data: Any) -> int:
        whole = memoryview(data).cast("B")
        for start in range(0, len(whole), _WRITE_BYTES):
            super().write(whole[start : start + _WRITE_BYTES])
            release_pages()
        return len(whole)


class _SpilledColumn:
    def __init__(self, arrow_type: Any) -> None:
        self._type = arrow_type
        self._is_list = pa.types.is_large_list(arrow_type)
        self._values = SpillFile()
        self._offsets = SpillFile() if self._is_list or arrow_type == pa.large_string() else None
        if self._offsets:
            self._offsets.append(np.zeros(1, np.int64))
        self._length = 0
        self._value_count = 0
        self._null_rows: list[Any] = []

    def append(self, chunk: Any) -> None:
        if chunk.null_count:
            self._null_rows.append(self._length + np.flatnonzero(chunk.is_null()))
        self._length += len(chunk)
        if not self._offsets:
            self._values.append((chunk.fill_null(0) if chunk.null_count else chunk).to_numpy())
            return
        offsets = np.frombuffer(chunk.buffers()[1], np.int64)[chunk.offset : chunk.offset + len(chunk) + 1]
        values = chunk.values.to_numpy() if self._is_list else np.frombuffer(chunk.buffers()[2] or b"", np.uint8)
        self._values.append(values[offsets[0] : offsets[-1]])
        self._offsets.append(offsets[1:] - offsets[0] + self._value_count)
        self._value_count += int(offsets[-1] - offsets[0])

    def finish(self) -> Any:
        validity = None
        if self._null_rows:
            is_valid = np.ones(self._length, bool)
            is_valid[np.concatenate(self._null_rows)] = False
            validity = pa.py_buffer(np.packbits(is_valid, bitorder="little"))
        values = pa.py_buffer(self._values.mapped())
        if not self._offsets:
            return pa.Array.from_buffers(self._type, self._length, [validity, values])
        offsets = pa.py_buffer(self._offsets.mapped())
        if not self._is_list:
            return pa.Array.from_buffers(self._type, self._length, [validity, offsets, values])
        items = pa.Array.from_buffers(self._type.value_type, self._value_count, [None, values])
        return pa.Array.from_buffers(self._type, self._length, [validity, offsets], children=[items])
