"""What is compared."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from comparisons.inputs import Inputs

Tunings = Mapping[str, Callable[[], Iterable[Any]]]
"""Each starts an endless run of outputs: batches, or the results of whole jobs."""


@dataclass(frozen=True)
class Side:
    name: str
    function: str
    """`module:function` in this folder, which takes `Inputs` and the options, and returns `Tunings`."""
    options: Mapping[str, Any] = field(default_factory=dict)
    cores: int | None = None
    beside_busy_thread: bool = False

    @property
    def module(self) -> str:
        return self.function.partition(":")[0]


@dataclass(frozen=True)
class Comparison:
    title: str
    unit: str
    amount: Callable[[Any], float]
    """Of work in one output."""
    check: Callable[[Inputs, Any], None] | None
    """Raises unless an output is what every side must give. The bare machine's sides are exempt."""
    sides: list[Side]
    ratios: list[tuple[str, str, float | None]]
    """Two sides, and the least that the first one's rate should be as a multiple of the second's."""
    whole_jobs: bool = False

    def only(self, pattern: str) -> "Comparison":
        sides = [side for side in self.sides if re.search(pattern, side.name)]
        names = {side.name for side in sides}
        return replace(self, sides=sides, ratios=[ratio for ratio in self.ratios if names >= set(ratio[:2])])
