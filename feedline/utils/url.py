"""A folder or file behind an fsspec URL. Failed requests are retried."""

import contextlib
import errno
import hashlib
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar
from urllib.parse import quote, unquote, urlsplit

from feedline.errors import ConfigError, SetupError
from feedline.utils.file_systems import Timeouts, open_file_system, timeouts_for
from feedline.utils.index_page import names_on_page
from feedline.utils.retries import retried, status_of
from feedline.utils.url_text import Link, hide_secrets, links_of, text_of, without_secrets

T = TypeVar("T")

_CHUNK_BYTES = 16 << 20
_REQUESTS_AT_ONCE = 16
_RANGE_NOT_SATISFIABLE = 416
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "LastModified", "last_modified", "mtime", "updated", "created")


class Entry(NamedTuple):
    size: int
    version: str
    """Changes when the file does."""


@dataclass(frozen=True, eq=False, repr=False)
class Url:
    """Its query and its `user:password@` go with every request below it. They are neither shown nor compared."""

    text: str
    """With the secrets. For messages, digests and keys, use `str(url)`."""
    retry_seconds: float = 10
    """Short by default, so that a wrong address is soon reported."""

    def __str__(self) -> str:
        return without_secrets(self.text)

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __truediv__(self, name: object) -> "Url":
        first = self._links[0]
        return self._at(f"{first.place.removesuffix('/')}/{quote(str(name)) if first.is_http else name}")

    def with_retry_seconds(self, seconds: float) -> "Url":
        """For an address that is known to be right. The URLs that are derived from it wait as long."""
        return replace(self, retry_seconds=seconds)

    @property
    def name(self) -> str:
        first = self._links[0]
        name = first.place.rstrip("/").rpartition("/")[2]
        return unquote(name) if first.is_http else name

    @property
    def parent(self) -> "Url":
        return self._at(self._links[0].place.rstrip("/").rpartition("/")[0])

    @property
    def query(self) -> str:
        """A secret. Without its `?`."""
        return self._links[-1].query[1:]

    def entry(self) -> Entry | None:
        """None unless it is a file."""
        over_http = self._links[0].is_http
        # After a HEAD that timed out, fsspec would wait as long again for a GET.
        limit = {"timeout": self._timeouts.silence} if over_http else {}
        try:
            info = self._request(lambda system, path: system.info(path, **limit))
        except (FileNotFoundError, NotADirectoryError):
            return None
        is_page = over_http and info.get("mimetype") == "text/html"
        if is_page and (urlsplit(info.get("url", "")).path.endswith("/") or "." not in self.name):
            return None  # A folder's index page.
        return _entry_of(info) if info["type"] == "file" else None

    def exists(self) -> bool:
        return self.entry() is not None

    def files(self, *, deep: bool = True) -> dict[str, Entry]:
        """The files below this folder, by their relative paths."""
        if self._links[0].is_http:
            return self._files_on_index_pages(deep)

        def find(system: Any, path: str) -> dict[str, Entry]:
            # A walk would skip a folder that fails to list, as if its files were removed. Object stores do not walk.
            strict = {} if system.async_impl else {"on_error": "raise"}
            listed = system.find(path, maxdepth=None if deep else 1, detail=True, **strict)
            inside = {name.removeprefix(path).lstrip("/"): info for name, info in listed.items()}
            return {name: _entry_of(info) for name, info in sorted(inside.items()) if name and name[-1] != "/"}

        try:
            return self._request(find)
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def read_bytes(self) -> bytes:
        return bytes(self._request(lambda system, path: system.cat_file(path)))

    def chunks(self, size: int) -> Iterator[bytes]:
        """About the first `size` bytes, so that a broken connection costs one chunk and not the whole file."""
        done = 0
        while done < size:
            end = min(done + _CHUNK_BYTES, size)
            yield (chunk := self._request(partial(_read_range, start=done, end=end)))
            if (done := done + len(chunk)) < end:
                return

    def download(self, size: int, target: Path) -> None:
        with target.open("wb") as file:
            file.writelines(self.chunks(size))

    def sha256(self, size: int) -> str:
        digest = hashlib.sha256()
        for chunk in self.chunks(size):
            digest.update(chunk)
        return digest.hexdigest()

    def upload(self, source: Path) -> None:
        """The file appears whole or not at all."""

        def put(system: Any, path: str) -> None:
            if system.async_impl:  # An object store, which promises just that.
                return system.put_file(str(source), path)  # type: ignore[no-any-return]
            folder, _, name = path.rpartition("/")
            system.makedirs(folder, exist_ok=True)
            system.put_file(str(source), draft := f"{folder}/.{name}.{uuid.uuid4().hex[:8]}")
            system.mv(draft, path)

        self._request(put)

    def write_bytes(self, content: bytes, *, only_if_new: bool = False) -> None:
        """With `only_if_new`, raises FileExistsError if the file exists."""

        def write(system: Any, path: str) -> None:
            if not system.async_impl:
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
            system.pipe_file(path, content, mode="create" if only_if_new else "overwrite")

        self._request(write)

    def unlink(self, missing_ok: Literal[True] = True) -> None:
        """A missing file is never an error. The argument lets a `Path` be removed with the same call."""
        with contextlib.suppress(FileNotFoundError):
            self._request(lambda system, path: system.rm_file(path))

    @property
    def _links(self) -> list[Link]:
        return links_of(self.text)

    @property
    def _timeouts(self) -> Timeouts:
        return timeouts_for(self._links, self.retry_seconds)

    def _at(self, place: str) -> "Url":
        first, *others = self._links
        return replace(self, text=text_of([first._replace(place=place), *others]))

    def _files_on_index_pages(self, deep: bool) -> dict[str, Entry]:
        """fsspec's own listing loses the query and the sizes, and takes a server that is down for an empty folder."""
        names = list(self._names_on_index_pages(deep))
        pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
        try:
            entries = list(pool.map(lambda name: (self / name).entry(), names))
        finally:
            pool.shutdown(cancel_futures=True)
        return {name: entry for name, entry in zip(names, entries, strict=True) if entry}

    def _names_on_index_pages(self, deep: bool) -> Iterator[str]:
        page = self / ""
        try:
            names = names_on_page(page.read_bytes(), str(page))
        except FileNotFoundError:
            return
        for name in names:
            if not name.endswith("/"):
                yield name
            elif deep:
                yield from (name + below for below in (self / name)._names_on_index_pages(deep))

    def _request(self, request: Callable[[Any, str], T]) -> T:
        def attempt() -> T:
            system, path = self._open()
            system.invalidate_cache()
            return request(system, path)

        over_http = self._links[-1].is_http
        timeout = self._timeouts.longest
        return retried(attempt, str(self), seconds=self.retry_seconds, timeout=timeout, over_http=over_http)

    def _open(self) -> tuple[Any, str]:
        try:
            return open_file_system(self._links, self._timeouts)
        except ImportError as error:
            advice = "Install it with: pip install 'feedline[s3]'" if self.text.startswith("s3") else f"{error}"
            raise SetupError(f"{self} needs a package that is not installed. {advice}") from None
        except ValueError as error:
            # A parser may quote any piece of a password that it took for a host or a port.
            cause = "it is malformed" if self._links[-1].user else hide_secrets(str(error))
            raise ConfigError(
                f"{self} cannot be opened ({cause}). Check how it begins, as in s3://bucket/name."
            ) from None


Location = Path | Url


def location_of(given: Any) -> Location:
    return given if isinstance(given, Url) else Url(str(given)) if "://" in str(given) else Path(given).expanduser()


def _entry_of(info: dict[str, Any]) -> Entry:
    return Entry(int(info.get("size") or 0), next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), ""))


def _read_range(system: Any, path: str, start: int, end: int) -> bytes:
    try:
        return bytes(system.cat_file(path, start=start, end=end))
    except Exception as error:
        is_invalid = isinstance(error, OSError) and error.errno == errno.EINVAL
        if status_of(error) == _RANGE_NOT_SATISFIABLE or (is_invalid and system.size(path) <= start):
            return b""  # The file is shorter than it should be.
        raise
