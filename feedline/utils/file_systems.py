"""Opens the fsspec file system of a URL, set up so that a silent server makes a request fail."""

import logging
import math
import string
from typing import Any, NamedTuple
from urllib.parse import quote

from feedline.utils.url_text import Link, hide_secrets, text_of

_S3 = ("s3", "s3a")
# Even without retries a healthy server needs a moment. With many, a new connection is better than a long wait.
_SHORTEST_TIMEOUT = 2.0
_LONGEST_TIMEOUT = 30.0
_MOST_S3_ATTEMPTS = 5

# fsspec drops its file systems in a forked child. Their finalizers would then close the parent's connections.
_kept_alive: dict[int, Any] = {}


class Timeouts(NamedTuple):
    silence: float
    """How long a connection may carry nothing. A transfer that makes progress has no limit."""
    attempts: int
    """Of s3fs itself, which can repeat one page of a listing or one part of an upload."""

    @property
    def longest(self) -> float:
        return self.silence * self.attempts**2  # s3fs nests two loops of attempts.


def timeouts_for(links: list[Link], retry_seconds: float) -> Timeouts:
    silence = min(max(retry_seconds, _SHORTEST_TIMEOUT), _LONGEST_TIMEOUT)
    attempts = int(min(math.sqrt(retry_seconds / silence), _MOST_S3_ATTEMPTS)) if links[-1].protocol in _S3 else 1
    return Timeouts(silence, max(attempts, 1))


def open_file_system(links: list[Link], timeouts: Timeouts) -> tuple[Any, str]:
    """The file system, and the path in it."""
    import fsspec

    last = links[-1]
    options = {}
    if last.is_http:
        fsspec.get_filesystem_class("http")  # Its ImportError says what to install.
        options[last.protocol] = _http_options(timeouts)
        links = [*links[:-1], _encoded(last)]
        system = _keep(fsspec.filesystem("http", **options[last.protocol]))
        if len(links) == 1:  # fsspec would take a `::` in it for a chain.
            return system, text_of(links)
    elif last.protocol in _S3:
        options[last.protocol] = _s3_options(timeouts)
        _keep(fsspec.filesystem(last.protocol, **options[last.protocol])).retries = timeouts.attempts
    links = [link._replace(query=link.query.replace("::", "%3A%3A")) for link in links]
    system, path = fsspec.core.url_to_fs(text_of(links), **options)
    return _keep(system), path


def _keep(system: Any) -> Any:
    if system.async_impl and system.cachable:
        _kept_alive[id(system)] = system
    return system


def _http_options(timeouts: Timeouts) -> dict[str, Any]:
    import aiohttp

    logging.getLogger("fsspec.http").addFilter(_hide_secrets_in_log)
    timeout = aiohttp.ClientTimeout(total=None, connect=timeouts.silence, sock_read=timeouts.silence)
    return {"timeout": timeout, "encoded": True}


def _s3_options(timeouts: Timeouts) -> dict[str, Any]:
    import fsspec.config

    ours = {"connect_timeout": timeouts.silence, "read_timeout": timeouts.silence, "retries": {"total_max_attempts": 1}}
    configured = fsspec.config.apply_config(fsspec.get_filesystem_class("s3"), {})
    return {"config_kwargs": ours | (configured.get("config_kwargs") or {})}


def _encoded(link: Link) -> Link:
    """aiohttp would also rewrite the escapes in the query, and a signature may depend on their spelling."""
    import yarl

    address = str(yarl.URL(link.scheme + link.user + link.place))
    query = quote(link.query.partition("#")[0], safe=string.punctuation)
    return Link(link.scheme.lower(), "", address.partition("://")[2], query)


def _hide_secrets_in_log(record: logging.LogRecord) -> bool:
    """fsspec logs the URL of each request, and the errors that repeat it."""
    error = record.exc_info[1] if record.exc_info else ""
    record.msg = hide_secrets(f"{record.getMessage()}{error}")
    record.args = None
    record.exc_info = None
    return True
