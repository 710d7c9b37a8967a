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
# Below this fraction of the time, even instant input would gain next to nothing.
_INPUT_BOUND_FRACTION = 0.05

_ADVICE = {
    "plan": "The batches are tiny; make them larger.",
    "read": "Use a faster disk, more memory for the page cache, or a smaller `dtype`.",
    FETCH_STAGE: "Shards arrive late. Set `shuffle_window`, raise `storage.cache_size`, or train nearer the data.",
    "decode": "Audio is decoded in every epoch. Preprocess with `store: logmel`.",
    "features": "Log-mels are computed in every epoch. Preprocess with `store: logmel`.",
    "perturb": "Lower the `probability` of `noise`, or raise `threads`.",
    "context": "Raise `threads`, or leave deltas and stacking to the model.",
    "augment": "Use fewer or narrower masks, or for patches lower the `probability` of the intensity steps.",
    "warp": "Lower the `probability` of `affine` or `elastic`, or use smaller patches.",
    "crop": "Use a smaller `crop`, or more memory for the page cache.",
    TRANSFER_STAGE: "Store a smaller type, so that fewer bytes go to the device.",
    LOADER_STAGE: "Let the loader run ahead on more workers, or do its work once with `feedline preprocess`.",
}


@dataclass(frozen=True)
class QueueStats:
    """How full one queue has been. Every figure is weighted by time.

    Attributes:
        capacity: The most batches that the queue holds.
        mean_depth: The mean number of batches that were ready.
        empty_fraction: The fraction of the time in which none was ready.
        full_fraction: The fraction of the time in which the queue was full.
        estimate: True if the queue belongs to a framework, so that the figures are the worst case, not measured.

    Example:
        >>> print(pipeline.stats().queues["host"].mean_depth)
    """

    capacity: int
    mean_depth: float
    empty_fraction: float
    full_fraction: float
    estimate: bool


class StageStats(NamedTuple):
    """The work of one stage, such as reading or decoding, summed over its threads.

    Attributes:
        seconds: The time spent in the stage.
        batches: The number of batches that those threads finished.

    Example:
        >>> seconds, batches = pipeline.stats().stages["read"]
    """

    seconds: float
    batches: int


@dataclass(frozen=True)
class Stats:
    """One reading of the meters, as `stats()` returns it. Print it for the queue report.

    The meters run from the first batch on, while a loop is open.

    Attributes:
        steps: The number of batches delivered.
        seconds: The time spent in loops over the batches.
        wait_seconds: The part of that time in which the loop waited for a batch.
        stages: The work of each stage, by name.
        queues: The depth of each queue, by name.

    Example:
        >>> for batch in pipeline:
        ...     model.train_on_batch(batch)
        >>> print(pipeline.stats())
    """

    steps: int
    seconds: float
    wait_seconds: float
    stages: dict[str, StageStats]
    queues: dict[str, QueueStats]

    @property
    def wait_fraction(self) -> float:
        """The fraction of the time in which the loop waited for a batch."""
        return min(self.wait_seconds / self.seconds, 1.0) if self.seconds else 0.0

    @property
    def verdict(self) -> str:
        """`input-bound` if the loop waited 5% of the time or more, else `compute-bound`; `unknown` before 5 steps."""
        if self.steps < STEPS_BEFORE_VERDICT:
            return "unknown"
        return "input-bound" if self.wait_fraction >= _INPUT_BOUND_FRACTION else "compute-bound"

    @property
    def slow_stage(self) -> str | None:
        """The name of the stage that holds the loop up, or None unless the verdict is `input-bound`."""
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
        return advice_for(self.slow_stage)

    def since(self, earlier: "Stats") -> "Stats":
        """Subtract an earlier reading, to see one epoch or interval alone.

        Args:
            earlier: An earlier result of the same source's `stats()`.

        Returns:
            The reading of the time between the two.

        Example:
            >>> before = pipeline.stats()
            >>> model.fit(pipeline.as_keras())
            >>> print(pipeline.stats().since(before))
        """
        return self._add_or_subtract(earlier, -1) if earlier.steps else self

    def __add__(self, later: "Stats") -> "Stats":
        return later._add_or_subtract(self, 1)

    def _add_or_subtract(self, earlier: "Stats", sign: int) -> "Stats":
        seconds = max(self.seconds + sign * earlier.seconds, 0.0)

        def mean(queue: str, figure: str, limit: float) -> float:
            now: float = getattr(self.queues[queue], figure)
            before = getattr(earlier.queues[queue], figure) if queue in earlier.queues else now
            weighted = now * self.seconds + sign * before * earlier.seconds
            return min(max(weighted / seconds, 0.0), limit) if seconds else now

        queues = {}
        for name, queue in self.queues.items():
            limits = {"mean_depth": queue.capacity, "empty_fraction": 1.0, "full_fraction": 1.0}
            means: dict[str, Any] = {figure: mean(name, figure, limit) for figure, limit in limits.items()}
            queues[name] = replace(queue, **means)
        stages = add_stages(earlier.stages, self.stages, sign)
        waited = max(self.wait_seconds + sign * earlier.wait_seconds, 0.0)
        return Stats(self.steps + sign * earlier.steps, seconds, waited, stages, queues)

    def to_dict(self) -> dict[str, Any]:
        """Convert to plain values, ready for JSON.

        Returns:
            `steps`, `seconds`, `wait_fraction`, `verdict`, `slow_stage`, `queues` and `stages`. Each stage has
            `ms_per_batch`, and `share`, its fraction of the time of all stages.
        """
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
        bound = "at most " if DEVICE_QUEUE in self.queues and self.queues[DEVICE_QUEUE].estimate else ""
        headline = f"{self.verdict}: {bound}{self.wait_fraction:.1%} of the time went on waiting for input ({span})."
        return f"{headline} The slow stage is `{self.slow_stage}`." if self.slow_stage else headline

    def __str__(self) -> str:
        """The queue report: the verdict, advice, and a table each of the queues and the stages."""
        queues = []
        for name, queue in self.queues.items():
            figures = (f"{queue.mean_depth:.2f}", f"{queue.empty_fraction:.0%}", f"{queue.full_fraction:.0%}")
            queues.append((f"{name} (estimate)" if queue.estimate else name, queue.capacity, *figures))
        stages = [(name, f"{row['ms_per_batch']:.3f}", f"{row['share']:.0%}") for name, row in self._stages().items()]
        opening = f"{self.headline}\n{self.advice}" if self.advice else self.headline
        parts = [opening, table(("queue", "capacity", "mean depth", "empty", "full"), queues)]
        if stages:
            parts.append(table(("stage", "ms a batch", "fraction"), stages))
        return "\n\n".join(parts)

    __repr__ = __str__


def advice_for(stage: str | None) -> str | None:
    if (stage or "").startswith(USER_STAGE):
        return "That is your own code. Use `per: batch`, or do its work once, in `preprocess.transforms`."
    return _ADVICE.get(stage or "")


def add_stages(earlier: dict[str, StageStats], later: dict[str, StageStats], sign: int = 1) -> dict[str, StageStats]:
    """The work of both, or with a `sign` of -1 that of `later` less that of `earlier`."""
    total = {}
    for name in earlier | later:
        first = earlier.get(name, StageStats(0.0, 0))
        second = later.get(name, StageStats(0.0, 0))
        total[name] = StageStats(max(second.seconds + sign * first.seconds, 0.0), second.batches + sign * first.batches)
    return total
