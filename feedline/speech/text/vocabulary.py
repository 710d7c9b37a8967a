"""Text to token ids and back."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, SupportsInt

import numpy as np
from numpy.typing import NDArray

from feedline.config.document import Document
from feedline.config.load import validate
from feedline.errors import ConfigError
from feedline.speech.config import TextSettings
from feedline.speech.text.normalization import normalized
from feedline.speech.text.tokenizers import LongestMatch, SentencePieces

_SPECIALS = ("<pad>", "<blank>", "<unk>")


class Vocabulary:
    """Tokens, after three fixed ids: padding, CTC's blank, and any text that no token spells.

    Give `characters`, `tokens` of any length, or a `sentencepiece` model in base64. The other arguments are the keys of
    `preprocess.speech.vocabulary`. Text is compared in Unicode NFC.
    """

    pad_id, blank_id, unknown_id = range(len(_SPECIALS))

    def __init__(
        self,
        characters: Sequence[str] | None = None,
        unknown: Literal["replace", "drop"] = "replace",
        *,
        tokens: Sequence[str] | None = None,
        sentencepiece: str | None = None,
        normalize: Sequence[str] = (),
        replace: Mapping[str, str] | None = None,
    ) -> None:
        if sum(given is not None for given in (characters, tokens, sentencepiece)) != 1:
            raise ConfigError("Vocabulary: give one of characters, tokens and sentencepiece")
        given = {"characters": characters, "tokens": tokens, "unknown": unknown, "normalize": normalize}
        self._settings = settings = validate(TextSettings, Document("Vocabulary", given | {"replace": replace}))
        self._sentencepiece = sentencepiece
        self._tokenizer: LongestMatch | SentencePieces
        if sentencepiece is not None:
            self._tokenizer = SentencePieces(sentencepiece)
        else:
            whole_words = settings.tokens is not None and not any(" " in token for token in settings.tokens)
            self._tokenizer = LongestMatch(settings.tokens or settings.characters or [], whole_words=whole_words)
        self.tokens = (*_SPECIALS, *self._tokenizer.tokens)

    def __len__(self) -> int:
        return len(self.tokens)

    def normalize(self, text: str) -> str:
        """The text that `encode` cuts into tokens, and so the one to score a transcription against."""
        return normalized(text, self._settings)

    def encode(self, text: str) -> NDArray[np.int32]:
        return self._encode(text)[0]

    def decode(self, ids: Iterable[SupportsInt]) -> str:
        """Padding and blanks are skipped; the unknown token becomes U+FFFD."""
        numbers = [int(number) for number in ids]
        for number in numbers:
            if not 0 <= number < len(self):
                raise ConfigError(
                    f"token id {number} is outside this vocabulary of {len(self)}; is it the model's own?"
                )
        spoken = (number - len(_SPECIALS) for number in numbers if number >= self.unknown_id)
        return self._tokenizer.join([None if number < 0 else number for number in spoken])

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, to save beside a model: `Vocabulary(**saved)` is the same vocabulary."""
        given = self._settings.model_dump() | {"sentencepiece": self._sentencepiece}
        return {key: value for key, value in given.items() if value}

    def _encode(self, text: str) -> tuple[NDArray[np.int32], str]:
        """The ids, and the characters that no token spells."""
        pieces = self._tokenizer.cut(self.normalize(text))
        ids = np.array([-1 if isinstance(piece, str) else piece for piece in pieces], np.int32) + len(_SPECIALS)
        known = ids != self.unknown_id
        if known.all():
            return ids, ""
        strangers = "".join(piece for piece in pieces if isinstance(piece, str))
        return ids[known] if self._settings.unknown == "drop" else ids, strangers
