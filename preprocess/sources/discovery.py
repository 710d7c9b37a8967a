"""What looking through a source gives: the examples to convert, the files rejected, and notes for the summary."""

import contextlib
import hashlib
import json
import os
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.errors import BadFile
from feedline.preprocess.sources.field_columns import FieldColumns
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.source import Source
from feedline.preprocess.sources.source_table import SourceTable
from feedline.preprocess.spill.containers import SpillingDict, SpillingList
from feedline.preprocess.spill.texts import TextColumn, hashes_of, is_repeated

# A note that starts with this tells of something lost, and `prepare()` warns of it.
LOSS = "lost: "
# The same for something doubtful. The warning names an example to look at.
CHECK = "check: "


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


@dataclass
class Discovery:
    """Collects what is found in one source, or in all of them."""

    sources: SourceTable = field(default_factory=SourceTable)
    rejected: list[Rejection] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)
    columns: FieldColumns = field(default_factory=FieldColumns)
    """A layout that reads a table takes each row's fields through this."""
    other_ids: SpillingList[str] = field(default_factory=SpillingList)
    """What examples would be called if more or fewer of their ids repeated."""
    layout: str = ""
    """What the source was read as, such as `librispeech` or `brats`."""
    accounted_for: SpillingDict[None] = field(default_factory=SpillingDict)
    """The paths that are no example's own files, and yet need no mention."""
    unread: dict[str, Unread] = field(default_factory=dict)
    """By path. A file that is neither here, nor accounted for, rejected or an example's own, gets general advice."""
    listed: dict[Path, FileList] = field(default_factory=dict)
    """The files below each folder that was walked. All of them are accounted for."""

    def mark_read(self, *paths: Path | str) -> None:
        """For lists, transcripts and the like, which are read while the examples are listed."""
        self.accounted_for.update((str(path), None) for path in paths)

    def mark_clutter(self, paths: Iterable[Path]) -> None:
        """For files that come with this layout, and hold nothing that a setting could use."""
        self.accounted_for.update((str(path), None) for path in paths)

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
        self._keep_rows(np.fromiter(map(test, self.sources), bool), reason)

    def _keep_rows(self, is_kept: NDArray[np.bool_], reason: str) -> None:
        for source in self.sources.take(np.flatnonzero(~is_kept)):
            self.reject(source.path, reason)
        self.sources = self.sources.take(np.flatnonzero(is_kept))

    def take_sources(self) -> SourceTable:
        """Remove and return all examples, for a step that adds back those that it accepts."""
        sources = self.sources
        self.sources = SourceTable()
        return sources

    def require_label(self, label: str, reason: str) -> None:
        """If any example has the label, reject those without it, since all must have the same columns."""
        if (has_label := self.sources.has_label(label)).any():
            self._keep_rows(has_label, reason)

    def reject_duplicates(self, advice: str = "keep one") -> None:
        """Reject all examples that have the same id, since none is the obvious one. An exact repeat counts once."""
        is_kept = ~is_repeated(hashes_of(self.sources.ids()))
        rows = np.flatnonzero(~is_kept)
        rows = rows[self.sources.take(rows).order_by_id()]
        for example_id, group in groupby(rows.data, self.sources.id_at):
            first_row, *other_rows = group
            first = self.sources[first_row]
            others = (self.sources[row] for row in other_rows)
            unlike = [each for each in others if each != first or each.fields_digest() != first.fields_digest()]
            is_kept[first_row] = not unlike
            for source in (first, *unlike) if unlike else ():
                self.reject(source.path, f"duplicate id: {1 + len(unlike)} examples would be {example_id!r}; {advice}")
        if len(rows):
            self.sources = self.sources.take(np.flatnonzero(is_kept))

    def digest(self) -> str:
        """Changes when an example is added, changed, removed, or moved to another split."""
        running = hashlib.sha256()
        sources = self.sources.sorted_by_id()
        for stamp, split in zip(sources.stamps().data, sources.split_numbers().data, strict=True):
            running.update(f"{stamp:016x}{sources.split_names[split]}".encode())
        return running.hexdigest()[:16]

    def fields_digest(self) -> str:
        """Changes when a field does. Empty if there are none."""
        if not self.sources.has_fields().any():
            return ""
        # The digest of a sorted list, without the list.
        running = hashlib.sha256()
        for number, text in enumerate(TextColumn(each.id + each.fields_digest() for each in self.sources).sorted()):
            running.update(f"{', ' if number else '['}{json.dumps(text)}".encode())
        running.update(b"]")
        return running.hexdigest()[:16]


def check_encodable(path: object, *texts: str) -> None:
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise BadFile(path, "its name or text is not valid UTF-8; rename or correct it") from None


def size_and_time(path: Path | str) -> tuple[int, int]:
    """A file's size in bytes and its modification time in nanoseconds. Raises BadFile."""
    try:
        status = os.stat(path)
    except OSError as error:
        advice = "check the file, or the link that leads to it"
        raise BadFile(path, f"cannot be read ({error.strerror}); {advice}") from None
    if not stat.S_ISREG(status.st_mode):
        raise BadFile(path, "is not a regular file; remove it")
    return status.st_size, status.st_mtime_ns
