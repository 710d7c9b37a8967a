"""How feedline scales: a huge index, a tenfold corpus, a cold page cache, and a long run. Linux only."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import feedline
from corpus import add_corpus_options, repeat_corpus
from feedline.utils.formatting import byte_size
from replicas import replicate
from rounds import alternate, endless
from tables import markdown_table, print_rounds

_BATCH = {"batch": {"seconds": 400}, "dtype": "float16"}
_FIRST_BATCH = """
import json, sys, feedline
next(iter(feedline.DatasetBuilder(json.loads(sys.argv[1])).pipeline()))
print(open("/proc/self/status").read(), flush=True)
"""


def megabytes(status: str, field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) * 1024 / 1e6


def preprocess(corpus: Path, out: Path, *options: str) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "feedline", "preprocess", "--source", str(corpus), "--out", str(out), *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def small_dataset(arguments: argparse.Namespace, folder: Path, hours: float, shard_size: str = "256MB") -> Path:
    corpus = repeat_corpus(arguments.librispeech, folder / "corpus", hours)
    preprocess(corpus, folder / "small", f"--set=preprocess.shard_size={shard_size}")
    return folder / "small"


def first_batch(arguments: argparse.Namespace, folder: Path) -> None:
    """From the start of Python, with LibriSpeech's lengths and texts."""
    small = small_dataset(arguments, folder, 2.2)
    huge = replicate(small, folder / "huge", -(-arguments.examples // len(feedline.Dataset.open(small))))
    rows = []
    for name, more in (("shuffled", {}), ("shuffle_window: 16", {"shuffle_window": 16})):
        runs = []
        for _ in range(1 + arguments.rounds):  # The first may compile.
            started = time.perf_counter()
            config = json.dumps({"dataset": str(huge), "pipeline": _BATCH | more})
            with subprocess.Popen(
                [sys.executable, "-c", _FIRST_BATCH, config], stdout=subprocess.PIPE, text=True
            ) as child:
                assert child.stdout
                child.stdout.readline()
                runs.append((time.perf_counter() - started, child.stdout.read()))
        memory = (f"{max(megabytes(status, field) for _, status in runs[1:]):.0f}" for field in ("VmHWM", "RssAnon"))
        rows.append((name, f"{statistics.median(seconds for seconds, _ in runs[1:]):.2f}", *memory))
    shards = len(list(huge.glob("*.arrow")))
    index = byte_size((huge / "index.feather").stat().st_size)
    print(f"{len(feedline.Dataset.open(huge)):,} examples in {shards:,} shards, index {index}")
    print(markdown_table(("first batch", "seconds", "peak MB, with mapped pages", "anonymous MB afterwards"), rows))


def scaling(arguments: argparse.Namespace, folder: Path) -> None:
    small_dataset(arguments, folder, 0.01)  # Compiles.
    lengths = (arguments.hours / 10, arguments.hours)
    corpora = {f"{hours:g} h": repeat_corpus(arguments.librispeech, folder / str(hours), hours) for hours in lengths}

    def seconds_for(name: str) -> float:
        with tempfile.TemporaryDirectory(dir=folder) as out:
            return preprocess(corpora[name], Path(out))

    seconds = alternate(corpora, seconds_for, arguments.rounds)
    short, long = corpora
    print_rounds("seconds to preprocess", seconds, [(long, short)])


def cold(arguments: argparse.Namespace, folder: Path) -> None:
    small = small_dataset(arguments, folder, 4.3)
    copies = max(round(arguments.gigabytes * 1e9 / sum(path.stat().st_size for path in small.glob("*.arrow"))), 1)
    shards = sorted(replicate(small, folder / "large", copies, link=False).glob("*.arrow"))
    builder = feedline.DatasetBuilder({"dataset": folder / "large", "pipeline": _BATCH})
    buffer = bytearray(8 << 20)

    def sequential() -> None:
        for path in shards:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    def shuffled() -> None:
        with feedline.DatasetBuilder(builder.config).pipeline() as pipeline:
            for _ in pipeline:
                pass

    readers = {"sequential read": sequential, "shuffled epoch": shuffled}

    def megabytes_per_second(name: str) -> float:
        for path in shards:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        started = time.perf_counter()
        readers[name]()
        return sum(path.stat().st_size for path in shards) / 1e6 / (time.perf_counter() - started)

    next(iter(feedline.DatasetBuilder({"dataset": small, "pipeline": _BATCH}).pipeline()))  # Compiles.
    os.sync()
    rates = alternate(readers, megabytes_per_second, arguments.rounds)
    print_rounds("MB per second", rates, [("shuffled epoch", "sequential read")])


def long_run(arguments: argparse.Namespace, folder: Path) -> None:
    """A local pipeline, and beside it one through a cache that holds a third of the dataset, with a 50 ms step."""
    dataset = small_dataset(arguments, folder, 2, "2MB")
    settings: dict[str, Any] = {
        "batch": {"seconds": 60, "buckets": 4},
        "normalize": "corpus",
        "augment": ["spec_augment"],
    }
    remote = {"dataset": f"file://{dataset}", "storage": {"cache": folder / "cache", "cache_size": "40MB"}}
    configs: tuple[dict[str, Any], ...] = (
        {"dataset": dataset, "pipeline": settings},
        remote | {"pipeline": settings | {"shuffle_window": 4}},
    )
    pipelines = [
        feedline.DatasetBuilder(config).pipeline().record(folder / "run", name=f"p{number}")
        for number, config in enumerate(configs)
    ]
    started = time.monotonic()
    rows = list[tuple[str, ...]]()
    for step, _ in enumerate(zip(*map(endless, pipelines), strict=True)):
        time.sleep(0.05)
        if (minutes := (time.monotonic() - started) / 60) >= arguments.minutes * (len(rows) + 1) / 10:
            anonymous = megabytes(Path("/proc/self/status").read_text(), "RssAnon")
            files = len(os.listdir("/proc/self/fd"))
            rows.append(
                (f"{minutes:.1f}", f"{step:,}", f"{step // len(pipelines[0]):,}", f"{anonymous:.1f}", str(files))
            )
            if len(rows) == 10:
                break
    print(markdown_table(("minute", "steps", "epochs", "anonymous MB", "open files"), rows))


if __name__ == "__main__":
    cases = {"first-batch": first_batch, "scaling": scaling, "cold": cold, "long-run": long_run}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    add_corpus_options(parser)
    parser.add_argument("--examples", type=int, default=10_000_000, help="for first-batch (default: 10 million)")
    parser.add_argument("--gigabytes", type=float, default=4, help="for cold, on TMPDIR's disk (default: 4)")
    parser.add_argument("--minutes", type=float, default=30, help="for long-run (default: 30)")
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    options = parser.parse_args()
    with feedline.plain_errors(), tempfile.TemporaryDirectory(prefix="feedline-benchmark-") as scratch:
        cases[options.case](options, Path(scratch))
