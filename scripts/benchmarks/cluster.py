"""What eight ranks with a cache each fetch from an HTTP server on loopback, with and without `shard_groups`.

The corpus has the lengths and speakers of a LibriSpeech train set, and tiny features. All figures are counts.
"""

import argparse
import contextlib
import functools
import itertools
import json
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np

import feedline
from tables import markdown_table

RANKS = 8
_SAMPLE_RATE = 1000
_FEATURES = {"sample_rate": _SAMPLE_RATE, "window_ms": 100, "hop_ms": 100, "mels": 8}
# A task takes four times `shard_size` of source audio, and with features this small it writes one shard.
_SHARD_SIZE_AN_UTTERANCE = 12_400
_STEPS_RESUMED = 20
_MOST_FETCHES = 1.25
_MOST_MORE_PADDING = 0.03


def utterances(count: int, each: int) -> Iterator[dict[str, Any]]:
    """Most last 12 to 17 s. Speakers differ in their usual length, and in how many short ones they have."""
    random = np.random.default_rng(0)
    noise = random.uniform(-0.1, 0.1, 25 * _SAMPLE_RATE).astype(np.float32)
    for speaker in range(-(-count // each)):
        short = random.beta(2, 5)
        usual = random.normal(14.3, 0.5)
        for number in range(min(each, count - speaker * each)):
            seconds = random.uniform(1.5, 12) if random.random() < short else random.normal(usual, 1.3)
            yield {
                "id": f"{speaker:05}-{number:04}",
                "speaker": f"{speaker:05}",
                "audio": noise[: round(seconds * _SAMPLE_RATE)],
                "sample_rate": _SAMPLE_RATE,
            }


def build_corpus(folder: Path, examples: int, shards: int, each: int = 114) -> Path:
    preprocess = {
        "kind": "speech",
        "source": {"examples": utterances, "args": {"count": examples, "each": each}},
        "speech": _FEATURES,
        "shard_size": examples * _SHARD_SIZE_AN_UTTERANCE // shards,
    }
    feedline.DatasetBuilder({"dataset": folder, "preprocess": preprocess}).prepare(workers=0)
    return folder


@contextlib.contextmanager
def counting_server(folder: Path) -> Iterator[tuple[str, Counter[str]]]:
    """The folder's URL, and the bytes that have been sent of each file."""
    sent = Counter[str]()
    lock = threading.Lock()

    class Handler(SimpleHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def copyfile(self, source: Any, outputfile: Any) -> None:
            data = source.read()
            with lock:
                sent[Path(source.name).name] += len(data)
            with contextlib.suppress(ConnectionError):
                outputfile.write(data)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128  # All ranks' threads connect at once.
        block_on_close = False

    with Server(("127.0.0.1", 0), functools.partial(Handler, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", sent
        finally:
            server.shutdown()


@dataclass
class Outcome:
    fetched: float
    """All bytes of shards that were sent, also those for the epoch after the last, in datasets an epoch."""
    fetched_in_one_epoch: float
    """From the middle of the first epoch to the middle of the second."""
    index_copies: float
    """Of the index and the manifest, in the whole run."""
    padding: float
    speakers_in_global_batch: float
    speakers_in_rank_batch: float
    each_example_once: bool
    resumes_on_two: bool


def run_ranks(dataset: Path, settings: dict[str, Any], cache_fraction: float, epochs: int) -> Outcome:
    """The ranks step together, as in training. Each cache holds that fraction of the shards, and the index."""
    manifest = json.loads((dataset / "manifest.json").read_text())
    sizes = {shard["name"]: shard["bytes"] for shard in manifest["shards"]}
    total = sum(sizes.values())
    others = manifest["index"]["bytes"] + (dataset / "manifest.json").stat().st_size
    settings = settings | {"fields": ["speaker"], "dtype": "float16", "threads": 1}
    global_batches: list[list[int]] = []
    speakers: list[list[set[int]]] = []
    midpoints = []
    frames = 0
    cells = 0
    with contextlib.ExitStack() as stack:
        url, sent = stack.enter_context(counting_server(dataset))
        caches = stack.enter_context(tempfile.TemporaryDirectory(dir=dataset.parent))
        other_threads = set(threading.enumerate())
        stack.callback(_wait_for_downloads, other_threads)

        def start(world_size: int) -> list[feedline.Pipeline]:
            pipelines = []
            for rank in range(world_size):
                cache = tempfile.mkdtemp(dir=caches)
                storage = {"cache": cache, "cache_size": int(total * cache_fraction * RANKS / world_size) + others}
                builder = feedline.DatasetBuilder({"dataset": url, "storage": storage, "pipeline": settings})
                pipelines.append(stack.enter_context(builder.pipeline(rank=rank, world_size=world_size)))
            return pipelines

        ranks = start(RANKS)
        steps = len(ranks[0])
        for _ in range(epochs):
            for step, batches in enumerate(zip(*ranks, strict=True)):
                global_batches.append(_real_rows(batches))
                speakers.append([set(batch["speaker"][batch["weight"] > 0].tolist()) for batch in batches])
                frames += sum(int(batch["feature_lengths"] @ (batch["weight"] > 0)) for batch in batches)
                cells += sum(batch["features"][..., 0].size for batch in batches)
                if step == steps // 2:
                    midpoints.append(sum(sent[name] for name in sizes))
                    state = ranks[-1].state_dict()
                    saved_after = len(global_batches)
        for pipeline in ranks:
            pipeline.close()
        _wait_for_downloads(other_threads)
        shard_bytes = sum(sent[name] for name in sizes)
        index_copies = (sent.total() - shard_bytes) / others

        two = start(2)
        for pipeline in two:
            pipeline.load_state_dict(state)
        resumed = list(map(_real_rows, itertools.islice(zip(*two, strict=True), _STEPS_RESUMED)))

    every_example = list(range(manifest["splits"]["train"]))
    served = (
        sorted(row for rows in global_batches[at : at + steps] for row in rows)
        for at in range(0, epochs * steps, steps)
    )
    return Outcome(
        fetched=shard_bytes / total / epochs,
        fetched_in_one_epoch=(midpoints[1] - midpoints[0]) / total,
        index_copies=index_copies,
        padding=1 - frames / cells,
        speakers_in_global_batch=float(np.mean([len(set().union(*step)) for step in speakers])),
        speakers_in_rank_batch=float(np.mean([len(own) for step in speakers for own in step])),
        each_example_once=all(rows == every_example for rows in served),
        resumes_on_two=resumed == global_batches[saved_after:][:_STEPS_RESUMED],
    )


def _wait_for_downloads(other_threads: set[threading.Thread]) -> None:
    """A closed pipeline finishes those that it has begun, and they write to its cache."""
    for thread in set(threading.enumerate()) - other_threads:
        if thread.name == "feedline-fetch":
            thread.join()


def _real_rows(batches: tuple[Any, ...]) -> list[int]:
    return sorted(row for batch in batches for row in batch["index"].tolist() if row >= 0)


def main(options: argparse.Namespace, folder: Path) -> bool:
    dataset = build_corpus(folder / "shards", options.examples, options.shards)
    manifest = json.loads((dataset / "manifest.json").read_text())
    shard_bytes = sum(shard["bytes"] for shard in manifest["shards"])
    print(
        f"{options.examples:,} utterances in {len(manifest['shards'])} shards of {shard_bytes / 1e6:.1f} MB in all, "
        f"index {manifest['index']['bytes'] / 1e6:.1f} MB. {RANKS} ranks, {options.epochs} epochs, "
        f"{options.seconds:g} s in a global batch.\n"
    )
    window = len(manifest["shards"]) // 6
    cases: list[tuple[dict[str, Any], float]] = [
        ({}, 1.1),
        ({"shuffle_window": window}, 0.6),
        ({"shard_groups": RANKS}, 0.25),
        ({"shard_groups": 4 * RANKS}, 0.25),
        ({"shard_groups": RANKS, "shuffle_window": window}, 0.125),
    ]
    rows = []
    outcomes = []
    met = True
    for settings, cache in cases:
        outcome = run_ranks(dataset, settings | {"batch": {"seconds": options.seconds}}, cache, options.epochs)
        print(f"measured {settings or 'the full shuffle'}", file=sys.stderr)
        outcomes.append(outcome)
        met &= outcome.each_example_once and outcome.resumes_on_two
        if "shard_groups" in settings:
            met &= max(outcome.fetched, outcome.fetched_in_one_epoch) <= _MOST_FETCHES
            met &= outcome.padding <= outcomes[0].padding + _MOST_MORE_PADDING
        rows.append(
            (
                ", ".join(f"{key}: {value}" for key, value in settings.items()) or "full shuffle",
                f"{min(cache, 1):.0%}",
                f"{outcome.fetched:.2f}",
                f"{outcome.fetched_in_one_epoch:.2f}",
                f"{outcome.index_copies:.1f}",
                f"{outcome.padding:.1%}",
                f"{outcome.speakers_in_global_batch:.1f}",
                f"{outcome.speakers_in_rank_batch:.1f}",
                "yes" if outcome.each_example_once else "NO",
                "yes" if outcome.resumes_on_two else "NO",
            )
        )
    header = (
        "order",
        "each cache holds",
        "fetches an epoch, whole run",
        "mid-epoch to mid-epoch",
        "copies of the index",
        "padding",
        "speakers in a global batch",
        "in a rank's",
        "each example once",
        "same batches on 2 ranks",
    )
    print(markdown_table(header, rows))
    print("\nFetches count the shards' bytes. The whole run includes what was fetched ahead for one more epoch.")
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=28_539, help="default: 28,539, as in train-clean-100")
    parser.add_argument("--shards", type=int, default=300, help="about this many (default: 300)")
    parser.add_argument("--seconds", type=float, default=1600, help="of a global batch (default: 1600)")
    parser.add_argument("--epochs", type=int, choices=range(2, 101), metavar="2..100", default=3, help="default: 3")
    arguments = parser.parse_args()
    with feedline.plain_errors(), tempfile.TemporaryDirectory(prefix="feedline-benchmark-") as scratch:
        raise SystemExit(not main(arguments, Path(scratch)))
