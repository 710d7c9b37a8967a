"""An utterance as a layout finds it: a file, a span of one, a cell of a Parquet table, or part of a pack."""

import math
import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import Discovery, check_encodable, size_and_time
from feedline.preprocess.sources.fields import FieldValues
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.labels import tidy
from feedline.preprocess.sources.source import NO_FIELDS, Source, digest
from feedline.preprocess.sources.table import parse_number
from feedline.preprocess.speech.files import audio_files
from feedline.preprocess.spill.texts import hashes_of


class Span(NamedTuple):
    start: float = 0
    end: float | None = None
    channel: int | None = None
    listed_seconds: float | None = None
    """The file's length according to its manifest. With it, an `end` past the real one is no fault."""
    in_samples: bool = False
    """Whether `start` and `end` count the recording's own samples, as SpeechBrain's do, instead of seconds."""
    max_overshoot: float = 0.025
    """The seconds by which `end` may pass the end of the recording. Lists round their times, mostly to 10 ms."""


_WHOLE = Span()


class ParquetCell(NamedTuple):
    column: str
    group: int
    row: int
    """Within the row group."""
    group_bytes: int


class TarMember(NamedTuple):
    """An audio file inside an uncompressed tar, which is read in place."""

    name: str
    offset: int
    size: int


class Packed(NamedTuple):
    """Audio that takes a range of the bytes of a pack: a tar, a TFRecord or an Arrow stream."""

    name: str
    offset: int
    """In a gzipped pack, once that is decompressed."""
    size: int
    is_gzipped: bool = False
    encoding: str = "file"
    """Or for bare samples `npy`, `float_list`, `int64_list` or a NumPy type."""
    rate: int = 0
    """Of bare samples."""


BLOCK_BYTES = 1 << 24
"""A gzipped pack can only be read from its start, so the examples in each block of this size are read together."""

Cell = ParquetCell | TarMember | Packed
"""The place of a recording in a file that holds many."""


class TargetAudio(NamedTuple):
    """A second recording that is aligned with an utterance's own, such as the clean one beside the noisy."""

    path: str
    size: int
    modified: int
    cell: Cell | None

    @classmethod
    def at(cls, path: Path | str, cell: Cell | None = None) -> Self:
        """Raises BadFile."""
        return cls(str(path), *_size_and_time(path, cell), cell)


@dataclass(frozen=True, slots=True)
class Utterance(Source):
    span: Span = _WHOLE
    cell: Cell | None = None
    target: TargetAudio | None = None

    @property
    def stamp(self) -> str:
        # Stored stamps cover the first four values of a span.
        span = [*self.span[:4], "samples"] if self.span.in_samples else self.span[:4]
        target = []
        if self.target:  # An archive's members all have its time, and may have one size, so only paths tell them apart.
            target = [os.path.relpath(self.target.path, self.path), *self.target[1:]]
        return digest([self.id, self.labels, self.size, self.modified, span, self.cell, *target])

    @property
    def unit(self) -> Hashable:
        if isinstance(self.cell, Packed) and self.cell.is_gzipped:
            return self.path, self.cell.offset // BLOCK_BYTES
        return _unit(self.path, self.cell), self.target and _unit(self.target.path, self.target.cell)

    @property
    def shares_its_file(self) -> bool:
        return self.cell is not None

    def files(self) -> list[Path]:
        return [Path(self.path), *([Path(self.target.path)] if self.target and self.target.path != self.path else [])]

    def with_copies(self, copies: Mapping[Path, Path]) -> Self:
        def copy_of(path: str) -> str:
            return str(copies.get(Path(path), path))

        target = self.target and self.target._replace(path=copy_of(self.target.path))
        return replace(self, path=copy_of(self.path), target=target)


def _unit(path: str, cell: Cell | None) -> Hashable:
    return path, cell.group if isinstance(cell, ParquetCell) else cell


def _size_and_time(path: Path | str, cell: Cell | None) -> tuple[int, int]:
    """The size is that of all that is read at once."""
    size, modified = size_and_time(path)
    if isinstance(cell, Packed) and cell.is_gzipped:
        return min(size, BLOCK_BYTES), modified
    return cell.group_bytes if isinstance(cell, ParquetCell) else cell.size if cell else size, modified


def add_utterance(
    found: Discovery,
    example_id: str,
    path: Path | str,
    text: str | None = None,
    speaker: str | None = None,
    split: str | None = None,
    span: Span = _WHOLE,
    cell: Cell | None = None,
    fields: FieldValues = NO_FIELDS,
    target: TargetAudio | None = None,
) -> None:
    """Add it to `found`, or reject it if its file, its text or its times are unusable."""
    labels = {key: tidy(value) for key, value in (("speaker", speaker), ("text", text)) if value and value.strip()}
    with found.rejecting_bad_files():
        check_encodable(path, example_id, *labels.values())
        if span.start < 0 or (span.end is not None and span.end <= span.start):
            unit = "samples" if span.in_samples else "s"
            times = f"from {span.start:g} {unit} to {span.end} {unit}"
            raise BadFile(path, f"{example_id!r} runs {times}; correct its times")
        size, modified = _size_and_time(path, cell)
        found.sources.append(
            Utterance(
                example_id, str(path), labels, size, modified, split, span, cell, target, fields=fields or NO_FIELDS
            )
        )


def parse_seconds(value: object, listing: Path, line: int) -> float:
    """`62.5`, `62,5` or `0:01:02.5`."""
    seconds = 0.0
    try:
        for part in str(value).split(":", maxsplit=2):
            seconds = 60 * seconds + parse_number(part)
    except ValueError:
        seconds = math.nan
    if not abs(seconds) < 1e9:
        raise BadFile(listing, f"line {line} has {str(value)!r:.40} where a time belongs; correct it")
    return seconds


def segment_id(recording: str, start: float, end: float | None) -> str:
    """In hundredths of a second, as in Kaldi's recipes."""
    return f"{recording}-{round(start * 100):07}" + ("" if end is None else f"-{round(end * 100):07}")


def unlisted_audio(files: FileList, found: Discovery) -> list[Path]:
    """The audio files that were neither added nor rejected."""
    rejected = [entry.path for entry in found.rejected]
    left = audio_files(files).without(found.sources.path_hashes())
    left = left.without(hashes_of(chain(rejected, found.accounted_for)))
    if not left:
        return []
    # A list may reach a file by another path, through a link or `..`.
    real_paths = list(map(os.path.realpath, left.names()))
    unreached = set(real_paths)
    names = set(map(os.path.basename, real_paths))
    for path in chain((example.path for example in found.sources), rejected, found.accounted_for):
        if "\0" not in path and (os.path.basename(path) in names or os.path.islink(path)):
            unreached.discard(os.path.realpath(path))
    return [path for path, real in zip(left, real_paths, strict=True) if real in unreached]
