"""The steps of `pipeline.augment` for volumes."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    TypeAdapter,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)

from feedline.config.pipeline import AugmentStep
from feedline.config.values import Amount, PerAxis, Positive, Probability, Proportion, Section, setting

Axis = Annotated[int, Field(ge=0, le=2)]
Range = tuple[float, float]

_CHANCE = "That a patch gets it."
_CHANNEL_CHANCE = "That a channel of such a patch gets it."
_PER_CHANNEL = "Draws an amount for each channel, not one for all."


def _as_pair(value: Any) -> Any:
    pair = value if isinstance(value, list | tuple) else [value, value]
    if len(pair) != 2 or any(isinstance(each, bool | dict | list) for each in pair):
        raise ValueError("write one number, or a range as [lowest, highest]")
    return pair


def _range(lowest: float, highest: float) -> list[Any]:
    """Annotates a range within these limits. One number stands for a range of just that."""

    def check(pair: Range) -> Range:
        if not all(lowest <= end <= highest for end in pair):
            raise ValueError(f"write numbers from {lowest:g} to {highest:g}")
        if pair[0] > pair[1]:
            raise ValueError("write [lowest, highest], with the lowest first")
        return pair

    return [BeforeValidator(_as_pair), AfterValidator(check)]


def _or_range(lowest: float, highest: float) -> list[Any]:
    """Lets a key take a list of two as a range. Unlike a union, this keeps the errors of each form plain."""

    def validate(value: Any, usual: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(value, list | tuple) and len(value) == 2:
            return TypeAdapter(Annotated[Range, *_range(lowest, highest)]).validate_python(value)
        return usual(value)

    return [WrapValidator(validate), PlainSerializer(lambda value: value)]


if TYPE_CHECKING:
    Degrees = tuple[float, ...]
    Scale = float | Range
    Factor = float | Range
    Shift = float | Range
    Deviation = float | Range
else:
    Degrees = Annotated[tuple[Amount, Amount, Amount], PerAxis, *_or_range(-360, 360)]
    Scale = Annotated[Proportion, Field(le=0.9), *_or_range(0.1, 10)]
    Factor = Annotated[Proportion, *_or_range(0.001, 1000)]
    Shift = Annotated[Amount, *_or_range(-1e6, 1e6)]
    Deviation = Annotated[Amount, *_or_range(0, 1e6)]


class Flip(Section):
    axes: Annotated[list[Axis], Field(min_length=1)] = setting([0, 1, 2], "Those that may be mirrored.")
    probability: Probability = setting(0.5, "Each axis is decided on its own.")


class QuarterTurn(Section):
    axes: tuple[Axis, Axis] = setting((0, 1), "The plane to turn in. The patch needs one size on both axes.")
    probability: Probability = setting(0.75, _CHANCE)

    @field_validator("axes")
    @classmethod
    def _check_plane(cls, axes: tuple[int, int]) -> tuple[int, int]:
        if axes[0] == axes[1]:
            raise ValueError("name the two axes of the plane to turn in, such as [0, 1]")
        return axes


class Affine(Section):
    degrees: Degrees = setting(
        (15, 15, 15), "The limit of rotation: one number, or one for each axis. Two numbers are a range for all axes."
    )
    scale: Scale = setting(
        0.1,
        "The limit of the change in size. Or a range of the field of view, as in nnU-Net: with `[0.7, 1.4]` a patch "
        "shows 0.7 to 1.4 times as many millimetres.",
    )
    translate_mm: Annotated[tuple[Amount, Amount, Amount], PerAxis] = setting(
        (0, 0, 0), "The limit of movement: one number, or one for each axis."
    )
    in_plane_degrees: Annotated[Amount, Field(le=180)] | None = setting(
        None,
        "[Thick slices](segmentation.md#thick-slices-and-2-d-batches) and 2-D patches turn by up to this, and "
        "turn, scale and move only in their plane.",
        unset="like any others",
    )
    probability: Probability = setting(1, _CHANCE)
    rotation_probability: Probability = setting(1, "That such a patch is rotated.")
    scale_probability: Probability = setting(1, "That such a patch is scaled.")


class Elastic(Section):
    points: Annotated[Positive, Field(ge=4, le=32)] = setting(
        7, "Control points along each axis. More give finer warps."
    )
    max_mm: Amount | None = setting(
        None, "The limit of a control point's movement along each axis.", unset="the most that cannot fold the patch"
    )
    probability: Probability = setting(0.2, _CHANCE)


class IntensityScale(Section):
    by: Factor = setting(0.1, "The limit of the change, or a range of factors: `[0.75, 1.25]`.")
    per_channel: bool = setting(False, _PER_CHANNEL)
    probability: Probability = setting(1, _CHANCE)
    channel_probability: Probability = setting(1, _CHANNEL_CHANCE)


class IntensityShift(Section):
    by: Shift = setting(0.1, "The limit of the shift, or a range.")
    per_channel: bool = setting(False, _PER_CHANNEL)
    probability: Probability = setting(1, _CHANCE)
    channel_probability: Probability = setting(1, _CHANNEL_CHANCE)


class GaussianNoise(Section):
    std: Deviation = setting(0.1, "Its standard deviation, or a range of them.")
    per_channel: bool = setting(False, _PER_CHANNEL)
    probability: Probability = setting(1, _CHANCE)
    channel_probability: Probability = setting(1, _CHANNEL_CHANCE)


class GaussianBlur(Section):
    sigma: Annotated[Range, *_range(0, 16)] = setting((0.5, 1), "In voxels, drawn for each channel and axis.")
    probability: Probability = setting(1, _CHANCE)
    channel_probability: Probability = setting(1, _CHANNEL_CHANCE)


class Contrast(Section):
    factor: Annotated[Range, *_range(0, 100)] = setting((0.75, 1.25), "Multiplies each value's distance from the mean.")
    keep_range: bool = setting(True, "Clips the result to the channel's lowest and highest value in the patch.")
    probability: Probability = setting(1, _CHANCE)
    channel_probability: Probability = setting(1, _CHANNEL_CHANCE)


class LowResolution(Section):
    scale: Annotated[Range, *_range(0.01, 1)] = setting((0.5, 1), "The fraction of voxels kept along each axis.")
    in_plane: bool = setting(
        False, "Spares the thick axis of [thick slices](segmentation.md#thick-slices-and-2-d-batches)."
    )
    probability: Probability = setting(1, _CHANCE)
    channel_probability: Probability = setting(1, _CHANNEL_CHANCE)


class Gamma(Section):
    gamma: Annotated[Range, *_range(0.05, 20)] = setting((0.7, 1.5), "The power, of values that are scaled to 0 to 1.")
    invert: bool = setting(False, "Works on the negated values, and negates the result.")
    keep_statistics: bool = setting(True, "Restores the channel's mean and deviation in the patch.")
    probability: Probability = setting(1, _CHANCE)
    channel_probability: Probability = setting(1, _CHANNEL_CHANCE)


class NnunetPreset(Section):
    """It has no settings."""


class VolumeAugmentStep(AugmentStep):
    nnunet: NnunetPreset | None = setting(None, "A preset: [nnU-Net's whole recipe](segmentation.md#augmentation).")
    flip: Flip | None = setting(None, "Mirrors the patch.")
    quarter_turn: QuarterTurn | None = setting(None, "One to three turns.")
    affine: Affine | None = setting(None, "About the patch's middle, and rigid in mm apart from the scale.")
    elastic: Elastic | None = setting(None, "A smooth random warp: a cubic B-spline over a grid of control points.")
    intensity_scale: IntensityScale | None = setting(None, "Multiplies the values.")
    intensity_shift: IntensityShift | None = setting(None, "Adds one amount to the values.")
    gaussian_noise: GaussianNoise | None = setting(None, "Adds noise, whose tails end at 3.7 deviations.")
    gaussian_blur: GaussianBlur | None = setting(None, "Cut off at about three deviations, with mirrored edges.")
    contrast: Contrast | None = setting(None, "Drawn for each channel.")
    low_resolution: LowResolution | None = setting(
        None, "Shrinks by nearest neighbour and enlarges linearly. Drawn for each channel."
    )
    gamma: Gamma | None = setting(None, "Drawn for each channel.")
