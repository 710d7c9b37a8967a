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
    """The error rates of a set of transcripts.

    Attributes:
        cer: The character error rate, as a fraction.
        wer: The word error rate, as a fraction.
        examples: The number of transcripts compared.

    Example:
        >>> cer, wer, examples = feedline.models.error_rates(["a cat"], ["a hat"])
    """

    cer: float
    wer: float
    examples: int


def greedy_decode(logits: ArrayLike, lengths: ArrayLike, vocabulary: Vocabulary) -> list[str]:
    """Decode CTC output: take the likeliest token of each frame, merge repeats, and then remove blanks.

    Args:
        logits: Scores as [rows, frames, vocabulary].
        lengths: The number of frames of each row, without padding.
        vocabulary: The vocabulary that the model was trained with.

    Returns:
        The text of each row.

    Example:
        >>> output = model.predict_on_batch(batch)
        >>> texts = feedline.models.greedy_decode(output["logits"], output["lengths"], builder.vocabulary())
    """
    texts = []
    for best, length in zip(np.argmax(logits, axis=-1), np.asarray(lengths), strict=True):
        path = best[:length]
        texts.append(vocabulary.decode(path[np.diff(path, prepend=-1) != 0]))
    return texts


def error_rates(references: Sequence[str], hypotheses: Sequence[str]) -> ErrorRates:
    """Compute the character and word error rates: all edits, divided by all reference characters or words.

    A space between words counts as a character.

    Args:
        references: The true transcripts.
        hypotheses: The model's transcripts, one for each reference.

    Returns:
        Both rates, and the number of transcripts.

    Raises:
        ConfigError: The two differ in length, or the references hold no words.

    Example:
        >>> feedline.models.error_rates(["a cat"], ["a hat"])
        ErrorRates(cer=0.2, wer=0.5, examples=1)
    """
    if len(references) != len(hypotheses):
        raise ConfigError(f"there are {len(references)} references but {len(hypotheses)} hypotheses; give one each")
    pairs = zip(references, hypotheses, strict=True)
    words = [(composed(said).split(), composed(heard).split()) for said, heard in pairs]
    if not any(said for said, _ in words):
        raise ConfigError("the references hold no words, so there is no error rate")
    characters = [(" ".join(said), " ".join(heard)) for said, heard in words]
    return ErrorRates(_rate(characters), _rate(words), len(references))


def score(model: Any, batches: Iterable[Batch], dataset: Dataset, vocabulary: Vocabulary) -> ErrorRates:
    """Transcribe one epoch of a pipeline, and compare the result with the dataset's text.

    The text is normalised as the vocabulary says. Characters that the vocabulary lacks stay in it, and count as errors.

    Args:
        model: A `SpeechRNN`, or a model whose `predict_on_batch` also returns `logits` and `lengths`.
        batches: A pipeline, or any iterable of its NumPy batches.
        dataset: The dataset that the pipeline reads.
        vocabulary: The vocabulary that the model was trained with.

    Returns:
        The error rates of all examples. Filler rows are left out.

    Raises:
        ConfigError: The examples hold no words.

    Example:
        >>> pipeline = builder.pipeline("validation")
        >>> rates = feedline.models.score(model, pipeline, builder.prepare(), builder.vocabulary())
    """
    references = []
    hypotheses = []
    for batch in batches:
        output = model.predict_on_batch({key: batch[key] for key in ("features", "feature_lengths")})
        texts = greedy_decode(output["logits"], output["lengths"], vocabulary)
        for row, text in zip(batch["index"], texts, strict=True):
            if row >= 0:
                references.append(vocabulary.normalize(dataset[row]["text"]))
                hypotheses.append(text)
    return error_rates(references, hypotheses)


def _rate(pairs: Sequence[tuple[Sequence[str], Sequence[str]]]) -> float:
    return sum(Levenshtein.distance(said, heard) for said, heard in pairs) / sum(len(said) for said, _ in pairs)
