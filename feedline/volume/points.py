"""Maps points between the voxels of a stored volume, those of its source file, and the scanner's millimetres."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline.errors import ConfigError

Points = NDArray[np.float64]


class SourcePoints(NamedTuple):
    """Points in the coordinates of a volume's source file, as `to_source` returns them.

    Attributes:
        voxel: [..., 3] indices into the source file's array, counted from 0 and not rounded. For DICOM they are the
            column, the row, and the slice along the normal.
        mm: [..., 3] RAS millimetres. For the LPS of DICOM and ITK, negate the first two.

    Example:
        >>> voxel, mm = feedline.volume.to_source(dataset[0], [10, 20, 5])
    """

    voxel: Points
    mm: Points


def moved(points: Points, matrix: NDArray[Any]) -> Points:
    """Apply a 4 by 4 affine to points [..., 3]."""
    return np.asarray(points @ matrix[:3, :3].T + matrix[:3, 3])


def to_source(example: Mapping[str, Any], points: ArrayLike, *, transform: ArrayLike | None = None) -> SourcePoints:
    """Map points from a stored volume back to the file that it was made from.

    This undoes preprocessing's reorientation, resampling and cropping.

    Args:
        example: An example of a volume dataset, as `dataset[row]` gives it.
        points: [..., 3] voxel coordinates in `example["image"]`, or in a patch if `transform` is given.
        transform: For points in a patch, that row of the batch's `transform`, a 4 by 4 matrix. It does not
            hold an `elastic` warp, so map only patches without one, as those of every split but train are.

    Returns:
        The points in the source file's voxels and in millimetres, each with the shape of `points`.

    Raises:
        ConfigError: If `example` is not a volume, or `points` or `transform` has the wrong shape.

    Example:
        >>> example = dataset[int(batch["index"][0])]
        >>> found = feedline.volume.to_source(example, batch["landmarks"][0], transform=batch["transform"][0])
        >>> millimetres = found.mm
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
