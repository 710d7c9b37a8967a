"""The config's sections. docs/config.md describes every key."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_serializer, model_validator

from feedline.config.agent import DQNSettings, EnvironmentSettings, ReplaySettings
from feedline.config.code import RunTimeTransform, Transform
from feedline.config.device import Device
from feedline.config.series import SeriesSettings, WindowSettings
from feedline.config.source import Sources
from feedline.config.speech import Deltas, Gain, Noise, SpecAugment, SpeechSettings, Speed, Stacking
from feedline.config.splits import Splits
from feedline.config.storage import StorageSettings
from feedline.config.values import ByteSize, Count, OneOrMore, PathOrUrl, Positive, Section, Share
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
from feedline.errors import ConfigError
from feedline.store.url import Location

_DEFAULT_BATCH_SIZE = 32
_BACKEND_NAMES = {"tensorflow": "tf", "tf.data": "tf", "pytorch": "torch"}
_KIND_KEYS = {
    "speech": {
        *("shortest_first", "output", "ctc_stride", "batch.seconds", "deltas", "stack"),
        *("min_seconds", "max_seconds", "max_tokens", "spec_augment", "speed", "gain", "noise"),
        *("normalize: corpus", "normalize: utterance", "dtype: float16"),
    },
    "volumes": {
        *("patch", "flip", "quarter_turn", "affine", "intensity_scale", "intensity_shift", "gaussian_noise"),
        *("normalize: corpus", "dtype: float16", "dtype: uint8", "dtype: int16", "dtype: uint16"),
    },
    "series": {"window", "normalize: corpus", "normalize: minmax"},
    "arrays": {"shortest_first"},
}


class PreprocessSettings(Section):
    source: Sources = Field(default_factory=list)
    kind: Literal["speech", "volume", "series", "arrays"] | None = None
    format: Literal["arrow", "tfrecord"] = "arrow"
    shard_size: ByteSize = 256_000_000
    max_rejected: Share = 0.01
    max_seconds_per_file: Annotated[float, Field(gt=0, le=1e6)] = 600
    speech: SpeechSettings = SpeechSettings()
    volume: VolumeSettings = VolumeSettings()
    series: SeriesSettings = SeriesSettings()
    transforms: Annotated[list[Transform], OneOrMore] = Field(default_factory=list)
    splits: Splits | None = None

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
    speed: Speed | None = None
    gain: Gain | None = None
    noise: Noise | None = None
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


class MixEntry(Section):
    dataset: PathOrUrl
    weight: Annotated[float, Field(gt=0, le=1e9)] = 1

    @model_validator(mode="before")
    @classmethod
    def _allow_bare_path(cls, given: Any) -> Any:
        return given if isinstance(given, dict) else {"dataset": given}


class PipelineSettings(Section):
    seed: Count = 0
    shuffle: bool = True
    shuffle_window: Annotated[Positive, Field(le=4096)] | None = None
    mix: Annotated[list[MixEntry], OneOrMore] = Field(default_factory=list)
    shortest_first: bool = False
    batch: BatchSettings = BatchSettings(size=_DEFAULT_BATCH_SIZE)
    patch: PatchSettings | None = None
    window: WindowSettings | None = None
    output: Literal["features", "audio"] = "features"
    dtype: Literal["float32", "float16", "uint8", "int16", "uint16"] = "float32"
    normalize: Literal["none", "corpus", "utterance", "minmax"] = "none"
    deltas: Deltas = 0
    stack: Stacking = Stacking(frames=1)
    min_seconds: Annotated[float, Field(ge=0)] = 0
    max_seconds: Annotated[float, Field(gt=0)] | None = None
    max_tokens: Positive | None = None
    augment: list[AugmentStep] = Field(default_factory=list)
    transforms: Annotated[list[RunTimeTransform], OneOrMore] = Field(default_factory=list)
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
        if (grouped := self.changed("mix", "shuffle_window")) and (
            ordered := self.changed("shuffle", "shortest_first")
        ):
            raise ValueError(f"`{grouped[0]}` has an order of its own; remove it or `{ordered[0]}`")
        if len({entry.dataset for entry in self.mix}) < len(self.mix):
            raise ValueError("`mix` names a dataset twice; keep one entry, with the sum of the weights")
        if self.max_seconds and self.min_seconds > self.max_seconds:
            raise ValueError("min_seconds is above max_seconds, which leaves nothing; correct one")
        for_features = {
            "dtype": self.dtype != "float32",
            "normalize": self.normalize != "none",
            "spec_augment": any(step.spec_augment for step in self.augment),
            "deltas": self.deltas > 0,
            "stack": bool(self.changed("stack")),
        }
        if self.output == "audio" and any(for_features.values()):
            keys = " and ".join(key for key, used in for_features.items() if used)
            raise ValueError(f"`output: audio` gives the plain float32 waveform; remove {keys}, which act on features")
        return self

    def refuse_other_kinds(self, kind: str, folder: object) -> None:
        """A key that this kind of data would ignore is a mistake."""
        used = [
            *self.changed(*type(self).model_fields),
            *(f"batch.{key}" for key in self.batch.changed("seconds")),
            *(step.name for step in self.augment),
            f"normalize: {self.normalize}",
            f"dtype: {self.dtype}",
        ]
        for key in used:
            owners = [name for name, keys in _KIND_KEYS.items() if key in keys]
            if owners and kind not in owners:
                raise ConfigError(
                    f"{folder} holds {kind}, and `{key}` is for {' or '.join(owners)}. Remove it from `pipeline`."
                )


class Config(Section):
    dataset: PathOrUrl
    preprocess: PreprocessSettings = PreprocessSettings()
    pipeline: PipelineSettings = PipelineSettings()
    environment: EnvironmentSettings = EnvironmentSettings()
    replay: ReplaySettings = ReplaySettings()
    dqn: DQNSettings = DQNSettings()
    storage: StorageSettings = Field(default_factory=StorageSettings)

    def weights(self) -> dict[Location, float]:
        """The datasets that pipelines serve, starting with the config's own."""
        return {self.dataset: 1.0} | {entry.dataset: entry.weight for entry in self.pipeline.mix}
