"""Converts one unit of sources, wherever that runs."""

from typing import NamedTuple

from feedline.errors import BadFile
from feedline.preprocess.execution.clock import StageClock
from feedline.preprocess.preprocessor import Converted, Preprocessor, Rejection, Source
from feedline.preprocess.sources.mirror import Mirror
from feedline.runtime.user_functions import Dropped, TransformError

Outcome = Converted | Rejection | Dropped
Unit = list[Source]


class Conversion(NamedTuple):
    preprocessor: Preprocessor
    mirror: Mirror
    most_seconds: float
    """For one unit."""

    def __call__(self, unit: Unit, clock: StageClock) -> list[Outcome]:
        try:
            clock.enter("read")
            with self.mirror.fetched(unit) as (local, stand_ins):
                outcomes = self._convert(local, clock)
        except BadFile as error:
            return reject_all(unit, error)
        finally:
            clock.enter(None)
        for copy, path in stand_ins.items():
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
        outcomes: list[Outcome] = []
        for source in unit:
            clock.enter("convert")
            try:
                outcomes.append(self.preprocessor.convert(source, content, clock.enter))
            except Dropped as dropped:
                outcomes.append(dropped.with_traceback(None))
            except (BadFile, TransformError, MemoryError) as error:
                outcomes.append(_rejection(error, source, among_others=len(unit) > 1))
        return outcomes


def reject_all(unit: Unit, error: Exception) -> list[Outcome]:
    return [_rejection(error, source, among_others=len(unit) > 1) for source in unit]


def _rejection(error: Exception, source: Source, *, among_others: bool) -> Rejection:
    path, reason = (error.path, error.reason) if isinstance(error, BadFile) else (source.path, str(error))
    if isinstance(error, MemoryError):
        reason = "is too large to convert in this machine's memory; split it"
    named = not among_others or repr(source.id) in reason
    return Rejection(path, reason if named else f"{reason} (for {source.id!r})")
