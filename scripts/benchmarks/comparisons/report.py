"""A comparison's result as Markdown or JSON."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from comparisons.definitions import Comparison
from comparisons.measure import Result
from tables import markdown_table, median_and_range, ratio_table, rounded


def unit_of(comparison: Comparison) -> str:
    return "seconds" if comparison.times == "commands" else f"{comparison.unit} per second"


def figures_of(comparison: Comparison, rates: NDArray[np.float64]) -> NDArray[np.float64]:
    return 1 / rates if comparison.times == "commands" else rates


def as_markdown(result: Result) -> str:
    comparison, measurements = result
    header = ("contender", unit_of(comparison), "CPU ms for each", "peak MB", "fastest settings")
    rows = [
        (
            name,
            median_and_range(figures_of(comparison, measurement.rates)),
            rounded(measurement.cpu_seconds_per_unit * 1e3),
            rounded(measurement.peak_bytes / 1e6),
            measurement.variant,
        )
        for name, measurement in measurements.items()
    ]
    parts = [f"## {comparison.title}", markdown_table(header, rows)]
    if comparison.ratios:
        parts.append(ratio_table({name: each.rates for name, each in measurements.items()}, comparison.ratios))
    return "\n\n".join(parts) + "\n"


def as_dict(result: Result) -> dict[str, Any]:
    contenders = {
        name: measurement._asdict() | {"timings": [timing._asdict() for timing in measurement.timings]}
        for name, measurement in result.measurements.items()
    }
    return {"title": result.comparison.title, "unit": result.comparison.unit, "contenders": contenders}
