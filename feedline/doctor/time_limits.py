"""Decides when a script hangs."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil

from feedline.doctor.channel import ScriptProgress

IDLE_SECONDS = 60.0
BUSY_SECONDS = 600.0
# Threads that only wake up to poll use less of a core than this.
_IDLE_CPU_FRACTION = 0.02


class Usage(NamedTuple):
    cpu_seconds: float = 0.0
    io_bytes: int = 0


def usage_of(processes: Iterable[psutil.Process]) -> Usage:
    cpu_seconds = 0.0
    io_bytes = 0
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError, AttributeError, ValueError):  # Some systems do not count I/O.
            times = process.cpu_times()
            cpu_seconds += times.user + times.system + times.children_user + times.children_system
            counters = process.io_counters()
            io_bytes += counters.read_bytes + counters.write_bytes  # These include mapped files.
            io_bytes += counters.read_chars + counters.write_chars  # These include pipes and the page cache.
    return Usage(cpu_seconds, io_bytes)


@dataclass
class TimeLimits:
    """Times are seconds since the script started."""

    timeout: float | None
    """The longest time without a step. 0 is no limit, and None is the two default limits."""
    _steps: int = 0
    _last_step: float = 0.0
    _last_active: float = 0.0
    _usage: Usage = field(default_factory=Usage)

    def exceeded(self, now: float, progress: ScriptProgress, usage: Usage) -> str | None:
        """What the script did wrong, if it is to be stopped now."""
        stepped = progress.steps != self._steps
        if stepped:
            self._steps = progress.steps
            self._last_step = now
        computed = abs(usage.cpu_seconds - self._usage.cpu_seconds) > _IDLE_CPU_FRACTION * IDLE_SECONDS
        if stepped or computed or usage.io_bytes != self._usage.io_bytes:
            self._usage = usage
            self._last_active = now
        step = "further" if self._steps else "training"
        if self.timeout is not None:
            return f"made no {step} step in {self.timeout:g} s" if 0 < self.timeout <= now - self._last_step else None
        if now - self._last_active >= IDLE_SECONDS:
            return f"did not compute, read or write for {IDLE_SECONDS:g} s"
        if now - self._last_step >= BUSY_SECONDS and not progress.preparing:
            return f"made no {step} step in {BUSY_SECONDS / 60:g} minutes"
        return None
