"""Finds the files that a list or a table names."""

import os
from collections import Counter
from pathlib import Path

from feedline.errors import BadFile
from feedline.preprocess.volume.files import header_for, is_dicom, without_suffix
from feedline.preprocess.volume.readers import Image
from feedline.preprocess.volume.readers.dicom_series import series_in


def locate(listing: Path, line: int, text: str) -> Path:
    """A relative path is tried against the listing's folder, its parents, and the working directory."""
    spellings = [os.path.expanduser(spelling) for spelling in dict.fromkeys((text, text.replace("\\", "/")))]
    for folder in (*listing.parents, Path.cwd()):
        for spelling in spellings:
            if os.path.exists(folder / spelling):
                return Path(
                    os.path.normpath(folder / spelling) if ".." not in spelling else (folder / spelling).resolve()
                )
    raise BadFile(
        text,
        f"is named in line {line} of {listing}, and was not found from that folder, its parents or the working "
        "directory; correct the path",
    )


def image_at(path: Path) -> Image:
    """A volume file, a DICOM file, or a folder with one DICOM series."""
    if not path.is_dir():
        return Image(path, (path,)) if is_dicom(path) else Image(header_for(path))
    try:
        members = sorted(member for member in path.iterdir() if not member.name.startswith(".") and is_dicom(member))
    except OSError as error:
        raise BadFile(path, f"the folder cannot be read ({error.strerror}); check its permissions") from None
    series = series_in(path, members) if members else []
    if len(series) != 1:
        raise BadFile(path, f"holds {len(series)} DICOM series; name a folder that holds exactly one, or a file")
    return series[0].image


def short_names(texts: list[str]) -> list[str]:
    """Each path's name without its extension, with as many folders as it takes to tell it from the others."""
    paths = [without_suffix(Path(text.replace("\\", "/"))) for text in texts]
    parts = [tuple(part for part in path.parts if part != path.anchor) for path in paths]
    names: dict[tuple[str, ...], str] = {}
    for depth in range(1, max(map(len, parts), default=0) + 1):
        uses = Counter(each[-depth:] for each in set(parts))
        names = {each: "/".join(each[-depth:]) for each in parts if uses[each[-depth:]] == 1} | names
    return [names.get(each, "/".join(each)) for each in parts]
