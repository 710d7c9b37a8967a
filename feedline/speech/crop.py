"""Which part of each example a batch holds: all of it, or with `pipeline.crop` a clip of one length."""

from typing import Any, NamedTuple

import numpy as np

from feedline.compiled import Integers
from feedline.plan.order import PATCH, uniforms
from feedline.plan.plan import BatchIndices
from feedline.plan.split import Split
from feedline.speech.config import SpeechPipelineSettings


class Clips(NamedTuple):
    """For each row of a batch, in samples or in frames."""

    starts: Integers
    stored: Integers
    """How many are read."""
    lengths: Integers
    """How many there are once a short clip has been repeated."""


class Crop:
    def __init__(self, split: Split[SpeechPipelineSettings], rate: int) -> None:
        settings = split.settings.crop
        self.samples = max(round(settings.seconds * rate), 1) if settings else None
        self._repeats = bool(settings and settings.short == "repeat")
        self._seed = split.settings.seed if split.is_train else None

    def __bool__(self) -> bool:
        return self.samples is not None

    def limit(self, samples: Any) -> Any:
        """What becomes of a length."""
        if self.samples is None:
            return samples
        return np.full_like(samples, self.samples) if self._repeats else np.minimum(samples, self.samples)

    def clips(self, indices: BatchIndices, available: Integers, wanted: Integers) -> Clips:
        if self.samples is None:
            return Clips(np.zeros_like(available), available, available)
        stored = np.minimum(available, wanted)
        starts = (available - stored) // 2
        if self._seed is not None:
            draws = uniforms((self._seed, indices.epoch, PATCH, 0), indices.items, 1)[:, 0]
            starts = (draws * (available - stored + 1)).astype(np.int64)
        return Clips(starts, stored, wanted if self._repeats else stored)
