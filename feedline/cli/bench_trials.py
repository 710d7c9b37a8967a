"""Runs a pipeline against a pretended step, and looks for the least threads and depth that feed it."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import loky
import numpy as np

from feedline.metrics.stats import STEPS_BEFORE_VERDICT, TRANSFER_STAGE, Stats
from feedline.pipeline import Pipeline

# Threads should not be busy all the time, or they never make up for a slow batch.
_HEADROOM = 1.25
_LEAST_DEPTH = 4
_MOST_THREADS = 64


class BenchTrial(NamedTuple):
    threads: int
    prefetch: int
    rates: dict[str, float]
    stats: Stats

    @property
    def feeds(self) -> bool:
        return self.stats.verdict == "compute-bound"


def run_trial(pipeline: Pipeline, backend: str, step_ms: float, seconds: float) -> BenchTrial:
    with pipeline:
        batches = _endless(pipeline if backend == "numpy" else getattr(pipeline, f"as_{backend}")())
        next(batches)  # Start-up is not part of the rate.
        steps = 0
        size = 0
        weights = []
        started = time.perf_counter()
        while steps < STEPS_BEFORE_VERDICT or time.perf_counter() - started < seconds:
            if step_ms:
                time.sleep(step_ms / 1000)
            batch = next(batches)
            steps += 1
            size += sum(map(_bytes_of, batch.values()))
            weights.append(batch["weight"])  # Summed later, since reading from a GPU would wait for it.
        elapsed = time.perf_counter() - started
        stats = pipeline.stats()
    amounts = {"batches": steps, "examples": sum(map(_total, weights)), "bytes": size}
    rates = {f"{name}_per_second": amount / elapsed for name, amount in amounts.items()}
    return BenchTrial(pipeline._loader.threads, pipeline._loader.settings.prefetch, rates, stats)


def suggest(current: BenchTrial, step_ms: float, run: Callable[[int, int], BenchTrial]) -> BenchTrial:
    """The leanest trial that feeds the step, or else the quickest. Stage times only say what is worth trying."""
    stages = current.stats.to_dict()["stages"]
    work_ms = sum(stage["ms_per_batch"] for name, stage in stages.items() if name != TRANSFER_STAGE)
    needed = math.ceil(_HEADROOM * work_ms / step_ms)
    cores = loky.cpu_count()
    # Beyond the cores, threads help only while they wait for a disk.
    lean = max(min(needed, _MOST_THREADS, 4 * cores if current.stats.slow_stage == "read" else cores), 1)
    if current.feeds:
        candidates = [(lean, max(2 * lean, _LEAST_DEPTH))] if lean < current.threads else []
    else:
        more = max(lean, min(2 * lean, cores))
        candidates = [(lean, max(2 * lean, _LEAST_DEPTH)), (more, 4 * max(more, _LEAST_DEPTH))]
    trials = [current]
    for candidate in candidates:
        if candidate != current[:2]:
            trials.append(run(*candidate))
            if trials[-1].feeds:
                return trials[-1]
    # Another setting has to be clearly quicker to be worth a change.
    quickest = max(trials, key=lambda trial: trial.rates["batches_per_second"] * (1.1 if trial is current else 1))
    return current if current.feeds else quickest


def _bytes_of(tensor: Any) -> int:
    if hasattr(tensor, "nbytes"):
        return int(tensor.nbytes)
    if hasattr(tensor, "as_cpu"):  # DALI
        interface = getattr(tensor, "__cuda_array_interface__", None) or tensor.__array_interface__
        return int(math.prod(interface["shape"]) * np.dtype(interface["typestr"]).itemsize)
    return int(math.prod(tensor.shape) * tensor.dtype.size)


def _total(tensor: Any) -> float:
    on_host = tensor.as_cpu() if hasattr(tensor, "as_cpu") else tensor.tolist() if hasattr(tensor, "tolist") else tensor
    return float(np.sum(np.asarray(on_host)))


def _endless(epoch: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from epoch
