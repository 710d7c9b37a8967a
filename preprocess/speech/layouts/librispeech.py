"""LibriSpeech: `SUBSET/SPEAKER/CHAPTER/ID.flac`, with a line `ID TEXT` in the chapter's `.trans.txt`."""

from collections import defaultdict
from pathlib import Path

from feedline.config.source import SourceSettings
from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.split_names import split_of
from feedline.preprocess.speech.files import is_audio, numbered_lines
from feedline.preprocess.speech.utterances import add_utterance

MARKER = ".trans.txt"


def recognises(source: SourceSettings, files: list[Path]) -> bool:
    return any(map(_is_transcript, files))


def discover(source: SourceSettings, files: list[Path], found: Discovery) -> None:
    chapters: defaultdict[Path, list[Path]] = defaultdict(list)
    for path in files:
        if is_audio(path) or _is_transcript(path):
            chapters[path.parent].append(path)
    for members in chapters.values():
        _add_chapter(members, split_of(members[0], source.root), found)


def _is_transcript(path: Path) -> bool:
    return path.name.lower().endswith(MARKER)


def _add_chapter(members: list[Path], split: str | None, found: Discovery) -> None:
    audio = list(filter(is_audio, members))
    # For each id, its distinct texts and where each was read.
    texts: defaultdict[str, dict[str, tuple[Path, int]]] = defaultdict(dict)
    try:
        for transcript in filter(_is_transcript, members):
            for number, line in numbered_lines(transcript):
                example_id, _, text = line.partition(" ")
                texts[example_id].setdefault(text, (transcript, number))
    except BadFile as error:
        for path in audio:
            found.reject(path, f"its transcript is unusable: {error}")
        return

    for path in audio:
        versions = texts.get(path.stem, {})
        if len(versions) > 1:
            places = " and ".join(f"{file.name}:{number}" for file, number in versions.values())
            found.reject(path, f"duplicate id: it has different transcripts at {places}; keep one")
        elif not any(versions):
            found.reject(path, f"has no transcript; add a line `{path.stem} TEXT` to the .trans.txt beside it")
        else:
            add_utterance(found, path.stem, path, next(iter(versions)), path.stem.split("-")[0], split)
    for example_id in texts.keys() - {path.stem for path in audio}:
        transcript, number = next(iter(texts[example_id].values()))
        found.reject(transcript, f"line {number}: {example_id!r:.80} has no audio file; add it, or remove the line")
