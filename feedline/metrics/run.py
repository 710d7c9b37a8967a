"""Reads the recordings of a run folder, in memory that does not grow with their length."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field

from feedline.errors import ConfigError, SetupError, check_format_version
from feedline.metrics.gpus import Gpu
from feedline.metrics.recorder import LONGEST_WAITS, RUN_VERSION
from feedline.metrics.stats import QueueStats, StageStats, Stats

_MAX_INTERVALS = 600

Amount = Annotated[float, Field(ge=0, le=1e15)]


class LongestWait(BaseModel):
    seconds: Amount
    step: int
    examples: list[dict[str, str]] = Field(default_factory=list)


class _Line(BaseModel, allow_inf_nan=False):
    time: Annotated[float, Field(ge=0, le=1e11)]
    steps: Annotated[int, Field(ge=0, le=2**53)]
    seconds: Annotated[Amount, Field(gt=0)]
    wait_fraction: Amount
    queues: dict[str, QueueStats]
    stages: dict[str, StageStats]
    longest_wait: LongestWait
    padding: Amount | None
    gpus: list[dict[str, Any]]


@dataclass(frozen=True)
class Interval:
    stats: Stats
    longest_wait: float
    gpu_seconds: dict[int, float]
    """For how long each GPU was busy."""

    def __add__(self, later: Self) -> "Interval":
        gpus = sorted({*self.gpu_seconds, *later.gpu_seconds})
        busy = {gpu: self.gpu_seconds.get(gpu, 0) + later.gpu_seconds.get(gpu, 0) for gpu in gpus}
        return Interval(self.stats + later.stats, max(self.longest_wait, later.longest_wait), busy)


@dataclass
class SourceLog:
    """What one .jsonl file says of one pipeline, replay or watched loader."""

    name: str
    intervals: list[Interval] = field(default_factory=list)
    longest_waits: list[LongestWait] = field(default_factory=list)
    padding: float | None = None
    ended: float = 0.0
    unreadable_lines: int = 0
    _min_seconds: float = 0.0

    @property
    def total(self) -> Stats:
        return sum(self.intervals[1:], self.intervals[0]).stats

    def add(self, line: _Line) -> None:
        stats = Stats(line.steps, line.seconds, line.seconds * line.wait_fraction, line.stages, line.queues)
        gpus = enumerate(Gpu(**gpu).utilization for gpu in line.gpus)
        busy = {number: fraction * line.seconds for number, fraction in gpus if fraction is not None}
        self._append(Interval(stats, line.longest_wait.seconds, busy))
        while len(self.intervals) > _MAX_INTERVALS:
            self._min_seconds = 2 * self.total.seconds / _MAX_INTERVALS
            finer = self.intervals
            self.intervals = []
            for interval in finer:
                self._append(interval)
        if line.longest_wait.seconds:
            waits = sorted([*self.longest_waits, line.longest_wait], key=lambda wait: -wait.seconds)
            self.longest_waits = waits[:LONGEST_WAITS]
        self.padding = line.padding
        self.ended = line.time

    def _append(self, interval: Interval) -> None:
        # An interval without a step has no wait per step, so it joins the next.
        last = self.intervals[-1].stats if self.intervals else None
        if last and (last.seconds < self._min_seconds or not last.steps):
            self.intervals[-1] += interval
        else:
            self.intervals.append(interval)


def read_run(run: Path) -> list[SourceLog]:
    """`run` is a folder, or one of its .jsonl files. Those that waited longest come first."""
    try:
        paths = [run] if run.is_file() else sorted(path for path in run.glob("*.jsonl") if path.is_file())
        logs = [log for log in map(_read, paths) if log.intervals]
    except OSError as error:
        raise SetupError(f"{error.filename} cannot be read ({error.strerror}). Check its permissions.") from None
    if not logs:
        cause = "holds no recorded step" if run.exists() else "does not exist"
        raise ConfigError(f"{run} {cause}. Give the folder of pipeline.record(FOLDER) or `feedline bench --record`.")
    return sorted(logs, key=lambda log: -log.total.wait_seconds)


def _read(path: Path) -> SourceLog:
    log = SourceLog(path.stem)
    with path.open("rb") as file:
        for text in filter(bytes.strip, file):
            try:
                content = json.loads(text)
                check_format_version(path, content["format_version"], RUN_VERSION)
                log.add(_Line(**content))
            except (ValueError, KeyError, TypeError, RecursionError):
                log.unreadable_lines += 1
    return log
