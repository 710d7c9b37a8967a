"""Composes the augmentation steps into one matrix and one intensity change a patch, so that voxels are read once."""

from dataclasses import dataclass

import numpy as np

from feedline.compiled import Doubles, Integers
from feedline.volume import config
from feedline.volume.patches import IntensityTerms

DRAWS = 8
"""Uniform numbers that a step gets for each patch."""
INTENSITY_STEPS = ("intensity_scale", "intensity_shift", "gaussian_noise")

_QUARTER_COSINES = np.array([1.0, 0, -1, 0])
_QUARTER_SINES = np.array([0.0, 1, 0, -1])


@dataclass
class Patches:
    """Patch voxel p comes from the volume at `centres + linear @ (p - middle of the patch)`.

    Each step of `pipeline.augment` is the method of the same name.
    """

    centres: Doubles
    linear: Doubles
    spacings: Doubles
    """Of each patch's volume, in mm."""
    intensity: IntensityTerms
    deviation: Doubles
    """Each channel's standard deviation in the batch, which is the unit of shifts and noise."""

    def matrices(self, size: Integers) -> Doubles:
        matrices = np.zeros((len(self.centres), 4, 4))
        matrices[:, :3, :3] = self.linear
        matrices[:, 3, 3] = 1
        matrices[:, :3, 3] = self.centres - self.linear @ ((size - 1) / 2)
        return matrices

    def flip(self, step: config.Flip, draws: Doubles) -> None:
        signs = np.ones((len(draws), 1, 3))
        signs[:, 0, step.axes] = np.where(draws[:, step.axes] < step.probability, -1, 1)
        self.linear *= signs

    def quarter_turn(self, step: config.QuarterTurn, draws: Doubles) -> None:
        turns = (1 + (draws[:, 1] * 3).astype(int)) * (draws[:, 0] < step.probability)
        self.linear = self.linear @ _rotations(step.axes, _QUARTER_COSINES[turns], _QUARTER_SINES[turns])

    def affine(self, step: config.Affine, draws: Doubles) -> None:
        amounts = _signed_amounts(draws, step.probability)
        angles = np.radians(amounts[:, :3] * step.degrees)
        cosines = np.cos(angles)
        sines = np.sin(angles)
        in_mm = np.eye(3) / (1 + amounts[:, 3, None, None] * step.scale)
        for axis, plane in enumerate(((1, 2), (2, 0), (0, 1))):
            in_mm = in_mm @ _rotations(plane, cosines[:, axis], sines[:, axis])
        # Rotating in voxels would shear a volume whose spacing differs among its axes.
        spacings = np.linalg.norm(self.spacings[:, :, None] * self.linear, axis=1)
        self.centres += (self.linear @ (amounts[:, 4:7] * step.translate_mm / spacings)[:, :, None])[:, :, 0]
        self.linear = self.linear @ (in_mm * spacings[:, None, :] / spacings[:, :, None])

    def intensity_scale(self, step: config.IntensityScale, draws: Doubles) -> None:
        self.intensity.terms[:] *= 1 + step.by * _signed_amounts(draws, step.probability)[:, :1, None]

    def intensity_shift(self, step: config.IntensityShift, draws: Doubles) -> None:
        self.intensity.terms[:, 1] += step.by * _signed_amounts(draws, step.probability)[:, :1] * self.deviation

    def gaussian_noise(self, step: config.GaussianNoise, draws: Doubles) -> None:
        added = step.std * (draws[:, :1] < step.probability) * self.deviation
        self.intensity.terms[:, 2] = np.hypot(self.intensity.terms[:, 2], added)
        self.intensity.seeds[:] = draws[:, 1] * 2**53


def _signed_amounts(draws: Doubles, probability: float) -> Doubles:
    """Numbers between -1 and 1, or zeros for the patches that the step leaves alone."""
    return np.asarray((2 * draws[:, 1:] - 1) * (draws[:, :1] < probability))


def _rotations(plane: tuple[int, int], cosines: Doubles, sines: Doubles) -> Doubles:
    first, second = plane
    matrices = np.zeros((len(cosines), 3, 3))
    matrices[:, 3 - first - second, 3 - first - second] = 1
    matrices[:, [first, second], [first, second]] = cosines[:, None]
    matrices[:, first, second] = -sines
    matrices[:, second, first] = sines
    return matrices
