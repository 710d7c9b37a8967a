"""Toy scans for the demo: noisy ellipsoids, each with a bright spot as its landmark."""

from pathlib import Path

import nibabel
import numpy as np

_SHAPE = (28, 28, 20)
_SPACING = (1.0, 1.0, 1.5)
_COUNT = 20


def write_scans(root: Path) -> None:
    root.mkdir(parents=True)
    random = np.random.default_rng(0)
    size = np.array(_SHAPE)
    voxels = np.moveaxis(np.indices(_SHAPE), 0, -1)
    for number in range(_COUNT):
        spot = random.uniform(0.25, 0.75, 3) * size
        head = np.linalg.norm(voxels / size - 0.5, axis=-1) < 0.5
        glow = np.exp(-np.linalg.norm((voxels - spot) * _SPACING, axis=-1) / 8)
        image = 100 * head + 900 * glow + random.normal(0, 10, _SHAPE)
        # Stored left to right reversed, as many scanners do.
        affine = np.diag([-_SPACING[0], *_SPACING[1:], 1])
        nibabel.save(nibabel.Nifti1Image(image.astype(np.int16), affine), root / f"scan-{number:02}.nii.gz")
        (root / f"scan-{number:02}.txt").write_text(",".join(f"{place:.2f}" for place in spot) + "\n")
