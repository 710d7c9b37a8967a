"""Small SVG charts for the report. Every label is escaped here."""

import math
from collections.abc import Mapping, Sequence

from feedline.metrics.markup import bar, text

_WIDTH = 760
_HEIGHT = 190
_LEFT = 48
_RIGHT = 20
_TOP = 10
_BOTTOM = 26
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#888888", "#a05fd0")


def over_time(label: str, ends: Sequence[float], series: Mapping[str, Sequence[float]], top: float = 0) -> str:
    """Each value holds from the end of the interval before it to its own, in seconds."""
    top = max(top, *(max(values) for values in series.values())) or 1.0
    levels = _ticks(top, 4, beyond=True)
    unit, scale = ("h", 3600) if ends[-1] > 3 * 3600 else ("min", 60) if ends[-1] > 300 else ("s", 1)

    def x(seconds: float) -> str:
        return f"{_LEFT + seconds / ends[-1] * (_WIDTH - _LEFT - _RIGHT):.1f}"

    def y(value: float) -> str:
        return f"{_HEIGHT - _BOTTOM - value / levels[-1] * (_HEIGHT - _TOP - _BOTTOM):.1f}"

    parts = [f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{text(label)}">']
    for level in levels:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(level)}H{_WIDTH - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(level)}" dy="4" text-anchor="end">{level:g}</text>')
    for tick in _ticks(ends[-1] / scale, 8, beyond=False):
        parts.append(f'<text x="{x(tick * scale)}" y="{_HEIGHT - 8}" text-anchor="middle">{tick:g} {unit}</text>')
    legend = []
    for number, (name, values) in enumerate(series.items()):
        colour = _COLOURS[number % len(_COLOURS)]
        steps = "".join(f"V{y(value)}H{x(end)}" for end, value in zip(ends, values, strict=True))
        parts.append(f'<path class="line" stroke="{colour}" d="M{_LEFT} {y(values[0])}{steps}"/>')
        legend.append(f'<span><i style="background:{colour}"></i>{text(name)}</span>')
    return f'<p class="legend">{" ".join(legend)}</p>{"".join(parts)}</svg>'


def bars(rows: Sequence[tuple[str, float, str]]) -> str:
    """Each row is a name, a fraction and a figure."""
    cells = (
        f'<tr><th scope="row">{text(name)}</th>{bar(fraction)}<td class="number">{text(figure)}</td></tr>'
        for name, fraction, figure in rows
    )
    return f"<table>{''.join(cells)}</table>"


def _ticks(top: float, max_count: int, *, beyond: bool) -> list[float]:
    power = 10 ** math.floor(math.log10(top / max_count))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * max_count >= top)
    return [step * number for number in range((math.ceil if beyond else math.floor)(top / step) + 1)]
