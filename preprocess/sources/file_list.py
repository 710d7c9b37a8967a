"""The files below a source."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from feedline.preprocess.spill.containers import SpillingList
from feedline.preprocess.spill.texts import hash_of, is_among

# The number of all suffixes past the first ones, since names such as DICOM's all end differently.
_OTHER_SUFFIXES = 255


class FileList(Sequence[Path]):
    """A list of paths that takes about 25 bytes for each.

    Making a `Path` takes longer than listing its file did. So go through `with_endings` or `names` where those do.
    """

    def __init__(self, paths: Iterable[Path | str] = ()) -> None:
        self._names = SpillingList[str]()
        self._suffixes: dict[str, int] = {}
        hashes = array("q")
        suffix_numbers = array("B")
        for name in map(str, paths):
            self._names.append(name)
            hashes.append(hash_of(name))
            suffix_numbers.append(self._number_of(_last_suffix(name)))
        self._hashes = np.asarray(hashes)
        self._suffix_numbers = np.asarray(suffix_numbers)
        self._places: NDArray[np.int64] | range = range(len(hashes))

    def __len__(self) -> int:
        return len(self._places)

    @overload
    def __getitem__(self, place: int) -> Path: ...

    @overload
    def __getitem__(self, place: slice) -> Self: ...

    def __getitem__(self, place: int | slice) -> Path | Self:
        if isinstance(place, slice):
            return self.take(np.arange(*place.indices(len(self))))
        return Path(self.name_at(place))

    def __iter__(self) -> Iterator[Path]:
        return map(Path, self.names())

    def names(self) -> Iterator[str]:
        """The whole paths, as text."""
        return map(self._names.__getitem__, map(int, self._places))

    def name_at(self, place: int) -> str:
        return self._names[int(self._places[place])]

    def hashes(self) -> NDArray[np.int64]:
        """Of `names`."""
        return self._hashes

    def take(self, chosen: NDArray[Any]) -> Self:
        """The files at these places, or where this mask is true."""
        taken = copy(self)
        places = np.arange(len(self)) if isinstance(self._places, range) else self._places
        taken._places = places[chosen]
        taken._hashes = self._hashes[chosen]
        taken._suffix_numbers = self._suffix_numbers[chosen]
        return taken

    def without(self, hashes: NDArray[np.int64]) -> Self:
        """The files whose paths have none of these hashes."""
        return self.take(~is_among(self._hashes, hashes))

    def named(self, *names: str) -> Self:
        """The files that have one of these names, in any case."""
        return self.with_endings(*(f"/{name}" for name in names))

    def with_endings(self, *endings: str) -> Self:
        """The files whose path ends in one of these, in any case. It is quick if they hold a dot."""
        endings = tuple(ending.lower() for ending in endings)
        suffixes = set(map(_last_suffix, endings))
        candidates = self
        if "" not in suffixes:
            numbers = [self._suffixes.get(suffix, _OTHER_SUFFIXES) for suffix in suffixes]
            candidates = self.take(np.isin(self._suffix_numbers, numbers))
            if suffixes == set(endings) and not (candidates._suffix_numbers == _OTHER_SUFFIXES).any():
                return candidates
        return candidates.take(np.fromiter((name.lower().endswith(endings) for name in candidates.names()), bool))

    def _number_of(self, suffix: str) -> int:
        if len(self._suffixes) < _OTHER_SUFFIXES:
            return self._suffixes.setdefault(suffix, len(self._suffixes))
        return self._suffixes.get(suffix, _OTHER_SUFFIXES)


def _last_suffix(path: str) -> str:
    _, dot, suffix = path.rpartition(".")
    return f".{suffix.lower()}" if dot and "/" not in suffix else ""
