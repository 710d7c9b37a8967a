"""Measurements as Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike


def rounded(value: float) -> str:
    """Three significant digits, which is more than the noise justifies."""
    value = float(f"{value:.3g}")
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def median_and_range(values: ArrayLike) -> str:
    lowest, median, highest = np.percentile(np.asarray(values, float), (0, 50, 100))
    return f"{rounded(median)} ({rounded(lowest)} to {rounded(highest)})"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def ratio_table(figures: Mapping[str, ArrayLike], pairs: Iterable[tuple[str, str]]) -> str:
    """Each ratio is taken round by round."""
    rows = [(first, second, median_and_range(np.divide(figures[first], figures[second]))) for first, second in pairs]
    return markdown_table(("contender", "against", "ratio"), rows)


def print_rounds(unit: str, figures: Mapping[str, ArrayLike], pairs: Iterable[tuple[str, str]]) -> None:
    rows = [(name, median_and_range(values)) for name, values in figures.items()]
    print(f"\n{markdown_table(('contender', unit), rows)}\n\n{ratio_table(figures, pairs)}")
