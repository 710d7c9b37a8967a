"""Finds the items of a long list by their keys, without keeping the keys."""

import bisect
from array import array
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from feedline.preprocess.spill.texts import hash_of, hashes_of


class HashIndex:
    """The places at which each key occurs, in 12 bytes a place. Keys count as equal if their 64-bit hashes are."""

    def __init__(self, keys: Iterable[Hashable]) -> None:
        hashes = hashes_of(keys)
        order = hashes.argsort(kind="stable")
        hashes.sort()
        # For one key at a time, `bisect` on a memoryview is several times as quick as NumPy.
        self._hashes = hashes.data
        self._places = order.astype(np.uint32).data

    @classmethod
    def of_several(cls, items: Iterable[Iterable[Hashable]]) -> Self:
        """For items that have several keys each. Such an index serves only `find` and `in`."""
        owners = array("I")

        def keys() -> Iterator[Hashable]:
            for place, own_keys in enumerate(items):
                for key in own_keys:
                    owners.append(place)
                    yield key

        index = cls(keys())
        index._places = np.asarray(owners)[np.asarray(index._places)].data
        return index

    def __contains__(self, key: object) -> bool:
        start = bisect.bisect_left(self._hashes, wanted := hash_of(key))
        return start < len(self._hashes) and self._hashes[start] == wanted

    def find(self, key: Hashable) -> Sequence[int]:
        """In rising order."""
        start = bisect.bisect_left(self._hashes, wanted := hash_of(key))
        return self._places[start : self._stop_of(wanted, start)]

    def is_first(self) -> NDArray[np.bool_]:
        """For each place, whether its key occurs at no earlier one."""
        is_first = np.zeros(len(self._places), bool)
        is_first[np.asarray(self._places)[self._starts()]] = True
        return is_first

    def groups(self) -> Iterator[Sequence[int]]:
        """The places of each key, in the order in which the keys first occur."""
        starts = self._starts()
        for start in starts[np.asarray(self._places)[starts].argsort()].data:
            yield self._places[start : self._stop_of(self._hashes[start], start)]

    def _starts(self) -> NDArray[np.intp]:
        hashes = np.asarray(self._hashes)
        is_start = np.ones(len(hashes), bool)
        is_start[1:] = hashes[1:] != hashes[:-1]
        return np.flatnonzero(is_start)

    def _stop_of(self, wanted: int, start: int) -> int:
        nearby = start + 2  # Most keys occur once, which needs no second search.
        is_short = nearby < len(self._hashes) and self._hashes[nearby] != wanted
        return bisect.bisect_right(self._hashes, wanted, start, nearby if is_short else None)
