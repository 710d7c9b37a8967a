"""A source's path that names several files, as `shards/*.tar` and `shard-{000..123}.tar` do."""

import glob
import re
from pathlib import Path

from braceexpand import braceexpand

from feedline.errors import ConfigError

_WILDCARD = re.compile(r"[*?]|\[.+\]")
_BRACES = re.compile(r"\{[^{}]*(\.\.|,)[^{}]*\}")
_CHECK_IT = "Check `preprocess.source.path`, or --source."


def has_glob(text: str) -> bool:
    return bool(_WILDCARD.search(text) or _BRACES.search(text))


def glob_folder(path: Path) -> Path | None:
    """The folder in which the glob starts, if it is one. What exists is none, whatever its name."""
    if path.exists():
        return None
    folder = next(parent for parent in path.parents if parent.is_dir())
    return folder if has_glob(str(path.relative_to(folder))) else None


def expand(path: Path, folder: Path) -> list[Path]:
    """What the glob fits. Every name that its braces spell out must be there."""
    paths = set[Path]()
    try:
        patterns = braceexpand(str(path.relative_to(folder)), escape=False)
    except ValueError:
        raise ConfigError(f"the source {path} has a brace without its partner. {_CHECK_IT}") from None
    for pattern in patterns:
        if not (names := glob.glob(pattern, root_dir=folder, recursive=True)):
            part = "" if folder / pattern == path else f", which is part of {path.name},"
            cause = "fits no file" if has_glob(pattern) else "does not exist"
            raise ConfigError(f"the source {folder / pattern}{part} {cause}. {_CHECK_IT}")
        paths.update(folder / name for name in names)
    return sorted(paths)
