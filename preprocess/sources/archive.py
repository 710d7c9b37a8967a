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
from typing import Any, NamedTuple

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
    extract: Callable[[], object] | None = None
    link: str | None = None
    """A link's target: absolute, or relative to the link's own folder."""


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
        for member in (_zip_members if archive.suffix.lower() == ".zip" else _tar_members)(archive, folder):
            name = PureWindowsPath(member.name)
            target = folder.joinpath(*name.parts)
            # Both libraries would quietly rename some of these.
            if name.anchor or ".." in name.parts or not name.parts or "\0" in member.name:
                found.reject(archive, f"its member {member.name!r} {_OUTSIDE}")
            elif member.link is not None:
                links.append((target, member.link))
            elif member.extract is None:
                found.reject(target, "is not a regular file; remove it")
            elif member.size > (free := shutil.disk_usage(folder).free):
                raise SetupError(
                    f"{archive} does not fit on the disk: {target.name} takes {byte_size(member.size)}, and "
                    f"{byte_size(free)} are free. Free some space, or unpack it elsewhere and give that folder."
                )
            else:
                member.extract()
                os.utime(target, ns=(modified, modified))  # Unpacking again then changes no example.
    except (*_FAULTS, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, *_NAME_FAULTS):
            raise
        raise BadFile(archive, f"is damaged, cut short or locked ({error!s:.100}); download it again") from None
    for path, destination in links:
        if not _link(path, Path(os.path.normpath(path.parent / destination)), folder):
            found.reject(path, f"is a link that {_OUTSIDE}")
    while len(entries := [each for each in folder.iterdir() if not each.name.startswith((".", "__MACOSX"))]) == 1:
        if entries[0].is_symlink() or not entries[0].is_dir():
            break
        folder = entries[0]
    return folder


def _link(path: Path, destination: Path, folder: Path) -> bool:
    """Links come last, and hold no `..`, so that no chain of them leads out. tarfile's filter has let some through."""
    with contextlib.suppress(OSError, ValueError):
        if destination.is_relative_to(os.path.normpath(folder)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(destination.absolute())
            return True
    return False


def _tar_members(archive: Path, folder: Path) -> Iterator[_Member]:
    with tarfile.open(archive) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # Since Python 3.11.4.
        for entry in tar:
            entry.name = PureWindowsPath(entry.name).as_posix()  # It takes either kind of slash.
            if entry.issym() or entry.islnk():
                yield _Member(entry.name, link=entry.linkname if entry.issym() else str(folder / entry.linkname))
            elif not entry.isdir():
                extract = partial(tar.extract, entry, folder, set_attrs=False)
                yield _Member(entry.name, entry.size, extract if entry.isfile() else None)
        check_end_mark(tar)


def check_end_mark(tar: tarfile.TarFile) -> None:
    """tarfile takes a damaged or missing header for the end, and stops short of gzip's checksum."""
    stream: Any = tar.fileobj
    if stream.tell() - tar.offset != tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it has no end mark")
    while rest := stream.read(_CHUNK_BYTES):
        if rest.strip(b"\0"):
            raise tarfile.ReadError("a header is invalid")


def _zip_members(archive: Path, folder: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(archive) as container:
        for entry in container.infolist():
            if stat.S_ISLNK(entry.external_attr >> 16):
                with container.open(entry) as link:
                    yield _Member(entry.filename, link=os.fsdecode(link.read(4096)))
            elif not entry.filename.endswith(("/", "\\")):
                entry.filename = PureWindowsPath(entry.filename).as_posix()
                yield _Member(entry.filename, entry.file_size, partial(container.extract, entry, folder))
