"""Lets the layouts, which read folders, work on a source behind a URL.

Lists and headers are downloaded. Audio and NIfTI files, the bulk of a corpus, get an empty placeholder of the right
size, and a worker downloads each only while it converts it.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from feedline.errors import BadFile, ConfigError
from feedline.kind import all_kinds
from feedline.preprocess.sources.archive import ARCHIVE_SUFFIXES, SANDBOX_SUFFIX, sandbox_of
from feedline.preprocess.sources.discovery import Rejection
from feedline.preprocess.sources.globs import has_glob
from feedline.preprocess.sources.locate import url_as_path
from feedline.preprocess.sources.source import Source, digest
from feedline.preprocess.sources.tf_examples import is_named_like_tfrecord
from feedline.utils.retries import Refused
from feedline.utils.textfile import read_head
from feedline.utils.url import Entry, Url
from feedline.utils.url_text import hide_secrets

_NEVER_READ = (*ARCHIVE_SUFFIXES, ".arrow", ".feather")
_FOLDER = f"remote{SANDBOX_SUFFIX}"
_SIGNS_OF_A_LIST = (".txt", '"recording_id"', "data file")
_DOWNLOADS_AT_ONCE = 16


def _self_contained_suffixes() -> tuple[str, ...]:
    return tuple(suffix for kind in all_kinds().values() for suffix in kind.self_contained_suffixes)


def _is_packed(name: str) -> bool:
    return name.lower().endswith(_NEVER_READ) or is_named_like_tfrecord(name)


def is_placeholder(path: Path) -> bool:
    """Whether it stands for a file behind a URL that is never downloaded."""
    sandbox = sandbox_of(path) if _is_packed(path.name) else None
    if not sandbox or sandbox.name != _FOLDER or not path.is_file():
        return False
    with path.open("rb") as file:  # One that is the source itself has been downloaded.
        return not any(file.read(512))


@dataclass
class Mirror:
    """The local copies of a job's sources, and where each came from."""

    scratch: Path
    origins: dict[Path, Url] = field(default_factory=dict)
    archives: dict[Path, str] = field(default_factory=dict)
    on_demand: tuple[str, ...] = field(default_factory=_self_contained_suffixes)
    """The suffixes of the files that get placeholders."""
    _queries: dict[Url, str] = field(default_factory=dict, repr=False)

    def add(self, url: Url) -> Path:
        """The local path that stands for the URL."""
        # A query is no part of a path, since it may be a secret. But it may also choose what the server sends.
        is_other_version = self._queries.setdefault(url, url.query) != url.query
        home = Path(tempfile.mkdtemp(dir=self.scratch)) if is_other_version else self.scratch
        path = home / _FOLDER / url_as_path(url.text)
        if entry := url.entry():
            self.origins[path.parent] = url.parent
            _copy(url.parent, {url.name: entry}, path.parent, self._is_on_demand)
            head = "" if path.name.lower().endswith(self.on_demand + ARCHIVE_SUFFIXES) else read_head(path).lower()
            suffixes = (suffix for kind in all_kinds().values() for suffix in kind.suffixes)
            if any(sign in head for sign in (*suffixes, *_SIGNS_OF_A_LIST)):  # A list, whose files lie beside it.
                _copy(url.parent, _files_beside(url), path.parent, self._is_bulk)
        elif files := url.files():
            self.origins[path] = url
            _copy(url, files, path, self._is_bulk)
        else:
            raise _absent(url)
        return path

    def folder_for_archive(self, number: int, name: str) -> Path:
        """Where to unpack the source of this number, which messages call `name`."""
        folder = self.scratch / f"{number}{SANDBOX_SUFFIX}"
        self.archives[folder] = name
        return folder

    def rejections_as_given(self, rejected: list[Rejection]) -> list[Rejection]:
        return [Rejection(self.as_given(path), self.as_given(reason)) for path, reason in rejected]

    def as_given(self, text: str) -> str:
        """A message, with local copies named after their archives and URLs."""
        for path, name in self.archives.items():
            text = text.replace(str(path), name)
        for path, url in self.origins.items():
            text = text.replace(str(path), str(url).rstrip("/"))
        return hide_secrets(text)  # A list may name signed URLs.

    @contextlib.contextmanager
    def fetched(self, unit: Sequence[Source]) -> Iterator[tuple[list[Source], dict[str, str]]]:
        """The unit with its placeholders swapped for downloads, and the placeholder of each download."""
        remote = {path: url for path in unit[0].files() if (url := self._origin_of(path))} if self.origins else {}
        if not remote:
            yield list(unit), {}
            return
        with tempfile.TemporaryDirectory(prefix="feedline-") as folder:
            copies = {path: Path(folder, f"{number}-{path.name}") for number, path in enumerate(remote)}
            for path, url in remote.items():
                try:
                    copies[path].write_bytes(url.read_bytes())
                except FileNotFoundError:
                    raise BadFile(path, "was deleted while the job ran; run it again") from None
            yield (
                [source.with_copies(copies) for source in unit],
                {str(copy): str(path) for path, copy in copies.items()},
            )

    def _is_on_demand(self, name: str) -> bool:
        return name.lower().endswith(self.on_demand)

    def _is_bulk(self, name: str) -> bool:
        return self._is_on_demand(name) or _is_packed(name)

    def _origin_of(self, path: Path) -> Url | None:
        if not self._is_on_demand(path.name):
            return None
        home = next(filter(path.is_relative_to, self.origins), None)
        return self.origins[home] / path.relative_to(home).as_posix() if home else None


def _files_beside(url: Url) -> dict[str, Entry]:
    try:
        return url.parent.files()
    except Refused:
        if _is_packed(url.name) or url.name.lower().endswith(".parquet"):
            return {}  # It may hold the audio that it names, and a signature may be for this one file.
        raise


def _copy(url: Url, files: dict[str, Entry], folder: Path, is_skipped: Callable[[str], bool]) -> None:
    """Download the files, or make placeholders for those that are skipped."""

    def copy(name: str) -> None:
        path = folder / name
        entry = files[name]
        if any(part.startswith(".") or not part for part in name.split("/")) or path.exists():
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        if is_skipped(name):
            path.touch()
            os.truncate(path, entry.size)
        else:
            (url / name).download(entry.size, path)
        modified = int(digest(entry.version), 16) % 10**9  # A stamp sees only the size and the time.
        os.utime(path, (modified, modified))

    names = list(files)
    pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
    try:
        for start in range(0, len(names), 4096):
            list(pool.map(copy, names[start : start + 4096]))
    finally:
        pool.shutdown(cancel_futures=True)


def listing_digest(url: Url) -> str:
    listing = url.entry() or {name: entry for name, entry in url.files().items() if not name.startswith(".")}
    if not listing:
        raise _absent(url)
    return digest(listing)


def _absent(url: Url) -> ConfigError:
    if has_glob(str(url)):
        return ConfigError(
            f"the source {url} is a glob, which a URL cannot be. Copy or mount its folder, and give that."
        )
    note = " Its `?` starts a query, since a URL cannot be a glob." if url.query and "=" not in url.query else ""
    return ConfigError(f"the source {url} does not exist.{note} Check `preprocess.source`, or --source.")
