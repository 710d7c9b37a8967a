"""Draws each step's random parameters, and composes them so that a patch's voxels are read and resampled once."""

from dataclasses import dataclass, field

import numpy as np

from feedline.compiled import Doubles, Integers
from feedline.volume.augment import filters, settings
from feedline.volume.augment.elastic import folding_limits
from feedline.volume.config import THICK_SLICE_RATIO
from feedline.volume.intensity import IntensityTerms

FILTER_STEPS = ("gaussian_blur", "contrast", "low_resolution", "gamma")
"""They need the whole patch, so they follow the cut."""
INTENSITY_STEPS = ("intensity_scale", "intensity_shift", "gaussian_noise", *FILTER_STEPS)
WARP_STEPS = ("affine", "elastic")

# A step's first draws are for the patch as a whole, and then each channel has its own.
_PATCH_DRAWS = 10
_CHANNEL_DRAWS = 4
_QUARTER_COSINES = np.array([1.0, 0, -1, 0])
_QUARTER_SINES = np.array([0.0, 1, 0, -1])

_ChannelStep = settings.IntensityScale | settings.IntensityShift | settings.GaussianNoise
_FilterStep = settings.GaussianBlur | settings.Contrast | settings.LowResolution | settings.Gamma


def count_draws(step: object, channels: int) -> int:
    """How many uniform numbers a step needs for each patch."""
    if isinstance(step, settings.Elastic):
        return 1 + 3 * step.points**3
    return _PATCH_DRAWS + _CHANNEL_DRAWS * channels * isinstance(step, _ChannelStep | _FilterStep)


