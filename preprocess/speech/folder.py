"""A plain folder of audio, nested to any depth. `NAME.txt` beside `NAME.wav` is its transcript."""

import re
from pathlib import Path

from feedline.errors import BadFile
from feedline.preprocess.recipe import Discovery
from feedline.preprocess.speech.files import OTHER_AUDIO_SUFFIXES, is_audio, tidy
from feedline.textfile import read_text

_NOT_A_TRANSCRIPT = re.compile(r"readme|licen[cs]e|copying|notice|credits|changelog|citation", re.IGNORECASE)


def recognises(files: list[Path]) -> bool:
    return any(map(is_audio, files))


def discover(root: Path, files: list[Path], found: Discovery) -> None:
    def id_of(path: Path) -> str:
        return path.relative_to(root).with_suffix("").as_posix()

    audio = [(id_of(path), path) for path in files if is_audio(path)]
    transcripts = {id_of(path): path for path in files if path.suffix.lower() == ".txt"}
    if not any(example_id in transcripts for example_id, _ in audio):
        for example_id, path in audio:
            found.add(example_id, path, {})
        return

    for example_id, path in audio:
        try:
            text = tidy(read_text(transcripts[example_id])) if example_id in transcripts else ""
        except BadFile as error:
            found.reject(path, f"its transcript is unusable: {error}")
            continue
        if text:
            found.add(example_id, path, {"text": text})
        else:
            found.reject(path, f"has no transcript, unlike other files; write its text in {path.stem}.txt")
    sounds = {id_of(path) for path in files if is_audio(path) or path.suffix.lower() in OTHER_AUDIO_SUFFIXES}
    for example_id, path in transcripts.items():
        if example_id not in sounds and not _NOT_A_TRANSCRIPT.match(path.stem):
            found.reject(path, "is a transcript with no audio file of the same name; add it, or remove the transcript")
