"""The benchmarks' corpus: LibriSpeech, repeated through links until it is long enough."""

import argparse
import itertools
import os
from pathlib import Path

import soundfile

import feedline


def add_librispeech_option(parser: argparse.ArgumentParser) -> None:
    data = os.environ.get("FEEDLINE_TEST_DATA")
    parser.add_argument(
        "--librispeech",
        type=Path,
        default=Path(data, "librispeech") if data else None,
        required=not data,
        help="any part of LibriSpeech (default: the one under FEEDLINE_TEST_DATA)",
    )


def add_corpus_options(parser: argparse.ArgumentParser) -> None:
    add_librispeech_option(parser)
    parser.add_argument("--hours", type=float, default=10, help="repeat the corpus up to this length (default: 10)")


def repeat_corpus(librispeech: Path, folder: Path, hours: float) -> Path:
    utterances = []
    for transcript in sorted(librispeech.resolve().rglob("*.trans.txt")):
        for line in transcript.read_text().splitlines():
            name, _, text = line.partition(" ")
            audio = transcript.with_name(f"{name}.flac")
            utterances.append((audio, text, soundfile.info(audio).duration))
    if not utterances:
        raise feedline.ConfigError(f"{librispeech} has no .trans.txt files; give --librispeech a part of LibriSpeech")

    folder.mkdir(parents=True)
    seconds = 0.0
    for number, (audio, text, duration) in enumerate(itertools.cycle(utterances)):
        if seconds >= hours * 3600:
            break
        (folder / f"{number:07}.flac").symlink_to(audio)
        (folder / f"{number:07}.txt").write_text(text)
        seconds += duration
    return folder
