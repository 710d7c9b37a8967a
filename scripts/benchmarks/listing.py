"""The memory and time of the process that lists a corpus and publishes it, for millions of examples. Linux only.

The transcripts are LibriSpeech's, and the audio is 30 ms, so that converting it is quick.
"""

import argparse
import contextlib
import csv
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

import feedline
from corpus import add_librispeech_option
from tables import markdown_table

_RATE = 16000
_UTTERANCES_A_CHAPTER = 100
_CHAPTERS_A_SPEAKER = 10
_LINKS_A_FILE = 50_000  # ext4 allows 65,000.
_JOB = """
import json, re, sys, time
from feedline.config.load import load_config
from feedline.preprocess.job import Job
job = Job(load_config(json.loads(sys.argv[1])))
if sys.argv[2] == "True":
    with job.dry_run() as result:
        examples = len(result.examples)
else:
    examples = job.run().converted
peak = int(re.findall(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[0]) * 1024
print(json.dumps([examples, peak, time.process_time()]))
"""


class Row(NamedTuple):
    id: str
    speaker: str
    text: str
    path: Path


def rows(root: Path, texts: list[str], count: int) -> Iterator[Row]:
    """Makes the audio as it goes, in LibriSpeech's folders. Hard links take no space."""
    noise = np.random.default_rng(0).integers(-3000, 3000, _RATE * 30 // 1000, np.int16)
    for number, text in zip(range(count), itertools.cycle(texts)):
        chapter, utterance = divmod(number, _UTTERANCES_A_CHAPTER)
        speaker = str(chapter // _CHAPTERS_A_SPEAKER)
        name = f"{speaker}-{chapter}-{utterance:04}"
        if not utterance:
            (folder := root / speaker / str(chapter)).mkdir(parents=True)
        path = folder / f"{name}.flac"
        if not number % _LINKS_A_FILE:
            soundfile.write(original := root.with_name(f"{number}.flac"), noise, _RATE)
        os.link(original, path)
        yield Row(name, speaker, text, path)


def librispeech(root: Path, examples: Iterator[Row]) -> Path:
    for folder, chapter in itertools.groupby(examples, lambda row: row.path.parent):
        lines = "".join(f"{row.id} {row.text}\n" for row in chapter)
        (folder / f"{folder.parent.name}-{folder.name}.trans.txt").write_text(lines)
    return root


def folder(root: Path, examples: Iterator[Row]) -> Path:
    """All in one folder, each with a .txt."""
    (flat := root / "flat").mkdir(parents=True)
    for row in examples:
        row.path.rename(flat / row.path.name).with_suffix(".txt").write_text(row.text)
    return flat


def jsonl(root: Path, examples: Iterator[Row]) -> Path:
    root.mkdir()
    with (path := root / "manifest.jsonl").open("w") as file:
        for row in examples:
            record = {"audio_filepath": str(row.path), "duration": 0.03, "text": row.text, "speaker": row.speaker}
            print(json.dumps(record), file=file)
    return path


def table(root: Path, examples: Iterator[Row]) -> Path:
    root.mkdir()
    with (root / "metadata.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file_name", "text", "speaker"])
        writer.writerows((row.path.relative_to(root), row.text, row.speaker) for row in examples)
    return root


def kaldi(root: Path, examples: Iterator[Row]) -> Path:
    (data := root / "data").mkdir(parents=True)
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context((data / name).open("w")) for name in ("wav.scp", "text", "utt2spk")]
        for row in examples:
            for file, value in zip(files, (row.path, row.text, row.speaker), strict=True):
                print(row.id, value, file=file)
    return data


LAYOUTS: dict[str, Callable[[Path, Iterator[Row]], Path]] = {
    "librispeech": librispeech,
    "folder": folder,
    "jsonl": jsonl,
    "csv": table,
    "kaldi": kaldi,
}


def measure(layout: str, texts: list[str], count: int, *, dry_run: bool) -> tuple[str, ...]:
    with tempfile.TemporaryDirectory(prefix="feedline-benchmark-") as scratch:
        root = Path(scratch, "corpus")
        settings = {"source": str(LAYOUTS[layout](root, rows(root, texts, count))), "splits": {"validation": "1%"}}
        config = json.dumps({"dataset": f"{scratch}/shards", "preprocess": settings})
        started = time.perf_counter()
        job = subprocess.run([sys.executable, "-c", _JOB, config, str(dry_run)], stdout=subprocess.PIPE, check=True)
        seconds = time.perf_counter() - started
    examples, peak, cpu_seconds = json.loads(job.stdout)
    if examples != count:
        raise feedline.DataError(f"{layout}: {examples:,} of {count:,} examples were found")
    figures = (peak / 1e6, peak / count, 1e6 * cpu_seconds / count, seconds)
    return layout, f"{count:,}", *(f"{figure:,.0f}" for figure in figures)


def main(arguments: argparse.Namespace) -> None:
    lists = sorted(arguments.librispeech.rglob("*.trans.txt"))
    texts = [line.partition(" ")[2] for path in lists for line in path.read_text().splitlines()]
    if not texts:
        raise feedline.ConfigError(f"{arguments.librispeech} has no .trans.txt files; give a part of LibriSpeech")
    cases = itertools.product(arguments.layouts, arguments.examples)
    results = [measure(layout, texts, count, dry_run=arguments.dry_run) for layout, count in cases]
    print(markdown_table(("layout", "examples", "peak MB", "bytes for each", "CPU µs for each", "seconds"), results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_librispeech_option(parser)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=["librispeech"])
    parser.add_argument("--examples", nargs="+", type=int, default=[1_000_000], help="default: one million")
    parser.add_argument("--dry-run", action="store_true", help="only list the examples, and split them")
    with feedline.plain_errors():
        main(parser.parse_args())