@dataclass
class Patches:
    """Patch voxel p comes from the volume at `centres + linear @ (p + displacement at p - middle of the patch)`.

    Each step of `pipeline.augment` is the method of the same name.
    """

    size: Integers
    is_2d: bool
    """The last axis of `size` is then that of the slices, and 1."""
    centres: Doubles
    linear: Doubles
    spacings: Doubles
    """Of each patch's volume, in mm."""
    intensity: IntensityTerms
    deviation: Doubles
    """Each channel's standard deviation in the batch, which is the unit of shifts and noise."""
    displacement: Doubles | None = None
    """[rows, points, points, points, 3]: how far each control point moves, in voxels of the patch."""
    filters: list[tuple[int, Doubles]] = field(default_factory=list)
    """Each one's number in `augment.filters`, and its parameters [rows, channels, 4]."""

    def __post_init__(self) -> None:
        self._unwarped = self.linear.copy()

    def matrices(self) -> Doubles:
        matrices = np.zeros((len(self.centres), 4, 4))
        matrices[:, :3, :3] = self.linear
        matrices[:, 3, 3] = 1
        matrices[:, :3, 3] = self.centres - self.linear @ ((self.size - 1) / 2)
        return matrices

    def flip(self, step: settings.Flip, draws: Doubles) -> None:
        signs = np.ones((len(draws), 1, 3))
        signs[:, 0, step.axes] = np.where(draws[:, step.axes] < step.probability, -1, 1)
        self.linear *= signs

    def quarter_turn(self, step: settings.QuarterTurn, draws: Doubles) -> None:
        turns = (1 + (draws[:, 1] * 3).astype(int)) * (draws[:, 0] < step.probability)
        rotations = _rotations(step.axes, _QUARTER_COSINES[turns], _QUARTER_SINES[turns])
        self.linear = self.linear @ rotations
        self._unwarped = self._unwarped @ rotations

    def affine(self, step: settings.Affine, draws: Doubles) -> None:
        chosen = draws[:, :1] < step.probability
        rotated = chosen & (draws[:, 8:9] < step.rotation_probability)
        scaled = chosen & (draws[:, 9:10] < step.scale_probability)
        signed = 2 * draws[:, 1:8] - 1
        degrees = _between(step.degrees, draws[:, 1:4]) if len(step.degrees) == 2 else signed[:, :3] * step.degrees
        view = (
            _between(step.scale, draws[:, 4:5])
            if isinstance(step.scale, tuple)
            else 1 / (1 + signed[:, 3:4] * step.scale)
        )
        fixed = self._thick_axes(of_volumes=step.in_plane_degrees is not None)
        if fixed.any():
            in_plane = degrees if step.in_plane_degrees is None else signed[:, :3] * step.in_plane_degrees
            degrees = np.where(fixed.any(axis=1, keepdims=True), in_plane * fixed, degrees)
        angles = np.radians(degrees * rotated)
        cosines = np.cos(angles)
        sines = np.sin(angles)
        in_mm = np.eye(3) * np.where(scaled & ~fixed, view, 1)[:, None]
        for axis, plane in enumerate(((1, 2), (2, 0), (0, 1))):
            in_mm = in_mm @ _rotations(plane, cosines[:, axis], sines[:, axis])
        # Rotating in voxels would shear a volume whose spacing differs among its axes.
        spacings = self._patch_spacings()
        moves = signed[:, 4:7] * (chosen & ~fixed) * step.translate_mm / spacings
        self.centres += (self.linear @ moves[:, :, None])[:, :, 0]
        self.linear = self.linear @ (in_mm * spacings[:, None, :] / spacings[:, :, None])

    def elastic(self, step: settings.Elastic, draws: Doubles) -> None:
        limits = np.broadcast_to(folding_limits(self.size, step.points), (len(draws), 3))
        if step.max_mm is not None:
            limits = np.minimum(limits, step.max_mm / self._patch_spacings())
        limits = limits * (draws[:, :1] < step.probability)
        signed = 2 * draws[:, 1:].reshape(-1, *[step.points] * 3, 3) - 1
        self.displacement = signed * limits[:, None, None, None]

    def intensity_scale(self, step: settings.IntensityScale, draws: Doubles) -> None:
        chosen, amounts = _for_channels(step, draws, shared=1)
        factors = _between(step.by, amounts) if isinstance(step.by, tuple) else 1 + step.by * (2 * amounts - 1)
        factors = np.where(chosen, factors, 1)
        # Every filter gives the same whether its input or its result is scaled, if what it adds is scaled too.
        self.intensity.terms[:] *= factors[:, None]
        for number, parameters in self.filters:
            if number in (filters.NOISE, filters.SHIFT):
                parameters[..., 1] *= factors

    def intensity_shift(self, step: settings.IntensityShift, draws: Doubles) -> None:
        chosen, amounts = _for_channels(step, draws, shared=1)
        shifts = _between(step.by, amounts) if isinstance(step.by, tuple) else step.by * (2 * amounts - 1)
        if self.filters:  # Done first, it would leave out the padding, and a filter would see a step there.
            self._add_filter(filters.SHIFT, chosen, shifts * self.deviation)
        else:
            self.intensity.terms[:, 1] += shifts * chosen * self.deviation

    def gaussian_noise(self, step: settings.GaussianNoise, draws: Doubles) -> None:
        chosen, amounts = _for_channels(step, draws, shared=2)
        added = (_between(step.std, amounts) if isinstance(step.std, tuple) else step.std) * chosen * self.deviation
        if self.filters:
            self._add_filter(filters.NOISE, chosen, added, _channel_draws(draws)[..., 2] * 2**53)
            return
        self.intensity.terms[:, 2] = np.hypot(self.intensity.terms[:, 2], added)
        self.intensity.seeds[:] = draws[:, 1] * 2**53

    def gaussian_blur(self, step: settings.GaussianBlur, draws: Doubles) -> None:
        sigmas = _between(step.sigma, _channel_draws(draws)[..., 1:])
        self._add_filter(filters.BLUR, _chosen_channels(step, draws), *np.moveaxis(sigmas, 2, 0))

    def contrast(self, step: settings.Contrast, draws: Doubles) -> None:
        factors = _either_side_of_one(step.factor, _channel_draws(draws)[..., 1])
        self._add_filter(filters.CONTRAST, _chosen_channels(step, draws), factors, step.keep_range)

    def low_resolution(self, step: settings.LowResolution, draws: Doubles) -> None:
        spared = self._thick_axes(of_volumes=step.in_plane)[:, None]
        scales = np.where(spared, 1, _between(step.scale, _channel_draws(draws)[..., 1:2]))
        self._add_filter(filters.LOW_RESOLUTION, _chosen_channels(step, draws), *np.moveaxis(scales, 2, 0))

    def gamma(self, step: settings.Gamma, draws: Doubles) -> None:
        powers = _either_side_of_one(step.gamma, _channel_draws(draws)[..., 1])
        self._add_filter(filters.GAMMA, _chosen_channels(step, draws), powers, step.invert, step.keep_statistics)

    def _add_filter(self, number: int, chosen: Doubles, *values: Doubles | bool) -> None:
        parameters = np.zeros((*chosen.shape, 4))
        for column, value in enumerate((chosen, *values)):
            parameters[..., column] = value
        self.filters.append((number, parameters))

    def _patch_spacings(self) -> Doubles:
        return np.asarray(np.linalg.norm(self.spacings[:, :, None] * self.linear, axis=1))

    def _thick_axes(self, *, of_volumes: bool) -> np.ndarray[tuple[int, ...], np.dtype[np.bool_]]:
        """[rows, 3]: the axis of a 2-D patch's slices, or if asked for, of a volume's thick slices."""
        if self.is_2d or not of_volumes:
            return np.broadcast_to([False, False, self.is_2d], (len(self.linear), 3))
        # By the stored spacing, which an earlier step's rotation and scaling must not change.
        spacings = np.take_along_axis(self.spacings, np.abs(self._unwarped).argmax(axis=1), axis=1)
        relative = (spacings / spacings.min(axis=1, keepdims=True)).round(3)
        # Among axes of one spacing, the patch's shortest.
        axes = np.where(relative == relative.max(axis=1, keepdims=True), self.size, np.inf).argmin(axis=1)
        in_plane = np.sort(relative, axis=1)[:, 1]
        is_thick = relative.max(axis=1) >= THICK_SLICE_RATIO * in_plane
        is_thick |= self.size.max() > THICK_SLICE_RATIO * self.size[axes]
        return np.asarray((np.arange(3) == axes[:, None]) & is_thick[:, None])


