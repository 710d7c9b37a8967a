"""A stored speech dataset: its settings, what was fitted to it, and its examples."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.config.schema import PipelineSettings
from feedline.errors import ConfigError
from feedline.speech.audio.samples import Samples, decode_stored_flac, to_float
from feedline.speech.config import FeatureSettings
from feedline.speech.features.extractor import LogMel, feature_keys
from feedline.speech.text.vocabulary import Vocabulary
from feedline.store.reader import Store

# The array that holds the sound, for each value of `store`.
ARRAY_NAMES = {"logmel": "features", "pcm": "pcm", "flac": "flac"}


class StoredSpeech:
    def __init__(self, store: Store) -> None:
        store.require_kind("speech")
        self.store = store
        self.stored_as: str = store.manifest.settings["speech"]["store"]
        self.array = ARRAY_NAMES[self.stored_as]
        self.transcribed = "tokens" in store.index

    @property
    def feature_settings(self) -> FeatureSettings:
        return FeatureSettings(**feature_keys(self.store.manifest.settings["speech"]))

    def statistics(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Mean and standard deviation of each mel."""
        fitted = self.store.manifest.fitted
        return np.array(fitted["mean"], np.float32), np.array(fitted["std"], np.float32)

    def feature_extractor(self, pipeline: PipelineSettings) -> LogMel:
        mean, std = self.statistics() if pipeline.normalize == "corpus" else (None, None)
        later = pipeline.model_dump(include={"deltas", "stack"}) | {"per_utterance": pipeline.normalize == "utterance"}
        return LogMel(mean=mean, std=std, **self.feature_settings.model_dump(), **later)

    def vocabulary(self) -> Vocabulary:
        if not self.transcribed:
            raise ConfigError(
                f"{self.store.folder} has no transcripts, so it has no vocabulary. Put a .txt beside each audio file, "
                "or take {text} from the file names with `preprocess.source.id_pattern`."
            )
        return Vocabulary(**self.store.manifest.fitted["vocabulary"])

    def decode(self, stored: NDArray[Any], row: int) -> Samples:
        return to_float(self.pcm(stored, row))

    def pcm(self, stored: NDArray[Any], row: int) -> NDArray[np.int16]:
        if self.stored_as == "flac":
            return decode_stored_flac(stored, self.store.index.value("samples", row), self.store.shard_path(row))
        return stored
