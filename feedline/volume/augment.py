"""Composes the augmentation steps into one matrix and one intensity change a patch, so that voxels are read once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.volume import config as volume
from feedline.volume.patches import IntensityTerms

Numbers = NDArray[np.float64]
DRAWS = 8
"""Uniform numbers that a step gets for each patch."""
INTENSITY_STEPS = ("intensity_scale", "intensity_shift", "gaussian_noise")

_QUARTER_COSINES = np.array([1.0, 0, -1, 0])
_QUARTER_SINES = np.array([0.0, 1, 0, -1])


@dataclass
class Patches:
    """Patch voxel p comes from the volume at `centres + linear @ (p - middle of the patch)`."""

    centres: Numbers
    linear: Numbers
    spacings: Numbers
    """Of each patch's volume, in mm."""
    intensity: IntensityTerms
    deviation: Numbers
    """Each channel's standard deviation in the batch, which is the unit of shifts and noise."""

    def matrices(self, size: NDArray[np.int64]) -> Numbers:
        matrices = np.zeros((len(self.centres), 4, 4))
        matrices[:, :3, :3] = self.linear
        matrices[:, 3, 3] = 1
        matrices[:, :3, 3] = self.centres - self.linear @ ((size - 1) / 2)
        return matrices


def _flip(patches: Patches, step: volume.Flip, draws: Numbers) -> None:
    signs = np.ones((len(draws), 1, 3))
    signs[:, 0, step.axes] = np.where(draws[:, step.axes] < step.probability, -1, 1)
    patches.linear *= signs


def _quarter_turn(patches: Patches, step: volume.QuarterTurn, draws: Numbers) -> None:
    turns = (1 + (draws[:, 1] * 3).astype(int)) * (draws[:, 0] < step.probability)
    patches.linear = patches.linear @ _rotations(step.axes, _QUARTER_COSINES[turns], _QUARTER_SINES[turns])


def _affine(patches: Patches, step: volume.Affine, draws: Numbers) -> None:
    amounts = _signed_amounts(draws, step.probability)
    angles = np.radians(amounts[:, :3] * step.degrees)
    cosines = np.cos(angles)
    sines = np.sin(angles)
    in_mm = np.eye(3) / (1 + amounts[:, 3, None, None] * step.scale)
    for axis, plane in enumerate(((1, 2), (2, 0), (0, 1))):
        in_mm = in_mm @ _rotations(plane, cosines[:, axis], sines[:, axis])
    # Rotating in voxels would shear a volume whose spacing differs among its axes.
    spacings = np.linalg.norm(patches.spacings[:, :, None] * patches.linear, axis=1)
    patches.centres += (patches.linear @ (amounts[:, 4:7] * step.translate_mm / spacings)[:, :, None])[:, :, 0]
    patches.linear = patches.linear @ (in_mm * spacings[:, None, :] / spacings[:, :, None])


def _intensity_scale(patches: Patches, step: volume.IntensityScale, draws: Numbers) -> None:
    patches.intensity.terms[:] *= 1 + step.by * _signed_amounts(draws, step.probability)[:, :1, None]


def _intensity_shift(patches: Patches, step: volume.IntensityShift, draws: Numbers) -> None:
    patches.intensity.terms[:, 1] += step.by * _signed_amounts(draws, step.probability)[:, :1] * patches.deviation


def _gaussian_noise(patches: Patches, step: volume.GaussianNoise, draws: Numbers) -> None:
    added = step.std * (draws[:, :1] < step.probability) * patches.deviation
    patches.intensity.terms[:, 2] = np.hypot(patches.intensity.terms[:, 2], added)
    patches.intensity.seeds[:] = draws[:, 1] * 2**53


def _signed_amounts(draws: Numbers, probability: float) -> Numbers:
    """Numbers between -1 and 1, or zeros for the patches that the step leaves alone."""
    return np.asarray((2 * draws[:, 1:] - 1) * (draws[:, :1] < probability))


def _rotations(plane: tuple[int, int], cosines: Numbers, sines: Numbers) -> Numbers:
    first, second = plane
    matrices = np.zeros((len(cosines), 3, 3))
    matrices[:, 3 - first - second, 3 - first - second] = 1
    matrices[:, [first, second], [first, second]] = cosines[:, None]
    matrices[:, first, second] = -sines
    matrices[:, second, first] = sines
    return matrices


STEPS: dict[str, Callable[[Patches, Any, Numbers], None]] = {
    "flip": _flip,
    "quarter_turn": _quarter_turn,
    "affine": _affine,
    "intensity_scale": _intensity_scale,
    "intensity_shift": _intensity_shift,
    "gaussian_noise": _gaussian_noise,
}
