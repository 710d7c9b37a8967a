"""Shtooka's SWAC collections: `index.tags.txt` has a `[FILE]` section for each recording, and `[GLOBAL]` for all."""

from pathlib import Path

from feedline.config.source import SourceSettings
from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.locate import locate
from feedline.preprocess.sources.walk import folder_of
from feedline.preprocess.speech.files import numbered_lines
from feedline.preprocess.speech.utterances import add_utterance, unlisted_audio

MARKER = "index.tags.txt"


def recognises(source: SourceSettings, files: FileList) -> bool:
    return bool(files.named(MARKER))


def discover(source: SourceSettings, files: FileList, found: Discovery) -> None:
    root = folder_of(source)
    for index in files.named(MARKER):
        found.mark_read(index)
        shared, sections = _read_index(index)
        for line, name, own in sections:
            tags = shared | own
            with found.rejecting_bad_files():
                path = locate(index, line, name, ["flac", "ogg", "mp3"])
                if not tags.get("SWAC_TEXT"):
                    raise BadFile(path, f"has no transcript: line {line} of {index.name} lacks SWAC_TEXT; add it")
                example_id = (path.relative_to(root) if path.is_relative_to(root) else path).with_suffix("").as_posix()
                add_utterance(found, example_id, path, tags["SWAC_TEXT"], tags.get("SWAC_SPEAK_NAME"))
    for path in unlisted_audio(files, found):
        found.reject(path, f"has no transcript: {MARKER} has no section [{path.name}]; add it, or remove the file")


def _read_index(index: Path) -> tuple[dict[str, str], list[tuple[int, str, dict[str, str]]]]:
    # configparser would merge two sections of one name, and take an indented line for more of the text above.
    shared: dict[str, str] = {}
    sections = []
    tags = shared
    for number, line in numbered_lines(index):
        if line.startswith("[") and line.endswith("]"):
            name = line[1:-1].strip()
            tags = shared if name.upper() == "GLOBAL" else {}
            if tags is not shared:
                sections.append((number, name, tags))
        elif "=" in line:
            key, _, value = line.partition("=")
            tags[key.strip().upper()] = value.strip()
    return shared, sections
