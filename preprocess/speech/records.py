"""Reads manifests of JSON records: a record a line, perhaps gzipped, or one array."""

import gzip
import itertools
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import Discovery
from feedline.utils.textfile import read_text

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".json.gz", ".jsonl.gz")
# A small gzip file can hold an endless line.
_LONGEST_LINE = 256_000_000


def is_json(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES)


def read_records(path: Path, found: Discovery) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with its line, or its place in the array. What is no record is rejected."""
    for number, value in _values(path):
        if isinstance(value, dict):
            yield number, value
        else:
            found.reject(path, f"line {number} is not a JSON object; correct it or remove it")


def _values(path: Path) -> Iterator[tuple[int, Any]]:
    lines = _gzipped_lines(path) if path.suffix.lower() == ".gz" else read_text(path).split("\n")
    filled = ((number, line.strip()) for number, line in enumerate(lines, start=1) if line.strip())
    first = next(filled, (0, "[]"))
    filled = itertools.chain([first], filled)  # type: ignore[assignment]
    if not first[1].startswith("[") and first[1] != "{":
        yield from ((number, _parse(line.removesuffix(","))) for number, line in filled)
        return
    text = "\n".join(line for _, line in filled)
    position = 0
    decoder = json.JSONDecoder(strict=False)
    values = []
    try:
        while position < len(text):  # Indented records may follow one another with no array around them.
            value, position = decoder.raw_decode(text, position)
            values += value if isinstance(value, list) else [value]
            position += 1
    except (ValueError, RecursionError) as error:
        raise BadFile(path, f"is not valid JSON ({error}); correct it") from None
    yield from enumerate(values, start=1)


def _parse(line: str) -> Any:
    try:
        return json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return None


def _gzipped_lines(path: Path) -> Iterator[str]:
    try:
        with gzip.open(path, "rt", encoding="utf-8-sig") as file:
            while line := file.readline(_LONGEST_LINE):
                if len(line) == _LONGEST_LINE:
                    raise BadFile(path, f"has a line of more than {_LONGEST_LINE:,} characters; write a record a line")
                yield line
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise BadFile(path, f"is damaged or cut short ({error}); replace it") from None
