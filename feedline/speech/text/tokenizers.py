"""The two tokenizers. A piece is a token's number, or the text that no token spells."""

import base64
from collections.abc import Container, Sequence
from typing import Any

from feedline.errors import ConfigError, require_extra

Piece = int | str
UNKNOWN_MARK = "\ufffd"
_WORD_START = "\u2581"


class LongestMatch:
    """With `whole_words`, white space only separates the tokens, as it does between phones."""

    def __init__(self, tokens: Sequence[str], *, whole_words: bool, unused: Container[str] = ()) -> None:
        """No text becomes one of the `unused` tokens."""
        self.tokens = list(tokens)
        self._whole_words = whole_words
        self._numbers = {token: number for number, token in enumerate(tokens) if token not in unused}
        self._lengths = sorted({len(token) for token in self._numbers}, reverse=True)

    def encode(self, text: str) -> list[Piece]:
        if self._lengths == [1] and not self._whole_words:
            return list(map(self._numbers.get, text, text))
        pieces: list[Piece] = []
        for word in text.split() if self._whole_words else [text]:
            start = 0
            while start < len(word):
                options = (word[start : start + length] for length in self._lengths)
                match = next((option for option in options if option in self._numbers), word[start])
                pieces.append(self._numbers.get(match, match))
                start += len(match)
        return pieces

    def decode(self, numbers: Sequence[int | None]) -> str:
        spellings = (UNKNOWN_MARK if number is None else self.tokens[number] for number in numbers)
        return (" " if self._whole_words else "").join(spellings)


class SentencePieces:
    """The model's pieces in its own order. Unless it `keeps_ids`, without its unknown and control ones."""

    def __init__(self, model_base64: str, keeps_ids: bool = False) -> None:
        self._arguments = (model_base64, keeps_ids)
        library = import_sentencepiece()
        try:
            model = library.SentencePieceProcessor(model_proto=base64.b64decode(model_base64) or b"?")
        except (RuntimeError, ValueError):
            raise ConfigError("this is not a SentencePiece model; give the .model file, not the .vocab") from None
        self._model = model
        self.piece_ids = [
            id_ for id_ in range(len(model)) if keeps_ids or not (model.is_unknown(id_) or model.is_control(id_))
        ]
        self._numbers = {id_: number for number, id_ in enumerate(self.piece_ids) if not model.is_unknown(id_)}
        self.tokens: list[str] = [model.id_to_piece(id_) for id_ in self.piece_ids]
        self.unknown_token: str = model.id_to_piece(model.unk_id())

    def __reduce__(self) -> tuple[Any, tuple[str, bool]]:
        return SentencePieces, self._arguments

    def encode(self, text: str) -> list[Piece]:
        pieces = self._model.encode(text, out_type=str)
        return [self._numbers.get(self._model.piece_to_id(piece), piece.lstrip(_WORD_START)) for piece in pieces]

    def decode(self, numbers: Sequence[int | None]) -> str:
        unknown = self._model.unk_id()
        text: str = self._model.decode([unknown if number is None else self.piece_ids[number] for number in numbers])
        return text.replace(" \u2047 ", UNKNOWN_MARK)


def import_sentencepiece() -> Any:
    require_extra("sentencepiece", "sentencepiece", "a SentencePiece vocabulary")
    import sentencepiece

    return sentencepiece
