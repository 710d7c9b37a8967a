"""Finds the files that a list or a manifest names."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path, PurePath, PureWindowsPath
from urllib.parse import unquote

from feedline.errors import BadFile
from feedline.preprocess.sources.archive import is_inside, sandbox_of
from feedline.preprocess.sources.source import digest
from feedline.utils.url_text import links_of, text_of, without_secrets

# SpeechBrain writes `$data_root/a.wav` in a table and `{data_root}/a.wav` in JSON, and fills in the folder later.
_FOLDER_VARIABLE = re.compile(r"(\$[\w.]+|\$?\{[\w.]+\})/")


def locate(listing: Path, line: int, text: str, subfolders: Sequence[str] = ()) -> Path:
    """A relative path is tried against the listing's folder, its parents, and the working directory."""
    with_slashes = text.replace("\\", "/")
    spellings = [os.path.expanduser(spelling) for spelling in dict.fromkeys((text, with_slashes))]
    advice = "correct the path"
    if variable := _FOLDER_VARIABLE.match(with_slashes):
        spellings.append(with_slashes[variable.end() :])
        advice = f"put the list into the folder that {variable[1]} stands for, or {advice}"
    sandbox, folders = _surroundings(listing, tuple(subfolders))
    if sandbox and "://" in text:
        spellings = [str(sandbox / url_as_path(text))]
    for path in _existing(folders, spellings):
        if not sandbox or is_inside(path, sandbox):
            return path.resolve() if ".." in text else path
    where = "inside the source" if sandbox else "from that folder, its parents or the working directory"
    raise BadFile(text, f"is named in line {line} of {listing}, and was not found {where}; {advice}")


@lru_cache(maxsize=16)
def _surroundings(listing: Path, subfolders: tuple[str, ...]) -> tuple[Path | None, tuple[Path, ...]]:
    """Its sandbox and the folders to try, which take longer to work out than a file takes to find."""
    home, *above = listing.parents
    return sandbox_of(listing), (home, *(home / name for name in subfolders), *above)


def _and_working_directory(folders: Iterable[Path]) -> Iterator[Path]:
    yield from folders
    yield Path.cwd()


def _existing(folders: Sequence[Path], spellings: list[str]) -> Iterator[Path]:
    """Exact matches come first. macOS stores accents decomposed, while people type them composed."""
    # To the system, unlike pathlib, `a.wav/` is not `a.wav`.
    exact = [str(PurePath(each)) if each.endswith(("/", "/.")) else each for each in spellings]
    for folder in _and_working_directory(folders):
        for spelling in exact:
            if os.path.exists(os.path.join(folder, spelling)):  # Making a Path takes longer than this.
                yield folder / spelling
    for folder in _and_working_directory(folders):
        for spelling in (each for each in spellings if not each.isascii()):
            path = folder
            for part in PurePath(spelling).parts:
                forms = (part, composed(part), unicodedata.normalize("NFD", part))
                path /= next((form for form in forms if os.path.exists(path / form)), part)
            if os.path.exists(path):
                yield path


def composed(name: str) -> str:
    """The form in which names are compared."""
    return unicodedata.normalize("NFC", name)


def as_listed(path: str, text: str) -> str:
    """Part of a path that `locate` found for `text`, with the accents of `text`, which are the same on any disk."""
    if text.isascii():
        return path
    listed = PureWindowsPath(text)
    spellings = {composed(part): part for part in (*listed.parts, listed.stem)}
    return "/".join(spellings.get(composed(part), part) for part in path.split("/"))


def url_as_path(url: str) -> Path:
    """Where a mirror keeps it."""
    first, *rest = links_of(without_secrets(url))
    path = unquote(first.place) if first.is_http else re.sub("^[^/]*@", "", first.place)
    parts = [part for part in path.split("/") if part not in ("", ".", "..")]
    return Path(first.protocol + (digest(text_of(rest)) if rest else ""), *parts)


def short_names(paths: Sequence[PurePath]) -> list[str]:
    """Each path's name, with as many folders as it takes to tell it from the others."""
    parts = [tuple(part for part in path.parts if part != path.anchor) for path in paths]
    names: dict[tuple[str, ...], str] = {}
    for depth in range(1, max(map(len, parts), default=0) + 1):
        uses = Counter(each[-depth:] for each in set(parts))
        names = {each: "/".join(each[-depth:]) for each in parts if uses[each[-depth:]] == 1} | names
    return [names.get(each, "/".join(each)) for each in parts]
