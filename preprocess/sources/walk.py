"""Lists the files below a source folder."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from feedline.config.source import SourceSettings
from feedline.errors import ConfigError
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.globs import expand, glob_folder
from feedline.preprocess.spill.containers import SpillingDict
from feedline.preprocess.spill.texts import TextColumn

# Beside hidden files, which include ._*, .DS_Store and .ipynb_checkpoints.
_IGNORED = ("__MACOSX", "$RECYCLE.BIN", "@eaDir", "lost+found")


@dataclass
class Listing:
    """A source's files. Its folder is walked on first use and only once, since a large corpus makes that slow."""

    source: SourceSettings
    _files: FileList | None = None
    found: Discovery = field(default_factory=Discovery)
    """What is found in the source. The walk rejects the folders that it cannot enter."""

    def files(self) -> FileList:
        """A source that is a file lists itself."""
        if self._files is None:
            root = self.source.root
            if folder := glob_folder(root):
                self._files = FileList(SpillingDict((name, None) for name in walk_source(root, self.found)))
                self.found.listed[folder] = self._files
            else:
                self._files = FileList([root]) if root.is_file() else list_files(root, self.found)
        return self._files


def walk_source(root: Path, found: Discovery) -> Iterator[str]:
    """The files of a folder, a file or a glob, each as it is reached."""
    for path in expand(root, folder) if (folder := glob_folder(root)) else [root]:
        yield from _walk(path, found, frozenset()) if path.is_dir() else [str(path)]


def list_files(root: Path, found: Discovery) -> FileList:
    """In a fixed order, following links."""
    if not root.is_dir():
        cause = "is not a folder or a regular file" if root.exists() else "does not exist"
        raise ConfigError(f"the source {root} {cause}. Check `preprocess.source.path`, or --source.")
    found.listed[root] = FileList(_walk(root, found, frozenset()))
    return found.listed[root]


def folder_of(source: SourceSettings) -> Path:
    """The source itself, or the folder that holds it if it is a file, or the one in which its glob starts."""
    return source.root if source.root.is_dir() else glob_folder(source.root) or source.root.parent


def describe_files(files: Iterable[Path]) -> str:
    suffixes = Counter(path.suffix.lower() or "without extension" for path in files).most_common(5)
    return ", ".join(f"{count} {suffix}" for suffix, count in suffixes) or "no files"


def _walk(folder: Path, found: Discovery, above: frozenset[Path]) -> Iterator[str]:
    real = folder.resolve()
    if real in above:  # A link back to a parent.
        return
    names = TextColumn()  # One folder may hold millions of files.
    subfolders = set()
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.name.startswith(".") and entry.name not in _IGNORED:
                    names.append(entry.name)
                    if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                        subfolders.add(entry.name)
    except OSError as error:
        found.reject(folder, f"the folder cannot be read ({error.strerror}); check its permissions")
        return
    prefix = str(folder / "_")[:-1]
    for name in names.sorted():
        if name in subfolders:
            yield from _walk(folder / name, found, above | {real})
        else:
            yield prefix + name
