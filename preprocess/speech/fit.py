"""Fits the vocabulary and the feature statistics, and tokenises the text."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.preprocess.preprocessor import LOSS, Fit, Totals, digest
from feedline.preprocess.speech.tokens import fit_tokens, given_vocabulary, vocabulary_of
from feedline.speech.config import VocabularySettings
from feedline.speech.features.deltas import SMALLEST_STD
from feedline.speech.text.token_columns import token_columns

_UNKNOWN_SHOWN = 8


def fit(
    settings: VocabularySettings,
    features_digest: str,
    index: Any,
    is_train: NDArray[np.bool_],
    totals: Totals,
    earlier: dict[str, Any],
) -> Fit:
    fitted = _statistics(totals, features_digest, earlier)
    if "text" not in index.column_names:
        return Fit({}, fitted, {})

    if not (vocabulary := given_vocabulary(settings)):
        fitted["tokens_digest"] = digest(settings.model_dump(exclude={"unknown"}, exclude_defaults=True))
        if earlier.get("tokens_digest") == fitted["tokens_digest"]:
            tokens = {
                key: value for key, value in earlier["vocabulary"].items() if key in ("characters", "sentencepiece")
            }
        else:
            tokens = fit_tokens(settings, _texts(index["text"].filter(pa.array(is_train))), int(is_train.sum()))
        vocabulary = vocabulary_of(settings, tokens)
    fitted["vocabulary"] = vocabulary.to_dict()
    columns, unknown = token_columns(index["text"], vocabulary)

    notes = {}
    if unknown:
        commonest = " ".join(repr(character) for character, _ in unknown.most_common(_UNKNOWN_SHOWN))
        fate = "dropped" if settings.unknown == "drop" else "replaced by <unk>"
        notes[f"{LOSS}characters outside the vocabulary, such as {commonest}, {fate}"] = unknown.total()
    if silent := int((columns["ctc_frames"].to_numpy() == 0).sum()):
        notes["transcripts that give no token"] = silent
    return Fit(columns, fitted, notes)


def _statistics(totals: Totals, features_digest: str, earlier: dict[str, Any]) -> dict[str, Any]:
    if earlier.get("features_digest") == features_digest:
        return {key: earlier[key] for key in ("features_digest", "mean", "std")}
    mean = totals["sums"] / totals["frames"]
    variance = np.maximum(totals["squares"] / totals["frames"] - mean**2, SMALLEST_STD**2)
    return {"features_digest": features_digest, "mean": mean.tolist(), "std": np.sqrt(variance).tolist()}


def _texts(column: Any) -> Iterator[str]:
    return (text.as_py() for text in column)
