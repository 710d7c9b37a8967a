"""Fits the vocabulary and the feature statistics, and tokenises the text."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.config.speech import SpeechSettings, VocabularySettings
from feedline.preprocess.recipe import LOSS, Fit, Totals, digest
from feedline.speech.features import feature_keys
from feedline.speech.vocabulary import Vocabulary, composed

# A mel that never varies in training, such as one above an upsampled corpus's band, must not blow up later.
_SMALLEST_STD = 0.01
_UNKNOWN_SHOWN = 8


def fit(
    settings: SpeechSettings, index: Any, is_train: NDArray[np.bool_], totals: Totals, earlier: dict[str, Any]
) -> Fit:
    fitted = _statistics(totals, digest(feature_keys(settings.model_dump())), earlier)
    if "text" not in index.column_names:
        return Fit({}, fitted, {})

    wanted = settings.vocabulary
    characters = wanted.characters or earlier.get("train_characters")
    if not characters:
        seen: set[str] = set()
        for text in _texts(index["text"].filter(pa.array(is_train))):
            seen.update(composed(text))
        characters = sorted(seen)
    if not wanted.characters:
        fitted["train_characters"] = characters
    vocabulary = Vocabulary(characters, wanted.unknown)
    fitted["vocabulary"] = vocabulary.to_dict()
    return Fit(_token_columns(index["text"], vocabulary), fitted, _count_unknown(index["text"], characters, wanted))


def _statistics(totals: Totals, features_digest: str, earlier: dict[str, Any]) -> dict[str, Any]:
    if earlier.get("features_digest") == features_digest:
        return {key: earlier[key] for key in ("features_digest", "mean", "std")}
    mean = totals["sums"] / totals["frames"]
    variance = np.maximum(totals["squares"] / totals["frames"] - mean**2, _SMALLEST_STD**2)
    return {"features_digest": features_digest, "mean": mean.tolist(), "std": np.sqrt(variance).tolist()}


def _texts(column: Any) -> Iterator[str]:
    return (text.as_py() for text in column)


def _token_columns(texts: Any, vocabulary: Vocabulary) -> dict[str, Any]:
    values = bytearray()
    bounds, ctc_frames = np.zeros(len(texts) + 1, np.int64), np.zeros(len(texts), np.int64)
    for row, text in enumerate(_texts(texts)):
        ids = vocabulary.encode(text)
        values += ids.tobytes()
        bounds[row + 1] = bounds[row] + len(ids)
        # CTC needs a frame for each token, and a blank between equal neighbours.
        ctc_frames[row] = len(ids) + np.count_nonzero(ids[1:] == ids[:-1])
    return {
        "tokens": pa.LargeListArray.from_arrays(bounds, np.frombuffer(values, np.int32)),
        "ctc_frames": pa.array(ctc_frames),
    }


def _count_unknown(texts: Any, characters: list[str], wanted: VocabularySettings) -> dict[str, int]:
    without_known = dict.fromkeys(map(ord, characters))
    unknown: Counter[str] = Counter()
    for text in _texts(texts):
        unknown.update(composed(text).translate(without_known))
    if not unknown:
        return {}
    commonest = " ".join(repr(character) for character, _ in unknown.most_common(_UNKNOWN_SHOWN))
    fate = "dropped" if wanted.unknown == "drop" else "replaced by <unk>"
    return {f"{LOSS}characters outside the vocabulary, such as {commonest}, {fate}": unknown.total()}
