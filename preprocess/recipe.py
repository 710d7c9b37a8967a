"""What a kind of data tells the job: which files there are, how to convert one, and what to fit to them all."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from feedline.store.example import Example

Totals = dict[str, NDArray[np.float64]]

# A note that starts with this tells of something lost, and `prepare()` warns of it.
LOSS = "lost: "
# The same for something doubtful. The warning names an example to look at.
CHECK = "check: "


class Rejection(NamedTuple):
    path: str
    reason: str


@dataclass(frozen=True, slots=True)
class Source:
    """One example, before it is read."""

    id: str
    path: str
    labels: dict[str, str]
    size: int
    modified: int
    split: str | None = None
    """The corpus's own split, if it has them."""

    @property
    def stamp(self) -> str:
        """Changes when the example would."""
        return digest([self.id, self.labels, self.size, self.modified])


@dataclass
class Discovery:
    sources: list[Source] = field(default_factory=list)
    rejected: list[Rejection] = field(default_factory=list)

    def add(self, example_id: str, path: Path, labels: dict[str, str], split: str | None = None) -> None:
        try:
            example_id.encode()
            status = path.stat()
        except UnicodeEncodeError:
            self.reject(path, "its name is not valid UTF-8; rename it")
        except OSError as error:
            self.reject(path, f"cannot be read ({error.strerror}); check the file, or the link that leads to it")
        else:
            if path.is_file():
                self.sources.append(Source(example_id, str(path), labels, status.st_size, status.st_mtime_ns, split))
            else:
                self.reject(path, "is not a regular file; remove it")

    def reject(self, path: object, reason: str) -> None:
        self.rejected.append(Rejection(str(path), reason))

    def settle(self) -> None:
        """Sort by id, and reject every source that shares its id with another: none of them has the better claim."""
        uses = Counter(source.id for source in self.sources)
        for source in self.sources:
            if uses[source.id] > 1:
                self.reject(source.path, f"duplicate id: {uses[source.id]} files would be {source.id!r}; keep one")
        self.sources = sorted((source for source in self.sources if uses[source.id] == 1), key=lambda source: source.id)

    def digest(self) -> str:
        running = hashlib.sha256()
        for source in self.sources:
            running.update(f"{source.stamp}{source.split}".encode())
        return running.hexdigest()[:16]


class Converted(NamedTuple):
    example: Example
    totals: Totals
    """Summed over the train split, for `Recipe.fit`."""
    notes: list[str]
    """What was done to the file, such as "resampled". Counted in the summary."""
    indexed: tuple[str, ...] = ()
    """Small arrays that the index repeats as `NAME_values`, so that planning reads no shard."""


class Fit(NamedTuple):
    columns: dict[str, Any]
    """Further index columns, as Arrow arrays."""
    fitted: dict[str, Any]
    notes: dict[str, int]


class Recipe(Protocol):
    kind: str
    shard_settings: dict[str, Any]
    """The settings that decide the bytes of a shard. Shards made under others are not reused."""

    def discover(self) -> Discovery: ...

    def convert(self, source: Source) -> Converted:
        """Runs in a worker process. Raises BadFile."""

    def fit(self, index: Any, is_train: NDArray[np.bool_], totals: Totals, earlier: dict[str, Any]) -> Fit:
        """`earlier` is what the published dataset has fitted, to be kept wherever it still applies."""


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def add_totals(running: Totals, more: Totals) -> None:
    for name, values in more.items():
        running[name] = running.get(name, 0.0) + values
