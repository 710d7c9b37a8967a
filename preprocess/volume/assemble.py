"""Reads the files of one case onto the grid of its first image, and checks that they belong together."""

import numpy as np

from feedline.errors import BadFile
from feedline.preprocess.volume import geometry
from feedline.preprocess.volume.cases import VolumeSource
from feedline.preprocess.volume.geometry import Voxels
from feedline.preprocess.volume.intensity import as_stored
from feedline.preprocess.volume.landmarks import Landmarks
from feedline.preprocess.volume.readers import Image, read_scan
from feedline.preprocess.volume.scan import LPS_TO_RAS, Scan
from feedline.volume.config import VolumeSettings
from feedline.volume.points import Points, moved

# Tools that copy a header round it on the way.
_SAME_GRID_VOXELS = 0.1
_EDGE_VOXELS = 0.5 + 1e-4


def read_image(source: VolumeSource) -> Scan:
    scan = read_scan(source.images[0])
    if len(source.images) > 1:
        others = [_on_grid_of(scan, image, source.path) for image in source.images[1:]]
        scan.voxels = np.concatenate([scan.voxels, *others], axis=3)
    return scan


def read_label(source: VolumeSource, scan: Scan, settings: VolumeSettings) -> Voxels | None:
    if source.label is None:
        return None
    path = str(source.label.path)
    label = _on_grid_of(scan, source.label, source.path)
    if label.shape[3] > 1:
        raise BadFile(path, f"is a label map of {label.shape[3]} channels; merge them into one, with a number a class")
    # Scaling by a float32 slope leaves whole numbers a little off.
    if label.dtype.kind == "f" and not np.abs(label - np.rint(label)).max() <= 1e-3:
        raise BadFile(path, "is a label map with values that are not whole numbers; round or threshold it")
    return as_stored(path, label[..., 0], np.dtype(settings.label_dtype), "set `preprocess.volume.label_dtype: int32`")


def read_points(source: VolumeSource, scan: Scan, label: Voxels | None, settings: VolumeSettings) -> Points:
    """In the scan's voxels: those of the landmark file, then the centroids."""
    points = [_in_voxels(source.landmarks, scan) if source.landmarks else np.empty((0, 3))]
    for value in settings.centroids:
        if source.label is None or label is None:
            break
        if not len(voxels := np.argwhere(label == value)):
            raise BadFile(source.label.path, f"has no voxel of label {value}, so no centroid; check `centroids`")
        points.append(voxels.mean(axis=0, keepdims=True))
    return np.concatenate(points)


def _on_grid_of(scan: Scan, image: Image, owner: str) -> Voxels:
    other = read_scan(image)
    scan.notes += other.notes
    voxels = other.voxels
    affine = other.affine
    comparable = scan.placed and other.placed
    if comparable:  # The same grid may be stored with its axes in another order.
        voxels, affine = geometry.reorient(voxels, affine, geometry.orientation_of(scan.affine))
    if voxels.shape[:3] != scan.voxels.shape[:3]:
        cause = f"its shape is {list(voxels.shape[:3])} against {list(scan.voxels.shape[:3])}"
    elif comparable and (apart := geometry.voxels_apart(scan.affine, affine, voxels.shape)) > _SAME_GRID_VOXELS:
        cause = f"its grid lies up to {apart:.3g} voxels away"
    else:
        return voxels
    raise BadFile(image.path, f"its geometry differs from that of {owner}: {cause}; resample it onto that image")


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
