"""What the checksums cost on stored log-mels in the page cache: the first batch, the first epoch and later epochs."""

import argparse
import gc
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import feedline
from corpus import add_corpus_options
from replicas import replicate
from rounds import alternate
from scale import small_dataset
from tables import markdown_table, median_and_range, rounded

_HOURS_CONVERTED = 2.0
_LATER_EPOCHS = 3
_PIPELINES: dict[str, dict[str, Any]] = {
    "float32, normalised": {},
    "float16, as stored": {"dtype": "float16", "normalize": "none"},
}


class Seconds(NamedTuple):
    first_batch: float
    """From opening the dataset, in a process whose kernels are loaded."""
    first_epoch: float
    later_epoch: float


def measure(dataset: Path, settings: dict[str, Any], checks: str) -> Seconds:
    """A new builder opens the dataset anew, so nothing counts as checked."""
    gc.collect()
    config = {"dataset": dataset, "pipeline": settings, "storage": {"checksums": checks == "on"}}
    opened = time.perf_counter()
    first_batch = 0.0
    epochs = []
    with feedline.DatasetBuilder(config).pipeline() as pipeline:
        for _ in range(1 + _LATER_EPOCHS):
            started = time.perf_counter()
            for _ in pipeline:
                first_batch = first_batch or time.perf_counter() - opened
            epochs.append(time.perf_counter() - started)
    return Seconds(first_batch, epochs[0], statistics.median(epochs[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_corpus_options(parser)
    parser.add_argument("--rounds", type=int, default=9, help="how often each is timed (default: 9)")
    parser.add_argument("--threads", type=int, default=1, help="of the pipeline (default: 1)")
    parser.add_argument(
        "--shard-size", default="256MB", help="past 64 shards, the rest are not mapped (default: 256MB)"
    )
    arguments = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        hours = min(arguments.hours, _HOURS_CONVERTED)
        small = small_dataset(arguments, Path(folder), hours, arguments.shard_size)
        # Copies, since links would share their pages, and so find them in the processor's cache.
        dataset = replicate(small, Path(folder, "large"), round(arguments.hours / hours), link=False)
        sizes = [path.stat().st_size for path in dataset.glob("*.arrow")]
        for name, own in _PIPELINES.items():
            timed = partial(measure, dataset, {"batch": {"seconds": 400}, "threads": arguments.threads, **own})
            timed("on")  # Compiles.
            runs = alternate(("on", "off"), timed, arguments.rounds)
            for number, what in enumerate(("first batch", "first epoch", "later epochs")):
                on, off = ([each[number] for each in runs[checks]] for checks in ("on", "off"))
                medians = [statistics.median(each) for each in (on, off)]
                figures = [
                    f"{rounded(sum(sizes) / each / 1e9)} GB/s" if number else f"{rounded(1000 * each)} ms"
                    for each in medians
                ]
                rows.append((name, what, *figures, median_and_range([b / a for a, b in zip(on, off, strict=True)])))
    print(f"{sum(sizes) / 1e9:.2f} GB in {len(sizes):,} shards. Rates count the bytes of the shards.")
    print(markdown_table(("pipeline", "timed", "checks on", "checks off", "speed, on against off"), rows))


if __name__ == "__main__":
    main()
