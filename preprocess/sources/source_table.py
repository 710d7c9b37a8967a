"""The examples of a source. What a job plans with is in columns, and the rest of each example is on disk."""

import bisect
from array import array
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from feedline.preprocess.sources.source import Source
from feedline.preprocess.spill.containers import SpillingList
from feedline.preprocess.spill.texts import TextColumn, hash_of

Rows = NDArray[np.int64]


class _Records:
    """Every example that was ever added to a table. The tables that are taken from it share these."""

    def __init__(self) -> None:
        self.sources = SpillingList[Source]()
        self.ids = TextColumn()
        self.stamps = array("Q")
        self.sizes = array("q")
        self.unit_hashes = array("q")
        self.path_hashes = array("q")
        self.has_fields = array("B")
        self.label_set_numbers = array("I")
        self.label_sets: dict[tuple[str, ...], int] = {}
        """The names of an example's labels, of which there are few combinations, and the number of each."""

    def add(self, source: Source) -> int:
        self.stamps.append(int(source.stamp, 16))
        self.sources.append(source)
        self.ids.append(source.id)
        self.sizes.append(source.size)
        self.unit_hashes.append(hash(source.unit))
        self.path_hashes.append(hash_of(source.path))
        self.has_fields.append(bool(source.fields))
        self.label_set_numbers.append(self.label_sets.setdefault(tuple(source.labels), len(self.label_sets)))
        return len(self.sizes) - 1


class SourceTable(Sequence[Source]):
    """A list of examples that takes about 70 bytes and the id for each.

    Going through the examples reads them from disk, so ask a column where one has the answer.
    """

    def __init__(self, sources: Iterable[Source] = ()) -> None:
        self._records = _Records()
        self._record_numbers = array("q")
        self._split_numbers = array("I")
        self.split_names: list[str | None] = []
        """By `split_numbers`. Some may have no example."""
        self.extend(sources)

    def append(self, source: Source) -> None:
        self._record_numbers.append(self._records.add(source))
        self._split_numbers.append(self._number_of(source.split))

    def extend(self, sources: Iterable[Source]) -> None:
        for source in sources:
            self.append(source)

    def pop(self) -> None:
        self._record_numbers.pop()
        self._split_numbers.pop()

    def __setitem__(self, row: int, source: Source) -> None:
        self._record_numbers[row] = self._records.add(source)
        self._split_numbers[row] = self._number_of(source.split)

    def set_split(self, row: int, split: str | None) -> None:
        self._split_numbers[row] = self._number_of(split)

    def __len__(self) -> int:
        return len(self._record_numbers)

    @overload
    def __getitem__(self, row: int) -> Source: ...

    @overload
    def __getitem__(self, row: slice) -> Self: ...

    def __getitem__(self, row: int | slice) -> Source | Self:
        if isinstance(row, slice):
            return self.take(np.arange(*row.indices(len(self))))
        source = self._records.sources[self._record_numbers[row]]
        split = self.split_names[self._split_numbers[row]]
        return source if source.split == split else replace(source, split=split)

    def __iter__(self) -> Iterator[Source]:
        return map(self.__getitem__, range(len(self)))

    def take(self, rows: Rows) -> Self:
        """These rows, in this order."""
        return self._with(
            np.asarray(self._record_numbers)[rows], self.split_names, np.asarray(self._split_numbers)[rows]
        )

    def with_splits(self, names: Sequence[str | None], numbers: NDArray[Any]) -> Self:
        """The same examples, each in the split that has its number."""
        return self._with(np.asarray(self._record_numbers), names, numbers)

    def all_in_split(self, name: str | None) -> Self:
        return self.with_splits([name], np.zeros(len(self), np.uint32))

    def sorted_by_id(self) -> Self:
        return self.take(self.order_by_id())

    def order_by_id(self) -> Rows:
        ids = self._records.ids
        if 2 * len(self) < len(ids):
            return TextColumn(self.ids()).order()
        row_of_record = np.full(len(ids), -1)
        row_of_record[np.asarray(self._record_numbers)] = np.arange(len(self))
        rows = row_of_record[ids.order()]
        return np.asarray(rows[rows >= 0])

    def find(self, example_id: str) -> int | None:
        """Its row, in a table that is sorted by id."""
        row = bisect.bisect_left(range(len(self)), example_id, key=self.id_at)
        return row if row < len(self) and self.id_at(row) == example_id else None

    def id_at(self, row: int) -> str:
        return self._records.ids[self._record_numbers[row]]

    def ids(self) -> Iterator[str]:
        return map(self._records.ids.__getitem__, self._record_numbers)

    def stamps(self) -> NDArray[np.uint64]:
        return self._column(self._records.stamps)

    def sizes(self) -> NDArray[np.int64]:
        return self._column(self._records.sizes)

    def unit_hashes(self) -> NDArray[np.int64]:
        return self._column(self._records.unit_hashes)

    def path_hashes(self) -> NDArray[np.int64]:
        return self._column(self._records.path_hashes)

    def has_fields(self) -> NDArray[np.bool_]:
        return self._column(self._records.has_fields).view(bool)

    def has_label(self, name: str) -> NDArray[np.bool_]:
        in_set = np.array([name in names for names in self._records.label_sets], bool)
        return np.asarray(in_set[self._column(self._records.label_set_numbers)])

    def split_numbers(self) -> NDArray[np.uint32]:
        return np.array(self._split_numbers)

    def is_in_split(self, name: str | None) -> NDArray[np.bool_]:
        return np.asarray(np.array([each == name for each in self.split_names], bool)[self.split_numbers()])

    def splits(self) -> set[str | None]:
        """Those that have an example."""
        return {self.split_names[number] for number in np.flatnonzero(np.bincount(self.split_numbers()))}

    def _with(self, record_numbers: Rows, split_names: Sequence[str | None], split_numbers: NDArray[Any]) -> Self:
        other = copy(self)
        other._record_numbers = array("q", record_numbers.tobytes())
        other._split_numbers = array("I", split_numbers.astype(np.uint32).tobytes())
        other.split_names = list(split_names)
        return other

    def _column(self, of_records: "array[int]") -> NDArray[Any]:
        return np.asarray(np.asarray(of_records)[np.asarray(self._record_numbers)])

    def _number_of(self, split: str | None) -> int:
        if split not in self.split_names:
            self.split_names.append(split)
        return self.split_names.index(split)
