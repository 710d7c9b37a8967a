"""Gives the sides of a comparison their turns, so that a noisy minute hurts them all."""

import contextlib
import hashlib
import sys
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from comparisons.inputs import Inputs
from comparisons.side_process import SideProcess, Turn
from comparisons.sides import Comparison, Side


class Measured(NamedTuple):
    tuning: str
    peak_bytes: int
    turns: list[Turn]

    @property
    def rates(self) -> NDArray[np.float64]:
        return np.array([turn.amount / turn.seconds for turn in self.turns])

    @property
    def cpu_seconds_a_unit(self) -> float:
        return float(np.median([turn.cpu_seconds / turn.amount for turn in self.turns]))


class Result(NamedTuple):
    comparison: Comparison
    sides: dict[str, Measured]


def compare(comparison: Comparison, inputs: Inputs, rounds: int, seconds: float) -> Result:
    tunings = {side.name: _best_tuning(comparison, side, inputs, seconds) for side in comparison.sides}
    with contextlib.ExitStack() as stack:
        processes = {}
        measured = {}
        for side in comparison.sides:
            process = processes[side.name] = SideProcess(comparison, side, inputs)
            stack.callback(process.close)
            process.call("start", tunings[side.name], watch_memory=True)
            process.call("turn", seconds, watch_memory=True)
            measured[side.name] = Measured(tunings[side.name], process.peak_bytes, [])
        for number in range(-(-rounds // 3) if comparison.whole_jobs else rounds):
            print(f"{comparison.title}: round {number + 1}", file=sys.stderr)
            for name in reversed(processes) if number % 2 else processes:
                measured[name].turns.append(processes[name].call("turn", seconds))
    return Result(comparison, measured)


def _best_tuning(comparison: Comparison, side: Side, inputs: Inputs, seconds: float) -> str:
    """In another process than the turns, whose memory must not count the making of data, nor the other tunings."""

    def tune() -> str:
        print(f"{comparison.title}: preparing and tuning {side.name}", file=sys.stderr)
        with contextlib.closing(SideProcess(comparison, side, inputs)) as process:
            return str(process.call("tune", seconds))

    key = hashlib.sha256(repr(side).encode()).hexdigest()[:16]
    return inputs.made(f"tuning-{key}", lambda path: path.write_text(tune())).read_text()
