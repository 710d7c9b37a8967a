"""Speech as a `Recipe`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.config.schema import SourceSettings
from feedline.config.speech import SpeechSettings
from feedline.preprocess.recipe import Converted, Discovery, Fit, Source, Totals
from feedline.preprocess.speech.convert import convert
from feedline.preprocess.speech.discover import discover
from feedline.preprocess.speech.fit import fit
from feedline.speech.mel import MelTransform


class SpeechRecipe:
    kind = "speech"

    def __init__(self, source: SourceSettings, settings: SpeechSettings) -> None:
        self._source, self._settings = source, settings
        self._transform = MelTransform(settings)
        # Shards hold text, not tokens, so a new vocabulary redoes none of them.
        self.shard_settings = settings.model_dump(exclude={"vocabulary"})

    def discover(self) -> Discovery:
        return discover(self._source)

    def convert(self, source: Source) -> Converted:
        return convert(source, self._settings, self._transform)

    def fit(self, index: Any, is_train: NDArray[np.bool_], totals: Totals, earlier: dict[str, Any]) -> Fit:
        return fit(self._settings, index, is_train, totals, earlier)
