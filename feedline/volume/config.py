"""Config sections that belong to volumes."""

import math
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_serializer,
    model_validator,
)

from feedline.config.pipeline import PipelineSettings
from feedline.config.schema import PreprocessSettings
from feedline.config.values import (
    Amount,
    Extent,
    PerAxis,
    Positive,
    Probability,
    Proportion,
    Section,
    Size,
    Switch,
    setting,
)
from feedline.volume.augment.settings import Axis

THICK_SLICE_RATIO = 3
"""As in nnU-Net, an axis that is this many times coarser than the others is treated apart."""

LabelValue = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Spacing = Annotated[float, Field(ge=1e-6, le=1e6)]
Percentile = Annotated[float, Field(ge=0, le=100)]

_LABEL_RANGES = {"uint8": (0, 255), "int16": (-(2**15), 2**15 - 1), "int32": (-(2**31), 2**31 - 1)}


class Intensity(Section):
    percentiles: tuple[Percentile, Percentile] | None = setting(
        None, "The lowest and highest value, as percentiles: `[10, 99]`."
    )
    window: tuple[float, float] | None = setting(None, "The lowest and highest value: `[-1000, 400]`.")
    zscore: bool = setting(False, "Gives each channel of each volume a mean of 0 and a deviation of 1.")
    nonzero: bool = setting(False, "Leaves zeros out of the statistics, and at zero: `{zscore: true, nonzero: true}`.")

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if [bool(self.percentiles), bool(self.window), self.zscore].count(True) != 1:
            raise ValueError("choose one of {percentiles: [1, 99]}, {window: [-1000, 400]} and {zscore: true}")
        if (bounds := self.percentiles or self.window) and bounds[0] >= bounds[1]:
            raise ValueError("write [lowest, highest], with the lowest first")
        if self.window and self.nonzero:
            raise ValueError("a window takes no statistics; remove nonzero")
        return self


class ForegroundCrop(Section):
    above: float | None = setting(None, "Foreground is all above this value.", unset="the volume's minimum")
    margin_mm: Amount = setting(0, "Kept around it.")


class Compression(Section):
    tile: Size = setting(
        (32, 32, 32), "The voxels that are decompressed together. For 2-D slices, try `[128, 128, 1]`."
    )

    @field_validator("tile")
    @classmethod
    def _check_tile(cls, tile: tuple[int, int, int]) -> tuple[int, int, int]:
        if not 64 <= math.prod(tile) <= 2**24:
            raise ValueError("a tile needs from 4 x 4 x 4 to 256 x 256 x 256 voxels")
        return tile


