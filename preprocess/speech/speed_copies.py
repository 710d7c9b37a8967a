"""Copies of the training examples at other speeds. A copy's id ends in its speed, as in Lhotse: `ID_sp0.9`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feedline.config.splits import TRAIN
from feedline.errors import ConfigError
from feedline.preprocess.sources.source import Source
from feedline.preprocess.sources.source_table import SourceTable


def with_speed_copies(sources: SourceTable, speeds: Sequence[float]) -> SourceTable:
    """It follows the splits, so that no copy of a held-out example is trained on."""
    endings = [_ending(speed) for speed in speeds if speed != 1]
    if not endings:
        return sources
    if taken := next((source for source in sources if speed_of(source, speeds) != 1), None):
        raise ConfigError(
            f"{taken.path}: the id {taken.id!r} is like that of a copy at another speed. If the corpus has such copies "
            "already, remove `preprocess.speech.speeds`."
        )
    train = sources.take(np.flatnonzero(sources.is_in_split(TRAIN)))
    with_copies = sources[:]
    with_copies.extend(replace(each, id=each.id + ending) for each in train for ending in endings)
    return with_copies.sorted_by_id()


def speed_of(source: Source, speeds: Sequence[float]) -> float:
    return next((speed for speed in speeds if speed != 1 and source.id.endswith(_ending(speed))), 1)


def _ending(speed: float) -> str:
    return f"_sp{speed:g}"
