"""Arrow tables that are larger than memory. Each column is one array, mapped from a temporary file."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.preprocess.spill.file import SpillFile, release_pages

_BATCH_ROWS = 8192
_WRITE_BYTES = 1 << 23
_ALIGNMENT = 64


def spilled_table(parts: Iterable[Any]) -> Any:
    """Join tables of one schema. It may have numbers, `large_string`, and `large_list` of numbers."""
    columns: dict[str, _SpilledColumn] = {}
    # One file for all columns, which may be more than a process can have descriptors.
    interleaved = SpillFile()
    for part in parts:
        columns = columns or {field.name: _SpilledColumn(field.type, interleaved) for field in part.schema}
        for name, column in columns.items():
            for chunk in part[name].chunks:
                column.append(chunk)
    joined = SpillFile()
    for column in columns.values():
        column.copy_to(joined)
    content = pa.py_buffer(joined.mapped())
    return pa.table({name: column.array_in(content) for name, column in columns.items()})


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


class _SpilledBuffer:
    """It is written in pieces, between those of other buffers, and then copied to one place."""

    def __init__(self, file: SpillFile) -> None:
        self._file = file
        self._pieces: list[tuple[int, int]] = []
        self.place = slice(0)

    def append(self, data: Any) -> None:
        start = self._file.size
        self._file.append(data)
        self._pieces.append((start, self._file.size))

    def copy_to(self, target: SpillFile) -> None:
        target.append(bytes(-target.size % _ALIGNMENT))
        start = target.size
        for piece in self._pieces:
            target.append(self._file.read(*piece))
        self.place = slice(start, target.size)


class _SpilledColumn:
    def __init__(self, arrow_type: Any, file: SpillFile) -> None:
        self._type = arrow_type
        self._is_list = pa.types.is_large_list(arrow_type)
        self._values = _SpilledBuffer(file)
        self._offsets = _SpilledBuffer(file) if self._is_list or arrow_type == pa.large_string() else None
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

    def copy_to(self, target: SpillFile) -> None:
        for buffer in filter(None, (self._offsets, self._values)):
            buffer.copy_to(target)

    def array_in(self, content: Any) -> Any:
        """`content` is that of the file that it was copied to."""
        validity = None
        if self._null_rows:
            is_valid = np.ones(self._length, bool)
            is_valid[np.concatenate(self._null_rows)] = False
            validity = pa.py_buffer(np.packbits(is_valid, bitorder="little"))
        values = content[self._values.place]
        if not self._offsets:
            return pa.Array.from_buffers(self._type, self._length, [validity, values])
        offsets = content[self._offsets.place]
        if not self._is_list:
            return pa.Array.from_buffers(self._type, self._length, [validity, offsets, values])
        items = pa.Array.from_buffers(self._type.value_type, self._value_count, [None, values])
        return pa.Array.from_buffers(self._type, self._length, [validity, offsets], children=[items])