def _or_word(word: str, advice: str) -> list[Any]:
    """Lets a key take this word too. Unlike a union, this keeps its errors plain."""

    def validate(value: Any, usual: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(value, str) and value.strip().isalpha():
            if value.strip().lower() != word:
                raise ValueError(advice)
            return word
        return usual(value)

    return [WrapValidator(validate), PlainSerializer(lambda value: value)]


if TYPE_CHECKING:
    SpacingOrMedian = tuple[float, float, float] | Literal["median"]
    ValueOrMinimum = float | Literal["minimum"]
else:
    SpacingOrMedian = Annotated[tuple[Spacing, Spacing, Spacing], PerAxis, *_or_word("median", "write mm, or median")]
    ValueOrMinimum = Annotated[
        float, Field(ge=-1e30, le=1e30), *_or_word("minimum", "write a stored value, or minimum")
    ]


class VolumeSettings(Section):
    orientation: str | None = setting(None, "Where the axes point, such as `RAS` or `LPS`.", unset="as in the file")
    spacing: SpacingOrMedian | None = setting(
        None,
        "Millimetres, as one number or one for each axis after reorientation. Or `median`, "
        "[that of the train split](segmentation.md#spacing).",
        unset="as in the file",
    )
    size: Size | None = setting(
        None,
        "Gives every volume this many voxels: by resampling, or with `spacing` by cropping and padding evenly.",
    )
    crop_foreground: Annotated[ForegroundCrop | None, Switch] = setting(
        None, "`true` to keep only the box around the foreground, or its settings."
    )
    intensity: Intensity | None = setting(
        None, "One of `percentiles`, `window` and `zscore`. A bare `zscore` will do.", unset="unchanged"
    )
    dtype: Literal["float32", "float16", "uint8", "int16", "uint16"] = setting("float32", "Of the stored images.")
    label_dtype: Literal["uint8", "int16", "int32"] = setting("int16", "Of the stored label maps.")
    label_map: dict[LabelValue, LabelValue] = setting({}, "New values for labels: `{4: 3}`. Others stay as they are.")
    ignore_label: LabelValue | None = setting(
        None,
        "The value, after `label_map`, of voxels that nobody labelled. It is kept, and is not foreground.",
        unset="that in nnU-Net's `dataset.json`",
    )
    compress: Annotated[Compression | None, Switch] = setting(
        None, "`true` to store [lossless compressed tiles](segmentation.md#compressed-shards), or their settings."
    )
    centroids: list[int] = setting([], "Label values whose centroids become landmarks.")
    nifti_spacing: Literal["sform", "pixdim"] | None = setting(
        None, "Which to believe where a NIfTI header gives two spacings.", unset="the sform, with a warning"
    )

    @model_serializer(mode="wrap")
    def _omit_unset_spacing_choice(self, serialize: Any) -> Any:
        """Datasets record these settings, and those from before that key must compare equal."""
        return {key: value for key, value in serialize(self).items() if key != "nifti_spacing" or value}

    @field_validator("orientation")
    @classmethod
    def _check_orientation(cls, given: str) -> str:
        if sorted(given.upper().translate(str.maketrans("LPI", "RAS"))) != sorted("RAS"):
            raise ValueError("write three letters, one each of R/L, A/P and S/I, such as RAS")
        return given.upper()

    @field_validator("intensity", mode="before")
    @classmethod
    def _allow_bare_zscore(cls, given: Any) -> Any:
        return {"zscore": True} if str(given).lower() in ("zscore", "z-score") else given

    @field_validator("centroids", mode="before")
    @classmethod
    def _allow_one_label(cls, given: Any) -> Any:
        return [given] if isinstance(given, str | int) else given

    @model_validator(mode="after")
    def _check_dtype(self) -> Self:
        if self.intensity and self.intensity.zscore and "int" in self.dtype:
            raise ValueError(f"z-scores do not fit {self.dtype}; use float16, or scale by percentiles or a window")
        return self

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        if self.ignore_label == 0:
            raise ValueError("0 is the background; to ignore it, write `label_map: {0: 255}, ignore_label: 255`")
        lowest, highest = _LABEL_RANGES[self.label_dtype]
        for value in (*self.label_map.values(), self.ignore_label or 0):
            if not lowest <= value <= highest:
                raise ValueError(f"the label {value} does not fit {self.label_dtype}; choose a wider `label_dtype`")
        return self


def _two_or_three(value: Any) -> Any:
    sizes = [value] * 3 if isinstance(value, str | int | float) else value
    if isinstance(sizes, list | tuple) and len(sizes) not in (2, 3):
        raise ValueError("write one number, or one for each of the three axes, or two for 2-D slices")
    return sizes


class PatchSettings(Section):
    size: Annotated[tuple[Extent, ...], BeforeValidator(_two_or_three)] = Field(
        description="One number, or three. Two give [2-D slices](segmentation.md#thick-slices-and-2-d-batches)."
    )
    slice_axis: Axis = setting(2, "For 2-D slices: the axis of the volume that they lie across.")
    sampling: Literal["random", "grid"] = setting("random", "Splits other than train always use the grid.")
    foreground: Probability = setting(0, "The fraction of random patches that is centred on the foreground.")
    classes: Literal["proportional", "even"] = setting(
        "proportional", "Those patches are centred on any labelled voxel, or first draw one of the volume's classes."
    )
    fill: ValueOrMinimum | None = setting(
        None,
        "What lies outside the volume: a stored value such as `-1024`, or each channel's `minimum` in that volume. "
        "It is normalised like any voxel.",
        unset="0 in the batch",
    )
    per_volume: Annotated[Positive, Field(le=1_000_000)] = setting(1, "Random patches of each volume in an epoch.")
    overlap: Annotated[Proportion, Field(le=0.9)] = setting(0, "The least overlap between neighbours in a grid.")

    @model_validator(mode="after")
    def _check_sampling(self) -> Self:
        if self.sampling == "grid" and (self.foreground or self.per_volume != 1):
            raise ValueError("a grid covers each volume once; remove foreground and per_volume")
        if self.changed("classes") and not self.foreground:
            raise ValueError("`classes` is for the patches that are centred on the foreground; add `foreground: 0.33`")
        if self.changed("slice_axis") and len(self.size) == 3:
            raise ValueError("`slice_axis` is for 2-D slices; give `size` two numbers, or remove it")
        return self


class VolumePreprocessSettings(PreprocessSettings):
    volume: VolumeSettings = setting(VolumeSettings(), "[What is done to volumes](#preprocessvolume).")


class VolumePipelineSettings(PipelineSettings):
    patch: PatchSettings | None = setting(None, "Cuts patches from the volumes.", unset="whole volumes")
    channels: Literal["last", "first"] = setting("last", "Where the channel axis of `image` and `target` lies.")
