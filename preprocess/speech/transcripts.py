"""Reads a file that holds the transcript of one utterance: as plain text, as TIMIT writes it, or as JSON."""

import re
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from feedline.config.source import Columns
from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import CHECK, Discovery
from feedline.preprocess.sources.fields import FieldValues
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.source import NO_FIELDS
from feedline.preprocess.speech.columns import roles_by_name
from feedline.preprocess.speech.files import numbered_lines
from feedline.preprocess.speech.records import read_records
from feedline.utils.formatting import column_name
from feedline.utils.textfile import read_head, read_text

TIMED_SUFFIXES = (".textgrid", ".srt", ".vtt", ".eaf", ".cha", ".ctm", ".stm", ".trs", ".xml")
_SAMPLES_AND_TEXT = re.compile(r"\d+ \d+(?: (.*))?")
# Stricter, so that a transcript of spoken numbers does not pass for one.
_LIKE_TIMIT = re.compile(r"\s*0\s+\d{3,}\s+[\W\d]*[^\W\d]")
_PATH_OF_A_TRANSCRIPT = re.compile(r"\.\./\S+\.(trn|txt)")


class Transcript(NamedTuple):
    text: str
    speaker: str | None = None
    fields: FieldValues = NO_FIELDS


ReadTranscript = Callable[[Path, Columns, Discovery], Transcript]
"""Raises BadFile."""


def read_plain(path: Path, columns: Columns, found: Discovery) -> Transcript:
    text = read_text(path).strip()
    if _PATH_OF_A_TRANSCRIPT.fullmatch(text):
        advice = "point `preprocess.source.transcripts` to the files that they name"
        found.notes[f"{CHECK}transcripts that are only the path of another file, which became the text; {advice}"] += 1
    return Transcript(text)


def read_timit(path: Path, columns: Columns, found: Discovery) -> Transcript:
    """Each line has its first and its last sample before its text."""
    texts = []
    for number, line in numbered_lines(path):
        if not (match := _SAMPLES_AND_TEXT.fullmatch(line)):
            raise BadFile(
                path, f"line {number} does not start with two sample numbers, as in `0 61748 She had`; add them"
            )
        texts.append(match[1] or "")
    return Transcript(" ".join(texts).strip())


def read_json(path: Path, columns: Columns, found: Discovery) -> Transcript:
    record = _only_record(path)
    roles = roles_by_name(list(record), columns)
    if "text" not in roles:
        keys = ", ".join(record) or "no keys"
        raise BadFile(path, f"has no key of text; it has {keys:.200}. Name it in `preprocess.source.columns.text`")
    text = _text_of(record[roles["text"]], path)
    # The name of the file says which audio it goes with, and the whole of that is taken.
    taken = {role: key for role, key in roles.items() if role in ("text", "speaker", "id", "audio", "duration")}
    chosen = found.columns.choose(record, taken)
    speaker = record[roles["speaker"]] if "speaker" in roles else None
    return Transcript(text, None if speaker is None else str(speaker), found.columns.of_row(chosen, record))


def reader_for(paths: FileList) -> ReadTranscript:
    """For the files that the user's patterns name."""
    if timed := next(iter(paths.with_endings(*TIMED_SUFFIXES)), None):
        raise BadFile(
            timed,
            "holds times and markup, which would become part of the text. Write its segments into a table with the "
            "columns audio, start, end and text, and give that as the source",
        )
    read_other = read_timit if most_are(is_like_timit, paths) else read_plain

    def read(path: Path, columns: Columns, found: Discovery) -> Transcript:
        return (read_json if path.suffix.lower() == ".json" else read_other)(path, columns, found)

    return read


def most_are(test: Callable[[Path], bool], paths: Iterable[Path]) -> bool:
    """Judges by the first few, of which one may be empty or damaged."""
    sample = list(islice(paths, 5))
    return 2 * sum(map(test, sample)) >= len(sample) > 0


def is_like_timit(path: Path) -> bool:
    head = read_head(path)
    if path.suffix.lower() == ".wrd":  # Its first word comes after a pause.
        head = re.sub(r"^\s*\d+", "0", head)
    return bool(_LIKE_TIMIT.match(head))


def is_json_with_text(path: Path) -> bool:
    try:
        record = _only_record(path)
        return bool(_text_of(record.get(roles_by_name(list(record), Columns()).get("text", "")), path))
    except BadFile:
        return False


def _only_record(path: Path) -> Mapping[str, Any]:
    faults = Discovery()
    records = [record for _, record in read_records(path, faults)]
    if faults.rejected or len(records) != 1:
        raise BadFile(path, 'is not one JSON object, such as {"text": "hello"}; correct it')
    return {column_name(key): value for key, value in records[0].items()}


def _text_of(value: Any, path: Path) -> str:
    if isinstance(value, list) and len(value) <= 1:  # LAION's datasets put their texts into a list.
        value = value[0] if value else None
    if isinstance(value, list | dict):
        raise BadFile(path, "holds several values where one text belongs; keep one")
    return "" if value is None else str(value).strip()
