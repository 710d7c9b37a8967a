"""The labels of a split, tokenised once when its pipeline is made."""

import itertools
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline.compiled import Integers
from feedline.errors import ConfigError, warn
from feedline.plan.split import Split
from feedline.speech.config import SpeechPipelineSettings
from feedline.speech.processors.loading import load_tokenizer
from feedline.speech.processors.processor import Processor
from feedline.speech.stored import StoredSpeech
from feedline.store.index import Ragged

# Bounds the memory that Python's lists take.
_TEXTS_AT_ONCE = 4096


class Labels(NamedTuple):
    """For every row of the dataset. Those of other splits are empty."""

    ids: Ragged
    ctc_frames: Integers


def labels_of(speech: StoredSpeech, split: Split[SpeechPipelineSettings], processor: Processor) -> Labels:
    index = speech.store.index
    name = processor.settings.name
    if (tokenizer := load_tokenizer(name)) is None:
        _check_own_tokens(speech, processor)
        return Labels(index.ragged("tokens"), index.numbers("ctc_frames"))
    clean = speech.text_cleaner()
    lengths = np.zeros(len(index), np.int64)
    ctc_frames = np.zeros(len(index), np.int64)
    parts = []
    unknown = Counter[str]()
    for start in range(0, len(split.rows), _TEXTS_AT_ONCE):
        rows = split.rows[start : start + _TEXTS_AT_ONCE]
        texts = [clean(index.value("text", row)) for row in rows.tolist()]
        encoded = processor.encode(tokenizer, texts, partial(_field_values, split, rows))
        lengths[rows] = list(map(len, encoded))
        ids = np.fromiter(itertools.chain.from_iterable(encoded), np.int32)
        owners = np.repeat(np.arange(len(rows)), lengths[rows])
        # CTC needs a frame for each label, and a blank between equal neighbours.
        repeats = owners[1:][(ids[1:] == ids[:-1]) & (owners[1:] == owners[:-1])]
        ctc_frames[rows] = lengths[rows] + np.bincount(repeats, minlength=len(rows))
        parts.append(ids)
        if not processor.whisper:  # Its tokens spell any text.
            unknown.update(texts[owner] for owner in owners[ids == tokenizer.unk_token_id].tolist())
    if unknown:
        _warn_of_unknown(split, name, tokenizer, unknown, int(lengths.sum()))
    return Labels(Ragged(np.concatenate([[0], lengths.cumsum()]), np.concatenate(parts)), ctc_frames)


def _check_own_tokens(speech: StoredSpeech, processor: Processor) -> None:
    """Whether the dataset's tokens may stand in for a tokenizer. They may if its config says which ids are meant."""
    missing = f"`pipeline.processor`: no tokenizer was found for {processor.settings.name}"
    advice = "If it has one, save it there, or check the network"
    if processor.whisper or processor.settings.language:
        raise ConfigError(f"{missing}. {advice}.")
    if speech.store.manifest.settings["speech"]["vocabulary"].get("ids"):
        return
    own = "set `ids: renumber` or `ids: keep` in `preprocess.speech.vocabulary`"
    if any(name.endswith("ForCTC") for name in processor.config.architectures or ()):
        raise ConfigError(
            f"{missing}, and its CTC head has ids of its own. {advice}. To use the dataset's tokens, {own}."
        )
    warn(f"{missing}, so the labels are the dataset's own tokens. {advice}. If that is meant, {own}.")


def _field_values(split: Split[SpeechPipelineSettings], rows: Integers, name: str, key: str) -> Sequence[str]:
    field = split.field(name, key, rows)
    if field.classes is None:
        raise ConfigError(f"{split.store.folder}: `pipeline.{key}` needs text, and {name!r} holds {field.type} values.")
    return [field.classes[number] for number in field.values[rows].tolist()]


def _warn_of_unknown(
    split: Split[SpeechPipelineSettings], name: str, tokenizer: Any, by_text: Counter[str], total: int
) -> None:
    warn(
        f"{split.store.folder}: {by_text.total():,} of the {total:,} labels of {split.name} are {tokenizer.unk_token}, "
        f"since the tokenizer of {name} lacks characters, as in {by_text.most_common(1)[0][0]!r:.80}. Bring the text "
        "to its form with `preprocess.speech.vocabulary.normalize`, such as [upper, no_punctuation]."
    )
