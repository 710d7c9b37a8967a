"""A list and a dict that hold their first items in memory, and the rest on disk.

An item that comes back from disk is a copy, so change one by storing it again, never in place.
"""

import pickle
import sqlite3
import weakref
from array import array
from collections.abc import ItemsView, Iterable, Iterator, MutableMapping, Sequence, ValuesView
from functools import cached_property
from itertools import chain
from typing import Any, TypeVar, overload

from feedline.preprocess.spill.file import SpillFile, spill_error

Item = TypeVar("Item")

ITEMS_IN_MEMORY = 5000
_CACHE_KILOBYTES = 8000


class SpillingList(Sequence[Item]):
    """It only grows. An item on disk takes 8 bytes of memory."""

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self._first: list[Item] = []
        self._bounds = array("q", [0])
        self.extend(items)

    @cached_property
    def _file(self) -> SpillFile:
        return SpillFile()

    def append(self, item: Item) -> None:
        if len(self._first) < ITEMS_IN_MEMORY:
            self._first.append(item)
        else:
            self._file.append(pickled := pickle.dumps(item, pickle.HIGHEST_PROTOCOL))
            self._bounds.append(self._bounds[-1] + len(pickled))

    def extend(self, items: Iterable[Item]) -> None:
        for item in items:
            self.append(item)

    def __len__(self) -> int:
        return len(self._first) + len(self._bounds) - 1

    @overload
    def __getitem__(self, place: int) -> Item: ...

    @overload
    def __getitem__(self, place: slice) -> list[Item]: ...

    def __getitem__(self, place: int | slice) -> Item | list[Item]:
        if isinstance(place, slice):
            return [self[each] for each in range(len(self))[place]]
        if place < 0:
            place = range(len(self))[place]
        return self._first[place] if place < len(self._first) else self._load(place - len(self._first))

    def __iter__(self) -> Iterator[Item]:
        return chain(self._first, map(self._load, range(len(self._bounds) - 1)))

    def _load(self, number: int) -> Item:
        item: Item = pickle.loads(self._file.read(self._bounds[number], self._bounds[number + 1]))
        return item


class SpillingDict(MutableMapping[str, Item]):
    """Its keys are text, in the order in which they were added. An item on disk takes no memory."""

    def __init__(self, items: Iterable[tuple[str, Item]] = ()) -> None:
        self._first: dict[str, Item] = {}
        self._database: sqlite3.Connection | None = None
        self.update(items)

    def __setitem__(self, key: str, value: Item) -> None:
        if key in self._first or (not self._database and len(self._first) < ITEMS_IN_MEMORY):
            self._first[key] = value
        else:
            statement = "INSERT INTO items VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET value = excluded.value"
            self._execute(statement, _encoded(key), pickle.dumps(value, pickle.HIGHEST_PROTOCOL))

    def __getitem__(self, key: str) -> Item:
        if key in self._first or not self._database:
            return self._first[key]
        if not (row := self._execute("SELECT value FROM items WHERE key = ?", _encoded(key)).fetchone()):
            raise KeyError(key)
        value: Item = pickle.loads(row[0])
        return value

    def __delitem__(self, key: str) -> None:
        if key in self._first or not self._database:
            del self._first[key]
        elif not self._execute("DELETE FROM items WHERE key = ?", _encoded(key)).rowcount:
            raise KeyError(key)

    def __len__(self) -> int:
        return len(self._first) + sum(count for (count,) in self._rows("count(*)"))

    def __bool__(self) -> bool:
        return any(True for _ in self)

    def __iter__(self) -> Iterator[str]:
        return chain(self._first, (_decoded(key) for (key,) in self._rows("key")))

    def items(self) -> ItemsView[str, Item]:
        return _Items(self)

    def values(self) -> ValuesView[Item]:
        return _Values(self)

    def _pairs(self) -> Iterator[tuple[str, Item]]:
        on_disk = ((_decoded(key), pickle.loads(value)) for key, value in self._rows("key, value"))
        return chain(self._first.items(), on_disk)

    def _rows(self, columns: str) -> Iterable[Any]:
        return self._execute(f"SELECT {columns} FROM items ORDER BY rowid") if self._database else ()

    def _execute(self, statement: str, *values: bytes) -> sqlite3.Cursor:
        try:
            if not self._database:
                # Without a name, SQLite keeps the database in a temporary file, once it outgrows the cache.
                self._database = sqlite3.connect("", check_same_thread=False)
                weakref.finalize(self, self._database.close).atexit = False
                self._database.executescript(
                    f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -{_CACHE_KILOBYTES};"
                    "CREATE TABLE items (key BLOB UNIQUE, value BLOB)"
                )
            return self._database.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise spill_error(error) from None


class _Items(ItemsView[str, Item]):
    """In one query, instead of one for each key."""

    _mapping: SpillingDict[Item]

    def __iter__(self) -> Iterator[tuple[str, Item]]:
        return self._mapping._pairs()


class _Values(ValuesView[Item]):
    _mapping: SpillingDict[Item]

    def __iter__(self) -> Iterator[Item]:
        return (value for _, value in self._mapping._pairs())


def _encoded(key: str) -> bytes:
    return key.encode(errors="surrogatepass")  # A file's name need not be valid Unicode.


def _decoded(key: bytes) -> str:
    return key.decode(errors="surrogatepass")
