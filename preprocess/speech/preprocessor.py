"""Speech as a `Preprocessor`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.batch import EnterStage
from feedline.config.source import SourceSettings
from feedline.preprocess.preprocessor import Converted, Discovery, Fit, Preprocessor, Source, Totals, digest
from feedline.preprocess.sources.walk import Listing
from feedline.preprocess.speech.convert import Converter
from feedline.preprocess.speech.discover import discover, relabel
from feedline.preprocess.speech.files import tidy
from feedline.preprocess.speech.fit import fit
from feedline.preprocess.speech.sound import read_unit
from feedline.preprocess.speech.tokens import given_vocabulary
from feedline.speech.config import SpeechPreprocessSettings
from feedline.speech.features.extractor import feature_keys


class SpeechPreprocessor(Preprocessor):
    kind = "speech"

    def __init__(self, settings: SpeechPreprocessSettings) -> None:
        super().__init__(settings)
        self._settings = settings.speech
        self._alone = len(settings.source) == 1
        self._converter = Converter(settings.speech)
        given_vocabulary(settings.speech.vocabulary)  # A fault in it shows now, not after hours of converting.
        # Shards hold text, not tokens, so a new vocabulary redoes none of them.
        self.shard_settings = settings.speech.model_dump(exclude={"vocabulary"}, exclude_defaults=True)

    def discover(self, source: SourceSettings, listing: Listing, enter: EnterStage) -> Discovery:
        return discover(source, listing, alone=self._alone)

    def adopt(self, source: SourceSettings, run: Callable[[], Discovery]) -> Discovery:
        found = run()
        for number, entry in enumerate(found.sources):
            labels = {key: text for key in ("speaker", "text") if (text := tidy(entry.labels.get(key, "")))}
            found.sources[number] = replace(entry, labels=labels)
        relabel(source, found)
        return found

    def reconcile(self, found: Discovery) -> None:
        found.require_label("text", "has no transcript, unlike other examples; add one, or leave it out")
        if any("speaker" in source.labels for source in found.sources):
            found.sources = [
                source if "speaker" in source.labels else replace(source, labels=source.labels | {"speaker": ""})
                for source in found.sources
            ]

    def read(self, source: Source) -> Any:
        return read_unit(source)

    def convert(self, source: Source, content: Any, enter: EnterStage) -> Converted:
        return self._converter(
            source, content, partial(self.transforms.apply, enter=enter) if self.transforms else None
        )

    def fit(self, index: Any, is_train: NDArray[np.bool_], totals: Totals, earlier: dict[str, Any]) -> Fit:
        features_digest = digest([feature_keys(self.shard_settings), self.transforms.digests()])
        return fit(self._settings.vocabulary, features_digest, index, is_train, totals, earlier)
