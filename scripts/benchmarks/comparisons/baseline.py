"""Measures this checkout beside another one, the baseline, on feedline's own contenders."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from comparisons.definitions import THIS_CHECKOUT, Comparison
from comparisons.inputs import Inputs
from comparisons.measure import fastest_variant, time_in_rounds
from comparisons.process import ContenderProcess
from comparisons.report import figures_of, unit_of
from tables import markdown_table, median_and_range


class Pair(NamedTuple):
    """One contender's rates, round by round, in both checkouts."""

    comparison: Comparison
    name: str
    baseline: NDArray[np.float64]
    current: NDArray[np.float64]

    @property
    def is_slower(self) -> bool:
        return bool(np.median(self.current) < self.baseline.min())

    @property
    def verdict(self) -> str:
        if self.is_slower:
            return "**slower**"
        return "faster" if np.median(self.current) > self.baseline.max() else "within the spread"


def measure_pairs(comparison: Comparison, baseline: Path, inputs: Inputs, rounds: int, seconds: float) -> list[Pair]:
    checkouts = {"baseline": baseline, "current": THIS_CHECKOUT}
    with contextlib.ExitStack() as stack:
        processes = {}
        for contender in comparison.contenders:
            # Both read the same files. The baseline writes them, since newer code reads what older code stored.
            variant = fastest_variant(comparison, replace(contender, checkout=baseline), inputs, seconds)
            for role, checkout in checkouts.items():
                process = ContenderProcess(comparison, replace(contender, checkout=checkout), inputs)
                stack.callback(process.close)
                process.call("start_and_check", variant)
                if comparison.times == "batches":  # The check has already warmed up a job or a command.
                    process.call("time", seconds)
                processes[f"{role} {contender.name}"] = process
        timings = time_in_rounds(comparison, processes, rounds, seconds)
    rates = {name: np.array([timing.amount / timing.seconds for timing in each]) for name, each in timings.items()}
    names = [contender.name for contender in comparison.contenders]
    return [Pair(comparison, name, rates[f"baseline {name}"], rates[f"current {name}"]) for name in names]


def as_markdown(pairs: list[Pair]) -> str:
    comparison = pairs[0].comparison
    header = (unit_of(comparison), "baseline", "this checkout", "speed-up, by round", "verdict")
    rows = [
        (
            pair.name,
            median_and_range(figures_of(comparison, pair.baseline)),
            median_and_range(figures_of(comparison, pair.current)),
            median_and_range(pair.current / pair.baseline),
            pair.verdict,
        )
        for pair in pairs
    ]
    return f"## {comparison.title}\n\n{markdown_table(header, rows)}\n"


def as_dict(pair: Pair) -> dict[str, Any]:
    return {
        "title": pair.comparison.title,
        "unit": pair.comparison.unit,
        "contender": pair.name,
        "baseline_rates": pair.baseline.tolist(),
        "rates": pair.current.tolist(),
        "slower": pair.is_slower,
    }
