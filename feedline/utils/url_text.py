"""Takes a URL apart, and removes its secrets: the query, which may be a signature, and `user:password@`."""

import re
from typing import NamedTuple

_HTTP = ("http", "https")
_ON_THIS_MACHINE = ("", "file", "local", "memory", "tar", "zip")
# Elsewhere than in HTTP, a `?` may also be part of a name, or a wildcard.
_KEY_AND_VALUE = re.compile(r"\?[\w.-]+=")
# The second form is a password with a character that should have been escaped. A port is not one.
_USER = re.compile(r"[^/?#]*@|[^/?#:@\[]*:(?!\d*(?:[/?#]|$))[^@]*@")
_URL_IN_TEXT = re.compile(r"""(?<![a-z0-9+])[a-z][a-z0-9+]*://(?:[^\s'"<>`]|'(?=[\w%&=@]))*""", re.IGNORECASE)


class Link(NamedTuple):
    """One URL of a chain such as `zip://::https://host/a.zip`. Joined, the fields are its text."""

    scheme: str
    """With its `://`."""
    user: str
    """With its `@`. Empty unless it is a secret."""
    place: str
    query: str
    """With its `?`."""

    @property
    def protocol(self) -> str:
        return self.scheme.removesuffix("://").lower()

    @property
    def is_http(self) -> bool:
        return self.protocol in _HTTP


def links_of(url: str) -> list[Link]:
    links: list[Link] = []
    while True:
        first, chained, rest = url.partition("::")
        if not chained or _link(first).is_http:  # HTTP ends a chain, and may have `::` in its host or query.
            return [*links, _link(url)]
        links.append(_link(first))
        url = rest


def text_of(links: list[Link]) -> str:
    return "::".join("".join(link) for link in links)


def without_secrets(url: str) -> str:
    """It stays the same when a signature or a password is renewed."""
    return text_of([link._replace(user="", query="") for link in links_of(url)])


def hide_secrets(message: str) -> str:
    """Remove the secrets of every URL in a text."""

    def hide(match: re.Match[str]) -> str:
        url = match[0].rstrip(".,:;)")
        return without_secrets(url) + match[0][len(url) :]

    return _URL_IN_TEXT.sub(hide, message) if "://" in message else message


def _link(text: str) -> Link:
    protocol, separator, rest = text.partition("://")
    link = Link(protocol + separator, "", rest, "") if separator else Link("", "", text, "")
    if link.protocol in _ON_THIS_MACHINE:
        return link
    # Without a password it may be no user at all, as in `abfs://container@account`.
    user = match[0] if (match := _USER.match(rest)) and (link.is_http or ":" in match[0]) else ""
    rest = rest.removeprefix(user)
    query = re.search("[?#]", rest) if link.is_http else _KEY_AND_VALUE.search(rest)
    end = query.start() if query else len(rest)
    return Link(link.scheme, user, rest[:end], rest[end:])
