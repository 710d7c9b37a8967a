"""The scaling that a pipeline applies to each column, and its inverse."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline.errors import ConfigError
from feedline.utils.formatting import column_name


class Scaler:
    """Scales each column as `(value - center) / spread`. `builder.scaler()` gives the one that matches a pipeline.

    Args:
        columns: The names of all columns.
        center: What is subtracted from each column, such as its mean.
        spread: What each column is then divided by, such as its standard deviation.
        inputs: The columns that `scale` expects by default. All, if not given.
        targets: The columns that `unscale` expects by default. All, if not given.

    Attributes:
        columns: The names of all columns.
        inputs: The names of a window's input columns, in order.
        targets: The names of a window's target columns, in order.

    Raises:
        ConfigError: If a column lacks a center or a positive spread, or `inputs` or `targets` names an unknown one.

    Example:
        >>> scaler = feedline.series.Scaler(columns=["load", "heat"], center=[10, 0], spread=[2, 4], targets=["load"])
        >>> scaler.scale([14, 2]).tolist()
        [2.0, 0.5]
        >>> scaler.unscale([2.0]).tolist()
        [14.0]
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
        self.inputs = [self.columns[number] for number in self._positions(inputs or columns)]
        self.targets = [self.columns[number] for number in self._positions(targets or columns)]

    def scale(self, values: ArrayLike, columns: Sequence[str] | None = None) -> NDArray[np.float32]:
        """Convert values from the table's units to the model's.

        Args:
            values: An array whose last axis holds the columns. For a single column it may have any shape.
            columns: The names of those columns. By default `inputs`.

        Returns:
            The scaled values, as float32.

        Raises:
            ConfigError: If a column is unknown, or the last axis has another length.
        """
        values, center, spread = self._aligned(values, columns or self.inputs)
        return np.asarray((values - center) * (1 / spread), np.float32)

    def unscale(self, values: ArrayLike, columns: Sequence[str] | None = None) -> NDArray[np.float64]:
        """Convert values from the model's units, such as its forecasts, back to the table's.

        Args:
            values: An array whose last axis holds the columns. For a single column it may have any shape.
            columns: The names of those columns. By default `targets`.

        Returns:
            The values in the table's units, as float64.

        Raises:
            ConfigError: If a column is unknown, or the last axis has another length.
        """
        values, center, spread = self._aligned(values, columns or self.targets)
        return np.asarray(values * spread + center)

    def to_dict(self) -> dict[str, Any]:
        """The constructor's arguments, to save beside a model.

        Returns:
            Plain JSON values. `Scaler(**saved)` is the same scaler.
        """
        numbers = {"center": self._center.tolist(), "spread": self._spread.tolist()}
        return {"columns": self.columns, **numbers, "inputs": self.inputs, "targets": self.targets}

    def _positions(self, names: Sequence[str]) -> list[int]:
        known = {column_name(name): number for number, name in enumerate(self.columns)}
        names = [names] if isinstance(names, str) else names
        if unknown := [name for name in names if column_name(name) not in known]:
            raise ConfigError(f"there is no column {unknown[0]!r}; use one of: {', '.join(self.columns):.300}")
        return [known[column_name(name)] for name in names]

    def _aligned(self, values: ArrayLike, names: Sequence[str]) -> tuple[NDArray[np.float64], Any, Any]:
        positions = self._positions(names)
        numbers = np.asarray(values, np.float64)
        if len(positions) > 1 and numbers.shape[-1:] != (len(positions),):
            raise ConfigError(
                f"values have the shape {numbers.shape}, not {len(positions)} columns; name theirs in `columns`"
            )
        return numbers, self._center[positions], self._spread[positions]
