"""Reads the recordings of a run folder, in memory that does not grow with their length."""

import filecmp
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field

from feedline.errors import ConfigError, SetupError, check_format_version, warn
from feedline.metrics.gpus import Gpu
from feedline.metrics.recorder import LONGEST_WAITS, RUN_VERSION
from feedline.metrics.stats import QueueStats, StageStats, Stats
from feedline.metrics.waits import Waits

_MAX_INTERVALS = 600
# A loop's last request gets no batch either, and that is no stall.
_MIN_UNFINISHED_SECONDS = 0.001

Amount = Annotated[float, Field(ge=0, le=1e15)]
Count = Annotated[int, Field(ge=0, le=2**53)]


class LongestWait(BaseModel):
    seconds: Amount
    step: int | None
    """None if no batch came."""
    examples: list[dict[str, str]] = Field(default_factory=list)


class _LineWaits(BaseModel):
    steps: Count
    seconds: Amount
    unfinished_seconds: Amount


class _Line(BaseModel, allow_inf_nan=False):
    time: Annotated[float, Field(ge=0, le=1e11)]
    steps: Count
    seconds: Annotated[Amount, Field(gt=0)]
    wait_fraction: Amount
    queues: dict[str, QueueStats]
    stages: dict[str, StageStats]
    longest_wait: LongestWait
    waits: _LineWaits | None = None
    padding: Amount | None
    gpus: list[dict[str, Any]]
    world_size: Annotated[int, Field(ge=1, le=10**6)] | None = None


@dataclass(frozen=True)
class Interval:
    stats: Stats
    waits: Waits
    gpu_seconds: dict[int, float]
    """For how long each GPU was busy."""

    def __add__(self, later: Self) -> "Interval":
        gpus = sorted({*self.gpu_seconds, *later.gpu_seconds})
        busy = {gpu: self.gpu_seconds.get(gpu, 0) + later.gpu_seconds.get(gpu, 0) for gpu in gpus}
        return Interval(self.stats + later.stats, self.waits.joined(later.waits), busy)


@dataclass
class SourceLog:
    """What one .jsonl file says of one pipeline, replay or watched loader."""

    name: str
    intervals: list[Interval] = field(default_factory=list)
    longest_waits: list[LongestWait] = field(default_factory=list)
    padding: float | None = None
    ended: float = 0.0
    unreadable_lines: int = 0
    world_size: int | None = None
    """None for a single process, and in older recordings."""
    _min_seconds: float = 0.0
    _unfinished_seconds: float = 0.0

    @property
    def total(self) -> Stats:
        return sum(self.intervals[1:], self.intervals[0]).stats

    def add(self, line: _Line) -> None:
        stats = Stats(line.steps, line.seconds, line.seconds * line.wait_fraction, line.stages, line.queues)
        gpus = enumerate(Gpu(**gpu).utilization for gpu in line.gpus)
        busy = {number: fraction * line.seconds for number, fraction in gpus if fraction is not None}
        waits = self._finished_waits(line)
        self._append(Interval(stats, waits, busy))
        while len(self.intervals) > _MAX_INTERVALS:
            self._min_seconds = 2 * self.total.seconds / _MAX_INTERVALS
            finer = self.intervals
            self.intervals = []
            for interval in finer:
                self._append(interval)
        self._list(line.longest_wait)
        self.padding = line.padding
        self.ended = line.time
        self.world_size = line.world_size

    def end_process(self) -> None:
        """The recorded process ended here. If it was waiting, as when a hung run is killed, that wait counts too."""
        seconds = self._unfinished_seconds
        self._unfinished_seconds = 0.0
        if seconds >= _MIN_UNFINISHED_SECONDS:
            last = self.intervals[-1]
            self.intervals[-1] = replace(last, waits=last.waits.joined(Waits(1, seconds, seconds)))
            self._list(LongestWait(seconds=seconds, step=None))

    def _finished_waits(self, line: _Line) -> Waits:
        longest = line.longest_wait.seconds
        if waits := line.waits:
            # A wait that neither went on nor finished was an earlier process's.
            if self._unfinished_seconds > (longest if waits.steps else waits.unfinished_seconds):
                self.end_process()
            self._unfinished_seconds = waits.unfinished_seconds
            return Waits(waits.steps, waits.seconds, longest)
        # Older lines have only the time spent waiting. What their steps cannot have waited is the next step's wait.
        steps = max(line.steps, 1) if longest else line.steps
        if steps and self._unfinished_seconds > longest:
            self.end_process()
        waited = self._unfinished_seconds + line.seconds * line.wait_fraction
        finished = min(waited, steps * longest)
        self._unfinished_seconds = waited - finished
        return Waits(steps, finished, longest)

    def _list(self, wait: LongestWait) -> None:
        if wait.seconds:
            self.longest_waits = sorted([*self.longest_waits, wait], key=lambda each: -each.seconds)[:LONGEST_WAITS]

    def _append(self, interval: Interval) -> None:
        # An interval without a step has no wait per step, so it joins the next.
        last = self.intervals[-1].stats if self.intervals else None
        if last and (last.seconds < self._min_seconds or not last.steps):
            self.intervals[-1] += interval
        else:
            self.intervals.append(interval)


def read_run(*runs: Path) -> list[SourceLog]:
    """Each of `runs` is a folder, or one of its .jsonl files. The logs that waited longest come first."""
    latest: dict[str, tuple[Path, SourceLog]] = {}
    found = [each for run in runs for each in _read_folder(run).items()]
    for path, log in sorted(found, key=lambda each: -each[1].ended):
        kept, _ = latest.setdefault(log.name, (path, log))
        if kept != path and not filecmp.cmp(kept, path, shallow=False):
            warn(f"{path} is left out, since {kept} has the same name and ends no earlier. Give one run's folders.")
    return sorted((log for _, log in latest.values()), key=lambda log: (-log.total.wait_seconds, log.name))


def _read_folder(run: Path) -> dict[Path, SourceLog]:
    try:
        paths = [run] if run.is_file() else sorted(path for path in run.glob("*.jsonl") if path.is_file())
        logs = {path: log for path in paths if (log := _read(path)).intervals}
    except OSError as error:
        raise SetupError(f"{error.filename} cannot be read ({error.strerror}). Check its permissions.") from None
    if not logs:
        cause = "holds no recorded step" if run.exists() else "does not exist"
        raise ConfigError(f"{run} {cause}. Give the folder of pipeline.record(FOLDER) or `feedline bench --record`.")
    return logs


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
    log.end_process()
    return log
