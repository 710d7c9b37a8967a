"""What a kind of data tells the job: which examples there are, how to convert one, and what to fit to them all."""

import hashlib
import json
import stat
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from feedline.batch import EnterStage
from feedline.config.schema import PreprocessSettings
from feedline.config.source import SourceSettings
from feedline.config.splits import Splits
from feedline.errors import BadFile, ConfigError
from feedline.preprocess.sources.walk import Listing
from feedline.runtime.user_functions import Transforms
from feedline.store.example import Example

Totals = dict[str, NDArray[np.float64]]
Cuts = dict[str, str]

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

    @property
    def unit(self) -> Hashable:
        """Sources of one unit, such as the segments of a recording, are read once for all. `size` is the unit's."""
        return self.id

    def files(self) -> list[Path]:
        return [Path(self.path)]

    def moved(self, copies: Mapping[Path, Path]) -> Self:
        """The same example, read from copies of its files."""
        return replace(self, path=str(copies.get(Path(self.path), self.path)))


@dataclass
class Discovery:
    sources: list[Source] = field(default_factory=list)
    rejected: list[Rejection] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)

    def reject(self, path: object, reason: str) -> None:
        self.rejected.append(Rejection(str(path), reason))

    def require_label(self, label: str, reason: str) -> None:
        """A dataset's examples all have the same columns."""
        if any(label in source.labels for source in self.sources):
            self.rejected += [Rejection(source.path, reason) for source in self.sources if label not in source.labels]
            self.sources = [source for source in self.sources if label in source.labels]

    def settle(self, advice: str = "keep one") -> None:
        """Sort by id, and reject all that share an id, since none has the better claim. A mere repeat counts once."""
        claims: dict[str, list[Source]] = {}
        for source in self.sources:
            rivals = claims.setdefault(source.id, [])
            if not rivals or source != rivals[0]:
                rivals.append(source)
        for example_id, rivals in claims.items():
            for source in rivals if len(rivals) > 1 else ():
                self.reject(source.path, f"duplicate id: {len(rivals)} examples would be {example_id!r}; {advice}")
        self.sources = [claims[example_id][0] for example_id in sorted(claims) if len(claims[example_id]) == 1]

    def digest(self) -> str:
        running = hashlib.sha256()
        for source in self.sources:
            running.update(f"{source.stamp}{source.split}".encode())
        return running.hexdigest()[:16]


class Converted(NamedTuple):
    example: Example
    totals: Totals
    """Summed over the train split, for `Preprocessor.fit`."""
    notes: list[str]
    """What was done to the file, such as "resampled". Counted in the summary."""
    indexed: tuple[str, ...] = ()
    """Small arrays that the index repeats as `NAME_values`, so that planning reads no shard."""


class Fit(NamedTuple):
    columns: dict[str, Any]
    """Further index columns, as Arrow arrays."""
    fitted: dict[str, Any]
    notes: dict[str, int]


class Preprocessor(ABC):
    kind: str
    needs_workers = True
    """False if converting is quick, and calls nothing that could crash or hang."""

    def __init__(self, settings: PreprocessSettings) -> None:
        self.transforms = Transforms(settings.transforms)
        self.shard_settings: dict[str, Any] = {}
        """The settings that decide the bytes of a shard. Shards made under others are not reused."""

    @abstractmethod
    def discover(self, source: SourceSettings, listing: Listing, enter: EnterStage) -> Discovery: ...

    def adopt(self, source: SourceSettings, run: Callable[[], Discovery]) -> Discovery:
        """The same for the user's own code, whose examples `run` gives."""
        raise ConfigError(
            f"`preprocess.source.examples` gives speech or plain arrays, not {self.kind} data; give files"
        )

    def quick_digest(self, source: SourceSettings) -> str | None:
        """A digest of the source's files, where `discover` is too slow to tell whether a dataset is stale."""
        return None

    @abstractmethod
    def reconcile(self, found: Discovery) -> None:
        """Make the examples of all sources fit one dataset."""

    def cut(self, sources: list[Source], rules: Splits | None, earlier: Cuts) -> tuple[list[Source], Cuts] | None:
        """For a kind whose splits divide its sources: the parts, each with its split, and where they were cut."""
        return None

    @abstractmethod
    def read(self, source: Source) -> Any:
        """The content of the source's unit. This and `convert` run in a worker process, and raise BadFile."""

    @abstractmethod
    def convert(self, source: Source, content: Any, enter: EnterStage) -> Converted: ...

    @abstractmethod
    def fit(self, index: Any, is_train: NDArray[np.bool_], totals: Totals, earlier: dict[str, Any]) -> Fit:
        """`earlier` is what the published dataset has fitted, to be kept wherever it still applies."""


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def add_totals(running: Totals, more: Totals) -> None:
    for name, values in more.items():
        running[name] = running.get(name, 0.0) + values


def size_and_time(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise BadFile(
            path, f"cannot be read ({error.strerror}); check the file, or the link that leads to it"
        ) from None
    if not stat.S_ISREG(status.st_mode):
        raise BadFile(path, "is not a regular file; remove it")
    return status.st_size, status.st_mtime_ns


def check_encodable(path: object, *texts: str) -> None:
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise BadFile(path, "its name or text is not valid UTF-8; rename or correct it") from None
