"""Greedy CTC decoding, and character and word error rates."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from rapidfuzz.distance import Levenshtein

from feedline.batch import Batch
from feedline.dataset import Dataset
from feedline.errors import ConfigError
from feedline.speech.text.normalization import composed
from feedline.speech.text.vocabulary import Vocabulary


class ErrorRates(NamedTuple):
    cer: float
    wer: float
    examples: int


def greedy_decode(logits: ArrayLike, lengths: ArrayLike, vocabulary: Vocabulary) -> list[str]:
    """The likeliest token of each frame, with repeats merged and then blanks removed."""
    texts = []
    for best, length in zip(np.argmax(logits, axis=-1), np.asarray(lengths), strict=True):
        path = best[:length]
        texts.append(vocabulary.decode(path[np.diff(path, prepend=-1) != 0]))
    return texts


def error_rates(references: Sequence[str], hypotheses: Sequence[str]) -> ErrorRates:
    """All edits divided by all reference characters, or words. A space between words counts as a character."""
    if len(references) != len(hypotheses):
        raise ConfigError(f"there are {len(references)} references but {len(hypotheses)} hypotheses; give one each")
    words = [
        (composed(said).split(), composed(heard).split()) for said, heard in zip(references, hypotheses, strict=True)
    ]
    if not any(said for said, _ in words):
        raise ConfigError("the references hold no words, so there is no error rate")
    characters = [(" ".join(said), " ".join(heard)) for said, heard in words]
    return ErrorRates(_rate(characters), _rate(words), len(references))


def score(model: Any, batches: Iterable[Batch], dataset: Dataset, vocabulary: Vocabulary) -> ErrorRates:
    """Transcribe one loop of a pipeline and compare with the dataset's normalised text, unknown characters included."""
    references = []
    hypotheses = []
    for batch in batches:
        output = model.predict_on_batch({key: batch[key] for key in ("features", "feature_lengths")})
        for row, text in zip(
            batch["index"], greedy_decode(output["logits"], output["lengths"], vocabulary), strict=True
        ):
            if row >= 0:
                references.append(vocabulary.normalize(dataset[row]["text"]))
                hypotheses.append(text)
    return error_rates(references, hypotheses)


def _rate(pairs: Sequence[tuple[Sequence[str], Sequence[str]]]) -> float:
    return sum(Levenshtein.distance(said, heard) for said, heard in pairs) / sum(len(said) for said, _ in pairs)
