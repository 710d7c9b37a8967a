"""Runs the user's `preprocess.transforms` on a volume, and checks that what they return still fits together."""

from typing import Any

import numpy as np

from feedline.preprocess.sources.discovery import CHECK
from feedline.preprocess.sources.python_source import texts_and_arrays
from feedline.preprocess.transforms import Transforms
from feedline.preprocess.volume.cases import VolumeSource
from feedline.preprocess.volume.geometry import Voxels
from feedline.preprocess.volume.intensity import as_stored
from feedline.preprocess.volume.scan import Affine
from feedline.preprocess.volume.volume import Volume
from feedline.runtime.user_functions import TransformError
from feedline.volume.points import Points, moved


def apply_transforms(
    volume: Volume, source: VolumeSource, transforms: Transforms, label_dtype: np.dtype[Any]
) -> list[str]:
    """Returns notes."""
    given = {"image": volume.image, "affine": volume.affine, "label": volume.label, "target": volume.target}
    given["landmarks"] = volume.points if len(volume.points) else None
    copies = {key: np.array(value) for key, value in given.items() if value is not None}
    result = transforms({"id": source.id, **copies})
    _, arrays = texts_and_arrays(result, source.path)
    image = arrays.get("image", np.empty(0))
    label = arrays.get("label")
    target = arrays.get("target")
    affine = arrays.get("affine", volume.affine)
    points = arrays.get("landmarks", np.empty((0, 3)))
    faults = {
        "image": image.ndim != 4 or not image.size,
        "label": label is not None and (label.shape != image.shape[:3] or label.dtype.kind == "f"),
        "target": target is not None and (target.ndim != 4 or target.shape[:3] != image.shape[:3]),
        "affine": affine.shape != (4, 4),
        "landmarks": points.shape[1:] != (3,),
    }
    if wrong := [key for key, array in arrays.items() if faults[key] or not np.isfinite(array).all()]:
        raise TransformError(
            f"a transform gave {source.id!r} an unusable {wrong[0]!r} of shape {arrays[wrong[0]].shape}; return finite "
            "values: image and target [X, Y, Z, C], whole numbers as label [X, Y, Z], affine [4, 4] and "
            "landmarks [N, 3]"
        )
    notes = []
    if image.shape[:3] != volume.image.shape[:3] and not _starts_alike(volume, image, label):
        change = f"a transform changed the shape of {source.id!r} from {volume.image.shape[:3]} to {image.shape[:3]}"
        if not np.array_equal(affine, volume.affine):
            _check_points_moved(volume, affine, points, change)
        elif result.get("affine") is None or result["affine"] is copies["affine"]:
            raise TransformError(
                f"{change} and kept its `affine`, so that its voxels would map to the wrong places in the scan; "
                "return the affine of the new grid, or use `preprocess.volume.spacing` or `crop_foreground`"
            )
        else:  # It may have been worked out, as for a crop that begins at the first voxel.
            notes.append(f"{CHECK}volumes to which a transform gave another shape and an equal `affine`")
    volume.image = image
    volume.target = target
    volume.affine = affine.astype(float)
    volume.points = points.astype(float)
    volume.label = None if label is None else as_stored(source.path, label, label_dtype, "choose a wider `label_dtype`")
    return notes


def _starts_alike(volume: Volume, image: Voxels, label: Voxels | None) -> bool:
    """Whether the new voxels are the old ones, cropped or padded at the far ends only. That leaves the affine right."""
    corner = tuple(map(slice, np.minimum(volume.image.shape[:3], image.shape[:3])))
    return any(
        old is not None and new is not None and np.ptp(old[corner]) and np.array_equal(old[corner], new[corner])
        for old, new in ((volume.image, image), (volume.label, label))
    )


def _check_points_moved(volume: Volume, affine: Affine, points: Points, change: str) -> None:
    if len(points) and np.array_equal(points, volume.points):
        expected = moved(points, np.linalg.pinv(affine) @ volume.affine)
        if np.abs(expected - points).max() > 0.5:
            raise TransformError(f"{change} and kept its `landmarks`, which are in voxels; move them to the new grid")
