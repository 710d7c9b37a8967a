"""Opens packs: files such as tars and TFRecords, which hold many examples and are read in place."""

import contextlib
import os
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, cast

from isal import igzip, isal_zlib

from feedline.errors import BadFile, ConfigError
from feedline.preprocess.sources.archive import check_end_mark
from feedline.preprocess.sources.discovery import Discovery, size_and_time
from feedline.preprocess.sources.mirror import is_placeholder

_GZIP_MARK = b"\x1f\x8b\x08"
_NUMBERED = re.compile(r"(.*?)(\d+)(-of-(\d{1,6})(?!\d).*)")


def refuse_if_remote(paths: Iterable[Path]) -> None:
    if path := next(filter(is_placeholder, paths), None):
        raise ConfigError(
            f"{path} lies behind a URL, where packed data is not opened. "
            "Copy or mount its folder, and give that as the source."
        )


@contextlib.contextmanager
def open_pack(path: Path) -> Iterator[BinaryIO]:
    """Its bytes, decompressed if it is gzipped. A fault while it is read is also a BadFile."""
    refuse_if_remote([path])
    size_and_time(path)  # Opening a pipe would wait for ever.
    try:
        with path.open("rb") as file:
            if file.peek().startswith(_GZIP_MARK):
                with igzip.open(file) as unpacked:  # type: ignore[no-untyped-call]
                    yield cast(BinaryIO, unpacked)
            else:
                yield file
    except (tarfile.TarError, EOFError, isal_zlib.error, OSError) as error:  # type: ignore[misc]
        if isinstance(error, OSError) and error.errno:
            raise BadFile(path, f"cannot be read ({error.strerror}); check the path and its permissions") from None
        raise BadFile(path, f"is damaged or cut short ({error!s:.100}); download or write it again") from None


def is_gzipped(stream: BinaryIO) -> bool:
    """For what `open_pack` gave."""
    return isinstance(stream, igzip.IGzipFile)


def tar_entries(stream: BinaryIO) -> Iterator[tarfile.TarInfo]:
    """All but the folders. While each is the latest, the stream stands at the start of its content."""
    with tarfile.open(fileobj=stream, mode="r:") as tar:
        for entry in tar:
            if not entry.isdir():
                entry.name = entry.name.removeprefix("./")
                yield entry
        check_end_mark(tar)


def paths_named_like(pattern: re.Pattern[str], folder: Path) -> list[Path]:
    """Sorted. A glob would hold all the folder's entries at once, and there may be millions."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return sorted(folder / entry.name for entry in entries if pattern.fullmatch(entry.name))
    return []


def reject_missing_parts(paths: Iterable[Path], found: Discovery) -> None:
    """Names such as `train-00002-of-00016` tell how many there must be."""
    series = defaultdict(list)
    for path in paths:
        if match := _NUMBERED.fullmatch(path.name):
            series[path.parent, match[1], match[3], int(match[4])].append(match[2])
    for (folder, before, after, count), numbers in series.items():
        present = set(map(int, numbers))
        first = int(count in present)  # Some count from 1.
        for number in sorted(set(range(first, first + count)) - present):
            name = f"{before}{number:0{len(numbers[0])}}{after}"
            found.reject(folder / name, "is missing; add it, or name the files that you mean with a glob")
