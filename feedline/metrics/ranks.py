"""Compares the recordings of a run's ranks, to find the one that holds the others up.

In synchronous training every rank takes the same time a step, and the others wait for the slow one inside their step.
So step times say nothing, and the slow rank is the one that waits for its input clearly more than the others.
"""

import itertools
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from feedline.metrics.run import SourceLog
from feedline.metrics.stats import STEPS_BEFORE_VERDICT, TRANSFER_STAGE, Stats, advice_for
from feedline.utils.formatting import counted, join_lines, table

RANK_COLUMNS = ("rank", "waiting", "wait a step", "whole step", "steps", "slow stage")
_NAME = re.compile(r"(.+)-rank(0|[1-9][0-9]{0,5})")
# To be clearly more, a wait is larger by this fraction of the rank's time, and a step's wait by this fraction of it.
_MIN_EXCESS = 0.05
_MIN_RELATIVE_EXCESS = 0.2
_ROWS_PRINTED = 8
_BLIND_SPOT = (
    "The meters see only the input. A rank with a slow device or network makes every rank's step longer, "
    "and does not show here."
)


class RankLog(NamedTuple):
    number: int
    name: str
    total: Stats

    @property
    def wait(self) -> float:
        """A fraction, so that ranks with different numbers of steps can be compared."""
        return self.total.wait_fraction

    @property
    def wait_a_step(self) -> float:
        return self.total.wait_seconds / max(self.total.steps, 1)


