"""The index: a row an example, sorted by id, with its labels and the location of each of its arrays."""

import bisect
import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

SUMMARY_PREFIX = "summary:"


class ByteRanges(NamedTuple):
    """Where one array lies, for every row."""

    shard: NDArray[np.int64]
    offset: NDArray[np.int64]
    size: NDArray[np.int64]


class Ragged(NamedTuple):
    """A column of lists: row `i` is `values[bounds[i]:bounds[i + 1]]`."""

    bounds: NDArray[np.int64]
    values: NDArray[Any]


def write_table(table: Any, path: Path) -> None:
    """As one uncompressed record batch, so that a reader can use its columns where they lie."""
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table.combine_chunks())


def read_table(path: Path) -> Any:
    """Mapped, so that all ranks on a machine share one copy."""
    with pa.memory_map(str(path)) as mapping:
        return pa.ipc.open_file(mapping).read_all()


class Index:
    def __init__(self, source: Path | bytes | mmap.mmap) -> None:
        """From a file's content, or from the file, which is then mapped and must not be written to."""
        if isinstance(source, Path):
            with source.open("rb") as file:
                source = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._content = source
        table = pa.ipc.open_file(pa.py_buffer(source)).read_all()
        self.columns = {name: table[name].chunk(0) for name in table.column_names}
        self._length: int = table.num_rows

    def __len__(self) -> int:
        return self._length

    def __contains__(self, column: str) -> bool:
        return column in self.columns

    def value(self, column: str, row: int) -> Any:
        return self.columns[column][row].as_py()

    def summary(self, name: str, row: int) -> list[float] | None:
        """None if the release that converted this row did not record it."""
        column = SUMMARY_PREFIX + name
        found = self.value(column, row) if column in self else None
        return found if isinstance(found, list) else None

    def numbers(self, column: str) -> NDArray[np.int64]:
        return np.asarray(self.columns[column].to_numpy())

    def ragged(self, column: str) -> Ragged:
        lists = self.columns[column]
        return Ragged(lists.offsets.to_numpy(), lists.values.to_numpy())

    def byte_ranges(self, array: str) -> ByteRanges:
        return ByteRanges(self.numbers("shard"), self.numbers(f"{array}_offset"), self.numbers(f"{array}_bytes"))

    def byte_ranges_of(self, arrays: Iterable[str], rows: NDArray[np.int64]) -> ByteRanges:
        """Where these arrays of these rows lie. Filler rows are left out."""
        real = rows[rows >= 0]
        columns = zip(*map(self.byte_ranges, arrays), strict=True)
        return ByteRanges(*(np.concatenate([column[real] for column in same]) for same in columns))

    def release_pages(self) -> None:
        """Planning reads whole columns once. They stay in shared memory, but no longer count as this process's."""
        if isinstance(self._content, mmap.mmap):
            self._content.madvise(mmap.MADV_DONTNEED)

    def find(self, example_id: str, beside: int | None = None) -> int | None:
        """Where datasets are joined, `beside` is a row of the one to look in."""
        row = bisect.bisect_left(range(len(self)), example_id, key=lambda row: self.value("id", row))
        return row if row < len(self) and self.value("id", row) == example_id else None
