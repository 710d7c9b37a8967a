"""What the name of a file tells, where no layout has read it or passed it over knowingly."""

import re
from collections.abc import Mapping
from pathlib import Path

from feedline.preprocess.sources.archive import ARCHIVE_SUFFIXES
from feedline.preprocess.sources.discovery import Unread

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_OTHER_ARCHIVES = (".7z", ".rar", ".tar.zst")
_VIDEO = (".mp4", ".m4v", ".mkv", ".mov", ".avi", ".mpg", ".mpeg", ".flv", ".wmv")
_EXTENSION = re.compile(r"\.(?=\d*[a-z])[a-z\d]{1,10}$")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|copyright|notice|credits|authors|changelog|changes|citation|acknowledge?ments?"
    r"|(md5|sha\d+)(sums?)?|checksums?)(?![a-z\d])|(thumbs\.db|desktop\.ini)$"
)
_PLAIN_TEXT = ("", ".txt", ".html", ".cff", ".db", ".ini")
_CLUTTER_SUFFIXES = (".md", ".rst", ".pdf", ".bib", ".md5", ".sha1", ".sha256", ".py", ".pyc", ".ipynb", ".sh", ".log")


def extension_of(name: str) -> str:
    """In lower case, with both parts of one like `.nii.gz`. The end of a name like `1.2.840.7` is none."""
    name = name.lower()
    last = match[0] if (match := _EXTENSION.search(name, 1)) else ""
    return extension_of(name.removesuffix(last)) + last if last in _COMPRESSED else last


def is_clutter(name: str) -> bool:
    """Documents, checksums and programs, which come with any download."""
    extension = extension_of(name)
    return extension in _CLUTTER_SUFFIXES or (extension in _PLAIN_TEXT and bool(_ABOUT_THE_DATA.match(name.lower())))


def general_advice(files: list[Path], kind: str, kind_by_suffix: Mapping[str, str]) -> Unread:
    """For files with one extension, in a source of this kind."""
    extension = extension_of(files[0].name)
    if extension in (*ARCHIVE_SUFFIXES, *_OTHER_ARCHIVES):
        # A download is often kept beside the folder that it was unpacked to.
        are_unpacked = all(path.with_name(path.name[: -len(extension)]).is_dir() for path in files)
        how = "list each in `preprocess.source`, or unpack them" if extension in ARCHIVE_SUFFIXES else "unpack them"
        how += (
            ". WebDataset's tars can be given as a glob, such as *.tar"
            if (kind, extension) == ("speech", ".tar")
            else ""
        )
        return Unread(f"archives inside a source are not opened; {how}", not are_unpacked)
    if extension in _VIDEO:
        return Unread("video is not read; save its sound as audio files", True)
    if (owner := kind_by_suffix.get(extension)) == kind:
        return Unread("they are in no example; give their folder as a further entry of `preprocess.source`", True)
    if owner:
        return Unread(f"they hold {owner} data; make another dataset of them, with `preprocess.kind: {owner}`", False)
    return Unread("no setting reads them; a source of your own can, in `preprocess.source.examples`", False)
