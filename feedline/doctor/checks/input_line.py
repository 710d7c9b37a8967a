"""Finds the line of the user's that makes the input slow."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import NamedTuple

from feedline.doctor import profiler
from feedline.doctor.findings import CheckSkipped
from feedline.doctor.loaders import tf_stages
from feedline.doctor.measurements import Measurements
from feedline.doctor.profiler import HotLine, Sample
from feedline.doctor.timing import Stopwatch
from feedline.doctor.user_code import source_text
from feedline.utils.formatting import duration

_PROFILE_SECONDS = 1.0
_MIN_SAMPLES = 10


class SlowLine(NamedTuple):
    where: str | None
    evidence: str


def find(measured: Measurements) -> SlowLine:
    tracker = measured.tracker
    assert measured.input
    measured.require_time(_PROFILE_SECONDS + 2 + 4 * measured.input.seconds)
    if tracker.datasets:
        return _slow_stage(measured)
    line = _hot_line(measured)
    loader_line = next(map(tracker.made_at, tracker.data_loaders), None)
    return SlowLine(line.where or loader_line, _described(line))


def _slow_stage(measured: Measurements) -> SlowLine:
    datasets = {tf_stages.stages_of(dataset)[-1].where: dataset for dataset in measured.tracker.datasets}
    seconds = {
        stage: each for dataset in datasets.values() for stage, each in tf_stages.seconds_by_stage(dataset).items()
    }
    stage = max(seconds, key=seconds.__getitem__)
    evidence = f"The slow stage is `{stage.name}`, which adds {duration(seconds[stage])} to a batch."
    with contextlib.suppress(CheckSkipped):  # Most stages run no Python.
        if (line := _hot_line(measured)).where:
            evidence += (
                f" It runs Python, most of all {line.where}: `{source_text(line.frame.filename, line.frame.line)}`."
            )
    return SlowLine(stage.where, evidence)


def _hot_line(measured: Measurements) -> HotLine:
    def read_input() -> None:
        stopwatch = Stopwatch(_PROFILE_SECONDS, min_steps=3, max_seconds=_PROFILE_SECONDS, max_steps=10**6)
        stepped = True
        while stepped and not stopwatch.done:
            stepped = False
            with contextlib.closing(measured.workload.batches()) as batches:
                for _ in batches:
                    stepped = True
                    stopwatch.tick()
                    if stopwatch.done:
                        break

    with _workers_readable(measured):
        if any(loader.num_workers for loader in measured.tracker.data_loaders):
            with contextlib.closing(measured.workload.batches()) as batches:
                next(batches, None)  # The profiler gives up on a worker whose Python is still starting.
        samples = _working(profiler.profile(read_input))
    if len(samples) < _MIN_SAMPLES:
        raise CheckSkipped("the profiler saw too little of the input at work")
    return profiler.hot_lines(samples, len(samples))[0]


def _working(samples: list[Sample]) -> list[Sample]:
    """Those of the loop's own thread, or, if that mostly waits, those of the workers or threads that it waits for."""
    own = [sample for sample in samples if sample.on_main_thread]
    busy = [sample for sample in samples if not sample.is_waiting]
    busy_own = [sample for sample in busy if sample.on_main_thread]
    if 2 * len(busy_own) > len(own):
        return busy_own
    in_workers = [sample for sample in busy if sample.in_worker]
    return in_workers or [sample for sample in busy if not sample.on_main_thread and sample.users_frame]


def _workers_readable(measured: Measurements) -> contextlib.AbstractContextManager[None]:
    """New workers start, and each first lets the profiler read it."""
    loader = next((loader for loader in measured.tracker.data_loaders if loader.num_workers), None)
    if loader is None:
        return contextlib.nullcontext()
    start = functools.partial(_start_worker, os.getpid(), loader.worker_init_fn)
    return measured.tracker.data_loaders_with(worker_init_fn=start, persistent_workers=True)


def _start_worker(parent: int, users_function: Callable[[int], None] | None, number: int) -> None:
    profiler.allow_profiling(parent)
    if users_function:
        users_function(number)


def _described(line: HotLine) -> str:
    whose = "workers'" if line.in_worker else "input's"
    share = f"{line.fraction:.0%} of the {whose} time"
    if line.where:
        return f"{share} goes on `{source_text(line.frame.filename, line.frame.line)}`, in {line.frame.function}."
    return f"No line of yours is to blame: {share} goes on {line.frame.function}, in {line.frame.filename}."
