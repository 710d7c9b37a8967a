"""What a diagnosis says."""

import textwrap
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from feedline.utils.formatting import duration, printable, table

# A smaller wait does not make a step input-bound. It is twice what a pipeline's meters use,
# since this wait is the difference of two noisy times.
MIN_WAIT_FRACTION = 0.1
_WRAPPER = textwrap.TextWrapper(
    110, initial_indent="   ", subsequent_indent="   ", break_on_hyphens=False, break_long_words=False
)
_PARTS_SHOWN = 8


class Cause(NamedTuple):
    """A `Finding` without its code."""

    cost_seconds: float
    evidence: str
    fix: str
    where: str | None = None
    gain: float | None = None
    gain_measured: bool = False


CheckResults = Iterator[Cause | tuple[float, str, str]]
"""What a check yields: each finding, or only its cost in seconds a step, its evidence and its fix."""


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
        where: The line of your code that is to blame, as `file:line`, or None if no one line is.
        gain: How many times faster the loop is with the fix, or None if that is not known.
        gain_measured: True if the doctor ran the loop with the fix. Otherwise `gain` is an estimate.

    Example:
        >>> for finding in feedline.diagnose(model, pipeline).findings:
        ...     print(finding.code, finding.fix)
    """

    code: str
    cost_seconds: float
    evidence: str
    fix: str
    where: str | None = None
    gain: float | None = None
    gain_measured: bool = False


@dataclass(frozen=True)
class StepPart:
    """One entry of a diagnosis's breakdown.

    Attributes:
        name: A layer or module with its class, or another part of the step, such as `optimizer`.
        fraction: Its fraction of the step. For a layer, that includes its backward pass.
        backward_fraction: The fraction of the step that goes on its backward pass, or None if that is not known.

    Example:
        >>> for part in feedline.diagnose(model, pipeline).breakdown:
        ...     print(part.name, part.fraction)
    """

    name: str
    fraction: float
    backward_fraction: float | None = None


@dataclass(frozen=True)
class Trial:
    """A change that the doctor tried, whether or not it helped.

    Attributes:
        change: What was changed, such as `num_workers=4`.
        gain: How many times faster it made the loop. Below 1, it made it slower.

    Example:
        >>> for trial in feedline.diagnose(model, pipeline).trials:
        ...     print(trial.change, trial.gain)
    """

    change: str
    gain: float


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
        breakdown: Where the step's time goes, the largest part first.
        trials: The changes that were tried.
        gpu_findings: What costs nothing on this machine, but would on a GPU.
        loop: The script's loop, or its call of a trainer, that was measured, as `file:line`.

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
    breakdown: list[StepPart] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    gpu_findings: list[Finding] = field(default_factory=list)
    loop: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Convert to plain values, as `feedline doctor --json` prints them.

        Returns:
            The attributes by name, with each finding as a dict.
        """
        return asdict(self)

    def __str__(self) -> str:
        """The report that `feedline doctor` prints."""
        rows = [(name, "-" if seconds is None else f"{1000 * seconds:,.2f}") for name, seconds in times(self).items()]
        parts = [headline(self), table(("", "ms a batch"), rows)]
        if self.loop:
            parts[0] += f"\nMeasured at {printable(self.loop)}"
        for number, finding in enumerate(self.findings, 1):
            parts.append(_section(f"{number}. {finding.code} ({cost_text(finding)})", _paragraphs(finding)))
        if not self.findings:
            parts.append("No findings.")
        for finding in self.gpu_findings:
            parts.append(_section(f"On a GPU: {finding.code}", _paragraphs(finding)))
        if self.breakdown:
            parts.append(table(("where a step goes", "fraction", "backward"), map(_row, largest_parts(self))))
        if self.trials:
            parts.append(table(("tried", "times as fast"), [(each.change, f"{each.gain:.2f}") for each in self.trials]))
        if skipped := skipped_by_reason(self):
            parts.append(_section("Skipped checks:", [f"{', '.join(codes)}: {why}" for why, codes in skipped.items()]))
        return "\n\n".join(parts)

    __repr__ = __str__


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"[:300]


def diagnosis_from(content: dict[str, Any]) -> Diagnosis:
    """The reverse of `Diagnosis.to_dict`."""
    kinds = {"findings": Finding, "gpu_findings": Finding, "breakdown": StepPart, "trials": Trial}
    lists: dict[str, Any] = {key: [kind(**each) for each in content[key]] for key, kind in kinds.items()}
    return Diagnosis(**content | lists)


def headline(diagnosis: Diagnosis) -> str:
    if diagnosis.wait_fraction is None:
        return f"{diagnosis.verdict}: the wait for input could not be measured."
    gain = f"so faster input could gain at most {diagnosis.most_speedup:.2f} times"
    text = f"{diagnosis.verdict}: {diagnosis.wait_fraction:.0%} of a step goes on input, {gain}."
    if diagnosis.verdict != "input-bound" and diagnosis.wait_fraction >= MIN_WAIT_FRACTION:
        text += " That is within the noise, or what handing over a batch takes."
    return text


def times(diagnosis: Diagnosis) -> dict[str, float | None]:
    return {
        "input alone": diagnosis.input_seconds,
        "step alone": diagnosis.step_seconds,
        "together": diagnosis.together_seconds,
    }


def cost_text(finding: Finding) -> str:
    return f"up to {duration(finding.cost_seconds)} a step" if finding.cost_seconds else "no cost here"


def gain_text(finding: Finding) -> str | None:
    if finding.gain is None:
        return None
    return f"{finding.gain:.2f} times as fast ({'measured' if finding.gain_measured else 'estimated, not measured'})"


def largest_parts(diagnosis: Diagnosis) -> list[StepPart]:
    """The head of the breakdown, and the rest as one part."""
    if len(diagnosis.breakdown) <= _PARTS_SHOWN + 1:
        return diagnosis.breakdown
    rest = diagnosis.breakdown[_PARTS_SHOWN:]
    others = StepPart(f"{len(rest)} smaller parts", sum(part.fraction for part in rest))
    return [*diagnosis.breakdown[:_PARTS_SHOWN], others]


def skipped_by_reason(diagnosis: Diagnosis) -> dict[str, list[str]]:
    skipped: dict[str, list[str]] = {}
    for code, reason in diagnosis.not_made.items():
        skipped.setdefault(reason, []).append(code)
    return skipped


def _row(part: StepPart) -> tuple[str, str, str]:
    return part.name, f"{part.fraction:.0%}", "" if part.backward_fraction is None else f"{part.backward_fraction:.0%}"


def _paragraphs(finding: Finding) -> list[str]:
    labelled = {"Where": finding.where, "Fix": finding.fix, "Gain": gain_text(finding)}
    return [finding.evidence, *(f"{label}: {text}" for label, text in labelled.items() if text)]


def _section(heading: str, paragraphs: list[str]) -> str:
    return "\n".join([heading, *(_WRAPPER.fill(printable(paragraph)) for paragraph in paragraphs)])
