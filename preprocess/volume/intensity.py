"""Scales a volume's values, and fits them into the stored dtype."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.config.volume import Intensity
from feedline.errors import BadFile

Voxels = NDArray[Any]
Mask = NDArray[np.bool_]


def rescaled(voxels: Voxels, missing: Mask | None, settings: Intensity, dtype: np.dtype[Any]) -> NDArray[np.float32]:
    """Each channel on its own. Voxels that are missing, or zero under `nonzero`, play no part and become zero."""
    top = np.iinfo(dtype).max if dtype.kind in "iu" else 1
    out = np.empty(voxels.shape, np.float32)
    for channel in range(voxels.shape[3]):
        values = np.array(voxels[..., channel], np.float32, order="C")
        ignored = values == 0 if settings.nonzero else None
        if missing is not None:
            ignored = missing[..., channel] if ignored is None else ignored | missing[..., channel]
        counted = values.reshape(-1) if ignored is None else values[~ignored]
        if counted.size and settings.zscore:
            mean, deviation = float(counted.mean(dtype=np.float64)), float(counted.std(dtype=np.float64))
            values = (values - mean) / (deviation or 1)
        elif counted.size:
            low, high = settings.window or map(float, np.percentile(counted, settings.percentiles or ()))
            # Where nearly all voxels are equal, the few above them are all that there is to see.
            values = (
                (np.clip(values, low, high) - low) / (high - low) if high > low else (values > low).astype(np.float32)
            )
            values = np.minimum(values, 1, out=values) * top
        if ignored is not None:
            values[ignored] = 0
        out[..., channel] = values
    return out


def as_stored(path: str, voxels: Voxels, dtype: np.dtype[Any], way_out: str) -> Voxels:
    """Rounded to the nearest value of `dtype`. Values beyond its range reject the file; they are never clipped."""
    if dtype.kind in "iu" and voxels.dtype.kind == "f":
        voxels = np.rint(voxels)
    if not np.can_cast(voxels.dtype, dtype):
        limits = np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype)
        low, high = float(voxels.min()), float(voxels.max())
        if not float(limits.min) <= low <= high <= float(limits.max):
            raise BadFile(path, f"holds values from {low:g} to {high:g}, which do not fit {dtype}; {way_out}")
    return np.ascontiguousarray(voxels, dtype)
