"""Converts one unit of sources, wherever that runs."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from feedline.errors import BadFile
from feedline.preprocess.execution.clock import StageClock
from feedline.preprocess.preprocessor import Converted, Preprocessor
from feedline.preprocess.sources.discovery import Rejection
from feedline.preprocess.sources.mirror import Mirror
from feedline.preprocess.sources.source import Source
from feedline.preprocess.transforms import Dropped
from feedline.runtime.user_functions import TransformError

Outcome = Converted | Rejection | Dropped
Unit = list[Source]
"""The examples that come from one read, such as the segments of a recording."""


class Converter(NamedTuple):
    """All that a worker process needs to turn units into examples."""

    preprocessor: Preprocessor
    mirror: Mirror
    max_seconds: float
    """For one unit."""

    def __call__(self, unit: Unit, clock: StageClock) -> list[Outcome]:
        try:
            clock.enter("read")
            with self.mirror.fetched(unit) as (local, placeholders):
                outcomes = self._convert(local, clock)
        except BadFile as error:
            return reject_all(unit, error)
        finally:
            clock.enter(None)
        for copy, path in placeholders.items():  # A download is gone by now, and means nothing to the user.
            outcomes = [
                Rejection(*(text.replace(copy, path) for text in each)) if isinstance(each, Rejection) else each
                for each in outcomes
            ]
        return outcomes

    def _convert(self, unit: Unit, clock: StageClock) -> list[Outcome]:
        try:
            content = self.preprocessor.read(unit[0])
        except (BadFile, MemoryError) as error:
            return reject_all(unit, error)
        if transforms := self.preprocessor.transforms:
            transforms = replace(transforms, enter=clock.enter, stage="convert")
        outcomes: list[Outcome] = []
        for source in unit:
            clock.enter("convert")
            try:
                own = (
                    transforms.for_example(source, self.preprocessor.listed_fields(source))
                    if transforms
                    else transforms
                )
                converted = self.preprocessor.convert(source, content, own)
                converted.changed_fields = own.changes
                outcomes.append(converted)
            except Dropped as dropped:
                outcomes.append(dropped.with_traceback(None))
            except (BadFile, TransformError, MemoryError) as error:
                outcomes.append(_rejection(error, source, unit))
        return outcomes


def chunks_of(units: Iterable[Unit], most_units: int, size: int) -> Iterator[list[Unit]]:
    """Each ends at so many units, or once it has this size."""
    chunk: list[Unit] = []
    left = size
    for unit in units:
        chunk.append(unit)
        left -= unit[0].size
        if len(chunk) == most_units or left <= 0:
            yield chunk
            chunk = []
            left = size
    if chunk:
        yield chunk


def reject_all(unit: Unit, error: Exception) -> list[Outcome]:
    return [_rejection(error, source, unit) for source in unit]


def _rejection(error: Exception, source: Source, unit: Unit) -> Rejection:
    if isinstance(error, MemoryError):
        error = BadFile(source.path, "is too large to convert in this machine's memory; split it")
    fault = error if isinstance(error, BadFile) else BadFile(source.path, str(error))
    is_alone = len(unit) == 1 and not (source.shares_its_file and fault.path == source.path)
    named = is_alone or repr(source.id) in fault.reason
    return Rejection(fault.path, fault.reason if named else f"{fault.reason} (for {source.id!r})")
