"""Time series. `Scaler` is public, to bring a model's predictions back to the table's units."""

from typing import TYPE_CHECKING

from feedline.utils.lazy import lazy_attributes

if TYPE_CHECKING:
    from feedline.series.scaler import Scaler

__all__ = ["Scaler"]
__getattr__ = lazy_attributes(__name__, {"Scaler": "scaler"})
