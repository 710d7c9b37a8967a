"""Common Voice: `clips/`, and beside it a TSV file for each split."""

from pathlib import Path

from feedline.config.source import SourceSettings
from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import CHECK, Discovery
from feedline.preprocess.sources.locate import locate
from feedline.preprocess.sources.table import find_header, read_table
from feedline.preprocess.speech.utterances import add_utterance, unlisted_audio
from feedline.utils.textfile import read_head

MARKER = "train.tsv with clips/"
_SPLITS = ("train", "dev", "test")
_ROLES = {"audio": "path", "text": "sentence", "speaker": "client_id"}


def recognises(source: SourceSettings, files: list[Path]) -> bool:
    return not source.changed("columns") and bool(_tables(source.root, files))


def discover(source: SourceSettings, files: list[Path], found: Discovery) -> None:
    tables = _tables(source.root, files)
    for path in files:
        if path.name.lower() == "train.tsv" and path not in tables and path.with_stem("validated") not in tables:
            found.notes[f"{CHECK}files named train.tsv that have no row of client_id, path and sentence"] += 1
    for path in tables:
        # The format has no quoting, and its sentences are full of lone quotes.
        table = read_table(path, _is_header, quoting=not _is_native(path))
        split = path.stem.lower() if path.stem.lower() in _SPLITS else None
        chosen = _field_columns(table.columns, found) if table else {}
        for row in table.rows if table else ():
            with found.rejecting_bad_files():
                if row.surplus or not {"path", "sentence"} <= row.cells.keys():
                    raise BadFile(path, f"line {row.line} lacks its path or sentence, or has a cell too many; fix it")
                clip = locate(path, row.line, row.cells["path"], ["clips"])
                fields = found.columns.of_row(chosen, row.cells)
                add_utterance(
                    found, clip.stem, clip, row.cells["sentence"], row.cells.get("client_id"), split, fields=fields
                )
    if left := unlisted_audio(files, found):
        found.notes["clips in none of the lists that were read, left out"] = len(left)


def _field_columns(columns: list[str], found: Discovery) -> dict[str, str]:
    """Later releases call the column `accent` `accents`, so either name finds it."""
    chosen = found.columns.choose(columns, _ROLES)
    for name, other in (("accent", "accents"), ("accents", "accent")):
        if found.columns.wanted != "all" and name not in columns and other in columns:
            chosen |= dict.fromkeys(found.columns.choose([name], {}), other)
    return chosen


def _tables(root: Path, files: list[Path]) -> list[Path]:
    def fits(path: Path) -> bool:
        lines = read_head(path).strip().split("\n") if path.suffix.lower() == ".tsv" else []
        header = find_header(lines, _is_header)
        return header is not None and len(lines) > header.number + 1

    if root.is_file():
        return list(filter(fits, files))
    official = [path for path in files if path.stem.lower() in _SPLITS and fits(path)]
    # A delta release has no splits.
    done = {path.parent for path in official}
    return official + [p for p in files if p.stem.lower() == "validated" and p.parent not in done and fits(p)]


def _is_header(columns: list[str]) -> bool:
    return {"client_id", "path", "sentence"} <= set(columns)


def _is_native(path: Path) -> bool:
    """Not saved again with commas, or with quotes round every cell."""
    lines = read_head(path).split("\n")
    header = find_header(lines, _is_header)
    return header is not None and header.delimiter == "\t" and '"' not in lines[header.number]
