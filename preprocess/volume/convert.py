"""One case to one stored example: read its files onto one grid, then fill, reorient, crop, resample, scale, narrow."""

import math
from typing import cast

import numpy as np

from feedline.errors import BadFile
from feedline.preprocess.preprocessor import Converted
from feedline.preprocess.sources.discovery import CHECK, LOSS
from feedline.preprocess.transforms import Transforms
from feedline.preprocess.volume import geometry
from feedline.preprocess.volume.alignment import read_aligned
from feedline.preprocess.volume.cases import VolumeSource
from feedline.preprocess.volume.compression import compressed
from feedline.preprocess.volume.geometry import Voxels
from feedline.preprocess.volume.intensity import as_stored, rescaled
from feedline.preprocess.volume.label_maps import looks_like_label_map, read_label_map
from feedline.preprocess.volume.landmarks import Landmarks
from feedline.preprocess.volume.scan import LPS_TO_RAS, QFORM_SPACING_NOTE, Scan, read_scan
from feedline.preprocess.volume.statistics import foreground_summary, totals_of
from feedline.preprocess.volume.user_transforms import apply_transforms
from feedline.preprocess.volume.volume import Volume
from feedline.store.example import Example, Payload
from feedline.volume.config import VolumeSettings
from feedline.volume.foreground import foreground_places, sample_classes, sample_foreground
from feedline.volume.points import Points, moved

_WIDER_DTYPE = "scale it with `preprocess.volume.intensity`, or choose a wider `dtype`"
_EDGE_VOXELS = 0.5 + 1e-4
_FLOAT32 = np.dtype(np.float32)


def read_image(source: VolumeSource) -> Scan:
    scan = read_scan(source.images[0])
    if len(source.images) > 1:
        others = [read_aligned(scan, image, source.path)[0] for image in source.images[1:]]
        scan.voxels = np.concatenate([scan.voxels, *others], axis=3)
    return scan


def convert(
    source: VolumeSource, scan: Scan, settings: VolumeSettings, transforms: Transforms, *, has_targets: bool
) -> Converted:
    """`has_targets` says whether any case of the dataset has one."""
    dtype = np.dtype(settings.dtype)
    volume = _read_volume(source, scan, settings)
    notes = list(scan.notes)
    if not source.images[0].spooled and any(map(looks_like_label_map, np.moveaxis(scan.voxels, 3, 0))):
        notes.append(
            f"{CHECK}volumes that look like label maps and were taken as images; name them in "
            '`preprocess.source.labels`, as in `images: "{id}/ct.nii.gz"` with `labels: "{id}/seg.nii.gz"`'
        )
    if geometry.is_skewed(scan.affine):
        notes.append(f"{CHECK}volumes whose axes are not at right angles, kept so in `affine`")
    in_world = source.landmarks is not None and source.landmarks.space != "voxel"
    if not scan.has_position and (settings.orientation or settings.spacing or in_world):
        notes.append(f"{CHECK}files that do not say how they lie in the scanner, so that a default was assumed")
    if volume.image.dtype.kind == "f" and not (finite := np.isfinite(volume.image)).all():
        volume.image = np.where(finite, volume.image, 0)
        volume.missing = ~finite
        notes.append(f"{CHECK}volumes with NaN or infinite voxels, which were set to 0")
    if volume.image.dtype == np.float64 and (settings.spacing or settings.size or settings.intensity):
        volume.image = as_stored(source.path, volume.image, _FLOAT32, "scale it down")

    if settings.orientation and geometry.orientation_of(volume.affine) != settings.orientation:
        volume.reorient(settings.orientation)
        notes.append("volumes reoriented")
    if settings.crop_foreground:
        volume.crop_foreground(settings.crop_foreground)
    if settings.spacing:
        resampled = volume.resample(cast(tuple[float, float, float], settings.spacing), source.path)
    else:
        resampled = bool(settings.size and volume.resize(settings.size, source.path))
    if resampled:
        notes.append("volumes resampled")
    if settings.size and settings.spacing and volume.crop_centre(settings.size):
        notes.append(f"{LOSS}volumes from which `size` cut labelled voxels or landmarks; raise it, or `spacing`")
    if settings.intensity:
        volume.image = rescaled(volume.image, volume.missing, settings.intensity, dtype)
    if settings.size and (volume.shape != settings.size).any():
        volume.pad(settings.size, source.path, with_minimum=not settings.intensity)
    if transforms:
        notes += apply_transforms(volume, source, transforms, np.dtype(settings.label_dtype))

    image = as_stored(source.path, volume.image, dtype, _WIDER_DTYPE)
    is_computed = resampled or settings.intensity
    if not (is_computed or np.can_cast(volume.image.dtype, dtype) or np.array_equal(image, volume.image)):
        notes.append(f"{LOSS if dtype.kind in 'iu' else ''}volumes with values rounded to {dtype}")
    volume.image = image
    if has_targets and volume.target is None:
        volume.target = np.empty((0, 0, 0, 0), np.float32)
    return _stored(source, scan, volume, settings, notes)


