"""The results as one picture: a panel of bars for each comparison."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from comparisons.report import rounded
from comparisons.turns import Result

_COLOURS = {"ours": "#1f6feb", "bare": "#d0d7de"}
_PEER_COLOUR = "#6e7781"
_INCHES_A_BAR = 0.23


def draw(results: list[Result], path: Path) -> None:
    shown = [result for result in results if any(side.module.startswith("with_") for side in result.comparison.sides)]
    shown = shown or results
    bars = [len(result.sides) for result in shown]
    figure = Figure((8, _INCHES_A_BAR * (sum(bars) + 2 * len(bars))), layout="constrained")
    for panel, result in zip(figure.subplots(len(shown), height_ratios=bars, squeeze=False)[:, 0], shown, strict=True):
        _draw_panel(panel, result)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "feedline"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _draw_panel(panel: Any, result: Result) -> None:
    comparison, sides = result
    low, median, high = np.transpose([np.percentile(side.rates, (0, 50, 100)) for side in sides.values()])
    colours = [_COLOURS.get(side.module, _PEER_COLOUR) for side in comparison.sides]
    bars = panel.barh(list(sides), median, xerr=(median - low, high - median), color=colours, error_kw={"lw": 0.8})
    panel.bar_label(bars, list(map(rounded, median)), padding=4, fontsize=8)
    panel.set_title(f"{comparison.title}: {comparison.unit} a second", loc="left", fontsize=9, fontweight="bold")
    panel.set(xticks=[], xlim=(0, 1.12 * high.max()), ylim=(len(sides) - 0.5, -0.5))
    panel.tick_params(length=0, labelsize=8)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
