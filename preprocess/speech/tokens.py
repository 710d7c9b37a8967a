"""Where a vocabulary's tokens come from: the config, a file, or the train split. Also tokenises the text."""

import base64
import io
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from feedline.errors import BadFile, ConfigError
from feedline.preprocess.preprocessor import Fit, FitInput
from feedline.preprocess.sources.discovery import CHECK, LOSS
from feedline.preprocess.sources.source import digest
from feedline.preprocess.spill.arrow import in_batches, spilled_table
from feedline.speech.config import SentencePieceSettings, VocabularySettings
from feedline.speech.text.normalization import normalized
from feedline.speech.text.special_tokens import BLANK_NAMES, EPSILON, PAD_NAMES, UNKNOWN_NAMES
from feedline.speech.text.token_columns import token_columns
from feedline.speech.text.tokenizers import SentencePieces, import_sentencepiece
from feedline.speech.text.vocabulary import Vocabulary
from feedline.utils.textfile import read_text

_OWN_IDS = (*PAD_NAMES, *BLANK_NAMES, *UNKNOWN_NAMES, EPSILON)
_MOST_IDS = 1_000_000
_UNKNOWN_SHOWN = 8
_SPACES = ("<space>", "|")
_MAX_TRAINING_TEXTS = 1_000_000
# A bracket and a whole string, which no list of a token a line starts with, though its first token may be [PAD].
_START_OF_JSON = re.compile(r'\s*[\[{]\s*"(?:\\.|[^"\\\n])*"\s*[:,\]]')


def _vocabulary_of(settings: VocabularySettings, tokens: dict[str, Any]) -> Vocabulary:
    return Vocabulary(
        **tokens, **settings.model_dump(include={"unknown", "normalize", "replace", "ids", "blank", "pad"})
    )


def fit_vocabulary(settings: VocabularySettings, data: FitInput) -> Fit:
    """The vocabulary, and index columns with each transcript's tokens."""
    index, is_train, _, earlier, _ = data
    fitted: dict[str, Any] = {}
    if not (vocabulary := given_vocabulary(settings)):
        fitted["tokens_digest"] = digest(settings.model_dump(exclude={"unknown", "ids"}, exclude_defaults=True))
        if earlier.get("tokens_digest") == fitted["tokens_digest"]:
            stored = earlier["vocabulary"]
            tokens = {key: value for key, value in stored.items() if key in ("characters", "sentencepiece")}
        else:
            texts = itertools.compress(
                (each for batch in in_batches(index["text"]) for each in batch.to_pylist()), is_train
            )
            tokens = _fit_tokens(settings, texts, int(is_train.sum()))
        vocabulary = _vocabulary_of(settings, tokens)
    fitted["vocabulary"] = vocabulary.to_dict()
    columns, unknown = _spilled_token_columns(index["text"], vocabulary)

    notes = _note_changed_ids(settings, vocabulary)
    if unknown:
        commonest = " ".join(repr(character) for character, _ in unknown.most_common(_UNKNOWN_SHOWN))
        fate = "dropped" if settings.unknown == "drop" or vocabulary.unknown_id < 0 else "replaced by <unk>"
        notes[f"{LOSS}characters outside the vocabulary, such as {commonest}, {fate}"] = unknown.total()
    if silent := int((columns["ctc_frames"].to_numpy() == 0).sum()):
        notes["transcripts that give no token"] = silent
    return Fit(fitted, columns, notes)


def _spilled_token_columns(texts: Any, vocabulary: Vocabulary) -> tuple[dict[str, Any], Counter[str]]:
    unknown = Counter[str]()

    def tokenised(batch: Any) -> Any:
        columns, more = token_columns(batch, vocabulary)
        unknown.update(more)
        return pa.table(columns)

    table = spilled_table(map(tokenised, in_batches(texts)))
    return dict(zip(table.column_names, table.columns, strict=True)), unknown


def _note_changed_ids(settings: VocabularySettings, vocabulary: Vocabulary) -> dict[str, int]:
    """A model that was trained with the given ids would take each token for another."""
    if settings.ids:
        return {}
    given: list[tuple[str, float]] = []
    if settings.file:
        given = _read_tokens(settings.file)
    elif settings.sentencepiece and settings.sentencepiece.model:
        pieces = SentencePieces(vocabulary.to_dict()["sentencepiece"])
        given = list(zip(pieces.tokens, pieces.piece_ids, strict=True))
    elif settings.tokens and any(token.lower() in _OWN_IDS for token in settings.tokens):
        given = [(token, number) for number, token in enumerate(settings.tokens)]
    now = {token: number for number, token in enumerate(vocabulary.tokens)}
    changed = [(token, old) for token, old in given if token.lower() not in _OWN_IDS and now.get(token, old) != old]
    if not changed:
        return {}
    token, old = changed[0]
    note = (
        f"{CHECK}tokens whose ids differ from those given, such as {token!r}, which was {old:g} and is {now[token]}; "
        "for a pretrained model set `preprocess.speech.vocabulary.ids: keep`, and otherwise `ids: renumber`"
    )
    return {note: len(changed)}