@dataclass(frozen=True)
class RankComparison:
    """The ranks of one source, such as `train`."""

    source: str
    ranks: list[RankLog]
    """Those that wait most come first."""
    world_size: int

    @cached_property
    def slow(self) -> list[RankLog]:
        return [rank for rank in self._compared if _clearly_more(rank, self._typical)]

    @property
    def slow_rank(self) -> int | None:
        return self.slow[0].number if self.slow else None

    @property
    def slow_stage(self) -> str | None:
        return self._stage_of(self.slow[0]) if self.slow else None

    @property
    def advice(self) -> str | None:
        return advice_for(self.slow_stage)

    @property
    def lost_seconds(self) -> float:
        """How much longer the slow rank waited than a typical one."""
        return (self.slow[0].wait - self._typical.wait) * self.slow[0].total.seconds if self.slow else 0.0

    @property
    def missing(self) -> list[int]:
        return sorted(set(range(self.world_size)) - {rank.number for rank in self.ranks})

    @property
    def headline(self) -> str:
        if len(self._compared) < 2:
            return f"No slow rank can be named: that takes two ranks with {STEPS_BEFORE_VERDICT} steps or more."
        most = (self.slow or self._compared)[0]
        least = self._compared[-1]
        if self.slow:
            others = "the other" if len(self._compared) == 2 else "a typical rank"
            headline = (
                f"Rank {most.number} is the slow rank: it waits for its input {most.wait:.1%} of the time, "
                f"and {others} {self._typical.wait:.1%}."
            )
            return f"{headline} Its slow stage is `{self.slow_stage}`." if self.slow_stage else headline
        if most.total.verdict != "input-bound":
            return f"No slow rank: none waits for its input more than {most.wait:.1%} of the time."
        which = "most ranks wait" if _clearly_more(most, least) else "all ranks wait about alike"
        headline = f"No slow rank: {which} for their input, from {least.wait:.1%} to {most.wait:.1%} of the time."
        stages = [stage for rank in self._compared if (stage := rank.total.slow_stage)]
        return f"{headline} The usual slow stage is `{statistics.mode(stages)}`." if stages else headline

    @property
    def notes(self) -> list[str]:
        notes = []
        if len(self.slow) > 1:
            notes.append(f"Also slow: {_listed(rank.number for rank in self.slow[1:])}.")
        if self.missing:
            notes.append(
                f"No recording of {_listed(self.missing)}, so the slow rank may be missing. "
                "Give the other machines' folders as further arguments."
            )
        if brief := [rank.number for rank in self.ranks if rank.total.verdict == "unknown"]:
            notes.append(f"Not compared, with fewer than {STEPS_BEFORE_VERDICT} steps: {_listed(brief)}.")
        fewest = min(self.ranks, key=lambda rank: rank.total.steps)
        most = max(rank.total.steps for rank in self.ranks)
        if fewest.total.steps != most:
            notes.append(
                f"The ranks recorded from {fewest.total.steps:,} steps (rank {fewest.number}) to {most:,}, "
                "so their figures may not cover the same part of the run."
            )
        return [*notes, _BLIND_SPOT]

    def rows(self) -> list[tuple[str, ...]]:
        """The cells under `RANK_COLUMNS`."""
        rows: list[tuple[str, ...]] = []
        for rank in self.ranks:
            total = rank.total
            times = [f"{1000 * each / max(total.steps, 1):,.1f} ms" for each in (total.wait_seconds, total.seconds)]
            rows.append((str(rank.number), f"{rank.wait:.1%}", *times, f"{total.steps:,}", self._stage_of(rank) or "-"))
        return rows

    def to_dict(self) -> dict[str, Any]:
        return {
            "world_size": self.world_size,
            "sources": {str(rank.number): rank.name for rank in sorted(self.ranks, key=lambda rank: rank.number)},
            "missing_ranks": self.missing,
            "slow_rank": self.slow_rank,
            "slow_stage": self.slow_stage,
            "slow_ranks": [rank.number for rank in self.slow],
            "summary": " ".join([self.headline, *self.notes]),
        }

    def __str__(self) -> str:
        rows = self.rows()
        lines = [f"{self.source}: {self.headline}", *filter(None, [self.advice]), *self.notes, ""]
        lines += table(RANK_COLUMNS, rows[:_ROWS_PRINTED]).split("\n")
        if rest := rows[_ROWS_PRINTED:]:
            lines.append(f"The page has {counted(len(rest), 'more rank')}, waiting {rest[0][1]} of the time or less.")
        return join_lines(lines)

    @cached_property
    def _compared(self) -> list[RankLog]:
        return [rank for rank in self.ranks if rank.total.verdict != "unknown"]

    @cached_property
    def _typical(self) -> RankLog:
        """The lower median, which is still a healthy rank's when half of the ranks are slow."""
        return self._compared[len(self._compared) // 2]

    def _stage_of(self, rank: RankLog) -> str | None:
        """For a slow rank, the stage that sets it apart. Its longest stage may be just as long on every rank."""
        longest = rank.total.slow_stage
        if longest in (None, TRANSFER_STAGE) or rank not in self.slow:
            return longest
        healthy = [other.total for other in self._compared if other.wait <= self._typical.wait]
        excess = {}
        for stage in rank.total.stages:
            own = _seconds_a_batch(rank.total, stage)
            excess[stage] = own - statistics.median(_seconds_a_batch(other, stage) for other in healthy)
        stage = max(excess, key=excess.__getitem__)
        # A smaller excess does not explain the wait. The rank may have fewer threads, for example.
        return stage if excess[stage] >= _MIN_RELATIVE_EXCESS * rank.wait_a_step else longest


def compare_ranks(logs: Sequence[SourceLog]) -> list[RankComparison]:
    """One for each source that was recorded by rank. The one whose slow rank lost the most time comes first."""
    ranks: dict[str, list[RankLog]] = {}
    sizes: dict[str, int] = {}
    for log in logs:
        if match := _NAME.fullmatch(log.name):
            source = match[1]
            number = int(match[2])
            ranks.setdefault(source, []).append(RankLog(number, log.name, log.total))
            sizes[source] = max(sizes.get(source, 0), log.world_size or 0, number + 1)
    comparisons = [
        RankComparison(source, sorted(found, key=lambda rank: (-rank.wait, rank.number)), sizes[source])
        for source, found in ranks.items()
    ]
    return sorted(comparisons, key=lambda comparison: -comparison.lost_seconds)


def _clearly_more(rank: RankLog, other: RankLog) -> bool:
    # A rank that started first has waited for the others in its first step, which lowers only its fraction.
    longer = rank.wait_a_step - other.wait_a_step >= _MIN_RELATIVE_EXCESS * rank.wait_a_step
    return longer and rank.wait - other.wait >= _MIN_EXCESS


def _seconds_a_batch(total: Stats, stage: str) -> float:
    seconds, batches = total.stages.get(stage, (0.0, 0))
    return seconds / max(batches, 1)


def _listed(numbers: Iterable[int]) -> str:
    """As in `ranks 1, 8-15`."""
    ordered = sorted(numbers)
    spans = []
    for _, group in itertools.groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in group)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(spans)}"
