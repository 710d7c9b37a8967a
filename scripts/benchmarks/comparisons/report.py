"""A comparison's result as text."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from comparisons.turns import Result


def rounded(value: float) -> str:
    """To three digits, which is more than the noise leaves."""
    value = float(f"{value:.3g}")
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def as_markdown(result: Result) -> str:
    comparison, sides = result
    header = ("side", f"{comparison.unit} a second", "CPU ms for each", "peak MB", "best tuning")
    rows = [
        (name, _spread(each.rates), rounded(each.cpu_seconds_a_unit * 1e3), rounded(each.peak_bytes / 1e6), each.tuning)
        for name, each in sides.items()
    ]
    ratios = []
    for first, second, target in comparison.ratios:
        each = sides[first].rates / sides[second].rates
        verdict = f"{target:.2g}: {'met' if np.median(each) >= target else '**missed**'}" if target else ""
        ratios.append((first, second, _spread(each), verdict))
    tables = [markdown_table(header, rows), markdown_table(("side", "against", "times its rate", "target"), ratios)]
    return "\n\n".join([f"## {comparison.title}", *tables[: 1 + bool(ratios)]]) + "\n"


def as_dict(result: Result) -> dict[str, Any]:
    sides = {
        name: side._asdict() | {"turns": [turn._asdict() for turn in side.turns]} for name, side in result.sides.items()
    }
    return {"title": result.comparison.title, "unit": result.comparison.unit, "sides": sides}


def _spread(values: Any) -> str:
    return f"{rounded(np.median(values))} ({rounded(values.min())} to {rounded(values.max())})"
