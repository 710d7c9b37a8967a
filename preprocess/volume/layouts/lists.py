"""A text file that names an image on each line. Lists of labels and of landmarks go with it line by line."""

import re
from pathlib import Path

from feedline.config.source import SourceSettings
from feedline.errors import BadFile, DataError
from feedline.preprocess.preprocessor import Discovery
from feedline.preprocess.sources.locate import locate
from feedline.preprocess.volume.cases import Case
from feedline.preprocess.volume.listed import image_at, names_for
from feedline.utils.textfile import read_text


def recognises(root: Path, files: list[Path]) -> bool:
    return root.is_file() and not files


def cases(source: SourceSettings, files: list[Path], found: Discovery) -> list[Case]:
    images = _entries(source.root)
    labels, landmarks = (_partner(path, source.root, len(images)) for path in (source.labels, source.landmarks))
    result = []
    for number, name in enumerate(names_for([text for _, _, text in images])):
        try:
            case = Case(name, (image_at(locate(*images[number])),))
            case.label = image_at(locate(*labels[number])) if labels else None
            case.landmarks = locate(*landmarks[number]) if landmarks else None
        except BadFile as error:
            found.reject(error.path, error.reason)
        else:
            result.append(case)
    return result


def _entries(listing: Path) -> list[tuple[Path, int, str]]:
    """The arguments of `locate` for each line that is neither blank nor a comment."""
    lines = (re.sub(r"""^(["'])(.*)\1$""", r"\2", line.strip()) for line in read_text(listing).split("\n"))
    return [(listing, number, line) for number, line in enumerate(lines, start=1) if line and line[0] != "#"]


def _partner(listing: Path | None, images: Path, count: int) -> list[tuple[Path, int, str]]:
    if listing is None or listing.is_dir():
        return []
    entries = _entries(listing)
    if len(entries) != count:
        raise DataError(
            f"{images} names {count:,} files and {listing} {len(entries):,}. "
            "They are paired line by line, so give each image its line in both."
        )
    return entries
