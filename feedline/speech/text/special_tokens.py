"""Finds the blank, the padding and the unknown token of a pretrained model's vocabulary."""

from collections.abc import Sequence
from typing import NamedTuple

from feedline.errors import ConfigError
from feedline.speech.config import TextSettings

PAD_NAMES = ("<pad>", "[pad]")
BLANK_NAMES = ("<blank>", "<blk>")
UNKNOWN_NAMES = ("<unk>", "[unk]")
EPSILON = "<eps>"


class SpecialTokens(NamedTuple):
    pad: str
    blank: str
    """It may be missing from the tokens, and then follows them, as in NeMo."""
    unknown: str | None


def find_special_tokens(tokens: Sequence[str], settings: TextSettings) -> SpecialTokens:
    """wav2vec2 has one token for both its padding and its blank, and so does icefall."""
    for key in settings.changed("blank", "pad"):
        if getattr(settings, key) not in tokens:
            raise ConfigError(f"`{key}` is {getattr(settings, key)!r}, which is not among the tokens; name one of them")
    by_name = {token.lower(): token for token in reversed(tokens)}

    def first_of(*names: str) -> str | None:
        return next((by_name[name] for name in names if name in by_name), None)

    blank = settings.blank or first_of(*BLANK_NAMES) or settings.pad or first_of(*PAD_NAMES, EPSILON) or BLANK_NAMES[0]
    return SpecialTokens(settings.pad or first_of(*PAD_NAMES) or blank, blank, first_of(*UNKNOWN_NAMES))