def given_vocabulary(settings: VocabularySettings) -> Vocabulary | None:
    """None if it is to be fitted."""
    pieces = settings.sentencepiece
    if pieces:
        import_sentencepiece()
    path = pieces.model if pieces else settings.file
    if path is None:
        tokens = settings.model_dump(include={"characters", "tokens"}, exclude_none=True)
        return _vocabulary_of(settings, tokens) if tokens else None
    try:
        if pieces:
            return _vocabulary_of(settings, {"sentencepiece": base64.b64encode(path.read_bytes()).decode()})
        numbered = _read_tokens(path)
        if settings.ids == "keep":
            return _vocabulary_of(settings, {"tokens": _at_their_ids(path, numbered)})
        return _vocabulary_of(settings, {"tokens": [token for token, _ in numbered if token.lower() not in _OWN_IDS]})
    except OSError as error:
        raise ConfigError(f"{path} cannot be read ({error.strerror}). Check `preprocess.speech.vocabulary`.") from None
    except BadFile as error:
        raise ConfigError(str(error)) from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _fit_tokens(settings: VocabularySettings, texts: Iterable[str], count: int) -> dict[str, Any]:
    cleaned = (normalized(text, settings) for text in texts)
    if settings.sentencepiece:
        step = math.ceil(count / _MAX_TRAINING_TEXTS)
        return {"sentencepiece": _train(settings.sentencepiece, itertools.islice(cleaned, 0, None, step))}
    seen = set(itertools.chain.from_iterable(cleaned))
    if not seen:
        raise ConfigError("`preprocess.speech.vocabulary.normalize` leaves no text at all. Remove a step.")
    return {"characters": sorted(seen)}


def _read_tokens(path: Path) -> list[tuple[str, float]]:
    """Each token with its number, ascending, from a token a line, perhaps with its number, or from JSON."""
    text = read_text(path)
    # The name may not tell: in Hugging Face's cache, vocab.json is a link to a file that is named by its hash.
    if path.suffix.lower() == ".json" or _START_OF_JSON.match(text):
        tokens = _json_tokens(path, text)
    else:
        rows = [line.split() for line in text.split("\n") if line.strip()]
        numbers: Sequence[float] = range(len(rows))
        if all(len(row) == 2 and row[1].isdecimal() for row in rows):
            numbers = [int(row.pop()[:18]) for row in rows]
        if wrong := next((" ".join(row) for row in rows if len(row) > 1), None):
            raise BadFile(path, f"has the line {wrong!r:.60}; write one token a line, or `TOKEN NUMBER`")
        tokens = [(row[0], number) for row, number in zip(rows, numbers, strict=True)]
    if not tokens:
        raise BadFile(path, "holds no tokens; write one a line, or remove the setting to fit a vocabulary")
    space = next((name for name in (" ", *_SPACES) if name in dict(tokens)), None)
    return sorted(((" " if token == space else token, number) for token, number in tokens), key=lambda pair: pair[1])


def _at_their_ids(path: Path, numbered: list[tuple[str, float]]) -> list[str]:
    """An id that no token has gets a stand-in."""
    by_id: dict[float, str] = {}
    for token, number in numbered:
        if number % 1 or not 0 <= number < _MOST_IDS:
            raise BadFile(path, f"gives {token!r} the id {number:g}; write whole numbers from 0 to below {_MOST_IDS:,}")
        if by_id.setdefault(number, token) != token:
            raise BadFile(path, f"gives both {by_id[number]!r} and {token!r} the id {number:g}; remove one")
    return [by_id.get(number, f"<unused_{number}>") for number in range(int(max(by_id)) + 1)]


def _json_tokens(path: Path, text: str) -> list[tuple[str, float]]:
    try:
        given = json.loads(text)
        if isinstance(given, dict):
            return [(token, float(number)) for token, number in given.items()]
        if isinstance(given, list) and not any(isinstance(token, list | dict) for token in given):
            return [(str(token), number) for number, token in enumerate(given)]
        cause = ""
    except json.JSONDecodeError as error:
        cause = f" ({error})"
    except (ValueError, TypeError, OverflowError, RecursionError):
        cause = ""
    raise BadFile(path, f"is not a JSON list of tokens, or an object of tokens and numbers{cause}; correct it")


def _train(settings: SentencePieceSettings, texts: Iterator[str]) -> str:
    model = io.BytesIO()
    try:
        import_sentencepiece().SentencePieceTrainer.train(
            sentence_iterator=texts,
            model_writer=model,
            vocab_size=settings.size,
            model_type=settings.type,
            # The model's own ids are then the vocabulary's.
            pad_id=Vocabulary.pad_id,
            control_symbols=["<blank>"],
            unk_id=Vocabulary.unknown_id,
            bos_id=-1,
            eos_id=-1,
            character_coverage=1,
            normalization_rule_name="identity",
            max_sentence_length=1 << 16,
            num_threads=1,  # The model depends on their number.
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        cause = str(error).rpartition("] ")[2].partition(" Increase")[0].strip()
        raise ConfigError(
            f"SentencePiece cannot make {settings.size} tokens of this text ({cause}). "
            "Change `preprocess.speech.vocabulary.sentencepiece`; the shards are kept."
        ) from None
    return base64.b64encode(model.getvalue()).decode()
