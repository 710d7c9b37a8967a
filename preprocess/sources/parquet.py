"""Opens Parquet files."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from feedline.errors import BadFile


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


@contextlib.contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    """A fault while it is read is also a BadFile."""
    import pyarrow.parquet

    try:
        with path.open("rb") as file, pyarrow.parquet.ParquetFile(file, page_checksum_verification=True) as parquet:
            yield parquet
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise BadFile(path, f"is damaged, or is not Parquet ({error!s:.100}); replace it") from None
