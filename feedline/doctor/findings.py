"""What a diagnosis says."""

import textwrap
from dataclasses import asdict, dataclass
from typing import Any

from feedline.utils.formatting import duration, table

# Twice what a pipeline's meters use, since this wait is the difference of two noisy times.
SHARE_THAT_MATTERS = 0.1
_WIDTH = 110


class NotMade(Exception):
    """A check cannot be made. The message says why."""


@dataclass(frozen=True)
class Finding:
    code: str
    cost_seconds: float
    """The most that the fix can save of each step, on this machine."""
    evidence: str
    fix: str


@dataclass(frozen=True)
class Diagnosis:
    """Times are for one batch. Those that could not be measured are None."""

    verdict: str
    findings: list[Finding]
    not_made: dict[str, str]
    """For each check that could not be made, the reason."""
    input_seconds: float | None
    step_seconds: float
    together_seconds: float | None
    wait_fraction: float | None
    most_speedup: float | None
    """How many times faster the loop would be with instant input."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        headline = f"{self.verdict}: the input's share of a step could not be measured."
        if self.wait_fraction is not None:
            headline = (
                f"{self.verdict}: {self.wait_fraction:.0%} of a step goes on input, "
                f"so faster input could gain at most {self.most_speedup:.2f} times."
            )
            if self.verdict != "input-bound" and self.wait_fraction >= SHARE_THAT_MATTERS:
                headline += " That is under a millisecond, or within the noise."
        times = {"input alone": self.input_seconds, "step alone": self.step_seconds, "together": self.together_seconds}
        rows = [(name, "-" if seconds is None else f"{1000 * seconds:,.2f}") for name, seconds in times.items()]
        parts = [headline, table(("", "ms a batch"), rows)]
        for number, finding in enumerate(self.findings, 1):
            cost = f"up to {duration(finding.cost_seconds)} a step" if finding.cost_seconds else "no cost here"
            lines = (
                f"{number}. {finding.code} ({cost})",
                _indented(finding.evidence),
                _indented(f"Fix: {finding.fix}"),
            )
            parts.append("\n".join(lines))
        if not self.findings:
            parts.append("No findings.")
        if self.not_made:
            reasons: dict[str, list[str]] = {}
            for code, reason in self.not_made.items():
                reasons.setdefault(reason, []).append(code)
            listed = (_indented(f"{', '.join(codes)}: {reason}") for reason, codes in reasons.items())
            parts.append("\n".join(["Checks not made:", *listed]))
        return "\n\n".join(parts)

    __repr__ = __str__


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"[:300]


def _indented(text: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent="   ", subsequent_indent="   ", break_on_hyphens=False)
