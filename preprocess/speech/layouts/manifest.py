"""Manifests with a row an utterance: NeMo's, any table with mapped columns, and Parquet that holds the sound itself."""

from collections import Counter
from pathlib import Path, PureWindowsPath

from feedline.config.source import SourceSettings
from feedline.errors import BadFile
from feedline.preprocess.preprocessor import CHECK, Discovery
from feedline.preprocess.sources.locate import locate
from feedline.preprocess.sources.parquet import is_parquet
from feedline.preprocess.sources.split_names import split_named, split_of
from feedline.preprocess.sources.table import Row
from feedline.preprocess.speech.files import is_audio
from feedline.preprocess.speech.manifests import Manifest, is_manifest, peek, read_manifest
from feedline.preprocess.speech.utterances import Span, add_utterance, parse_seconds, segment_id, unlisted_audio

SIGN = "a CSV, TSV, JSON or Parquet table with columns of audio and text"
AUDIO_FOLDERS = ("clips", "wav", "wavs", "audio")


def recognises(source: SourceSettings, files: list[Path]) -> bool:
    return bool(_manifests(source, files))


def discover(source: SourceSettings, files: list[Path], found: Discovery) -> None:
    root = source.root if source.root.is_dir() else source.root.parent
    splits = {path: split_of(path, root) for path in _manifests(source, files)}
    for path, split in splits.items():
        # A table of everything often lies beside those of the splits.
        if split is None and any(splits.values()):
            found.notes[f"{CHECK}tables that name no split, unlike others, and were not read: {path.name!r}"] += 1
        else:
            _Rows(path, root, read_manifest(path, source.columns, found), split).add_all(found)
    for path in unlisted_audio(files, found):
        found.reject(path, "has no transcript: no manifest names it; add it, or give the manifest itself as the source")


def _manifests(source: SourceSettings, files: list[Path]) -> list[Path]:
    if source.root.is_file():
        return files if is_manifest(source.root) or (source.changed("columns") and not is_audio(source.root)) else []
    sounds = {path.with_suffix("") for path in files if is_audio(path)}
    needed = {"audio"} if source.changed("columns", "layout") or not sounds else {"audio", "text"}
    tables = (path for path in files if is_manifest(path) and path.with_suffix("") not in sounds)
    roles = {path: peek(path, source.columns) for path in tables}
    fitting = [path for path in roles if needed <= roles[path].keys()]
    # One damaged part of a Parquet dataset must be named, not passed over.
    damaged = [path for path in roles if is_parquet(path) and not roles[path]] if any(map(is_parquet, fitting)) else []
    return sorted(fitting + damaged)


class _Rows:
    def __init__(self, path: Path, root: Path, manifest: Manifest, split: str | None) -> None:
        self._path = path
        self._root = root
        self._manifest = manifest
        self._split = split
        self._uses = Counter(row.cells.get(manifest.roles["audio"]) for row in manifest.table.rows)

    def add_all(self, found: Discovery) -> None:
        table = self._manifest.table
        roles = self._manifest.roles
        if "text" not in roles and (others := [name for name in table.columns if name and name not in roles.values()]):
            advice = f"if it is among {', '.join(others):.100}, name it in `preprocess.source.columns.text`"
            found.notes[f"{CHECK}tables with no column of text; {advice}"] += 1
        for row in table.rows:
            try:
                self._add(row, {role: row.cells.get(name) for role, name in roles.items()}, found)
            except BadFile as error:
                found.reject(error.path, error.reason)

    def _add(self, row: Row, cells: dict[str, str | None], found: Discovery) -> None:
        listing = self._path
        cell = self._manifest.embedded.get(row.line)
        name = cells["audio"]
        if row.surplus:
            raise BadFile(listing, f"line {row.line} has more cells than the header; put quotes around the text")
        if cell:
            path = listing
            own = f"{self._id_of(listing)}/{row.line:07}"
            own = PureWindowsPath(name).stem if name and self._uses[name] == 1 else own
        elif name:
            path = locate(listing, row.line, name, AUDIO_FOLDERS)
            own = self._id_of(path)
        else:
            raise BadFile(listing, f"line {row.line} names no audio; fill it in, or remove the line")
        if "text" in cells and not cells["text"]:
            raise BadFile(path, f"has no transcript in line {row.line} of {listing.name}; add it, or remove the line")
        try:
            split = split_named(given) if (given := cells.get("split")) else self._split
        except ValueError as error:
            raise BadFile(listing, f"line {row.line}: {error}") from None
        # Embedded sound is already cut, and its times tell where it came from.
        span = Span() if cell else self._span(row.line, cells)
        is_part = span.listed_seconds is None and (span.start or span.end)
        example_id = cells.get("id") or (segment_id(own, span.start, span.end) if is_part else own)
        add_utterance(found, example_id, path, cells.get("text"), cells.get("speaker"), split, span, cell)

    def _span(self, line: int, cells: dict[str, str | None]) -> Span:
        start, end, duration = (
            parse_seconds(cells[key], self._path, line) if cells.get(key) else None
            for key in ("start", "end", "duration")
        )
        if start is None and "start" in cells and (end is not None or self._uses[cells["audio"]] > 1):
            raise BadFile(self._path, f"line {line} is a segment with no start; fill it in, or remove the line")
        if start is None and end is None:
            return Span(listed_seconds=duration)
        start = start or 0
        if end is None and duration:
            # `offset: 0` often stands in front of the length of a whole file.
            alone = not start and self._uses[cells["audio"]] == 1
            return Span(start, start + duration, listed_seconds=duration if alone else None)
        return Span(start, end)

    def _id_of(self, path: Path) -> str:
        """Below the source, or else below the nearest folder that holds both."""
        home = next(folder for folder in (self._root, *self._root.parents) if path.is_relative_to(folder))
        return path.relative_to(home).with_suffix("").as_posix()
