"""What the corpus layouts share."""

import re
from collections.abc import Iterator
from pathlib import Path

from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.labels import tidy
from feedline.preprocess.sources.locate import composed
from feedline.utils.textfile import read_lines

AUDIO_SUFFIXES = (
    *(".flac", ".wav", ".sph", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".caf", ".w64"),
    *(".m4a", ".aac", ".wma", ".webm", ".amr", ".shn", ".wv1"),
)
AUDIO_FOLDERS = ("clips", "wav", "wavs", "audio", "audios")
"""Where a manifest's relative paths may start, below its own folder."""
_AUDIO_START = re.compile(
    rb"(RIFF|RIFX|RF64)....WAVE|fLaC|OggS|ID3|NIST_1A|FORM....AIF|"
    rb"caff|#!AMR|....ftypM4A|\xff[\xe2\xe3\xf1-\xf3\xf9-\xfb]",
    re.DOTALL,
)
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')


def is_audio(path: Path) -> bool:
    return path.suffix.lower() in AUDIO_SUFFIXES


def audio_files(files: FileList) -> FileList:
    return files.with_endings(*AUDIO_SUFFIXES)


def without_suffix(path: str) -> str:
    """As `Path.with_suffix("")`, in a tenth of its time."""
    dot = path.rfind(".")
    return path[:dot] if path.rfind("/") + 1 < dot < len(path) - 1 else path


def stem_of(path: str) -> str:
    return without_suffix(path).rpartition("/")[2]


def starts_like_audio(data: bytes | memoryview) -> bool:
    """For a file that has no name."""
    return bool(_AUDIO_START.match(bytes(data[:12])))


def listed_stem(name: str) -> str:
    """The stem of the audio file that a list calls by its id, its name or its path."""
    name = composed(name).replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if name.lower().endswith(AUDIO_SUFFIXES) else name


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with single spaces between words."""
    for number, line in enumerate(read_lines(path), start=1):
        if line := tidy(line):
            yield number, line


def unquoted(cell: str, *, are_all_quoted: bool = False) -> str:
    """For a list that has no quoting, so that its quotes are text. Doubled ones show that a CSV writer has saved it."""
    match = _QUOTED_CELL.fullmatch(cell) if are_all_quoted or '""' in cell else None
    return match[1].replace('""', '"').strip() if match else cell
