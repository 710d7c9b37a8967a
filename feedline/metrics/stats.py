"""One reading of a pipeline's meters."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from feedline.wording import counted, duration, table

HOST_QUEUE, DEVICE_QUEUE, TRANSFER_STAGE = "host", "device", "transfer"
STEPS_BEFORE_VERDICT = 5
# Below this share of the time, even instant input would gain next to nothing.
WAIT_THAT_MATTERS = 0.05


@dataclass(frozen=True)
class QueueStats:
    capacity: int
    mean_depth: float
    empty_fraction: float
    full_fraction: float
    estimate: bool


class StageStats(NamedTuple):
    seconds: float
    batches: int


@dataclass(frozen=True)
class Stats:
    steps: int
    seconds: float
    wait_seconds: float
    stages: dict[str, StageStats]
    queues: dict[str, QueueStats]

    @property
    def wait_fraction(self) -> float:
        return min(self.wait_seconds / self.seconds, 1.0) if self.seconds else 0.0

    @property
    def verdict(self) -> str:
        if self.steps < STEPS_BEFORE_VERDICT:
            return "unknown"
        return "input-bound" if self.wait_fraction >= WAIT_THAT_MATTERS else "compute-bound"

    @property
    def slow_stage(self) -> str | None:
        """Some stage is always the slowest; it is named only when the consumer waits for it."""
        if self.verdict != "input-bound":
            return None
        device = self.queues.get(DEVICE_QUEUE)
        # Times cannot decide this, since the transfer has one thread and the other stages have several.
        if device and not device.estimate and self.queues[HOST_QUEUE].empty_fraction < device.empty_fraction / 2:
            return TRANSFER_STAGE
        return max(self.stages.keys() - {TRANSFER_STAGE}, key=self.stages.__getitem__, default=None)

    def to_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "seconds": self.seconds,
            "wait_fraction": self.wait_fraction,
            "verdict": self.verdict,
            "slow_stage": self.slow_stage,
            "stages": self._stages(),
            "queues": {name: asdict(queue) for name, queue in self.queues.items()},
        }

    def _stages(self) -> dict[str, dict[str, float]]:
        total = sum(stage.seconds for stage in self.stages.values()) or 1.0
        return {
            name: {"ms_per_batch": 1000 * seconds / max(batches, 1), "share": seconds / total}
            for name, (seconds, batches) in sorted(self.stages.items(), key=lambda stage: stage[0] == TRANSFER_STAGE)
        }

    def _headline(self) -> str:
        span = f"{counted(self.steps, 'step')} in {duration(self.seconds)}"
        if self.verdict == "unknown":
            return f"unknown: {span}; a verdict needs {STEPS_BEFORE_VERDICT}."
        bound = "at most " if any(queue.estimate for queue in self.queues.values()) else ""
        headline = f"{self.verdict}: {bound}{self.wait_fraction:.1%} of the time went on waiting for input ({span})."
        return f"{headline} The slow stage is `{self.slow_stage}`." if self.slow_stage else headline

    def __str__(self) -> str:
        queues = [
            (
                f"{name} (estimate)" if queue.estimate else name,
                queue.capacity,
                f"{queue.mean_depth:.2f}",
                f"{queue.empty_fraction:.0%}",
                f"{queue.full_fraction:.0%}",
            )
            for name, queue in self.queues.items()
        ]
        stages = [(name, f"{row['ms_per_batch']:.3f}", f"{row['share']:.0%}") for name, row in self._stages().items()]
        parts = [self._headline(), table(("queue", "capacity", "mean depth", "empty", "full"), queues)]
        if stages:
            parts.append(table(("stage", "ms a batch", "share"), stages))
        return "\n\n".join(parts)

    __repr__ = __str__
