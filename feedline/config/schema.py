"""The config's sections. docs/config.md describes every key."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import Field, field_validator, model_serializer, model_validator

from feedline.config.agent import DQNSettings, EnvironmentSettings, ReplaySettings
from feedline.config.device import Device
from feedline.config.speech import SpecAugment, SpeechSettings
from feedline.config.splits import Splits
from feedline.config.values import ByteSize, Count, LocalPath, Positive, Section, Share
from feedline.config.volume import (
    Affine,
    Flip,
    GaussianNoise,
    IntensityScale,
    IntensityShift,
    PatchSettings,
    QuarterTurn,
    VolumeSettings,
)

_DEFAULT_BATCH_SIZE = 32
_BACKEND_NAMES = {"tensorflow": "tf", "tf.data": "tf", "pytorch": "torch"}


class SourceSettings(Section):
    path: LocalPath | None = None
    images: LocalPath | None = None
    labels: LocalPath | None = None
    landmarks: LocalPath | None = None
    landmark_space: Literal["voxel", "ras", "lps"] | None = None
    layout: str | None = None
    id_pattern: str | None = None
    text_map: dict[str, str] = Field(default_factory=dict)

    @property
    def root(self) -> Path:
        return cast(Path, self.path or self.images)

    @model_validator(mode="after")
    def _check_root(self) -> Self:
        if self.path and self.images:
            raise ValueError("`path` (or --source) and `images` both say where the examples are; keep one")
        if not self.path and not self.images:
            raise ValueError("`path` is required; add it, or for volumes `images`")
        return self


class PreprocessSettings(Section):
    source: SourceSettings | None = None
    kind: Literal["speech", "volume"] | None = None
    format: Literal["arrow", "tfrecord"] = "arrow"
    shard_size: ByteSize = 256_000_000
    max_rejected: Share = 0.01
    speech: SpeechSettings = SpeechSettings()
    volume: VolumeSettings = VolumeSettings()
    splits: Splits | None = None

    @field_validator("source", mode="before")
    @classmethod
    def _allow_bare_path(cls, given: Any) -> Any:
        return given if isinstance(given, dict) else {"path": given}

    @field_validator("shard_size")
    @classmethod
    def _check_unit(cls, size: int) -> int:
        if size < 1000:
            raise ValueError("a shard needs at least 1kB; write the size with its unit, such as 256MB")
        return size


class BatchSettings(Section):
    size: Positive | None = None
    seconds: Annotated[float, Field(gt=0, le=1e7)] | None = None
    buckets: Annotated[Positive, Field(le=256)] = 16

    @model_validator(mode="before")
    @classmethod
    def _choose_limit(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("write {size: 32} or {seconds: 400}")
        limits = [key for key in ("size", "seconds") if given.get(key) is not None]
        if len(limits) == 2:
            raise ValueError("give size or seconds, not both; to switch, use --set 'pipeline.batch={size: 32}'")
        return given if limits else given | {"size": _DEFAULT_BATCH_SIZE}


class AugmentStep(Section):
    """One entry of `augment`: a name, or a name with settings."""

    spec_augment: SpecAugment | None = None
    flip: Flip | None = None
    quarter_turn: QuarterTurn | None = None
    affine: Affine | None = None
    intensity_scale: IntensityScale | None = None
    intensity_shift: IntensityShift | None = None
    gaussian_noise: GaussianNoise | None = None

    @property
    def name(self) -> str:
        return next(name for name, settings in self if settings)

    @property
    def settings(self) -> Any:
        return getattr(self, self.name)

    @model_serializer
    def _as_written(self) -> dict[str, Any]:
        return {self.name: self.settings}

    @model_validator(mode="before")
    @classmethod
    def _allow_bare_name(cls, given: Any) -> Any:
        if isinstance(given, str):
            return {given: {}}
        if not isinstance(given, dict) or len(given) != 1:
            raise ValueError("each entry is one name, alone or with its settings: `- spec_augment: {time_masks: 2}`")
        return {name: {} if settings is None else settings for name, settings in given.items()}


class PipelineSettings(Section):
    seed: Count = 0
    shuffle: bool = True
    shortest_first: bool = False
    batch: BatchSettings = BatchSettings(size=_DEFAULT_BATCH_SIZE)
    patch: PatchSettings | None = None
    output: Literal["features", "audio"] = "features"
    dtype: Literal["float32", "float16", "uint8", "int16", "uint16"] = "float32"
    normalize: Literal["none", "corpus"] = "none"
    augment: list[AugmentStep] = Field(default_factory=list)
    ctc_stride: Positive = 1
    prefetch: Annotated[Positive, Field(le=1024)] = 4
    threads: Positive | None = None
    backend: Literal["numpy", "tf", "dali", "torch", "jax"] | None = None
    device: str | None = None
    device_prefetch: Annotated[Positive, Field(le=64)] = 2

    @field_validator("backend", mode="before")
    @classmethod
    def _allow_full_names(cls, given: Any) -> Any:
        return _BACKEND_NAMES.get(str(given), given)

    @field_validator("device")
    @classmethod
    def _check_device(cls, given: str) -> str:
        if device := Device.parse(given):
            return str(device)
        raise ValueError("write gpu, gpu:1, cpu, or auto for a GPU if there is one")

    @field_validator("normalize", mode="before")
    @classmethod
    def _allow_switch(cls, given: Any) -> Any:
        return {"true": "corpus", "false": "none"}.get(str(given).lower(), given)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.threads and self.threads > self.prefetch:
            raise ValueError(f"each thread fills one place in the queue; raise prefetch to at least {self.threads}")
        if self.backend == "numpy" and (self.device or "").startswith("gpu"):
            raise ValueError("`backend: numpy` leaves batches on the host; remove `device`, or choose another backend")
        for_features = {
            "dtype": self.dtype != "float32",
            "normalize": self.normalize != "none",
            "augment": any(step.spec_augment for step in self.augment),
        }
        if self.output == "audio" and any(for_features.values()):
            keys = " and ".join(key for key, used in for_features.items() if used)
            raise ValueError(f"`output: audio` gives the plain float32 waveform; remove {keys}, which act on features")
        return self


class Config(Section):
    dataset: LocalPath
    preprocess: PreprocessSettings = PreprocessSettings()
    pipeline: PipelineSettings = PipelineSettings()
    environment: EnvironmentSettings = EnvironmentSettings()
    replay: ReplaySettings = ReplaySettings()
    dqn: DQNSettings = DQNSettings()
