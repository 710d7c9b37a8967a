"""The files that fit a layout's patterns. Paths stay text, since a `Path` for each would take most of the time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.locate import composed
from feedline.preprocess.speech.files import stem_of

ValuesOf = Callable[[str], dict[str, str] | None]
"""The text that each name of a pattern takes from a path, or None if the path does not fit."""


class MatchedFile(NamedTuple):
    path: str
    values: dict[str, str]

    @property
    def folder(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def key(self, names: Sequence[str]) -> tuple[str, ...]:
        """Files go together if this is equal. Where a pattern has no `{id}`, the file's stem stands in for it."""
        return tuple([self.values.get(name) or composed(stem_of(self.path)) for name in names])


@dataclass(frozen=True)
class MatchedFiles:
    """A list of files that all fit. A file is matched again each time it is asked for, so its values take no memory."""

    files: FileList
    values_of: ValuesOf

    @classmethod
    def among(cls, files: FileList, values_of: ValuesOf) -> "MatchedFiles":
        return cls(files.take(np.fromiter((values_of(path) is not None for path in files.names()), bool)), values_of)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, place: int) -> MatchedFile:
        return self._matched(self.files.name_at(place))

    def __iter__(self) -> Iterator[MatchedFile]:
        return map(self._matched, self.files.names())

    def take(self, chosen: ArrayLike) -> "MatchedFiles":
        """The files at these places, or where this mask is true."""
        return MatchedFiles(self.files.take(np.asarray(chosen)), self.values_of)

    def keys(self, names: Sequence[str]) -> Iterator[tuple[str, ...]]:
        return (match.key(names) for match in self)

    def _matched(self, path: str) -> MatchedFile:
        return MatchedFile(path, self.values_of(path) or {})
