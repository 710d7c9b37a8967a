"""Unpacks a downloaded archive into the dataset's work folder. Nothing in it can reach outside that folder."""

import contextlib
import errno
import lzma
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, Any, NamedTuple

from feedline.errors import BadFile, SetupError
from feedline.preprocess.output.folder import WORK
from feedline.preprocess.sources.discovery import Discovery, size_and_time
from feedline.utils.formatting import byte_size

ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".zip")
SANDBOX_SUFFIX = ".unpacked"
_FAULTS = (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError, RuntimeError, UnicodeError)
# Members that clash with one another, or have a name that no file can have.
_NAME_FAULTS = (errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG)
_CHUNK_BYTES = 1 << 20
_OUTSIDE = "would reach outside the archive, so it is not unpacked; pack the archive again without it"


class _Member(NamedTuple):
    name: str
    size: int = 0
    open: Callable[[], Any] | None = None
    link: str | None = None
    """A link's target, relative to the link's own folder."""


def is_archive(path: Path | None) -> bool:
    return isinstance(path, Path) and path.name.lower().endswith(ARCHIVE_SUFFIXES) and path.is_file()


def sandbox_of(path: Path) -> Path | None:
    """The folder of the unpacked archive or the mirror that holds this path. Nothing outside it may be read."""
    return next((parent for parent in path.parents if parent.suffix == SANDBOX_SUFFIX and WORK in parent.parts), None)


def is_inside(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def unpack(archive: Path, folder: Path, found: Discovery) -> Path:
    """The folder to read, which is the archive's one top folder if it has no more. Members left out are rejected."""
    folder.mkdir()
    links = []
    modified = size_and_time(archive)[1]
    try:
        for member in _zip_members(archive) if archive.suffix.lower() == ".zip" else _tar_members(archive):
            name = PureWindowsPath(member.name)  # It takes either kind of slash.
            target = folder.joinpath(*name.parts)
            if name.anchor or ".." in name.parts or not name.parts or "\0" in member.name:
                found.reject(archive, f"its member {member.name!r} {_OUTSIDE}")
            elif member.link is not None:
                links.append((target, member.link))
            elif member.open is None:
                found.reject(target, "is not a regular file; remove it")
            else:
                _write(member.open, member.size, target, archive)
                os.utime(target, ns=(modified, modified))  # Unpacking again then changes no example.
    except (*_FAULTS, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, *_NAME_FAULTS):
            raise
        raise BadFile(archive, f"is damaged, cut short or locked ({error!s:.100}); download it again") from None
    _link(links, folder, found)
    while len(entries := [each for each in folder.iterdir() if not each.name.startswith((".", "__MACOSX"))]) == 1:
        if entries[0].is_symlink() or not entries[0].is_dir():
            break
        folder = entries[0]
    return folder


def _write(open_member: Callable[[], IO[bytes]], size: int, target: Path, archive: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if size > (free := shutil.disk_usage(target.parent).free):
        raise SetupError(
            f"{archive} does not fit on the dataset's disk: {target.name} takes {byte_size(size)}, and "
            f"{byte_size(free)} are free. Free some space, or unpack it elsewhere and give that folder."
        )
    with open_member() as content, target.open("wb") as file:
        shutil.copyfileobj(content, file, _CHUNK_BYTES)


def _link(links: list[tuple[Path, str]], folder: Path, found: Discovery) -> None:
    """Links are made last, so that nothing is written through one."""
    made = []
    for path, destination in links:
        if is_inside(path.parent, folder) and not os.path.lexists(path) and "\0" not in destination:
            with contextlib.suppress(FileExistsError, FileNotFoundError, NotADirectoryError):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.symlink_to(destination)
                made.append((path, Path(os.path.realpath(path.parent)) / path.name))
                continue
        found.reject(path, f"is a link that {_OUTSIDE}")
    # Only now is it known where each leads, since one may pass through another.
    for path, place in [(path, place) for path, place in made if not is_inside(place, folder)]:
        place.unlink()
        found.reject(path, f"is a link that {_OUTSIDE}")


def _tar_members(archive: Path) -> Iterator[_Member]:
    with tarfile.open(archive) as tar:
        for entry in tar:
            if entry.issym():
                yield _Member(entry.name, link=entry.linkname)
            elif entry.islnk():
                up = "../" * (len(Path(entry.name).parts) - 1)
                yield _Member(entry.name, link=os.path.join(up, entry.linkname))
            elif not entry.isdir():
                yield _Member(entry.name, entry.size, partial(tar.extractfile, entry) if entry.isfile() else None)
        # tarfile takes a damaged or missing header for the end, and stops short of gzip's checksum.
        stream: Any = tar.fileobj
        if stream.tell() - tar.offset != tarfile.BLOCKSIZE:
            raise tarfile.ReadError("it has no end mark")
        while rest := stream.read(_CHUNK_BYTES):
            if rest.strip(b"\0"):
                raise tarfile.ReadError("a header is invalid")


def _zip_members(archive: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(archive) as container:
        for entry in container.infolist():
            if stat.S_ISLNK(entry.external_attr >> 16):
                with container.open(entry) as link:
                    yield _Member(entry.filename, link=os.fsdecode(link.read(4096)))
            elif not entry.filename.endswith(("/", "\\")):
                yield _Member(entry.filename, entry.file_size, partial(container.open, entry))
