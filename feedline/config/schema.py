"""The config's sections. After changing a key, run scripts/dev/write_config_reference.py."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_serializer, model_validator

from feedline.config.agent import DQNSettings, EnvironmentSettings, ReplaySettings
from feedline.config.code import RunTimeTransform, Transform
from feedline.config.device import Device
from feedline.config.source import Sources
from feedline.config.splits import Splits
from feedline.config.storage import StorageSettings
from feedline.config.values import ByteSize, Count, OneOrMore, PathOrUrl, Positive, Proportion, Section, setting
from feedline.errors import ConfigError
from feedline.series.config import SeriesSettings, WindowSettings
from feedline.speech.config import Deltas, Gain, Noise, SpecAugment, SpeechSettings, Speed, Stacking
from feedline.utils.url import Location
from feedline.volume.config import (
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


def kinds_with(key: str) -> list[str]:
    """The kinds of data that a pipeline key or an augmentation step is for; none if it is for all."""
    return [kind for kind, keys in _KIND_KEYS.items() if key in keys]


class PreprocessSettings(Section):
    source: Sources = setting(
        [],
        "[Where the examples come from](#preprocesssource): one source, or a [list](preprocessing.md#sources). "
        "`source: PATH` is short for `source: {path: PATH}`.",
    )
    kind: Literal["speech", "volume", "series", "arrays"] | None = setting(
        None, "A key that belongs to another kind is an error.", unset="detected"
    )
    format: Literal["arrow", "tfrecord"] = setting("arrow", "Batches are the same from both.")
    shard_size: ByteSize = setting(256_000_000, "The most a shard holds, unless one example is larger.")
    max_rejected: Proportion = setting(0.01, "With a larger share of bad files, nothing is published.")
    max_seconds_per_file: Annotated[float, Field(gt=0, le=1e6)] = setting(
        600, "A file that takes longer to convert is rejected."
    )
    speech: SpeechSettings = setting(SpeechSettings(), "[What is stored of speech](#preprocessspeech).")
    volume: VolumeSettings = setting(VolumeSettings(), "[What is done to volumes](#preprocessvolume).")
    series: SeriesSettings = setting(SeriesSettings(), "[How tables of series are read](#preprocessseries).")
    transforms: Annotated[list[Transform], OneOrMore] = setting(
        [], "[Your own functions](code.md#offline-transforms): each a name, or `{function: NAME, args: {...}}`."
    )
    splits: Splits | None = setting(
        None,
        "Split names with a share, a pattern or a list, or for series a date. See [splits](preprocessing.md#splits).",
        unset="the corpus's own, else all `train`",
    )

    @field_validator("shard_size")
    @classmethod
    def _check_unit(cls, size: int) -> int:
        if size < 1000:
            raise ValueError("a shard needs at least 1kB; write the size with its unit, such as 256MB")
        return size


class BatchSettings(Section):
    size: Positive | None = setting(None, "Rows in it.")
    seconds: Annotated[float, Field(gt=0, le=1e7)] | None = setting(
        None, "Instead of `size`: the most audio in a global batch, padding included."
    )
    buckets: Annotated[Positive, Field(le=256)] = setting(
        16, "The most length buckets, and so the most tensor shapes, for speech and plain arrays."
    )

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

    spec_augment: SpecAugment | None = setting(None, "[Masks bands and spans](#spec_augment) of the features.")
    speed: Speed | None = setting(None, "Changes the speed of the sound. Pitch changes with it.")
    gain: Gain | None = setting(None, "Changes its level. Nothing is clipped.")
    noise: Noise | None = setting(None, "Adds noise to it.")
    flip: Flip | None = setting(None, "Mirrors the patch.")
    quarter_turn: QuarterTurn | None = setting(None, "One to three turns.")
    affine: Affine | None = setting(None, "About the patch's middle, and rigid in mm apart from the scale.")
    intensity_scale: IntensityScale | None = setting(None, "Multiplies the values.")
    intensity_shift: IntensityShift | None = setting(None, "Adds one amount to the values.")
    gaussian_noise: GaussianNoise | None = setting(None, "Adds noise, whose tails end at 3.7 deviations.")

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
    dataset: PathOrUrl = Field(description="A folder or URL.")
    weight: Annotated[float, Field(gt=0, le=1e9)] = setting(1, "Its part of an epoch, relative to the others.")

    @model_validator(mode="before")
    @classmethod
    def _allow_bare_path(cls, given: Any) -> Any:
        return given if isinstance(given, dict) else {"dataset": given}


class PipelineSettings(Section):
    seed: Count = setting(0, "For the order and the augmentation.")
    shuffle: bool = setting(True, "Train split only.")
    shuffle_window: Annotated[Positive, Field(le=4096)] | None = setting(
        None, "Shuffle among so many shards at a time, for [a small cache](large.md#a-cache-smaller-than-the-dataset)."
    )
    mix: Annotated[list[MixEntry], OneOrMore] = setting(
        [], "[Datasets to mix](large.md#mixing-datasets): each a path, or a `dataset` with a `weight`."
    )
    shortest_first: bool = setting(
        False, "The first training epoch runs from the shortest example to the longest. Also for plain arrays."
    )
    batch: BatchSettings = setting(BatchSettings(size=_DEFAULT_BATCH_SIZE), "The global batch, which all ranks share.")
    patch: PatchSettings | None = setting(None, "Cuts patches from the volumes.", unset="whole volumes")
    window: WindowSettings | None = setting(None, "Cuts windows from the series.", unset="required")
    output: Literal["features", "audio"] = setting(
        "features", "`audio` is the float32 waveform. It needs `pcm` or `flac` shards."
    )
    dtype: Literal["float32", "float16", "uint8", "int16", "uint16"] = setting(
        "float32",
        "Of features or images. An integer type must be a volume's stored one. The stored type needs no conversion.",
    )
    normalize: Literal["none", "corpus", "utterance", "minmax"] = setting(
        "none",
        "`corpus` (or `true`) subtracts each mel's or channel's mean and divides by its deviation, both from the "
        "train split. `utterance` is for speech, and takes the example's own; `minmax` is for series.",
    )
    deltas: Deltas = setting(0, "`1` appends the first differences to each frame, and `2` the second too.")
    stack: Stacking = setting(Stacking(frames=1), "Joins frames. A bare number is `frames`.")
    min_seconds: Annotated[float, Field(ge=0)] = setting(
        0, "Training leaves out shorter examples. `feedline inspect` counts them."
    )
    max_seconds: Annotated[float, Field(gt=0)] | None = setting(None, "The same for longer examples.")
    max_tokens: Positive | None = setting(None, "The same for examples with more tokens.")
    augment: list[AugmentStep] = setting(
        [],
        "Steps for the train split, of [speech](#speech-augmentation) or [volumes](#volume-augmentation): each a "
        "name, or `name: {settings}`.",
    )
    transforms: Annotated[list[RunTimeTransform], OneOrMore] = setting(
        [], "[Your own functions](code.md#run-time-transforms): each a name, or `{function: NAME, args: {...}}`."
    )
    ctc_stride: Positive = setting(
        1,
        "How much the model shortens time, after `stack`. Training leaves out text that CTC then cannot align, "
        "with a warning.",
    )
    prefetch: Annotated[Positive, Field(le=1024)] = setting(4, "Batches made ahead.")
    threads: Positive | None = setting(
        None,
        "Each makes whole batches. Plain `float16` log-mels leave one core free. Results do not depend on it.",
        unset="one a core, at most `prefetch`",
    )
    backend: Literal["numpy", "tf", "dali", "torch", "jax"] | None = setting(
        None,
        "[What carries batches](backends.md#devices) for `as_keras` and the scripts. `feedline bench` defaults to "
        "`numpy`.",
        unset="the one Keras runs on",
    )
    device: str | None = setting(
        None, "`gpu`, `gpu:1`, `cpu` or `auto`.", unset="[depends on the backend](backends.md)"
    )
    device_prefetch: Annotated[Positive, Field(le=64)] = setting(2, "Batches kept ready on the device.")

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
            owners = kinds_with(key)
            if owners and kind not in owners:
                raise ConfigError(
                    f"{folder} holds {kind}, and `{key}` is for {' or '.join(owners)}. Remove it from `pipeline`."
                )


class Config(Section):
    dataset: PathOrUrl = Field(description="The dataset's folder or URL.")
    preprocess: PreprocessSettings = setting(PreprocessSettings(), "[How the dataset is built](#preprocess).")
    pipeline: PipelineSettings = setting(PipelineSettings(), "[How it is served in batches](#pipeline).")
    environment: EnvironmentSettings = setting(EnvironmentSettings(), "[The landmark environment](#environment).")
    replay: ReplaySettings = setting(ReplaySettings(), "[The replay of its steps](#replay).")
    dqn: DQNSettings = setting(DQNSettings(), "[The reference DQN and its training](#dqn).")
    storage: StorageSettings = Field(
        default_factory=StorageSettings, description="[How data behind a URL is reached](#storage)."
    )

    def weights(self) -> dict[Location, float]:
        """The datasets that pipelines serve, starting with the config's own."""
        return {self.dataset: 1.0} | {entry.dataset: entry.weight for entry in self.pipeline.mix}
