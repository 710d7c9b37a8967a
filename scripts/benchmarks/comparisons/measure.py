"""Runs a comparison: finds each contender's fastest settings, then times them all in alternating rounds."""

import contextlib
import hashlib
import sys
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from comparisons.definitions import Comparison, Contender
from comparisons.inputs import Inputs
from comparisons.process import ContenderProcess, Timing
from rounds import alternate


class Measurement(NamedTuple):
    variant: str
    peak_bytes: int
    timings: list[Timing]

    @property
    def rates(self) -> NDArray[np.float64]:
        return np.array([timing.amount / timing.seconds for timing in self.timings])

    @property
    def cpu_seconds_per_unit(self) -> float:
        return float(np.median([timing.cpu_seconds / timing.amount for timing in self.timings]))


class Result(NamedTuple):
    comparison: Comparison
    measurements: dict[str, Measurement]


def measure(comparison: Comparison, inputs: Inputs, rounds: int, seconds: float) -> Result:
    variants = {each.name: fastest_variant(comparison, each, inputs, seconds) for each in comparison.contenders}
    with contextlib.ExitStack() as stack:
        processes = {}
        for contender in comparison.contenders:
            process = stack.enter_context(contextlib.closing(ContenderProcess(comparison, contender, inputs)))
            process.call("start", variants[contender.name], watch_memory=True)
            process.call("time", seconds, watch_memory=True)
            processes[contender.name] = process
        timings = time_in_rounds(comparison, processes, rounds, seconds)
    return Result(
        comparison, {name: Measurement(variants[name], processes[name].peak_bytes, timings[name]) for name in timings}
    )


def time_in_rounds(
    comparison: Comparison, processes: dict[str, ContenderProcess], rounds: int, seconds: float
) -> dict[str, list[Timing]]:
    print(f"{comparison.title}: timing {rounds} rounds", file=sys.stderr)
    return alternate(processes, lambda name: processes[name].call("time", seconds), rounds)


def fastest_variant(comparison: Comparison, contender: Contender, inputs: Inputs, seconds: float) -> str:
    """Also makes the contender's inputs. A separate process does both, so that they do not count as its memory."""

    def tune() -> str:
        print(f"{comparison.title}: preparing and tuning {contender.name}", file=sys.stderr)
        with contextlib.closing(ContenderProcess(comparison, contender, inputs)) as process:
            return str(process.call("tune", seconds))

    key = hashlib.sha256(repr(contender).encode()).hexdigest()[:16]
    return inputs.cached(f"variant-{key}", lambda path: path.write_text(tune())).read_text()
