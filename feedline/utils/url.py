"""A folder or file behind an fsspec URL. Failed requests are retried with exponential backoff."""

import contextlib
import errno
import hashlib
import random
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from feedline.errors import ConfigError, FeedlineError, SetupError

T = TypeVar("T")

_CHUNK_BYTES = 16 << 20
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10.0
# By name, since botocore may not be installed.
_BOTOCORE_REFUSALS = ("NoCredentialsError", "PartialCredentialsError", "ParamValidationError")
_HTTP_REFUSALS = (400, 401, 403, 405, 501)
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "LastModified", "last_modified", "mtime", "updated", "created")


class Entry(NamedTuple):
    size: int
    version: str
    """Changes when the file does."""


@dataclass(frozen=True)
class Url:
    text: str
    retry_seconds: float = field(default=10, compare=False)
    """Short by default, so that a wrong address is soon reported."""

    def __str__(self) -> str:
        return re.sub(r"(://[^/:@]*):[^/@]*@", r"\1:***@", self.text)

    def __truediv__(self, name: object) -> "Url":
        first, chained, rest = self.text.partition("::")
        return replace(self, text=f"{first.removesuffix('/')}/{name}{chained}{rest}")

    def with_retry_seconds(self, seconds: float) -> "Url":
        """For an address that is known to be right. The URLs that are derived from it wait as long."""
        return replace(self, retry_seconds=seconds)

    @property
    def name(self) -> str:
        return self.text.partition("::")[0].rstrip("/").rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        first, chained, rest = self.text.partition("::")
        return replace(self, text=first.rstrip("/").rpartition("/")[0] + chained + rest)

    def entry(self) -> Entry | None:
        """None unless it is a file."""
        try:
            info = self._request(lambda system, path: system.info(path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        return _entry_of(info) if info["type"] == "file" else None

    def exists(self) -> bool:
        return self.entry() is not None

    def files(self, *, deep: bool = True) -> dict[str, Entry]:
        """The files below this folder, by their relative paths."""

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
            system.put_file(str(source), draft := f"{folder}/.{name}.{_jitter.getrandbits(32):x}")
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

    def _request(self, request: Callable[[Any, str], T]) -> T:
        deadline = time.monotonic() + self.retry_seconds
        pause = _FIRST_PAUSE
        while True:
            try:
                system, path = self._open()
                system.invalidate_cache()
                return request(system, path)
            except (FileNotFoundError, FileExistsError, NotADirectoryError, FeedlineError):
                raise
            except Exception as error:  # Each protocol has exceptions of its own.
                if _is_permanent(error):
                    raise SetupError(f"{self} is refused ({error}). Check the address and the credentials.") from None
                if time.monotonic() > deadline:
                    raise SetupError(
                        f"{self} has not answered for {self.retry_seconds:g} s ({error!s:.200}). "
                        "Check the address and the network. `storage.retry_seconds` sets how long to wait."
                    ) from None
            time.sleep(pause * _jitter.uniform(0.5, 1))  # Ranks that failed together do not come back together.
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _open(self) -> Any:
        """The fsspec file system, and the path in it."""
        import fsspec

        try:
            return fsspec.core.url_to_fs(self.text)
        except ImportError as error:
            advice = "Install it with: pip install 'feedline[s3]'" if self.text.startswith("s3") else f"{error}"
            raise SetupError(f"{self} needs a package that is not installed. {advice}") from None
        except ValueError as error:
            raise ConfigError(
                f"{self} cannot be opened ({error}). Check how it begins, as in s3://bucket/name."
            ) from None


Location = Path | Url
# Its own generator, since the user may have seeded the shared one.
_jitter = random.SystemRandom()


def location_of(given: Any) -> Location:
    return given if isinstance(given, Url) else Url(str(given)) if "://" in str(given) else Path(given).expanduser()


def _is_permanent(error: Exception) -> bool:
    return (
        isinstance(error, PermissionError | NotImplementedError | TypeError)
        or type(error).__name__ in _BOTOCORE_REFUSALS
        or getattr(error, "status", None) in _HTTP_REFUSALS
    )


def _entry_of(info: dict[str, Any]) -> Entry:
    return Entry(int(info.get("size") or 0), next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), ""))


def _read_range(system: Any, path: str, start: int, end: int) -> bytes:
    try:
        return bytes(system.cat_file(path, start=start, end=end))
    except OSError as error:
        if error.errno == errno.EINVAL and system.size(path) <= start:  # The file is shorter than it should be.
            return b""
        raise
