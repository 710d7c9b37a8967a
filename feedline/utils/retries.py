"""Tells a missing file from a refusal and from a passing failure, and retries the last with exponential backoff."""

import errno
import http.client
import os
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from feedline.errors import FeedlineError, SetupError
from feedline.utils.descriptors import raise_if_out_of_descriptors
from feedline.utils.url_text import hide_secrets

T = TypeVar("T")

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10.0
_ABSENT = (404, 410)
_DENIED = (401, 403)
_NOT_UNDERSTOOD = (400, 405, 501)
# By name, since botocore may not be installed.
_BOTOCORE_REFUSALS = ("NoCredentialsError", "PartialCredentialsError", "ParamValidationError")
_BOTOCORE_TIMEOUTS = ("ReadTimeoutError", "ConnectTimeoutError")
# Its own generator, since the user may have seeded the shared one.
_jitter = random.SystemRandom()


class NoAnswer(SetupError):
    """A server failed for as long as it may."""


class Refused(SetupError):
    """A request failed in a way that repeating it will not change."""


def retried(request: Callable[[], T], name: str, *, seconds: float, timeout: float, over_http: bool) -> T:
    """Repeat a request until it has been failing for `seconds`. What is absent raises FileNotFoundError.

    `name` is its URL without secrets, and `timeout` the longest silence after which it fails by itself.
    """
    deadline = None
    pause = _FIRST_PAUSE
    while True:
        began = time.monotonic()
        try:
            return request()
        except (FileExistsError, NotADirectoryError, FeedlineError):
            raise
        except Exception as error:  # Each protocol has exceptions of its own.
            # fsspec's HTTP reports any failure to get a file's size as a missing file, with the true one as the cause.
            is_disguised = over_http and isinstance(error, FileNotFoundError)
            failure = (error.__cause__ or error) if is_disguised else error
        _raise_if_permanent(failure, name)
        now = time.monotonic()
        if deadline is None:
            # A long transfer was not failing while it made progress, but it was while it stood still.
            deadline = (max(began, now - timeout) if _is_timeout(failure) else now) + seconds
        if now >= deadline:
            how = "has been unavailable" if status_of(failure) else "has not answered"
            raise NoAnswer(
                f"{name} {how} for {seconds:g} s ({_described(failure)}). "
                "Check the address, the server and the network. `storage.retry_seconds` sets how long to wait, "
                "but the first requests get 10 s at most."
            )
        # Ranks that failed together do not come back together.
        time.sleep(min(pause * _jitter.uniform(0.5, 1), deadline - now))
        pause = min(2 * pause, _LONGEST_PAUSE)


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error of aiohttp or botocore."""
    for cause in _causes(error):
        if isinstance(status := getattr(cause, "status", None), int):
            return status
        if isinstance(response := getattr(cause, "response", None), dict):
            return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)) or None
    return None


def _raise_if_permanent(error: BaseException, name: str) -> None:
    for cause in _causes(error):
        raise_if_out_of_descriptors(cause, f"reach {name}")
    status = status_of(error)
    if isinstance(error, FileNotFoundError) or status in _ABSENT:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    if isinstance(error, PermissionError) or status in _DENIED:
        raise Refused(
            f"access to {name} is refused ({_described(error)}). "
            "Check the address and the credentials, and that a signature has not expired."
        )
    if (
        isinstance(error, NotImplementedError | TypeError)
        or type(error).__name__ in _BOTOCORE_REFUSALS
        or getattr(error, "status", None) in _NOT_UNDERSTOOD  # Not S3's 400, which may also be a timeout.
    ):
        raise Refused(f"{name} is refused ({_described(error)}). Check the address and the credentials.")


def _is_timeout(error: BaseException) -> bool:
    return any(isinstance(each, TimeoutError) or type(each).__name__ in _BOTOCORE_TIMEOUTS for each in _causes(error))


def _described(error: BaseException) -> str:
    text = hide_secrets(str(error))[:200]
    if (status := status_of(error)) and status >= http.client.BAD_REQUEST:
        reason = http.client.responses.get(status, "")
        # S3 says more than the status does, as which key is wrong.
        detail = f": {error.strerror or text}" if isinstance(error, OSError) else ""
        return hide_secrets(f"HTTP {status} {reason}".rstrip() + detail.removesuffix(f": {reason}"))
    return "timed out" if _is_timeout(error) else text or type(error).__name__


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error and those that it wraps. botocore keeps the wrapped one among its arguments."""
    seen: list[BaseException] = []
    cause: object = error
    while isinstance(cause, BaseException) and cause not in seen:
        seen.append(cause)
        yield cause
        cause = cause.__cause__ or getattr(cause, "kwargs", {}).get("error")
