"""The voxels that a Python source gave, from the job's work file."""

from typing import cast

import numpy as np

from feedline.preprocess.sources.python_source import SpooledSource
from feedline.preprocess.volume.scan import Image, Scan, check_size, with_four_axes


def read(image: Image) -> Scan:
    arrays = cast(SpooledSource, image.spooled).arrays()
    voxels = arrays["voxels"]
    check_size(image.path, voxels.shape)
    affine = arrays["affine"] if "affine" in arrays else np.diag([*arrays.get("spacing", np.ones(3)), 1])
    return Scan(with_four_axes(image.path, voxels), affine.astype(float), has_position="affine" in arrays)
