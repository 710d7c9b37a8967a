"""LibriSpeech: `SUBSET/SPEAKER/CHAPTER/ID.flac`, with a line `ID TEXT` in the chapter's `.trans.txt`."""

import re
from collections import defaultdict
from pathlib import Path

from feedline.errors import BadFile
from feedline.preprocess.recipe import Discovery
from feedline.preprocess.speech.files import is_audio, tidy
from feedline.textfile import read_text

_SUBSET = re.compile(r"(train|dev|test)-(clean|other)(-\d+)?")


def recognises(files: list[Path]) -> bool:
    return any(map(_is_transcript, files))


def discover(root: Path, files: list[Path], found: Discovery) -> None:
    chapters: defaultdict[Path, list[Path]] = defaultdict(list)
    for path in files:
        if is_audio(path) or _is_transcript(path):
            chapters[path.parent].append(path)
    subsets = {folder: _subset_of(folder.relative_to(root)) for folder in chapters}
    # A single subset is simply the data at hand, whatever the corpus calls it.
    several = len(set(subsets.values())) > 1
    for folder, members in chapters.items():
        subset = subsets[folder] if several else None
        _add_chapter(members, "train" if subset and subset.startswith("train") else subset, found)


def _is_transcript(path: Path) -> bool:
    return path.name.lower().endswith(".trans.txt")


def _subset_of(folder: Path) -> str | None:
    return next(filter(_SUBSET.fullmatch, folder.parts), None)


def _add_chapter(members: list[Path], split: str | None, found: Discovery) -> None:
    audio = list(filter(is_audio, members))
    # For each id, its distinct texts and where each was read.
    texts: defaultdict[str, dict[str, tuple[Path, int]]] = defaultdict(dict)
    try:
        for transcript in filter(_is_transcript, members):
            for number, line in enumerate(read_text(transcript).split("\n"), start=1):
                example_id, _, text = tidy(line).partition(" ")
                if example_id:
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
            found.add(path.stem, path, {"speaker": path.stem.split("-")[0], "text": next(iter(versions))}, split)
    for example_id in texts.keys() - {path.stem for path in audio}:
        transcript, number = next(iter(texts[example_id].values()))
        found.reject(transcript, f"line {number}: {example_id!r:.80} has no audio file; add it, or remove the line")
