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
    """Converts text to token ids and back. `builder.vocabulary()` gives the one that matches a dataset.

    Ids 0 to 2 are special, and the given tokens follow in order. Text is compared in Unicode NFC. Give exactly one of
    `characters`, `tokens` and `sentencepiece`.

    Args:
        characters: One token for each character.
        unknown: Whether text that is not in the vocabulary is replaced by `unknown_id`, or dropped.
        tokens: Tokens of any length; the longest match wins. If none holds a space, white space separates them.
        sentencepiece: The bytes of a SentencePiece model, in base64.
        normalize: Steps to apply to text first, in order: `nfkc`, `lower`, `upper`, `no_tags`, `no_accents` or
            `no_punctuation`.
        replace: Substrings to replace before those steps, each with its replacement.

    Attributes:
        pad_id: The id of padding, 0.
        blank_id: The id of CTC's blank, 1.
        unknown_id: The id of text that is not in the vocabulary, 2.
        tokens: All tokens by id, the special ones included.

    Raises:
        ConfigError: If an argument is invalid, or not exactly one source of tokens is given.
        SetupError: If `sentencepiece` is given and that package is not installed.

    Example:
        >>> vocabulary = feedline.speech.Vocabulary("abc ", normalize=["lower"])
        >>> vocabulary.encode("A cab").tolist()
        [3, 6, 5, 3, 4]
        >>> vocabulary.decode([3, 6, 5, 3, 4])
        'a cab'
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
        settings = validate(TextSettings, Document("Vocabulary", given | {"replace": replace}))
        self._settings = settings
        self._sentencepiece = sentencepiece
        self._tokenizer: LongestMatch | SentencePieces
        if sentencepiece is not None:
            self._tokenizer = SentencePieces(sentencepiece)
        else:
            whole_words = settings.tokens is not None and not any(" " in token for token in settings.tokens)
            self._tokenizer = LongestMatch(settings.tokens or settings.characters or [], whole_words=whole_words)
        self.tokens = (*_SPECIALS, *self._tokenizer.tokens)

    def __len__(self) -> int:
        """The number of tokens, the special ones included. A model needs as many outputs."""
        return len(self.tokens)

    def normalize(self, text: str) -> str:
        """Apply `replace` and the `normalize` steps.

        Args:
            text: A transcript.

        Returns:
            The text that `encode` tokenises, and so the one to score a transcription against.
        """
        return normalized(text, self._settings)

    def encode(self, text: str) -> NDArray[np.int32]:
        """Normalise and tokenise text.

        Args:
            text: A transcript.

        Returns:
            Its token ids, as int32.
        """
        return self._encode_with_unknown(text)[0]

    def decode(self, ids: Iterable[SupportsInt]) -> str:
        """Convert token ids to text. Repeated ids are not merged.

        Args:
            ids: Token ids, such as a row of a batch's `tokens`.

        Returns:
            The text. Padding and blanks are skipped, and the unknown token becomes U+FFFD.

        Raises:
            ConfigError: If an id is outside the vocabulary.
        """
        numbers = [int(number) for number in ids]
        if wrong := [number for number in numbers if not 0 <= number < len(self)]:
            raise ConfigError(f"token id {wrong[0]} is outside this vocabulary of {len(self)}; is it the model's own?")
        shifted = (number - len(_SPECIALS) for number in numbers if number >= self.unknown_id)
        return self._tokenizer.decode([None if number < 0 else number for number in shifted])

    def to_dict(self) -> dict[str, Any]:
        """The constructor's arguments, to save beside a model.

        Returns:
            Plain JSON values. `Vocabulary(**saved)` is the same vocabulary.
        """
        given = self._settings.model_dump() | {"sentencepiece": self._sentencepiece}
        return {key: value for key, value in given.items() if value}

    def _encode_with_unknown(self, text: str) -> tuple[NDArray[np.int32], str]:
        """Like `encode`, but also returns the characters that are not in the vocabulary."""
        pieces = self._tokenizer.encode(self.normalize(text))
        ids = np.array([-1 if isinstance(piece, str) else piece for piece in pieces], np.int32) + len(_SPECIALS)
        known = ids != self.unknown_id
        if known.all():
            return ids, ""
        unknown = "".join(piece for piece in pieces if isinstance(piece, str))
        return ids[known] if self._settings.unknown == "drop" else ids, unknown
