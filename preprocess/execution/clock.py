"""Where a job's time goes."""

import time
from collections import defaultdict


class StageClock:
    """Sums the seconds spent in each stage."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._stage: str | None = None
        self._since = 0.0

    def enter(self, stage: str | None) -> None:
        """End the current stage and start this one. Time under None is not counted."""
        now = time.perf_counter()
        if self._stage:
            self.seconds[self._stage] += now - self._since
        self._stage = stage
        self._since = now

    def add(self, seconds: dict[str, float]) -> None:
        for stage, more in seconds.items():
            self.seconds[stage] += more
