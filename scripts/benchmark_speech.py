"""Speech batches a second: feedline against memcpy and tuned tf.data, and the cost of the meters, in one run."""

import argparse
import math
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from benchmark_corpus import add_corpus_options, repeat_corpus
from benchmark_tfdata import tunings, write_records

import feedline
from feedline.metrics.meters import Meters
from feedline.wording import table

Epoch = Callable[[], float]
"""Runs one epoch and returns its seconds."""

_FRAMES_PER_SECOND = 100
_PREFETCH = 4


class NoMeters:
    """Takes the place of the meters and of their stage timers."""

    def __init__(self, capacities: dict[str, int]) -> None:
        for name in (
            "set_queues",
            "retire",
            "set_depth",
            "set_waiting",
            "requested",
            "delivered",
            "pause",
            "enter",
            "finish",
        ):
            setattr(self, name, lambda *_: None)

    def stage_timer(self) -> "NoMeters":
        return self


def loop_over(batches: Iterable[Any], frames: int) -> Epoch:
    """Also warms the side up, and makes sure that it delivers the whole corpus."""
    delivered = sum(int(np.sum(np.asarray(batch["feature_lengths"]) * batch.get("weight", 1))) for batch in batches)
    if delivered != frames:
        raise RuntimeError(f"a side delivered {delivered} frames instead of {frames}")

    def epoch() -> float:
        # The clock stops at the last batch: tf.data's autotuner can take most of a second to shut down.
        started = finished = time.perf_counter()
        for _ in batches:
            finished = time.perf_counter()
        return finished - started

    return epoch


def memcpy_of(batch_bytes: list[int]) -> Epoch:
    """One thread copying each batch's bytes from one large array, into as many buffers as the pipeline's queue has."""
    source = np.ones(sum(batch_bytes), np.uint8)
    targets = [np.ones(max(batch_bytes), np.uint8) for _ in range(_PREFETCH)]

    def epoch() -> float:
        started, start = time.perf_counter(), 0
        for step, size in enumerate(batch_bytes):
            targets[step % _PREFETCH][:size] = source[start : start + size]
            start += size
        return time.perf_counter() - started

    return epoch


def seconds_per_epoch(epoch: Epoch, at_least: float) -> float:
    times = [epoch()]
    while sum(times) < at_least:
        times.append(epoch())
    return statistics.mean(times)


def best_tfdata(paths: list[str], shapes: list[tuple[int, int, int]], frames: int) -> dict[str, Epoch]:
    best: dict[str, tuple[float, str, Epoch]] = {}
    for family, tuning, dataset in tunings(paths, shapes):
        epoch = loop_over(dataset, frames)
        seconds = min(seconds_per_epoch(epoch, 0) for _ in range(2))
        print(f"tf.data, {family}, {tuning}: {frames / _FRAMES_PER_SECOND / seconds:,.0f}", file=sys.stderr)
        if family not in best or seconds < best[family][0]:
            best[family] = (seconds, tuning, epoch)
    for family, (_, tuning, _) in best.items():
        print(f"best tuning of {family}: {tuning}")
    return {f"tf.data, {family}": epoch for family, (_, _, epoch) in best.items()}


def meter_seconds_per_batch() -> float:
    """Every call that one batch makes to the meters when the consumer waits, timed on its own."""
    meters = Meters({"host": _PREFETCH})
    timer = meters.stage_timer()

    def batch() -> None:
        timer.enter("plan")
        timer.enter("read")
        timer.finish()
        meters.requested()
        for state in (True, False):
            meters.set_waiting(state)
            meters.set_depth("host", state)
        meters.delivered()

    return timeit.timeit(batch, number=50_000) / 50_000


def main(arguments: argparse.Namespace, folder: Path) -> None:
    config = {
        "dataset": folder / "shards",
        "preprocess": {
            "source": repeat_corpus(arguments.librispeech, folder / "corpus", arguments.hours),
            "format": arguments.format,
        },
        "pipeline": {"batch": {"seconds": 400, "buckets": 16}, "dtype": "float16", "prefetch": _PREFETCH},
    }

    def pipeline(*overrides: str) -> feedline.Pipeline:
        return feedline.DatasetBuilder(config, overrides=overrides).pipeline(world_size=1)

    builder = feedline.DatasetBuilder(config)
    dataset = builder.prepare()
    frames = sum(len(example["features"]) for example in dataset)
    shapes = [batch["features"].shape for batch in pipeline()]
    padding = 1 - frames / sum(rows * length for rows, length, _ in shapes)
    print(f"{frames / _FRAMES_PER_SECOND / 3600:.2f} hours, {len(shapes)} batches, {padding:.1%} padding")

    with mock.patch("feedline.runtime.stream.Meters", NoMeters):
        unmetered = pipeline()
    training = ("pipeline.dtype=float32", "pipeline.normalize=corpus", "pipeline.augment=[spec_augment]")
    paths = write_records(dataset, builder.vocabulary(), folder)
    peers = best_tfdata(paths, sorted(set(shapes), key=lambda shape: shape[1]), frames)
    sides = {
        "memcpy": memcpy_of([2 * math.prod(shape) for shape in shapes]),
        "NumPy iterator": loop_over(pipeline(), frames),
        "NumPy iterator, no meters": loop_over(unmetered, frames),
        "NumPy iterator, two threads": loop_over(pipeline("pipeline.threads=2"), frames),
        "NumPy iterator, float32, normalised, SpecAugment": loop_over(pipeline(*training), frames),
        "as_tf": loop_over(pipeline().as_tf(), frames),
        **peers,
    }

    # The sides take turns, so that a noisy minute hurts them all.
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(arguments.rounds):
        for name in reversed(sides) if turn % 2 else sides:
            rates[name].append(frames / _FRAMES_PER_SECOND / seconds_per_epoch(sides[name], arguments.seconds))
    rows = [(name, *(f"{pick(each):,.0f}" for pick in (statistics.median, min, max))) for name, each in rates.items()]
    print(f"\n{table(('seconds of audio a second', 'median', 'lowest', 'highest'), rows)}\n")

    pairs = [("NumPy iterator", "memcpy"), *(("as_tf", peer) for peer in peers)]
    for ours, theirs in [*pairs, ("NumPy iterator", "NumPy iterator, no meters")]:
        ratios = np.divide(rates[ours], rates[theirs])
        print(f"{ours} / {theirs}: {np.median(ratios):.3f} ({ratios.min():.3f} to {ratios.max():.3f})")
    batch_seconds = frames / _FRAMES_PER_SECOND / statistics.median(rates["NumPy iterator"]) / len(shapes)
    metering = meter_seconds_per_batch()
    print(f"the meters' calls alone: {metering * 1e6:.1f} µs a batch, {metering / batch_seconds:.2%} of its time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_corpus_options(parser)
    parser.add_argument("--format", choices=("arrow", "tfrecord"), default="arrow", help="of feedline's shards")
    parser.add_argument("--rounds", type=int, default=15, help="turns that each side gets (default: 15)")
    parser.add_argument("--seconds", type=float, default=1, help="least length of a turn (default: 1)")
    with feedline.plain_errors(), tempfile.TemporaryDirectory(prefix="feedline-benchmark-") as scratch:
        main(parser.parse_args(), Path(scratch))
