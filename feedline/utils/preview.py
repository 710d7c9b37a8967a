"""Lays out a picture of a batch: for each row, a caption above its panels."""

import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from feedline.errors import ConfigError, os_errors_explained
from feedline.utils.formatting import printable

PANEL_HEIGHT = 240
WIDTH = 3 * PANEL_HEIGHT + 20

_GAP = 10
_LINE_HEIGHT = 18
_FONT_SIZE = 13
_CAPTION_COLUMNS = 84
_CAPTION_LINES = 4


class Strip(NamedTuple):
    caption: str
    panels: list[Image.Image]


def greys(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Black to white over nearly the whole range, so that one outlier does not darken the rest."""
    values = values.astype(np.float32)
    low, high = np.percentile(values, [0.5, 99.5])
    if low == high:
        low, high = np.percentile(values, [0, 100])
    return np.asarray(np.clip((values - low) / (high - low or 1), 0, 1) * 255, np.uint8)


def save_preview(strips: list[Strip], path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise ConfigError(f"--preview writes a PNG, and {path} is not named like one. End the name in .png.")
    captions = [textwrap.wrap(printable(strip.caption), _CAPTION_COLUMNS, max_lines=_CAPTION_LINES) for strip in strips]
    height = sum(len(lines) * _LINE_HEIGHT + PANEL_HEIGHT + _GAP for lines in captions)
    picture = Image.new("RGB", (WIDTH + 2 * _GAP, height + _GAP), "white")
    pen = ImageDraw.Draw(picture)
    font = ImageFont.load_default(_FONT_SIZE)
    top = _GAP
    for strip, lines in zip(strips, captions, strict=True):
        for line in lines:
            pen.text((_GAP, top), line, "black", font)
            top += _LINE_HEIGHT
        for number, panel in enumerate(strip.panels):
            picture.paste(panel, (_GAP + number * (PANEL_HEIGHT + _GAP), top))
        top += PANEL_HEIGHT + _GAP
    with os_errors_explained(f"write {path}", "Give --preview another path."):
        picture.save(path)
