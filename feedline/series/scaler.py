"""The scaling that a pipeline applies to each column, and its inverse."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline.errors import ConfigError
from feedline.utils.formatting import column_name


class Scaler:
    """`(value - center) / spread` for each column. `builder.scaler()` gives the one that matches a pipeline.

    `inputs` and `targets` name the columns that `scale` and `unscale` expect by default.
    """

    def __init__(
        self,
        *,
        columns: Sequence[str],
        center: ArrayLike,
        spread: ArrayLike,
        inputs: Sequence[str] | None = None,
        targets: Sequence[str] | None = None,
    ) -> None:
        self.columns = list(columns)
        self._center = np.asarray(center, np.float64)
        self._spread = np.asarray(spread, np.float64)
        if {self._center.shape, self._spread.shape} != {(len(columns),)} or not (self._spread > 0).all():
            raise ConfigError(f"Scaler: give a center and a positive spread for each of the {len(columns)} columns")
        self.inputs, self.targets = (
            [self.columns[n] for n in self._places(part or columns)] for part in (inputs, targets)
        )

    def scale(self, values: ArrayLike, columns: Sequence[str] | None = None) -> NDArray[np.float32]:
        """From the table's units to the model's. The last axis holds `columns`, by default a window's inputs."""
        values, center, spread = self._aligned(values, columns or self.inputs)
        return np.asarray((values - center) * (1 / spread), np.float32)

    def unscale(self, values: ArrayLike, columns: Sequence[str] | None = None) -> NDArray[np.float64]:
        """The other way. By default, the last axis holds a window's targets."""
        values, center, spread = self._aligned(values, columns or self.targets)
        return np.asarray(values * spread + center)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, to save beside a model: `Scaler(**saved)` is the same scaler."""
        numbers = {"center": self._center.tolist(), "spread": self._spread.tolist()}
        return {"columns": self.columns, **numbers, "inputs": self.inputs, "targets": self.targets}

    def _places(self, names: Sequence[str]) -> list[int]:
        known = {column_name(name): number for number, name in enumerate(self.columns)}
        names = [names] if isinstance(names, str) else names
        if strangers := [name for name in names if column_name(name) not in known]:
            raise ConfigError(f"there is no column {strangers[0]!r}; use one of: {', '.join(self.columns):.300}")
        return [known[column_name(name)] for name in names]

    def _aligned(self, values: ArrayLike, names: Sequence[str]) -> tuple[NDArray[np.float64], Any, Any]:
        places = self._places(names)
        numbers = np.asarray(values, np.float64)
        if len(places) > 1 and numbers.shape[-1:] != (len(places),):
            raise ConfigError(
                f"values have the shape {numbers.shape}, not {len(places)} columns; name theirs in `columns`"
            )
        return numbers, self._center[places], self._spread[places]
