"""A stored speech dataset: its settings, what was fitted to it, and its examples."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.batch import EnterStage
from feedline.config.storage import StorageSettings
from feedline.errors import ConfigError, warn
from feedline.speech.audio.flac_excerpt import read_flac_excerpt
from feedline.speech.audio.samples import decode_stored_flac, to_float
from feedline.speech.config import FeatureSettings, SpeechPipelineSettings, TextSettings
from feedline.speech.features.extractor import LogMel, feature_keys
from feedline.speech.processors.loading import load_processor
from feedline.speech.text.normalization import normalized
from feedline.speech.text.token_columns import token_columns
from feedline.speech.text.vocabulary import Vocabulary
from feedline.store.joined import JoinedIndex
from feedline.store.reader import Store

# The array that holds the speech, for each value of `store`.
ARRAY_NAMES = {"logmel": "features", "pcm": "pcm", "flac": "flac"}
TARGET_PREFIX = "target_"
# The decoder that can seek takes twice as long for a sample, and a seek as long as so many samples.
_WORTH_SEEKING = 2
_SEEK_COST = 50_000


class StoredSpeech:
    def __init__(self, store: Store) -> None:
        store.require_kind("speech")
        self.store = store
        self.stored_as: str = store.manifest.settings["speech"]["store"]
        self.array = ARRAY_NAMES[self.stored_as]
        self.transcribed = "tokens" in store.index
        self.has_target = TARGET_PREFIX + self.array in store.manifest.arrays
        self.prefixes = ("", TARGET_PREFIX) if self.has_target else ("",)
        """Of the names of each example's signals."""
        self.has_speed_copies = any(len(each.settings["speech"].get("speeds", ())) > 1 for each in store.manifests)

    @property
    def feature_settings(self) -> FeatureSettings:
        return FeatureSettings(**feature_keys(self.store.manifest.settings["speech"]))

    def statistics(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Mean and standard deviation of each mel."""
        fitted = self.store.manifest.fitted
        return np.array(fitted["mean"], np.float32), np.array(fitted["std"], np.float32)

    def feature_extractor(self, pipeline: SpeechPipelineSettings) -> LogMel:
        if pipeline.processor:
            return LogMel(**load_processor(pipeline.processor, self.feature_settings).extractor_settings())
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

    def text_cleaner(self) -> Callable[[str], str]:
        """Applies the vocabulary's `replace` and `normalize`, and without those changes nothing."""
        fitted = self.store.manifest.fitted["vocabulary"]
        given = {key: fitted[key] for key in ("normalize", "replace") if key in fitted}
        return partial(normalized, settings=TextSettings(**given)) if given else str

    def pad_id(self) -> int:
        """Without loading a vocabulary whose ids are feedline's own, which may need an extra."""
        return self.vocabulary().pad_id if self.store.manifest.fitted["vocabulary"].get("ids") == "keep" else 0

    def read_pcm(self, row: int, enter: EnterStage, prefix: str = "", part: range | None = None) -> NDArray[np.int16]:
        enter("read")
        array = prefix + self.array
        if self.stored_as == "pcm":
            stored = self.store.read(array, row, part)
            enter("decode")
            return self.pcm(stored, row)
        if part and self.store.index.value("samples", row) > len(part) * _WORTH_SEEKING + _SEEK_COST:
            enter("decode")
            return read_flac_excerpt(self.store, array, row, part)
        stored = self.store.read(array, row)
        enter("decode")
        return self.pcm(stored, row)[slice(part.start, part.stop) if part else slice(None)]

    def pcm(self, stored: NDArray[Any], row: int) -> NDArray[np.int16]:
        if self.stored_as == "flac":
            return decode_stored_flac(stored, self.store.index.value("samples", row), self.store.shard_path(row))
        return stored


def open_speech(dataset: Path, key: str, advice: str, storage: StorageSettings) -> StoredSpeech:
    """A further dataset, which the config names under `key`."""
    try:
        return StoredSpeech(Store(dataset, storage=storage))
    except ConfigError:
        raise ConfigError(f"`{key}`: {dataset} is not a dataset of audio. {advice}") from None


def read_example(store: Store, row: int) -> dict[str, Any]:
    speech = StoredSpeech(store)
    example = {}
    for prefix in speech.prefixes:
        stored = store.read(prefix + speech.array, row)
        if speech.stored_as == "logmel":
            example[prefix + "features"] = stored.astype(np.float32)
        else:
            example[prefix + "audio"] = to_float(speech.pcm(stored, row))
    return example


def describe(store: Store) -> dict[str, Any]:
    speech = StoredSpeech(store)
    settings = speech.feature_settings
    seconds = store.index.numbers("samples") / settings.sample_rate
    facts: dict[str, Any] = {
        "stored_as": speech.stored_as,
        "sample_rate": settings.sample_rate,
        "mels": settings.mels,
        **({"mfcc": settings.mfcc} if settings.mfcc else {}),
        "hours": float(seconds.sum() / 3600),
        "shortest_seconds": float(seconds.min()),
        "median_seconds": float(np.median(seconds)),
        "longest_seconds": float(seconds.max()),
    }
    if speech.has_target:
        facts["with_target"] = len(seconds)
    if speech.transcribed:
        characters = store.manifest.fitted["vocabulary"].get("characters")
        facts |= {"characters": "".join(characters)} if characters else {"tokens": len(speech.vocabulary())}
    return facts


def prepare_mixture(store: Store) -> None:
    store.require_alike(
        "features", lambda manifest: FeatureSettings(**feature_keys(manifest.settings["speech"])).model_dump()
    )
    store.require_alike("having text", lambda manifest: "vocabulary" in manifest.fitted)
    assert isinstance(store.index, JoinedIndex)
    for folder, manifest, index in zip(store.folders, store.manifests, store.index.parts, strict=True):
        if manifest.fitted.get("vocabulary") != store.manifest.fitted.get("vocabulary"):
            columns, unknown = token_columns(index.columns["text"], StoredSpeech(store).vocabulary())
            index.columns |= columns
            own = manifest.fitted["vocabulary"]
            if own.get("ids") == "keep" and Vocabulary(**own).tokens != StoredSpeech(store).vocabulary().tokens:
                warn(
                    f"{folder} keeps a model's token ids, and in this mixture gets the other ids of {store.folder}. "
                    "List it first, or give both one `vocabulary`."
                )
            if unknown:
                warn(
                    f"{folder} has {unknown.total():,} characters outside the vocabulary of {store.folder}, "
                    f"such as {unknown.most_common(1)[0][0]!r}. Give that one a `vocabulary` that covers both."
                )
