"""Peak memory of preprocessing and of the pipeline, on a corpus and on a tenth of it. Linux only."""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import feedline
from corpus import add_corpus_options, repeat_corpus
from tables import markdown_table

_FEEDLINE = (sys.executable, "-m", "feedline")


def anonymous_bytes(process: psutil.Process) -> int:
    """Resident memory that no file backs, in a process and its children."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(OSError):
                status = Path(f"/proc/{member.pid}/status").read_text()
                total += 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status)))
    return total


def measure(*arguments: object) -> tuple[int, float]:
    """Peak bytes, sampled every 10 ms, and seconds."""
    started = time.perf_counter()
    peak = 0
    with subprocess.Popen([*_FEEDLINE, *map(str, arguments)], stdout=subprocess.DEVNULL) as child:
        process = psutil.Process(child.pid)
        while child.poll() is None:
            peak = max(peak, anonymous_bytes(process))
            time.sleep(0.01)
    if child.returncode:
        raise feedline.SetupError(f"feedline {arguments[0]} failed with status {child.returncode}; see above")
    return peak, time.perf_counter() - started


def measure_all(librispeech: Path, folder: Path, hours: float) -> dict[str, tuple[int, float]]:
    corpus = repeat_corpus(librispeech, folder / "corpus", hours)
    results = {}
    for shard_format, workers in (("arrow", 1), ("arrow", 2), ("tfrecord", 2)):
        out = folder / f"{shard_format}-{workers}"
        options = ("--source", corpus, "--out", out, "--workers", workers, "--set", f"preprocess.format={shard_format}")
        results[f"preprocess, {shard_format}, --workers {workers}"] = measure("preprocess", *options)
    batch = ("--set", "pipeline.batch={seconds: 400}", "--set", "pipeline.normalize=corpus")
    results["pipeline, NumPy"] = measure("bench", out, *batch)
    results["pipeline, as_tf"] = measure("bench", out, *batch, "--backend", "tf")
    return results


def main(arguments: argparse.Namespace, folder: Path) -> None:
    # Compiling the kernels takes memory of its own, once.
    measure_all(arguments.librispeech, folder / "warm-up", 0.01)
    lengths = (arguments.hours / 10, arguments.hours)
    small = measure_all(arguments.librispeech, folder / "small", lengths[0])
    large = measure_all(arguments.librispeech, folder / "large", lengths[1])
    rows = [
        (name, f"{small[name][0] / 1e6:.0f}", f"{peak / 1e6:.0f}", f"{peak / small[name][0]:.2f}", f"{seconds:.1f}")
        for name, (peak, seconds) in large.items()
    ]
    print(
        markdown_table(
            ("peak MB", *(f"{hours:g} h" for hours in lengths), "ratio", f"seconds for {lengths[1]:g} h"), rows
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_corpus_options(parser)
    with feedline.plain_errors(), tempfile.TemporaryDirectory(prefix="feedline-benchmark-") as scratch:
        main(parser.parse_args(), Path(scratch))
