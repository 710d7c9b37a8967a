"""One case to one stored example: fill, reorient, crop, resample, scale, narrow."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.preprocess.preprocessor import CHECK, LOSS, Converted
from feedline.preprocess.sources.python_source import texts_and_arrays
from feedline.preprocess.volume import geometry
from feedline.preprocess.volume.assemble import read_label, read_points
from feedline.preprocess.volume.cases import VolumeSource
from feedline.preprocess.volume.geometry import Voxels
from feedline.preprocess.volume.intensity import Mask, as_stored, rescaled
from feedline.preprocess.volume.scan import Affine, Scan, check_size
from feedline.preprocess.volume.statistics import totals_of
from feedline.runtime.user_functions import TransformError, Values, taken
from feedline.store.example import Example, Payload
from feedline.volume.config import ForegroundCrop, VolumeSettings
from feedline.volume.points import Points, moved

_FOREGROUND_VOXELS = 4096
_WIDER_DTYPE = "scale it with `preprocess.volume.intensity`, or choose a wider `dtype`"


@dataclass
class _Volume:
    image: Voxels
    label: Voxels | None
    missing: Mask | None
    """The voxels that were not finite."""
    points: Points
    affine: Affine

    def move(self, affine: Affine, image: Voxels, move_exactly: Callable[[Voxels], Voxels]) -> None:
        self.points = moved(self.points, np.linalg.inv(affine) @ self.affine)
        self.image = image
        self.affine = affine
        self.label, self.missing = (None if part is None else move_exactly(part) for part in (self.label, self.missing))


def convert(
    source: VolumeSource, scan: Scan, settings: VolumeSettings, transform: Callable[[Values], Values] | None
) -> Converted:
    dtype = np.dtype(settings.dtype)
    label = read_label(source, scan, settings)
    volume = _Volume(scan.voxels, label, None, read_points(source, scan, label, settings), scan.affine)
    notes = scan.notes + _doubts(source, scan, settings)
    if volume.image.dtype.kind == "f" and not (finite := np.isfinite(volume.image)).all():
        volume.image = np.where(finite, volume.image, 0)
        volume.missing = ~finite
        notes.append(f"{CHECK}volumes with NaN or infinite voxels, which were set to 0")
    if volume.image.dtype == np.float64 and (settings.spacing or settings.intensity):
        volume.image = as_stored(source.path, volume.image, np.dtype(np.float32), "scale it down")

    if settings.orientation and geometry.orientation_of(volume.affine) != settings.orientation:
        _reorient(volume, settings.orientation)
        notes.append("volumes reoriented")
    if settings.crop_foreground:
        _crop(volume, settings.crop_foreground)
    resampled = bool(settings.spacing and _resample(volume, settings.spacing, source.path))
    if resampled:
        notes.append("volumes resampled")
    if settings.intensity:
        volume.image = rescaled(volume.image, volume.missing, settings.intensity, dtype)
    if transform:
        _transform(volume, source, transform, np.dtype(settings.label_dtype))
    image = as_stored(source.path, volume.image, dtype, _WIDER_DTYPE)
    if not (
        resampled or settings.intensity or np.can_cast(volume.image.dtype, dtype) or np.array_equal(image, volume.image)
    ):
        notes.append(f"{LOSS if dtype.kind in 'iu' else ''}volumes with values rounded to {dtype}")
    low = float(image.min())
    high = float(image.max())
    if low == high:
        notes.append(f"{CHECK}volumes in which every voxel has the same value")

    # Every example has every array, empty where it does not apply, since a shard has one schema.
    arrays: dict[str, Payload] = {
        "image": image,
        "affine": volume.affine,
        "source_affine": scan.affine,
        "label": np.empty((0, 0, 0), settings.label_dtype)
        if volume.label is None
        else geometry.in_c_order(volume.label, volume.label.dtype),
        "landmarks": volume.points,
        "foreground": _foreground(image, volume.label, volume.points),
    }
    labels: dict[str, str | int] = {
        **source.labels,
        "voxels": image.size,
        "peak": min(math.ceil(max(high, -low)), 2**62),
    }
    return Converted(
        Example(source.id, labels, arrays), totals_of(image), list(dict.fromkeys(notes)), ("affine", "landmarks")
    )


def _transform(
    volume: _Volume, source: VolumeSource, transform: Callable[[Values], Values], label_dtype: np.dtype[Any]
) -> None:
    given = {"image": volume.image, "affine": volume.affine, "label": volume.label}
    given["landmarks"] = volume.points if len(volume.points) else None
    copies = {key: np.array(value) for key, value in given.items() if value is not None}
    result = taken(transform({"id": source.id, **copies}), list(given), "image")
    arrays = texts_and_arrays(result, source.path)[1]
    image = arrays.get("image", np.empty(0))
    label = arrays.get("label")
    affine = arrays.get("affine", volume.affine)
    points = arrays.get("landmarks", np.empty((0, 3)))
    faults = {
        "image": image.ndim != 4 or not image.size,
        "label": label is not None and (label.shape != image.shape[:3] or label.dtype.kind == "f"),
        "affine": affine.shape != (4, 4),
        "landmarks": points.shape[1:] != (3,),
    }
    if wrong := [key for key, array in arrays.items() if faults[key] or not np.isfinite(array).all()]:
        raise TransformError(
            f"a transform gave {source.id!r} an unusable {wrong[0]!r} of shape {arrays[wrong[0]].shape}; return finite "
            "values: image [X, Y, Z, C], whole numbers as label [X, Y, Z], affine [4, 4] and landmarks [N, 3]"
        )
    volume.image = image
    volume.affine = affine.astype(float)
    volume.points = points.astype(float)
    volume.label = None if label is None else as_stored(source.path, label, label_dtype, "choose a wider `label_dtype`")


def _doubts(source: VolumeSource, scan: Scan, settings: VolumeSettings) -> list[str]:
    doubts = []
    if geometry.is_skewed(scan.affine):
        doubts.append(f"{CHECK}volumes whose axes are not at right angles, kept so in `affine`")
    in_world = source.landmarks is not None and source.landmarks.space != "voxel"
    if not scan.placed and (settings.orientation or settings.spacing or in_world):
        doubts.append(f"{CHECK}files that do not say how they lie in the scanner, so that a default was assumed")
    return doubts


def _reorient(volume: _Volume, orientation: str) -> None:
    old = volume.affine
    image, affine = geometry.reorient(volume.image, old, orientation)
    volume.move(affine, image, lambda voxels: geometry.reorient(voxels, old, orientation)[0])


def _crop(volume: _Volume, settings: ForegroundCrop) -> None:
    """Labels and landmarks always stay inside."""
    above = volume.image.min(axis=(0, 1, 2)) if settings.above is None else settings.above
    bright = volume.image > above if volume.missing is None else (volume.image > above) & ~volume.missing
    mask = np.any(bright, axis=3) if volume.label is None else np.any(bright, axis=3) | (volume.label != 0)
    margin = np.ceil(settings.margin_mm / geometry.spacing_of(volume.affine) - 1e-4).astype(np.int64)
    starts, stops = geometry.bounding_box(mask, volume.points, margin)
    box = tuple(map(slice, starts, stops))
    shift = np.eye(4)
    shift[:3, 3] = starts
    volume.move(volume.affine @ shift, volume.image[box], lambda voxels: voxels[box])


def _resample(volume: _Volume, spacing: tuple[float, float, float], path: str) -> bool:
    grid = geometry.Resampling(volume.image.shape, volume.affine, spacing)
    if grid.axes:
        check_size(path, [*grid.shape, volume.image.shape[3]])
        volume.move(grid.affine, grid.linear(volume.image), grid.nearest)
    return bool(grid.axes)


def _foreground(image: Voxels, label: Voxels | None, points: Points) -> NDArray[np.int32]:
    """A sample of the voxels that foreground patches are centred on: of the label, else landmarks, else all but air."""
    if label is None and len(points):
        return np.clip(np.rint(points), 0, np.array(image.shape[:3]) - 1).astype(np.int32)
    places = np.flatnonzero(image[..., 0] > image[..., 0].min() if label is None else label != 0)
    if len(places) > _FOREGROUND_VOXELS:
        # Steps of the golden ratio spread evenly, and never fall in with the length of a row.
        shares = np.sort(np.arange(_FOREGROUND_VOXELS) * ((5**0.5 - 1) / 2) % 1)
        places = places[(shares * len(places)).astype(np.int64)]
    return np.stack(np.unravel_index(places, image.shape[:3]), axis=1).astype(np.int32)
