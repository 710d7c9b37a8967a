"""Lists the files below a source folder."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from feedline.errors import ConfigError
from feedline.preprocess.recipe import Discovery

# Beside hidden files, which include ._*, .DS_Store and .ipynb_checkpoints.
_LITTER = ("__MACOSX", "$RECYCLE.BIN", "@eaDir", "lost+found")


def list_files(root: Path, found: Discovery) -> list[Path]:
    """In a fixed order, following links. A folder that cannot be read is rejected in `found`."""
    if not root.is_dir():
        cause = "is not a folder or a regular file" if root.exists() else "does not exist"
        raise ConfigError(f"the source {root} {cause}. Check `preprocess.source.path`, or --source.")
    return list(_walk(root, found, frozenset()))


def describe_files(files: list[Path]) -> str:
    suffixes = Counter(path.suffix.lower() or "without extension" for path in files).most_common(5)
    return ", ".join(f"{count} {suffix}" for suffix, count in suffixes) or "no files"


def _walk(folder: Path, found: Discovery, above: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:  # A link back to a parent.
        return
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError as error:
        found.reject(folder, f"the folder cannot be read ({error.strerror}); check its permissions")
        return
    for entry in entries:
        if entry.name.startswith(".") or entry.name in _LITTER:
            continue
        if os.path.isdir(entry):
            yield from _walk(folder / entry.name, found, above | {real})
        else:
            yield folder / entry.name
