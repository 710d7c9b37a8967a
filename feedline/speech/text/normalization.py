"""Text normalisation."""

import re
import unicodedata
from collections.abc import Callable

from feedline.speech.config import TextSettings

_TAG = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\{[^{}]*\}|\([^()]*\)")
_APOSTROPHE_IN_A_WORD = re.compile(r"(?<=\w)['\u2019](?=\w)")
_NOT_A_LETTER = re.compile(r"[^\w\s]|_")
# The accents of Latin, Greek and Cyrillic. The marks of other scripts are vowels, and stay.
_ACCENT = re.compile("[\u0300-\u036f]")


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def normalized(text: str, settings: TextSettings) -> str:
    text = composed(text)
    if not settings.replace and not settings.normalize:
        return text
    for old, new in settings.replace.items():
        text = text.replace(composed(old), new)
    for step in settings.normalize:
        text = _STEPS[step](text)
    return composed(" ".join(text.split()))


def _without_punctuation(text: str) -> str:
    def space_for(match: re.Match[str]) -> str:
        return " " if unicodedata.category(match[0]).startswith("P") else match[0]

    return "'".join(_NOT_A_LETTER.sub(space_for, part) for part in _APOSTROPHE_IN_A_WORD.split(text))


_STEPS: dict[str, Callable[[str], str]] = {
    "nfkc": lambda text: unicodedata.normalize("NFKC", text),
    "lower": str.lower,
    "upper": str.upper,
    "no_tags": lambda text: _TAG.sub(" ", text),
    "no_accents": lambda text: _ACCENT.sub("", unicodedata.normalize("NFD", text)),
    "no_punctuation": _without_punctuation,
}