def _read_volume(source: VolumeSource, scan: Scan, settings: VolumeSettings) -> Volume:
    """What was done to its files is added to the scan's notes."""
    label = read_label_map(source, scan, settings)
    target = None
    if source.targets:
        target = np.concatenate([read_aligned(scan, image, source.path)[0] for image in source.targets], axis=3)
        if not (finite := np.isfinite(target)).all():
            target = np.where(finite, target, 0)
            scan.notes.append(f"{CHECK}targets with NaN or infinite voxels, which were set to 0")
        target = as_stored(str(source.targets[0].path), target, _FLOAT32, "scale it down")
    _choose_spacing(scan, settings)
    points = _read_points(source, scan, label, settings)
    return Volume(scan.voxels, scan.affine, label, source.stored_ignore_label(settings), target, points)


def _stored(source: VolumeSource, scan: Scan, volume: Volume, settings: VolumeSettings, notes: list[str]) -> Converted:
    image = volume.image
    lows = [float(channel.min()) for channel in np.moveaxis(image, 3, 0)]
    high = float(image.max())
    if min(lows) == high:
        notes.append(f"{CHECK}volumes in which every voxel has the same value")
    label = None if volume.label is None else geometry.in_c_order(volume.label, volume.label.dtype)
    places = foreground_places(image, label, volume.ignore_label)
    if label is None and len(volume.points):
        foreground = np.clip(np.rint(volume.points), 0, volume.shape - 1).astype(np.int32)
    else:
        foreground = sample_foreground(places, image.shape)
    class_positions, class_counts = sample_classes(places, label)

    # Every example has every array, empty where it does not apply, since a shard has one schema.
    arrays: dict[str, Payload] = {
        "image": image,
        "affine": volume.affine,
        "source_affine": scan.affine,
        "label": np.empty((0, 0, 0), settings.label_dtype) if label is None else label,
        "landmarks": volume.points,
        "foreground": foreground,
    }
    if volume.target is not None:
        target = volume.target
        arrays["target"] = as_stored(source.path, target, _FLOAT32, "scale its target down") if target.size else target
    if settings.compress:
        arrays = compressed(arrays, settings.compress.tile)
    peak = min(math.ceil(max(high, -min(lows))), 2**62)
    summaries = {
        "source_shape": np.array(scan.voxels.shape[:3]),
        "source_has_position": np.array([scan.has_position]),
        "minimum": np.array(lows),
        "foreground_count": np.array([len(foreground)]),
        "class_positions": class_positions,
        "class_counts": class_counts,
        "foreground_values": foreground_summary(image, places),
    }
    return Converted(
        Example(source.id, {**source.labels, "voxels": image.size, "peak": peak}, arrays),
        totals_of(image),
        notes,
        indexed=("affine", "landmarks", *(name for name in arrays if name.endswith("_shape"))),
        summaries=summaries,
    )


def _choose_spacing(scan: Scan, settings: VolumeSettings) -> None:
    if settings.nifti_spacing:  # A qform takes its spacing from pixdim, so the choice settles that too.
        scan.notes = [note for note in scan.notes if note != QFORM_SPACING_NOTE]
    if scan.pixdim_affine is None:
        return
    files = "NIfTI files whose pixdim and sform give different spacings"
    if settings.nifti_spacing:
        scan.notes.append(f"{files}, read by the {settings.nifti_spacing}")
    else:
        scan.notes.append(
            f"{CHECK}{files}, read by the sform; set `preprocess.volume.nifti_spacing` to pixdim or sform"
        )
    if settings.nifti_spacing == "pixdim":
        scan.affine = scan.pixdim_affine


def _read_points(source: VolumeSource, scan: Scan, label: Voxels | None, settings: VolumeSettings) -> Points:
    """In the scan's voxels: those of the landmark file, then the centroids."""
    points = [_in_voxels(source.landmarks, scan) if source.landmarks else np.empty((0, 3))]
    if label is not None:
        for value in settings.centroids:
            if not len(voxels := np.argwhere(label == value)):
                path = source.label.path if source.label else source.path
                raise BadFile(path, f"has no voxel of label {value}, so no centroid; check `centroids`")
            points.append(voxels.mean(axis=0, keepdims=True))
    return np.concatenate(points)


def _in_voxels(landmarks: Landmarks, scan: Scan) -> Points:
    points = np.array(landmarks.points)
    if landmarks.space != "voxel":
        points = moved(points, np.linalg.inv(scan.affine) @ (LPS_TO_RAS if landmarks.space == "lps" else np.eye(4)))
    shape = np.array(scan.voxels.shape[:3])
    outside = ((points < -_EDGE_VOXELS) | (points > shape - 1 + _EDGE_VOXELS)).any(axis=1)
    if outside.any():
        number = int(outside.argmax())
        raise BadFile(
            landmarks.path,
            f"landmark {number}, read as {landmarks.space}, is at voxel {points[number].round(1).tolist()}, "
            f"outside the volume of {shape.tolist()}; correct it, or check `landmark_space`",
        )
    return points
