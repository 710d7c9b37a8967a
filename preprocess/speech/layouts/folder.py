"""A plain folder of audio, nested to any depth. `NAME.txt` beside `NAME.wav` is its transcript."""

import re
from pathlib import Path

from feedline.config.source import SourceSettings
from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import CHECK, Discovery
from feedline.preprocess.sources.split_names import split_folders
from feedline.preprocess.sources.walk import folder_of
from feedline.preprocess.speech.files import is_audio
from feedline.preprocess.speech.utterances import add_utterance
from feedline.utils.textfile import read_text

MARKER = "audio files, with or without a .txt each"
_NOT_A_TRANSCRIPT = re.compile(r"readme|licen[cs]e|copying|notice|credits|changelog|citation", re.IGNORECASE)
_LIKE_A_MANIFEST = (".csv", ".tsv", ".jsonl", ".parquet")


def recognises(source: SourceSettings, files: list[Path]) -> bool:
    return any(map(is_audio, files))


def discover(source: SourceSettings, files: list[Path], found: Discovery) -> None:
    transcripts = {path.with_suffix(""): path for path in files if path.suffix.lower() == ".txt"}
    if any(is_audio(path) and path.with_suffix("") in transcripts for path in files):
        return add_pairs(source, files, transcripts, "{stem}.txt", found)
    add_pairs(source, files, {}, "", found)
    if not source.id_pattern and (tables := [path for path in files if path.suffix.lower() in _LIKE_A_MANIFEST]):
        advice = "if it has the text, give it as the source, with `columns`"
        found.notes[f"{CHECK}no transcripts were found, and {tables[0].name!r} was not read; {advice}"] = len(tables)


def add_pairs(
    source: SourceSettings, files: list[Path], transcripts: dict[Path, Path], hint: str, found: Discovery
) -> None:
    """Add each audio file with its transcript, which is found by the audio's path without its extension."""
    root = folder_of(source)
    audio = list(filter(is_audio, files))
    splits = split_folders(audio, root)
    for path in audio:
        bare = path.with_suffix("")
        try:
            text = read_text(transcripts[bare]).strip() if bare in transcripts else ""
        except BadFile as error:
            found.reject(path, f"its transcript is unusable: {error}")
            continue
        if text or not transcripts:
            add_utterance(found, bare.relative_to(root).as_posix(), path, text, split=splits.get(path))
        else:
            name = hint.format(stem=path.stem, name=path.name)
            found.reject(path, f"has no transcript, unlike other files; write its text in {name}")
    stems = {path.with_suffix("") for path in audio}
    for bare, path in transcripts.items():
        if bare not in stems and not _NOT_A_TRANSCRIPT.match(path.stem):
            found.reject(path, "is a transcript with no audio file of the same name; add it, or remove the transcript")