def _between(limits: tuple[float, ...], draws: Doubles) -> Doubles:
    return limits[0] + (limits[1] - limits[0]) * draws


def _either_side_of_one(limits: tuple[float, float], draws: Doubles) -> Doubles:
    """As in nnU-Net, a range around 1 lowers as often as it raises, however lopsided it is."""
    low, high = limits
    return np.interp(draws, [0, 0.5, 1], [low, 1, high]) if low < 1 < high else _between(limits, draws)


def _channel_draws(draws: Doubles) -> Doubles:
    return draws[:, _PATCH_DRAWS:].reshape(len(draws), -1, _CHANNEL_DRAWS)


def _chosen_channels(step: _ChannelStep | _FilterStep, draws: Doubles) -> Doubles:
    return np.asarray((draws[:, :1] < step.probability) & (_channel_draws(draws)[..., 0] < step.channel_probability))


def _for_channels(step: _ChannelStep, draws: Doubles, shared: int) -> tuple[Doubles, Doubles]:
    """Which channels get the step, and a draw for each. `shared` is the column of the one for all channels."""
    return _chosen_channels(step, draws), _channel_draws(draws)[..., 1] if step.per_channel else draws[:, [shared]]


def _rotations(plane: tuple[int, int], cosines: Doubles, sines: Doubles) -> Doubles:
    first, second = plane
    matrices = np.zeros((len(cosines), 3, 3))
    matrices[:, 3 - first - second, 3 - first - second] = 1
    matrices[:, [first, second], [first, second]] = cosines[:, None]
    matrices[:, first, second] = -sines
    matrices[:, second, first] = sines
    return matrices
