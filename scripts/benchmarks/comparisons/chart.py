"""The results as one picture: a panel of bars for each comparison."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from comparisons.definitions import Contender
from comparisons.measure import Result
from tables import rounded

_COLOURS = {"with_feedline": "#1f6feb", "references": "#d0d7de"}
_PEER_COLOUR = "#6e7781"
_INCHES_PER_BAR = 0.23


def draw(results: list[Result], path: Path) -> None:
    shown = [result for result in results if any(map(_is_peer, result.comparison.contenders))]
    shown = shown or results
    bars = [len(result.measurements) for result in shown]
    figure = Figure((8, _INCHES_PER_BAR * (sum(bars) + 2 * len(bars))), layout="constrained")
    for panel, result in zip(figure.subplots(len(shown), height_ratios=bars, squeeze=False)[:, 0], shown, strict=True):
        _draw_panel(panel, result)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "feedline"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _is_peer(contender: Contender) -> bool:
    return not (contender.is_feedline or contender.is_reference)


def _draw_panel(panel: Any, result: Result) -> None:
    comparison, measurements = result
    low, median, high = np.transpose([np.percentile(each.rates, (0, 50, 100)) for each in measurements.values()])
    colours = [_COLOURS.get(contender.module, _PEER_COLOUR) for contender in comparison.contenders]
    bars = panel.barh(
        list(measurements), median, xerr=(median - low, high - median), color=colours, error_kw={"lw": 0.8}
    )
    panel.bar_label(bars, list(map(rounded, median)), padding=4, fontsize=8)
    panel.set_title(f"{comparison.title}: {comparison.unit} per second", loc="left", fontsize=9, fontweight="bold")
    panel.set(xticks=[], xlim=(0, 1.12 * high.max()), ylim=(len(measurements) - 0.5, -0.5))
    panel.tick_params(length=0, labelsize=8)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
