"""One reading of a pipeline's meters."""

from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from feedline.utils.formatting import counted, duration, table

HOST_QUEUE = "host"
DEVICE_QUEUE = "device"
TRANSFER_STAGE = "transfer"
CACHE_QUEUE = "cache"
FETCH_STAGE = "fetch"
LOADER_STAGE = "loader"
USER_STAGE = "user:"
"""Begins the name of a stage that runs the user's own code."""
STEPS_BEFORE_VERDICT = 5
# Below this share of the time, even instant input would gain next to nothing.
WAIT_THAT_MATTERS = 0.05

_ADVICE = {
    "plan": "The batches are tiny; make them larger.",
    "read": "Use a faster disk, more memory for the page cache, or a smaller `dtype`.",
    FETCH_STAGE: "Shards arrive late. Set `shuffle_window`, raise `storage.cache_size`, or train nearer the data.",
    "decode": "Audio is decoded in every epoch. Preprocess with `store: logmel`.",
    "features": "Log-mels are computed in every epoch. Preprocess with `store: logmel`.",
    "perturb": "Lower the `probability` of `noise`, or raise `threads`.",
    "context": "Raise `threads`, or leave deltas and stacking to the model.",
    "augment": "Use fewer or narrower masks.",
    "warp": "Lower the `probability` of `affine`, or use smaller patches.",
    "crop": "Use a smaller `crop`, or more memory for the page cache.",
    TRANSFER_STAGE: "Store a smaller type, so that fewer bytes go to the device.",
    LOADER_STAGE: "Let the loader run ahead on more workers, or do its work once with `feedline preprocess`.",
}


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
        host = self.queues.get(HOST_QUEUE)
        device = self.queues.get(DEVICE_QUEUE)
        # Times cannot decide this, since the transfer has one thread and the other stages have several.
        if device and host and not device.estimate and host.empty_fraction < device.empty_fraction / 2:
            return TRANSFER_STAGE
        return max(self.stages.keys() - {TRANSFER_STAGE}, key=self.stages.__getitem__, default=None)

    @property
    def advice(self) -> str | None:
        if (self.slow_stage or "").startswith(USER_STAGE):
            return "That is your own code. Use `per: batch`, or do its work once, in `preprocess.transforms`."
        return _ADVICE.get(self.slow_stage or "")

    @property
    def _wait_is_upper_bound(self) -> bool:
        return DEVICE_QUEUE in self.queues and self.queues[DEVICE_QUEUE].estimate

    def since(self, earlier: "Stats") -> "Stats":
        """The reading of the time between the two."""
        return self._combined(earlier, -1) if earlier.steps else self

    def __add__(self, other: "Stats") -> "Stats":
        return other._combined(self, 1)

    def _combined(self, other: "Stats", sign: int) -> "Stats":
        seconds = max(self.seconds + sign * other.seconds, 0.0)
        nothing = StageStats(0.0, 0)

        def mean(own: float, others: float, top: float) -> float:
            return (
                min(max((own * self.seconds + sign * others * other.seconds) / seconds, 0.0), top) if seconds else own
            )

        queues = {}
        for name, own in self.queues.items():
            others = other.queues.get(name, own)
            queues[name] = replace(
                own,
                mean_depth=mean(own.mean_depth, others.mean_depth, own.capacity),
                empty_fraction=mean(own.empty_fraction, others.empty_fraction, 1.0),
                full_fraction=mean(own.full_fraction, others.full_fraction, 1.0),
            )
        stages = {}
        for name in other.stages | self.stages:
            mine = self.stages.get(name, nothing)
            theirs = other.stages.get(name, nothing)
            stages[name] = StageStats(
                max(mine.seconds + sign * theirs.seconds, 0.0), mine.batches + sign * theirs.batches
            )
        waited = max(self.wait_seconds + sign * other.wait_seconds, 0.0)
        return Stats(self.steps + sign * other.steps, seconds, waited, stages, queues)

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

    @property
    def headline(self) -> str:
        span = f"{counted(self.steps, 'step')} in {duration(self.seconds)}"
        if self.verdict == "unknown":
            return f"unknown: {span}; a verdict needs {STEPS_BEFORE_VERDICT}."
        bound = "at most " if self._wait_is_upper_bound else ""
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
        opening = f"{self.headline}\n{self.advice}" if self.advice else self.headline
        parts = [opening, table(("queue", "capacity", "mean depth", "empty", "full"), queues)]
        if stages:
            parts.append(table(("stage", "ms a batch", "share"), stages))
        return "\n\n".join(parts)

    __repr__ = __str__
