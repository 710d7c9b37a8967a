"""Times sides in turns within one process, for those that must share a GPU's context."""

import argparse
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from feedline.utils.formatting import table

# More than any side prefetches, so that none is timed on batches that it made during another's turn.
_DRAINED = 12


def add_turn_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=9, help="turns that each side gets (default: 9)")
    parser.add_argument("--seconds", type=float, default=1, help="least length of a turn (default: 1)")


def endless(epoch: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from epoch


def batches_per_second(side: Iterator[Any], seconds: float) -> float:
    for _ in range(_DRAINED):
        next(side)
    started = time.perf_counter()
    count = 0
    while count < _DRAINED or time.perf_counter() - started < seconds:
        next(side)
        count += 1
    rate = count / (time.perf_counter() - started)
    time.sleep(min(_DRAINED / rate, seconds))  # Its workers refill their queue now, not in the next side's turn.
    return rate


def take_turns(sides: Mapping[str, Iterator[Any]], arguments: argparse.Namespace) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(arguments.rounds):
        for name in reversed(list(sides)) if turn % 2 else sides:
            rates[name].append(batches_per_second(sides[name], arguments.seconds))
    return rates


def show(unit: str, figures: Mapping[str, Any], ratios: Iterable[tuple[str, str]], digits: int = 0) -> None:
    rows = [
        (name, *(f"{pick(each):,.{digits}f}" for pick in (statistics.median, min, max)))
        for name, each in figures.items()
    ]
    print(f"\n{table((unit, 'median', 'lowest', 'highest'), rows)}\n")
    for first, second in ratios:
        each = np.divide(figures[first], figures[second])
        print(f"{first} / {second}: {np.median(each):.3f} ({each.min():.3f} to {each.max():.3f})")
