"""Time series. `Scaler` is public, to bring a model's predictions back to the table's units."""

from feedline.series.scaler import Scaler

__all__ = ["Scaler"]
