"""What a diagnosis says."""

import textwrap
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from feedline.utils.formatting import duration, table

# A smaller wait does not make a step input-bound. It is twice what a pipeline's meters use,
# since this wait is the difference of two noisy times.
MIN_WAIT_FRACTION = 0.1
_WRAPPER = textwrap.TextWrapper(110, initial_indent="   ", subsequent_indent="   ", break_on_hyphens=False)


CheckResults = Iterator[tuple[float, str, str]]
"""What a check yields: the cost in seconds a step, the evidence and the fix of each finding."""


class CheckSkipped(Exception):
    """A check cannot run. The message says why."""


@dataclass(frozen=True)
class Finding:
    """One cause of a slow step.

    Attributes:
        code: The kind of cause, such as `input-bound` or `no-cudnn`.
        cost_seconds: The most that the fix can save of each step, on this machine.
        evidence: What was measured or seen.
        fix: What to change.

    Example:
        >>> for finding in feedline.diagnose(model, pipeline).findings:
        ...     print(finding.code, finding.fix)
    """

    code: str
    cost_seconds: float
    evidence: str
    fix: str


@dataclass(frozen=True)
class Diagnosis:
    """The result of `feedline.diagnose`. Times are for one batch, and what could not be measured is None.

    Attributes:
        verdict: `input-bound`, `compute-bound` or `unknown`.
        findings: The causes found, the costliest first.
        not_made: For the code of each check that was skipped, the reason.
        input_seconds: The time of the input alone.
        step_seconds: The time of the step alone, on a cached batch.
        together_seconds: The time of the step with its input.
        wait_fraction: The fraction of the loop's time that is spent waiting for input.
        most_speedup: How many times faster the loop would be with instant input.

    Example:
        >>> diagnosis = feedline.diagnose(model, pipeline)
        >>> print(diagnosis.verdict, [finding.code for finding in diagnosis.findings])
    """

    verdict: str
    findings: list[Finding]
    not_made: dict[str, str]
    input_seconds: float | None
    step_seconds: float
    together_seconds: float | None
    wait_fraction: float | None
    most_speedup: float | None

    def to_dict(self) -> dict[str, Any]:
        """Convert to plain values, as `feedline doctor --json` prints them.

        Returns:
            The attributes by name, with each finding as a dict.
        """
        return asdict(self)

    def __str__(self) -> str:
        """The report that `feedline doctor` prints."""
        headline = f"{self.verdict}: the wait for input could not be measured."
        if self.wait_fraction is not None:
            gain = f"so faster input could gain at most {self.most_speedup:.2f} times"
            headline = f"{self.verdict}: {self.wait_fraction:.0%} of a step goes on input, {gain}."
            if self.verdict != "input-bound" and self.wait_fraction >= MIN_WAIT_FRACTION:
                headline += " That is under a millisecond, or within the noise."
        times = {"input alone": self.input_seconds, "step alone": self.step_seconds, "together": self.together_seconds}
        rows = [(name, "-" if seconds is None else f"{1000 * seconds:,.2f}") for name, seconds in times.items()]
        parts = [headline, table(("", "ms a batch"), rows)]
        for number, finding in enumerate(self.findings, 1):
            cost = f"up to {duration(finding.cost_seconds)} a step" if finding.cost_seconds else "no cost here"
            parts.append(_section(f"{number}. {finding.code} ({cost})", [finding.evidence, f"Fix: {finding.fix}"]))
        if not self.findings:
            parts.append("No findings.")
        skipped: dict[str, list[str]] = {}
        for code, reason in self.not_made.items():
            skipped.setdefault(reason, []).append(code)
        if skipped:
            parts.append(_section("Skipped checks:", [f"{', '.join(codes)}: {why}" for why, codes in skipped.items()]))
        return "\n\n".join(parts)

    __repr__ = __str__


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"[:300]


def _section(heading: str, paragraphs: list[str]) -> str:
    return "\n".join([heading, *map(_WRAPPER.fill, paragraphs)])
