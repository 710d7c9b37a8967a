"""Where a vocabulary's tokens come from: the config, a file, or the train split. Also tokenises the text."""

import base64
import io
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from feedline.errors import BadFile, ConfigError
from feedline.preprocess.preprocessor import Fit, FitInput
from feedline.preprocess.sources.discovery import LOSS, digest
from feedline.speech.config import SentencePieceSettings, VocabularySettings
from feedline.speech.text.normalization import normalized
from feedline.speech.text.token_columns import token_columns
from feedline.speech.text.tokenizers import import_sentencepiece
from feedline.speech.text.vocabulary import Vocabulary
from feedline.utils.textfile import read_text

_OWN_IDS = ("<pad>", "[pad]", "<blank>", "<blk>", "<eps>", "<unk>", "[unk]")
_UNKNOWN_SHOWN = 8
_SPACES = ("<space>", "|")
_MAX_TRAINING_TEXTS = 1_000_000
# A bracket and a whole string, which no list of a token a line starts with, though its first token may be [PAD].
_START_OF_JSON = re.compile(r'\s*[\[{]\s*"(?:\\.|[^"\\\n])*"\s*[:,\]]')


def _vocabulary_of(settings: VocabularySettings, tokens: dict[str, Any]) -> Vocabulary:
    return Vocabulary(**tokens, **settings.model_dump(include={"unknown", "normalize", "replace"}))


def fit_vocabulary(settings: VocabularySettings, data: FitInput) -> Fit:
    """The vocabulary, and index columns with each transcript's tokens."""
    index, is_train, _, earlier, _ = data
    fitted: dict[str, Any] = {}
    if not (vocabulary := given_vocabulary(settings)):
        fitted["tokens_digest"] = digest(settings.model_dump(exclude={"unknown"}, exclude_defaults=True))
        if earlier.get("tokens_digest") == fitted["tokens_digest"]:
            stored = earlier["vocabulary"]
            tokens = {key: value for key, value in stored.items() if key in ("characters", "sentencepiece")}
        else:
            texts = (text.as_py() for text in index["text"].filter(pa.array(is_train)))
            tokens = _fit_tokens(settings, texts, int(is_train.sum()))
        vocabulary = _vocabulary_of(settings, tokens)
    fitted["vocabulary"] = vocabulary.to_dict()
    columns, unknown = token_columns(index["text"], vocabulary)

    notes = {}
    if unknown:
        commonest = " ".join(repr(character) for character, _ in unknown.most_common(_UNKNOWN_SHOWN))
        fate = "dropped" if settings.unknown == "drop" else "replaced by <unk>"
        notes[f"{LOSS}characters outside the vocabulary, such as {commonest}, {fate}"] = unknown.total()
    if silent := int((columns["ctc_frames"].to_numpy() == 0).sum()):
        notes["transcripts that give no token"] = silent
    return Fit(fitted, columns, notes)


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
        return _vocabulary_of(settings, {"tokens": _read_tokens(path)})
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


def _read_tokens(path: Path) -> list[str]:
    """A token a line, perhaps with its number, or a JSON object of tokens and numbers."""
    text = read_text(path)
    # The name may not tell: in Hugging Face's cache, vocab.json is a link to a file that is named by its hash.
    if path.suffix.lower() == ".json" or _START_OF_JSON.match(text):
        tokens = _json_tokens(path, text)
    else:
        rows = [line.split() for line in text.split("\n") if line.strip()]
        if all(len(row) == 2 and row[1].isdecimal() for row in rows):
            rows = [row[:1] for row in sorted(rows, key=lambda row: int(row[1][:18]))]
        if wrong := next((" ".join(row) for row in rows if len(row) > 1), None):
            raise BadFile(path, f"has the line {wrong!r:.60}; write one token a line, or `TOKEN NUMBER`")
        tokens = [row[0] for row in rows]
    if not tokens:
        raise BadFile(path, "holds no tokens; write one a line, or remove the setting to fit a vocabulary")
    space = next((name for name in (" ", *_SPACES) if name in tokens), None)
    return [" " if token == space else token for token in tokens if token.lower() not in _OWN_IDS]


def _json_tokens(path: Path, text: str) -> list[str]:
    try:
        given = json.loads(text)
        tokens = sorted(given, key=lambda token: float(given[token])) if isinstance(given, dict) else given
        if isinstance(tokens, list) and not any(isinstance(token, list | dict) for token in tokens):
            return list(map(str, tokens))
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
