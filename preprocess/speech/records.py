"""Reads manifests of JSON records: a record a line, one array, or one object of records by id. Any may be gzipped."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import Discovery
from feedline.utils.formatting import column_name
from feedline.utils.textfile import read_gzipped_lines, read_lines

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".json.gz", ".jsonl.gz")
_LINES_EXAMINED = 20
_NEXT_VALUE = re.compile(r"[^\s,]")
# Not strict, so a tab in a transcript is let through. A JSON5 parser would also turn "wav\a.wav" into "wava.wav".
_DECODER = json.JSONDecoder(strict=False)
_HUGGING_FACE_AUDIO = {"path", "bytes", "array", "sampling_rate"}


def is_json(path: Path) -> bool:
    return path.name.lower().endswith(JSON_SUFFIXES)


@lru_cache(maxsize=1024)
def column_of_key(key: str) -> str:
    """Cached, since every record repeats the keys."""
    return column_name(key)


def read_records(path: Path, found: Discovery) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with its line, or else its place. A record's key becomes its `id`. What is no record is rejected."""
    for number, value in _values(path):
        if isinstance(value, dict):
            yield number, value
        else:
            found.reject(path, f"line {number} is not a JSON object; correct it or remove it")


def _values(path: Path) -> Iterator[tuple[int, Any]]:
    lines = read_gzipped_lines(path) if path.suffix.lower() == ".gz" else read_lines(path)
    filled = ((number, text) for number, line in enumerate(lines, start=1) if (text := line.strip()))
    head = list(itertools.islice(filled, _LINES_EXAMINED))
    if _is_one_document([line for _, line in head]):
        return enumerate(_document(path, itertools.chain(head, filled)), start=1)
    return ((number, _parse(line)) for number, line in itertools.chain(head, filled))


def _is_one_document(head: list[str]) -> bool:
    """And not a record a line, of which some may be damaged."""
    if not head or head[0] == "{" or head[0].startswith("["):
        return True
    return head[0].startswith("{") and not any(
        isinstance(each, dict) and not _is_by_id(each) for each in map(_parse, head)
    )


def _document(path: Path, lines: Iterable[tuple[int, str]]) -> list[Any]:
    pairs: list[tuple[str, Any]] = []

    def keep_pairs(latest: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal pairs  # The outermost object ends last. A dict would keep just one of two records with the same id.
        pairs = latest
        return dict(latest)

    numbers = []
    parts = []
    for number, line in lines:
        numbers.append(number)
        parts.append(line)
    text = "\n".join(parts)
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=keep_pairs)
    position = 0
    values = []
    try:
        while start := _NEXT_VALUE.search(text, position):  # Indented records may follow one another with no array.
            value, position = decoder.raw_decode(text, start.start())
            values.append(value)
    except json.JSONDecodeError as error:
        raise BadFile(
            path, f"is not valid JSON at line {numbers[error.lineno - 1]} ({error.msg}); correct it"
        ) from None
    except (ValueError, RecursionError) as error:
        raise BadFile(path, f"is not valid JSON ({error}); correct it") from None
    if len(values) == 1 and _is_by_id(values[0]):
        return [{"id": key, **record} if isinstance(record, dict) else record for key, record in pairs]
    return [each for value in values for each in (value if isinstance(value, list) else [value])]


def _is_by_id(value: Any) -> bool:
    """As SpeechBrain writes its records, and unlike the one record `{"audio": {"path": "a.wav"}}`."""
    if not isinstance(value, dict) or "audio" in value or not all(isinstance(each, dict) for each in value.values()):
        return False
    return len(value) > 1 or not all(each.keys() <= _HUGGING_FACE_AUDIO for each in value.values())


def _parse(line: str) -> Any:
    try:
        return _DECODER.decode(line.removesuffix(","))
    except (ValueError, RecursionError):
        return None
