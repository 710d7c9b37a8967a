"""Config sections that belong to time series."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from feedline.config.values import Count, Names, Positive, Section

_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}


def _parse_span(value: Any) -> float:
    match = re.fullmatch(rf"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)\s*({'|'.join(_SECONDS)})?", str(value).strip().lower())
    if not match:
        raise ValueError("write a span such as 90s, 15min, 2h or 4d, or a plain number where times are numbers")
    return float(match[1]) * _SECONDS[match[2] or "s"]


class SeriesSettings(Section):
    columns: Names | None = None
    time: Names | None = None
    id: str | None = None
    decimal: Literal["point", "comma"] | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    missing: Literal["skip", "forward"] = "skip"
    missing_values: list[str] = Field(default_factory=list)
    max_gap: Annotated[float, BeforeValidator(_parse_span), Field(gt=0)] | None = None


class WindowSettings(Section):
    length: Positive
    horizon: Annotated[Count, Field(lt=2**31)] = 1
    gap: Annotated[Count, Field(lt=2**31)] = 0
    stride: Positive = 1
    every: Positive = 1
    inputs: Names | None = None
    targets: Names | None = None
    lead_in: bool = False

    @property
    def input_span(self) -> int:
        """Rows from the first input to the last."""
        return (self.length - 1) * self.every + 1

    @property
    def first_target(self) -> int:
        return self.length * self.every + self.gap

    @property
    def span(self) -> int:
        return self.first_target + (self.horizon - 1) * self.every + 1 if self.horizon else self.input_span
