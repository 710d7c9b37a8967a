"""Speech as a `feedline.kind.Kind`."""

from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.batch import Batch
from feedline.config.schema import PipelineSettings
from feedline.errors import warn
from feedline.plan.plan import Rank
from feedline.speech.collator import SpeechFeed
from feedline.speech.config import FeatureSettings
from feedline.speech.features.extractor import feature_keys
from feedline.speech.stored import StoredSpeech
from feedline.speech.text.token_columns import token_columns
from feedline.store.joined import JoinedIndex
from feedline.store.reader import Store

if TYPE_CHECKING:
    from feedline.utils.preview import Strip


def read_example(store: Store, row: int) -> dict[str, Any]:
    speech = StoredSpeech(store)
    labels = {label: store.index.value(label, row) for label in ("speaker", "text") if label in store.index}
    example = {label: value for label, value in labels.items() if value}
    stored = store.read(speech.array, row)
    if speech.stored_as == "logmel":
        return example | {"features": stored.astype(np.float32)}
    return example | {"audio": speech.decode(stored, row)}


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
            columns, unknown = token_columns(index.texts("text"), StoredSpeech(store).vocabulary())
            index.replace(columns)
            if unknown:
                warn(
                    f"{folder} has {unknown.total():,} characters outside the vocabulary of {store.folder}, such as "
                    f"{unknown.most_common(1)[0][0]!r}. Give that one a `vocabulary` that covers both."
                )


def open_feed(store: Store, settings: PipelineSettings, split: str, rank: Rank) -> SpeechFeed:
    return SpeechFeed(StoredSpeech(store), settings, split, rank)


def illustrate(store: Store, batch: Batch, slot: int) -> "Strip":
    from feedline.speech.preview import draw_spectrogram

    return draw_spectrogram(StoredSpeech(store), batch, slot)
