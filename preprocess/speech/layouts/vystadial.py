"""Vystadial: `NAME.wav.trn` beside `NAME.wav`, in the folders train, dev and test."""

from pathlib import Path

from feedline.config.source import SourceSettings
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.speech.files import is_audio
from feedline.preprocess.speech.layouts.folder import add_pairs

MARKER = ".wav.trn"


def recognises(source: SourceSettings, files: list[Path]) -> bool:
    return any(map(_is_transcript, files))


def discover(source: SourceSettings, files: list[Path], found: Discovery) -> None:
    transcripts = {path.with_suffix("").with_suffix(""): path for path in filter(_is_transcript, files)}
    add_pairs(source, files, transcripts, "{name}.trn", found)


def _is_transcript(path: Path) -> bool:
    return path.suffix.lower() == ".trn" and is_audio(path.with_suffix(""))
