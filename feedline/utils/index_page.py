"""Reads the page with which a web server lists a folder."""

from html.parser import HTMLParser
from urllib.parse import unquote, urljoin, urlsplit


class _Anchors(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (target := dict(attrs).get("href")):
            self.targets.append(target)


def names_on_page(page: bytes, folder: str) -> list[str]:
    """What the page links to directly inside the folder, whose URL ends in a slash. So does a subfolder's name."""
    anchors = _Anchors()
    anchors.feed(page.decode(errors="replace"))
    home = urlsplit(folder)
    names = set()
    for target in anchors.targets:
        try:
            link = urlsplit(urljoin(folder, target))
        except ValueError:
            continue
        parent, _, name = unquote(link.path).removesuffix("/").rpartition("/")
        if link.netloc == home.netloc and f"{parent}/" == unquote(home.path) and name not in ("", ".", ".."):
            names.add(name + "/" * link.path.endswith("/"))
    return sorted(names)
