"""The types that describe a comparison."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from comparisons.inputs import Inputs

THIS_CHECKOUT = Path(__file__).resolve().parents[3]

Variants = Mapping[str, Callable[[], Iterable[Any]]]
"""The settings to try for a contender, by name. Each starts an endless stream of batches, or of finished jobs."""


@dataclass(frozen=True)
class Contender:
    """One row of a table: feedline, another library, or a reference such as memcpy."""

    name: str
    function: str
    """`module:function` in this folder, which takes `Inputs` and the options, and returns `Variants`."""
    options: Mapping[str, Any] = field(default_factory=dict)
    cores: int | None = None
    beside_busy_thread: bool = False
    checkout: Path = field(default=THIS_CHECKOUT, repr=False)
    """Where its process imports feedline from."""

    @property
    def module(self) -> str:
        return self.function.partition(":")[0]

    @property
    def is_feedline(self) -> bool:
        return self.module == "with_feedline"

    @property
    def is_reference(self) -> bool:
        return self.module == "references"


@dataclass(frozen=True)
class Comparison:
    """One table: contenders that do the same work."""

    title: str
    unit: str
    amount: Callable[[Any], float]
    """How many units one output holds."""
    check: Callable[[Inputs, Any], None] | None
    """Raises unless an output is what every contender must give. References are not checked."""
    contenders: list[Contender]
    ratios: list[tuple[str, str]]
    """The pairs of contenders whose rates are divided."""
    times: Literal["batches", "jobs", "commands"] = "batches"
    """Jobs take long, and get fewer rounds. Commands are reported in seconds rather than as a rate."""

    def only(self, pattern: str) -> "Comparison":
        contenders = [contender for contender in self.contenders if re.search(pattern, contender.name)]
        names = {contender.name for contender in contenders}
        return replace(self, contenders=contenders, ratios=[pair for pair in self.ratios if names.issuperset(pair)])
