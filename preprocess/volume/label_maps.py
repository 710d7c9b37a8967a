"""Reads a case's label map from one file or from a mask for each class, and tells a label map from an image."""

from collections import Counter
from typing import Any

import numpy as np

from feedline.errors import BadFile
from feedline.preprocess.sources.discovery import CHECK
from feedline.preprocess.volume.alignment import Box, read_aligned
from feedline.preprocess.volume.cases import VolumeSource
from feedline.preprocess.volume.geometry import Voxels
from feedline.preprocess.volume.intensity import as_stored
from feedline.preprocess.volume.label_values import renumbering_note
from feedline.preprocess.volume.scan import Image, Scan
from feedline.volume.config import VolumeSettings

_WIDER_DTYPE = "set `preprocess.volume.label_dtype: int32`"
# Scaling by a float32 slope leaves whole numbers a little off.
_FLOAT_ERROR = 1e-3
# Classes 0 to 127, spread over the 256 steps of a byte, are off by up to this much.
_SLOPE_ERROR = 0.25
_HIDDEN_FRACTION = 0.9

_FEW_CLASSES = 8
_MOST_CLASSES = 200
_SAMPLED_VOXELS = 4096
_SAMPLED_SLICES = 16


def read_label_map(source: VolumeSource, scan: Scan, settings: VolumeSettings) -> Voxels | None:
    """[X, Y, Z] on the scan's grid. What was done to it is added to the scan's notes."""
    dtype = np.dtype(settings.label_dtype)
    if source.masks:
        label = _joined_masks(source, scan, dtype)
    elif source.label:
        label, box = _read_classes(scan, source.label, source.path)
        if label.shape != scan.voxels.shape[:3]:
            part = label
            label = np.zeros(scan.voxels.shape[:3], part.dtype)
            label[box] = part
    else:
        return None
    ignored = source.stored_ignore_label(settings)
    is_moved = settings.ignore_label is None and ignored and ignored != source.ignore_label
    if is_moved and ignored not in settings.label_map and (label == ignored).any():
        raise BadFile(
            source.path,
            f"has a class {ignored}, which `preprocess.volume.label_map` also makes the ignore label; choose another",
        )
    path = str(source.label.path) if source.label else source.path
    return as_stored(path, _renumbered(label, settings.label_map, scan), dtype, _WIDER_DTYPE)


def _renumbered(classes: Voxels, new_values: dict[int, int], scan: Scan) -> Voxels:
    """All at once, so that two values can be swapped."""
    if not new_values:
        return classes
    result = classes.astype(np.result_type(classes.dtype, *map(np.min_scalar_type, new_values.values())))
    for old, new in new_values.items():
        if (found := classes == old).any():
            result[found] = new
            scan.notes.append(renumbering_note(old, new))
    return result


def _joined_masks(source: VolumeSource, scan: Scan, dtype: np.dtype[Any]) -> Voxels:
    """One mask is in memory at a time. Where masks overlap, the later one wins."""
    label = np.zeros(scan.voxels.shape[:3], dtype, order="F")  # As the files are.
    sizes = Counter[int]()
    hidden = Counter[int]()
    for value, image in source.masks:
        if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            raise BadFile(image.path, f"is the mask of class {value}, which does not fit {dtype}; {_WIDER_DTYPE}")
        mask, box = _read_classes(scan, image, source.path)
        # Transposed, so that indexing follows the order in memory.
        inside = mask.T > 0
        values = mask.T[inside]
        if len(values) and values.max() - values.min() > 0.5:
            scan.notes.append(f"{CHECK}masks of one class that hold several values above 0, all taken as that class")
        target = label[box].T
        earlier = target[inside]
        classes, counts = np.unique(earlier[earlier != 0], return_counts=True)
        hidden.update({int(each): int(count) for each, count in zip(classes, counts, strict=True) if each != value})
        sizes[value] += int(np.count_nonzero(earlier != value))
        target[inside] = value
    if hidden:
        scan.notes.append("label maps joined from masks that overlap, where the later mask won")
    if any(count > _HIDDEN_FRACTION * sizes[value] for value, count in hidden.items()):
        scan.notes.append(
            f"{CHECK}label maps in which later masks hide nearly all of an earlier one; in `preprocess.source.labels`, "
            "list a part after the organ that contains it"
        )
    return label


def _read_classes(scan: Scan, image: Image, owner: str) -> tuple[Voxels, Box]:
    voxels, box = read_aligned(scan, image, owner, is_label=True)
    if voxels.shape[3] > 1:
        raise BadFile(
            image.path, f"is a label map of {voxels.shape[3]} channels; merge them into one, with a number a class"
        )
    if voxels.shape[:3] != scan.voxels.shape[:3]:
        scan.notes.append("label maps that cover a part of their image, padded with 0")
    if voxels.dtype.kind != "f":
        return voxels[..., 0], box
    rounded = np.rint(voxels)
    if not np.abs(voxels - rounded).max() <= _FLOAT_ERROR:
        # A slope moves all voxels of a class alike. Interpolation and probabilities give each class many values.
        values = np.unique(voxels)
        classes = np.rint(values)
        if not np.abs(values - classes).max() <= _SLOPE_ERROR or len(np.unique(classes)) < len(values):
            raise BadFile(image.path, "is a label map with values that are not whole numbers; round or threshold it")
        scan.notes.append("label maps that were stored with a slope, rounded to whole numbers")
    return rounded[..., 0], box


def looks_like_label_map(voxels: Voxels) -> bool:
    """Whether [X, Y, Z] holds whole numbers from 0 that are either very few, or each fill regions without noise."""
    steps = [max(round(size / _SAMPLED_VOXELS ** (1 / 3)), 1) for size in voxels.shape]
    sampled = np.unique(voxels[:: steps[0], :: steps[1], :: steps[2]])
    if not _could_be_classes(sampled):
        return False
    used = np.flatnonzero(voxels.any(axis=(0, 1)))
    if not len(used):
        return False
    slices = voxels[:, :, used[:: -(-len(used) // _SAMPLED_SLICES)]]
    values = np.union1d(slices, sampled)
    if values[0] != 0 or not _could_be_classes(values):
        return False
    if values[-1] <= _FEW_CLASSES:
        return bool(voxels.size >= 8 * len(values))
    if len(values) == 2 and values[1] != 255:  # A phantom. A lone mask is saved as 1, or as white.
        return False
    own = slices[:-1, :-1]
    classes, places, sizes = np.unique(own[own != 0], return_inverse=True, return_counts=True)
    is_flat = (own == slices[1:, :-1]) & (own == slices[:-1, 1:])
    return bool(len(classes) and np.median(np.bincount(places, is_flat[own != 0]) / sizes) > 0.5)


def _could_be_classes(values: Voxels) -> bool:
    """`values` are distinct, and in ascending order."""
    if len(values) > _MOST_CLASSES or values[0] < 0 or not np.isfinite(values).all():
        return False
    classes = np.rint(values.astype(np.float64))
    return bool(np.abs(values - classes).max() <= _SLOPE_ERROR and len(np.unique(classes)) == len(values))
