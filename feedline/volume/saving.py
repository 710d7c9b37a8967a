"""Writes a prediction as a NIfTI file on the grid of the scan that it was made for."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from feedline.errors import ConfigError, os_errors_explained
from feedline.store.atomic import draft_for
from feedline.volume.stored import REFIT_ADVICE

_SCANNER_SPACE = 1
_LONGEST_NIFTI_1_AXIS = 32767
# The two affines are products of a few matrices, so that an exact shift comes out a little off.
_ROUNDING = 1e-9


def save(example: Mapping[str, Any], voxels: ArrayLike, path: str | os.PathLike[str]) -> None:
    """Write a mask or scores as NIfTI, with the shape and the affine of the example's source file.

    This undoes preprocessing's reorientation, resampling and cropping. What was cropped away becomes 0.

    Args:
        example: An example of a volume dataset, as `dataset[row]` or `stitch` gives it.
        voxels: [X, Y, Z] or [X, Y, Z, channels], on the grid of `example["image"]`. Integers and booleans are a mask,
            and are resampled by nearest neighbour. Floats are scores, and are interpolated linearly.
        path: A `.nii.gz` or `.nii` file. Missing folders are made, and an existing file is replaced.

    Raises:
        ConfigError: `voxels` has the wrong shape, `path` has another extension, or the dataset is from a release that
            did not record the shapes of its source files.
        SetupError: The file cannot be written.

    Example:
        >>> example = dataset[0]
        >>> feedline.volume.save(example, example["label"], "label.nii.gz")
    """
    file = Path(path)
    if not file.name.endswith((".nii", ".nii.gz")):
        raise ConfigError(f"save: cannot write {file}; give a name that ends in .nii.gz or .nii")
    _check_example(example)
    array = _checked(np.asarray(voxels), example["image"].shape[:3])
    affine = np.asarray(example["source_affine"])
    matrix = np.linalg.inv(example["affine"]) @ affine
    matrix = np.where(np.abs(matrix - np.rint(matrix)) < _ROUNDING, np.rint(matrix), matrix)
    moved = _on_source_grid(array, matrix, tuple(example["source_shape"]))

    kind = nibabel.Nifti1Image if max(moved.shape) <= _LONGEST_NIFTI_1_AXIS else nibabel.Nifti2Image
    image = kind(moved[..., 0] if moved.shape[3] == 1 else moved, affine)
    image.header.set_xyzt_units("mm")
    # Where a file gives no position, each library assumes its own, and must then do so for both files.
    assumed = nibabel.volumeutils.shape_zoom_affine(moved.shape[:3], nibabel.affines.voxel_sizes(affine))
    code = _SCANNER_SPACE if example.get("source_has_position", True) or not np.allclose(affine, assumed) else 0
    image.set_sform(affine, code)
    image.set_qform(affine, code, update_affine=False)  # Without any shear, for readers that cannot take one.
    with os_errors_explained(f"write {file}", "Check the path, its permissions and the free space."):
        file.parent.mkdir(parents=True, exist_ok=True)
        with draft_for(file) as draft:
            nibabel.save(image, draft)


def _check_example(example: Mapping[str, Any]) -> None:
    if not isinstance(example, Mapping) or not {"image", "affine", "source_affine"} <= example.keys():
        raise ConfigError("save: give an example of a volume dataset, as `stitch` or dataset[row] gives it")
    if np.shape(example.get("source_shape", ())) != (3,):
        raise ConfigError(
            f"save: {example.get('id', 'this example')!r} was stored by a release that did not record the shape of its "
            f"source file. {REFIT_ADVICE} For a trained model, read the scans with builder.for_scans() instead."
        )


def _checked(array: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """[X, Y, Z, C], as float32 or in the narrowest type of integer that every viewer reads."""
    if array.shape[:3] != shape or array.ndim > 4 or not array.size:
        raise ConfigError(
            f"save: the array has the shape {list(array.shape)}, and the stored volume {list(shape)}. Give it that "
            "shape, with any channels last, as `stitch` does."
        )
    array = array.reshape(*shape, -1)
    if array.dtype.kind == "f":
        return array.astype(np.float32, copy=False)
    for dtype in (np.uint8, np.int16, np.int32) if array.dtype.kind in "biu" else ():
        if np.iinfo(dtype).min <= int(array.min()) and int(array.max()) <= np.iinfo(dtype).max:
            return array.astype(dtype, copy=False)
    raise ConfigError(f"save: cannot write these {array.dtype} values; give floats, booleans or 32-bit integers")


def _on_source_grid(array: NDArray[Any], matrix: NDArray[np.float64], shape: tuple[int, ...]) -> NDArray[Any]:
    """`matrix` maps the source's voxels to the array's. As in patches, the outer half of a border voxel is inside."""
    result = np.empty((*shape, array.shape[3]), array.dtype, order="F")  # As the file is.
    is_linear = array.dtype.kind == "f" and (matrix != np.rint(matrix)).any()
    options = {"order": 1, "mode": "nearest"} if is_linear else {"order": 0, "mode": "grid-constant"}
    for channel in range(array.shape[3]):
        result[..., channel] = ndimage.affine_transform(array[..., channel], matrix, output_shape=shape, **options)
    if is_linear:
        ones = np.ones(array.shape[:3], np.uint8)
        result[ndimage.affine_transform(ones, matrix, output_shape=shape, order=0, mode="grid-constant") == 0] = 0
    return result
