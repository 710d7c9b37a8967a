"""Text to token ids and back."""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, Literal, SupportsInt

import numpy as np
from numpy.typing import NDArray

from feedline.config.document import Document
from feedline.config.load import validate
from feedline.config.speech import VocabularySettings
from feedline.errors import ConfigError

_SPECIALS = ("<pad>", "<blank>", "<unk>")


class Vocabulary:
    """Characters, after three fixed ids: padding, CTC's blank, and any character that is not listed.

    With `unknown="drop"`, characters that are not listed are left out instead. Text is compared in Unicode NFC.
    """

    pad_id, blank_id, unknown_id = range(len(_SPECIALS))

    def __init__(self, characters: Sequence[str], unknown: Literal["replace", "drop"] = "replace") -> None:
        given = {"characters": characters, "unknown": unknown}
        self._settings = validate(VocabularySettings, Document("Vocabulary", given))
        listed = self._settings.characters or []
        self.tokens = (*_SPECIALS, *listed)
        self._ids = {character: number for number, character in enumerate(listed, start=len(_SPECIALS))}

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, text: str) -> NDArray[np.int32]:
        ids = np.array([self._ids.get(character, self.unknown_id) for character in composed(text)], np.int32)
        return ids[ids != self.unknown_id] if self._settings.unknown == "drop" else ids

    def decode(self, ids: Iterable[SupportsInt]) -> str:
        """Padding and blanks are skipped; the unknown token becomes U+FFFD."""
        numbers = [int(number) for number in ids]
        for number in numbers:
            if not 0 <= number < len(self):
                raise ConfigError(
                    f"token id {number} is outside this vocabulary of {len(self)}; is it the model's own?"
                )
        spellings = ("", "", "\ufffd", *self._ids)
        return "".join(spellings[number] for number in numbers)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, to save beside a model: `Vocabulary(**saved)` is the same vocabulary."""
        return self._settings.model_dump()


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)
