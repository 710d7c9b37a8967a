"""The config's sections. docs/config.md describes every key."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from feedline.config.speech import SpecAugment, SpeechSettings
from feedline.config.splits import Splits
from feedline.config.values import ByteSize, Count, LocalPath, Positive, Section, Share

_DEFAULT_BATCH_SIZE = 32


class SourceSettings(Section):
    path: LocalPath
    layout: str | None = None
    id_pattern: str | None = None
    text_map: dict[str, str] = Field(default_factory=dict)


class PreprocessSettings(Section):
    source: SourceSettings | None = None
    format: Literal["arrow", "tfrecord"] = "arrow"
    shard_size: ByteSize = 256_000_000
    max_rejected: Share = 0.01
    speech: SpeechSettings = SpeechSettings()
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
    output: Literal["features", "audio"] = "features"
    dtype: Literal["float32", "float16"] = "float32"
    normalize: Literal["none", "corpus"] = "none"
    augment: list[AugmentStep] = Field(default_factory=list)
    ctc_stride: Positive = 1
    prefetch: Annotated[Positive, Field(le=1024)] = 4
    threads: Positive | None = None

    @field_validator("normalize", mode="before")
    @classmethod
    def _allow_switch(cls, given: Any) -> Any:
        return {"true": "corpus", "false": "none"}.get(str(given).lower(), given)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.threads and self.threads > self.prefetch:
            raise ValueError(f"each thread fills one place in the queue; raise prefetch to at least {self.threads}")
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
