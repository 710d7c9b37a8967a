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
from feedline.speech.text.special_tokens import find_special_tokens
from feedline.speech.text.tokenizers import LongestMatch, SentencePieces

_SPECIALS = ("<pad>", "<blank>", "<unk>")


class Vocabulary:
    """Converts text to token ids and back. `builder.vocabulary()` gives the one that matches a dataset.

    Ids 0 to 2 are special, and the given tokens follow in order, unless `ids` is `"keep"`. Text is compared in
    Unicode NFC. Give exactly one of `characters`, `tokens` and `sentencepiece`.

    Args:
        characters: One token for each character.
        unknown: Whether text that is not in the vocabulary is replaced by `unknown_id`, or dropped.
        tokens: Tokens of any length; the longest match wins. If none holds a space, white space separates them.
        sentencepiece: The bytes of a SentencePiece model, in base64.
        normalize: Steps to apply to text first, in order: `nfkc`, `lower`, `upper`, `no_tags`, `no_accents` or
            `no_punctuation`.
        replace: Substrings to replace before those steps, each with its replacement.
        ids: With `"keep"`, each token's id is its position among those given, the special ones included.
        blank: With `ids="keep"`, the token that is CTC's blank. By default it is told by its name.
        pad: The same for the token that pads.

    Attributes:
        pad_id: The id of padding: 0, or the model's own.
        blank_id: The id of CTC's blank: 1, or the model's own.
        unknown_id: The id of text that is not in the vocabulary: 2, or the model's own. If that has none, it is -1,
            and such text is dropped.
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
        ids: Literal["keep", "renumber"] | None = None,
        blank: str | None = None,
        pad: str | None = None,
    ) -> None:
        if sum(given is not None for given in (characters, tokens, sentencepiece)) != 1:
            raise ConfigError("Vocabulary: give one of characters, tokens and sentencepiece")
        given = {"characters": characters, "tokens": tokens, "unknown": unknown, "normalize": normalize}
        own_ids = {"ids": None if ids == "renumber" else ids, "blank": blank, "pad": pad}
        settings = validate(TextSettings, Document("Vocabulary", given | {"replace": replace} | own_ids))
        self._settings = settings
        self._sentencepiece = sentencepiece
        keeps_ids = settings.ids == "keep"
        pieces = None if sentencepiece is None else SentencePieces(sentencepiece, keeps_ids)
        listed = pieces.tokens if pieces else settings.tokens or settings.characters or []
        self.tokens = (*_SPECIALS, *listed)
        self._first_id = len(_SPECIALS)
        unused: tuple[str, ...] = ()
        if keeps_ids:
            special = find_special_tokens(listed, settings)
            unknown_token = pieces.unknown_token if pieces else special.unknown
            self.tokens = (*listed, *([] if special.blank in listed else [special.blank]))
            self._first_id = 0
            self.pad_id = self.tokens.index(special.pad)
            self.blank_id = self.tokens.index(special.blank)
            self.unknown_id = self.tokens.index(unknown_token) if unknown_token else -1
            unused = (special.pad, special.blank)
        whole_words = settings.tokens is not None and not any(" " in token for token in settings.tokens)
        self._tokenizer = pieces or LongestMatch(listed, whole_words=whole_words, unused=unused)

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
        spoken = (number for number in numbers if number not in (self.pad_id, self.blank_id))
        return self._tokenizer.decode([None if each == self.unknown_id else each - self._first_id for each in spoken])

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
        if str not in set(map(type, pieces)):  # Nearly every text, and so kept quick.
            return np.array(pieces, np.int32) + np.int32(self._first_id), ""
        unknown = [piece for piece in pieces if isinstance(piece, str)]
        if self._settings.unknown == "drop" or self.unknown_id < 0:
            pieces = [piece for piece in pieces if not isinstance(piece, str)]
        ids = [self.unknown_id if isinstance(piece, str) else piece + self._first_id for piece in pieces]
        return np.array(ids, np.int32), "".join(unknown)
