"""A toy corpus in LibriSpeech's layout: a language in which each letter is a hummed chord."""

from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

_RATE = 16000
_WORDS = ("FEED", "LINE", "FILE", "IDLE", "NEED", "FIND", "DONE", "NODE", "LOAD", "DEAL")
_LETTERS = sorted(set("".join(_WORDS)))
_SPEAKERS = 10
_UTTERANCES = 40


def write_corpus(root: Path) -> None:
    random = np.random.default_rng(0)
    for speaker in range(1, _SPEAKERS + 1):
        chapter = root / str(speaker) / "1"
        chapter.mkdir(parents=True)
        pitch = random.uniform(0.97, 1.03)
        lines = []
        for number in range(_UTTERANCES):
            name = f"{speaker}-1-{number:04}"
            text = " ".join(random.choice(_WORDS, random.integers(1, 4)))
            sound = np.concatenate([_hum(letter, pitch, random) for letter in text])
            soundfile.write(chapter / f"{name}.flac", sound + random.normal(0, 0.003, len(sound)), _RATE)
            lines.append(f"{name} {text}\n")
        (chapter / f"{speaker}-1.trans.txt").write_text("".join(lines))


def _hum(letter: str, pitch: float, random: np.random.Generator) -> NDArray[np.float64]:
    time = np.arange(round(random.uniform(0.08, 0.12) * _RATE)) / _RATE
    if letter == " ":
        return np.zeros_like(time)
    root = 300 * 1.3 ** _LETTERS.index(letter) * pitch
    chord: NDArray[np.float64] = np.sin(2 * np.pi * root * time) + np.sin(2 * np.pi * 2.5 * root * time)
    return 0.2 * chord * np.hanning(len(time))
