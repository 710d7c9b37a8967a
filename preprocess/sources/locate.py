"""Finds the files that a list or a manifest names."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath

from feedline.errors import BadFile
from feedline.preprocess.sources.archive import is_inside, sandbox_of
from feedline.preprocess.sources.discovery import digest


def locate(listing: Path, line: int, text: str, subfolders: Sequence[str] = ()) -> Path:
    """A relative path is tried against the listing's folder, its parents, and the working directory."""
    spellings = [os.path.expanduser(spelling) for spelling in dict.fromkeys((text, text.replace("\\", "/")))]
    sandbox = sandbox_of(listing)
    home, *above = listing.parents
    if sandbox and "://" in text:
        spellings = [str(sandbox / url_as_path(text))]
    for folder in (home, *(home / name for name in subfolders), *above, Path.cwd()):
        for spelling in spellings:
            if os.path.exists(path := folder / spelling) and (not sandbox or is_inside(path, sandbox)):
                return path.resolve() if ".." in spelling else path
    where = "inside the source" if sandbox else "from that folder, its parents or the working directory"
    raise BadFile(text, f"is named in line {line} of {listing}, and was not found {where}; correct the path")


def url_as_path(url: str) -> Path:
    """Where a mirror keeps it."""
    first, _, rest = url.partition("::")
    protocol, _, path = first.partition("://")
    parts = [part for part in re.sub("^[^/]*@", "", path).split("/") if part not in ("", ".", "..")]
    return Path(protocol + (digest(rest) if rest else ""), *parts)


def short_names(paths: Sequence[PurePath]) -> list[str]:
    """Each path's name, with as many folders as it takes to tell it from the others."""
    parts = [tuple(part for part in path.parts if part != path.anchor) for path in paths]
    names: dict[tuple[str, ...], str] = {}
    for depth in range(1, max(map(len, parts), default=0) + 1):
        uses = Counter(each[-depth:] for each in set(parts))
        names = {each: "/".join(each[-depth:]) for each in parts if uses[each[-depth:]] == 1} | names
    return [names.get(each, "/".join(each)) for each in parts]
