"""What looking through a source gives: the examples to convert, the files rejected, and notes for the summary."""

import contextlib
import hashlib
import json
import stat
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from feedline.errors import BadFile
from feedline.preprocess.sources.field_columns import FieldColumns
from feedline.preprocess.sources.fields import FieldValues, fields_to_json

# A note that starts with this tells of something lost, and `prepare()` warns of it.
LOSS = "lost: "
# The same for something doubtful. The warning names an example to look at.
CHECK = "check: "
# One object for all examples without fields, since a corpus may have millions.
NO_FIELDS: FieldValues = {}


class Rejection(NamedTuple):
    """A file or an example that cannot be used."""

    path: str
    reason: str


class Unread(NamedTuple):
    """Why files are left unread."""

    advice: str
    """What the files are, and the setting that would use them."""
    warn: bool
    """Whether reading them could change the result."""


@dataclass(frozen=True, slots=True)
class Source:
    """One example before it is read. A kind that needs more than a path subclasses it."""

    id: str
    path: str
    labels: dict[str, str] = field(default_factory=dict)
    """Text that is known without reading the file, and goes into the shard: the transcript, the speaker."""
    size: int = 0
    modified: int = 0
    split: str | None = None
    """The corpus's own split, if it has them."""
    content: str = field(default="", kw_only=True)
    """A digest that the stamp takes instead of `size` and `modified`, where those do not tell all."""
    fields: FieldValues = field(default_factory=lambda: NO_FIELDS, kw_only=True, compare=False)
    """Small values, such as the class. They go into the index alone, and so are no part of the stamp."""
    source_number: int = field(default=0, kw_only=True, compare=False)
    """Which entry of `preprocess.source` it comes from."""

    @property
    def stamp(self) -> str:
        """A digest that changes whenever the stored example would. A shard is reused while its stamps match."""
        if self.content:
            return digest([self.id, self.labels, self.content])
        return digest([self.id, self.labels, self.size, self.modified])

    @property
    def unit(self) -> Hashable:
        """Sources of one unit, such as the segments of a recording, are read once for all. `size` is the unit's."""
        return self.id

    @property
    def shares_its_file(self) -> bool:
        """Whether its file holds other units too, so that a message must name more than `path`."""
        return False

    def files(self) -> list[Path]:
        """Every file that reading the example opens."""
        return [Path(self.path)]

    def with_copies(self, copies: Mapping[Path, Path]) -> Self:
        """The same example, read from copies of its files."""
        return replace(self, path=str(copies.get(Path(self.path), self.path)))

    def with_labels(self, **labels: str) -> Self:
        return replace(self, labels=self.labels | labels)

    def with_fields(self, fields: FieldValues) -> Self:
        return replace(self, fields={**self.fields, **fields}) if fields else self

    def fields_digest(self) -> str:
        """Empty if there are none."""
        return digest(fields_to_json(self.fields)) if self.fields else ""

    def earlier_forms(self) -> Iterator[Self]:
        """The same example under the other stamps that an earlier release may have given it."""
        return iter(())


@dataclass
class Discovery:
    """Collects what is found in one source, or in all of them."""

    sources: list[Source] = field(default_factory=list)
    rejected: list[Rejection] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)
    columns: FieldColumns = field(default_factory=FieldColumns)
    """A layout that reads a table takes each row's fields through this."""
    other_ids: list[str] = field(default_factory=list)
    """What examples would be called if more or fewer of their ids repeated."""
    layout: str = ""
    """What the source was read as, such as `librispeech` or `brats`."""
    accounted_for: set[str] = field(default_factory=set)
    """The paths that are no example's own files, and yet need no mention."""
    unread: dict[str, Unread] = field(default_factory=dict)
    """By path. A file that is neither here, nor accounted for, rejected or an example's own, gets general advice."""
    listed: dict[Path, list[Path]] = field(default_factory=dict)
    """The files below each folder that was walked. All of them are accounted for."""

    def mark_read(self, *paths: Path) -> None:
        """For lists, transcripts and the like, which are read while the examples are listed."""
        self.accounted_for.update(map(str, paths))

    def mark_clutter(self, paths: Iterable[Path]) -> None:
        """For files that come with this layout, and hold nothing that a setting could use."""
        self.accounted_for.update(map(str, paths))

    def leave_unread(self, paths: Iterable[Path], advice: str, *, warn: bool) -> None:
        self.unread |= dict.fromkeys(map(str, paths), Unread(advice, warn))

    def reject(self, path: object, reason: str) -> None:
        self.rejected.append(Rejection(str(path), reason))

    def reject_example(self, example: Source, reason: str) -> None:
        """Its other files are then not called unread."""
        self.reject(example.path, reason)
        with contextlib.suppress(BadFile):
            self.mark_read(*example.files())

    @contextlib.contextmanager
    def rejecting_bad_files(self) -> Iterator[None]:
        """A BadFile ends the block and is listed as rejected, and the job goes on."""
        try:
            yield
        except BadFile as error:
            self.reject(error.path, error.reason)

    def keep(self, test: Callable[[Source], bool], reason: str) -> None:
        """Reject the examples that fail the test."""
        for source in self.take_sources():
            if test(source):
                self.sources.append(source)
            else:
                self.reject(source.path, reason)

    def take_sources(self) -> list[Source]:
        """Remove and return all examples, for a step that adds back those that it accepts."""
        sources = self.sources
        self.sources = []
        return sources

    def require_label(self, label: str, reason: str) -> None:
        """If any example has the label, reject those without it, since all must have the same columns."""
        if any(label in source.labels for source in self.sources):
            self.keep(lambda source: label in source.labels, reason)

    def reject_duplicates(self, advice: str = "keep one") -> None:
        """Reject all examples that have the same id, since none is the obvious one. An exact repeat counts once."""
        by_id: dict[str, list[Source]] = {}
        for source in self.take_sources():
            others = by_id.setdefault(source.id, [])
            if not others or source != others[0] or source.fields_digest() != others[0].fields_digest():
                others.append(source)
        for example_id, group in by_id.items():
            if len(group) == 1:
                self.sources += group
                continue
            for source in group:
                self.reject(source.path, f"duplicate id: {len(group)} examples would be {example_id!r}; {advice}")

    def digest(self) -> str:
        """Changes when an example is added, changed, removed, or moved to another split."""
        running = hashlib.sha256()
        for source in sorted(self.sources, key=lambda source: source.id):
            running.update(f"{source.stamp}{source.split}".encode())
        return running.hexdigest()[:16]

    def fields_digest(self) -> str:
        """Changes when a field does. Empty if there are none."""
        if not any(source.fields for source in self.sources):
            return ""
        return digest(sorted(source.id + source.fields_digest() for source in self.sources))


def check_encodable(path: object, *texts: str) -> None:
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise BadFile(path, "its name or text is not valid UTF-8; rename or correct it") from None


def digest(value: Any) -> str:
    """Sixteen hex digits for any value that JSON can hold. Datasets store them, so they must never change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def size_and_time(path: Path) -> tuple[int, int]:
    """A file's size in bytes and its modification time in nanoseconds. Raises BadFile."""
    try:
        status = path.stat()
    except OSError as error:
        advice = "check the file, or the link that leads to it"
        raise BadFile(path, f"cannot be read ({error.strerror}); {advice}") from None
    if not stat.S_ISREG(status.st_mode):
        raise BadFile(path, "is not a regular file; remove it")
    return status.st_size, status.st_mtime_ns
