"""Timing in alternating rounds, so that a noisy minute affects every contender alike."""

import argparse
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

# More than any contender prefetches. A round discards this many first, so that it times no batch that was made earlier.
WARM_UP_BATCHES = 12


def add_round_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=9, help="how often each contender is timed (default: 9)")
    parser.add_argument("--seconds", type=float, default=1, help="the minimum length of each timing (default: 1)")


def alternate(names: Iterable[str], measure: Callable[[str], T], rounds: int) -> dict[str, list[T]]:
    """Measures each name once a round. Every other round runs in reverse order, which cancels a steady drift."""
    results: dict[str, list[T]] = {name: [] for name in names}
    for number in range(rounds):
        for name in reversed(results) if number % 2 else results:
            results[name].append(measure(name))
    return results


def discard_prefetched(batches: Iterator[Any]) -> None:
    for _ in range(WARM_UP_BATCHES):
        next(batches)


def consume(
    outputs: Iterator[T], min_seconds: float, min_outputs: int, amount_of: Callable[[T], float]
) -> tuple[float, float]:
    """Takes outputs until both minimums are reached. Returns their total amount, and the seconds that it took."""
    count = 0
    amount = 0.0
    started = time.perf_counter()
    while count < min_outputs or time.perf_counter() - started < min_seconds:
        count += 1
        amount += amount_of(next(outputs))
    return amount, time.perf_counter() - started


def endless(epoch: Iterable[T]) -> Iterator[T]:
    return itertools.chain.from_iterable(itertools.repeat(epoch))
