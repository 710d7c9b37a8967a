"""Points between the voxels of a stored volume, those of its source file, and the scanner's millimetres."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline.errors import ConfigError

Points = NDArray[np.float64]


class SourcePoints(NamedTuple):
    voxel: Points
    """In the source file's array, counted from 0. For DICOM: column, row, and slice along the normal."""
    mm: Points
    """RAS millimetres. For DICOM's and ITK's LPS, negate the first two."""


def moved(points: Points, matrix: NDArray[Any]) -> Points:
    """Points [..., 3] through a 4 by 4 affine."""
    result: Points = points @ matrix[:3, :3].T + matrix[:3, 3]
    return result


def to_source(example: Mapping[str, Any], points: ArrayLike, *, transform: ArrayLike | None = None) -> SourcePoints:
    """Map points [..., 3] from the voxels of `example["image"]` back to the file that it was made from.

    For points in a patch, pass that row of the batch's `transform`.
    """
    voxels = np.asarray(points, np.float64)
    if voxels.shape[-1:] != (3,):
        raise ConfigError(f"to_source: points has shape {voxels.shape}; give x, y and z along its last axis")
    if "source_affine" not in example:
        raise ConfigError("to_source: give an example of a volume dataset, as in dataset[batch['index'][0]]")
    if transform is not None:
        matrix = np.asarray(transform, np.float64)
        if matrix.shape != (4, 4):
            raise ConfigError(f"to_source: transform has shape {matrix.shape}; give one row, batch['transform'][0]")
        voxels = moved(voxels, matrix)
    mm = moved(voxels, example["affine"])
    return SourcePoints(moved(mm, np.linalg.inv(example["source_affine"])), mm)
