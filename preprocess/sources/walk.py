"""Lists the files below a source folder."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from feedline.config.source import SourceSettings
from feedline.errors import ConfigError

# Beside hidden files, which include ._*, .DS_Store and .ipynb_checkpoints.
_LITTER = ("__MACOSX", "$RECYCLE.BIN", "@eaDir", "lost+found")

Reject = Callable[[Path, str], None]
"""Takes a folder that cannot be read, and the reason."""


class Listing:
    """A source's files. Its folder is walked on first use and only once, since a large corpus makes that slow."""

    def __init__(self, source: SourceSettings) -> None:
        self._source = source
        self._files: list[Path] | None = None
        self._unreadable: dict[Path, str] = {}

    def files(self, reject: Reject = lambda folder, reason: None) -> list[Path]:
        """A source that is a file lists itself."""
        if self._files is None:
            root = self._source.root
            self._files = [root] if root.is_file() else list_files(root, self._unreadable.__setitem__)
        for folder, reason in self._unreadable.items():
            reject(folder, reason)
        return self._files


def list_files(root: Path, reject: Reject) -> list[Path]:
    """In a fixed order, following links."""
    if not root.is_dir():
        cause = "is not a folder or a regular file" if root.exists() else "does not exist"
        raise ConfigError(f"the source {root} {cause}. Check `preprocess.source.path`, or --source.")
    return list(_walk(root, reject, frozenset()))


def describe_files(files: list[Path]) -> str:
    suffixes = Counter(path.suffix.lower() or "without extension" for path in files).most_common(5)
    return ", ".join(f"{count} {suffix}" for suffix, count in suffixes) or "no files"


def _walk(folder: Path, reject: Reject, above: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:  # A link back to a parent.
        return
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError as error:
        reject(folder, f"the folder cannot be read ({error.strerror}); check its permissions")
        return
    for entry in entries:
        if entry.name.startswith(".") or entry.name in _LITTER:
            continue
        if os.path.isdir(entry):
            yield from _walk(folder / entry.name, reject, above | {real})
        else:
            yield folder / entry.name
