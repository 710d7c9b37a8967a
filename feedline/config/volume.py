"""Config sections that belong to volumes."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from feedline.config.values import PerAxis, Positive, Probability, Section, Share, Switch

Axis = Annotated[int, Field(ge=0, le=2)]
Extent = Annotated[Positive, Field(le=4096)]
Amount = Annotated[float, Field(ge=0, le=1e6)]
Spacing = Annotated[float, Field(ge=1e-6, le=1e6)]
Percentile = Annotated[float, Field(ge=0, le=100)]
Size = Annotated[tuple[Extent, Extent, Extent], PerAxis]


class Intensity(Section):
    percentiles: tuple[Percentile, Percentile] | None = None
    window: tuple[float, float] | None = None
    zscore: bool = False
    nonzero: bool = False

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
    above: float | None = None
    margin_mm: Amount = 0


class VolumeSettings(Section):
    orientation: str | None = None
    spacing: Annotated[tuple[Spacing, Spacing, Spacing], PerAxis] | None = None
    crop_foreground: Annotated[ForegroundCrop | None, Switch] = None
    intensity: Intensity | None = None
    dtype: Literal["float32", "float16", "uint8", "int16", "uint16"] = "float32"
    label_dtype: Literal["uint8", "int16", "int32"] = "int16"
    centroids: list[int] = Field(default_factory=list)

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


class PatchSettings(Section):
    size: Size
    sampling: Literal["random", "grid"] = "random"
    foreground: Probability = 0
    per_volume: Annotated[Positive, Field(le=1_000_000)] = 1
    overlap: Annotated[Share, Field(le=0.9)] = 0

    @model_validator(mode="after")
    def _check_sampling(self) -> Self:
        if self.sampling == "grid" and (self.foreground or self.per_volume != 1):
            raise ValueError("a grid covers each volume once; remove foreground and per_volume")
        return self


class Flip(Section):
    axes: list[Axis] = Field(default_factory=lambda: [0, 1, 2], min_length=1)
    probability: Probability = 0.5


class QuarterTurn(Section):
    axes: tuple[Axis, Axis] = (0, 1)
    probability: Probability = 0.75

    @field_validator("axes")
    @classmethod
    def _check_plane(cls, axes: tuple[int, int]) -> tuple[int, int]:
        if axes[0] == axes[1]:
            raise ValueError("name the two axes of the plane to turn in, such as [0, 1]")
        return axes


class Affine(Section):
    degrees: Annotated[tuple[Amount, Amount, Amount], PerAxis] = (15, 15, 15)
    scale: Annotated[Share, Field(le=0.9)] = 0.1
    translate_mm: Annotated[tuple[Amount, Amount, Amount], PerAxis] = (0, 0, 0)
    probability: Probability = 1


class IntensityScale(Section):
    by: Share = 0.1
    probability: Probability = 1


class IntensityShift(Section):
    by: Amount = 0.1
    probability: Probability = 1


class GaussianNoise(Section):
    std: Amount = 0.1
    probability: Probability = 1
