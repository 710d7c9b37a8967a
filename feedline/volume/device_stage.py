"""Leaves the cast and the intensity steps of a patch to a device, so that voxels cross the bus as they are stored."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.batch import Batch, DeviceStage, Ops
from feedline.volume.intensity import IntensityTerms

_INSIDE = ("inside_x", "inside_y", "inside_z")


def intensity_arrays(
    matrices: NDArray[np.float64], shapes: NDArray[np.int32], size: NDArray[np.int64], intensity: IntensityTerms
) -> Batch:
    """Small arrays that broadcast over the image. The matrices may only shift, flip and turn by quarters."""
    terms = intensity.terms.astype(np.float32)[:, :, None, None, None]
    arrays = {"gain": terms[:, 0].copy(), "bias": terms[:, 1].copy()}
    for axis, name in enumerate(_INSIDE):
        steps = matrices[:, None, :3, axis]
        voxels = matrices[:, None, :3, 3] + np.arange(size[axis])[:, None] * steps
        inside = ((steps == 0) | ((voxels >= 0) & (voxels < shapes[:, None]))).all(axis=2)
        arrays[name] = np.expand_dims(inside.astype(np.float32), [other for other in range(1, 5) if other != axis + 1])
    return arrays


def image_stage(dtype: np.dtype[Any], *, rescaled: bool) -> DeviceStage:
    def compute(ops: Ops, arrays: dict[str, Any]) -> Any:
        image = ops.cast(arrays["image"], np.dtype(np.float32))
        if rescaled:
            # Outside its volume a patch is zero, and must not get the bias.
            inside = arrays["inside_x"] * arrays["inside_y"] * arrays["inside_z"]
            image = image * arrays["gain"] + arrays["bias"] * inside
        return ops.cast(image, dtype)

    return DeviceStage("image", ("image", "gain", "bias", *_INSIDE) if rescaled else ("image",), compute)
