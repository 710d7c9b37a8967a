"""The keys of `pipeline` that kinds of data have in common."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_serializer, model_validator

from feedline.config.code import RunTimeTransform
from feedline.config.device import Device
from feedline.config.fields import Condition, FoldSettings
from feedline.config.values import ByteSize, Count, OneOrMore, PathOrUrl, Positive, Section, setting

_DEFAULT_BATCH_SIZE = 32
_BACKEND_NAMES = {"tensorflow": "tf", "tf.data": "tf", "pytorch": "torch"}


class BatchSettings(Section):
    size: Positive | None = setting(None, "Rows in it.")
    seconds: Annotated[float, Field(gt=0, le=1e7)] | None = setting(
        None, "Instead of `size`: the most audio in a global batch, padding included."
    )
    quadratic_seconds: Annotated[float, Field(ge=0.01, le=1e7)] | None = setting(
        None,
        "With `seconds`: a row of d seconds counts as d + d² / this, since attention costs more for long rows. It is "
        "Lhotse's `quadratic_duration`.",
    )
    last: Literal["pad", "short", "drop"] = setting(
        "pad",
        "[A batch that is not full](fields.md#the-last-batch) gets filler rows, stays short, or is not trained on.",
    )
    buckets: Annotated[Positive, Field(le=256)] = setting(
        16, "The most length buckets, and so the most tensor shapes, for speech and plain arrays."
    )
    max_padding: ByteSize = setting(
        1_000_000_000, "A batch that is three quarters padding and filler rows is refused if they take more than this."
    )

    @model_validator(mode="before")
    @classmethod
    def _choose_limit(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("write {size: 32} or {seconds: 400}")
        limits = [key for key in ("size", "seconds") if given.get(key) is not None]
        if len(limits) == 2:
            raise ValueError("give size or seconds, not both; to switch, use --set 'pipeline.batch={size: 32}'")
        if given.get("quadratic_seconds") is not None and limits != ["seconds"]:
            raise ValueError("`quadratic_seconds` changes what counts towards `seconds`; give that too")
        return given if limits else given | {"size": _DEFAULT_BATCH_SIZE}


class AugmentStep(Section):
    """One entry of `augment`: a name, or a name with settings. Kinds of data add the names."""

    @property
    def name(self) -> str:
        return next(name for name, settings in self if settings)

    @property
    def settings(self) -> Any:
        return getattr(self, self.name)

    @model_serializer(mode="wrap")
    def _as_written(self, dump: Any) -> dict[str, Any]:
        return {self.name: dump(self)[self.name]}

    @model_validator(mode="before")
    @classmethod
    def _allow_bare_name(cls, given: Any) -> Any:
        if isinstance(given, str):
            return {given: {}}
        if not isinstance(given, dict) or len(given) != 1:
            raise ValueError("each entry is one name, alone or with its settings: `- spec_augment: {time_masks: 2}`")
        return {name: {} if settings is None else settings for name, settings in given.items()}


class MixEntry(Section):
    short_for = "dataset"

    dataset: PathOrUrl = Field(description="A folder or URL.")
    weight: Annotated[float, Field(gt=0, le=1e9)] = setting(1, "Its weight in an epoch, relative to the others.")


class PipelineSettings(Section):
    seed: Count = setting(0, "For the order and the augmentation.")
    shuffle: bool = setting(True, "Train split only.")
    shuffle_window: Annotated[Positive, Field(le=4096)] | None = setting(
        None,
        "Shuffle among this many shards at a time, for [a small cache](large.md#a-cache-smaller-than-the-dataset).",
    )
    shard_groups: Annotated[Positive, Field(le=4096)] | None = setting(
        None,
        "Each epoch deals the train shards into this many groups, so that [a rank reads only its own](cluster.md).",
    )
    mix: Annotated[list[MixEntry], OneOrMore] = setting(
        [], "[Datasets to mix](large.md#mixing-datasets): each a path, or a `dataset` with a `weight`."
    )
    fields: Annotated[list[str], OneOrMore] = setting(
        [], "[Fields](fields.md) to put in each batch: numbers as they are, and text as int32 class ids."
    )
    where: dict[str, Condition] = setting(
        {}, "[Conditions on fields](fields.md#filter-examples), all of which an example must meet to be served."
    )
    balance: str | None = setting(
        None, "A field whose classes each get [an equal part](fields.md#balance-classes) of a training epoch."
    )
    fold: FoldSettings | None = setting(
        None, "Pools `train` and `validation`, and splits them anew for [cross-validation](fields.md#cross-validate)."
    )
    shortest_first: bool = setting(
        False, "The first training epoch runs from the shortest example to the longest. Also for plain arrays."
    )
    batch: BatchSettings = setting(BatchSettings(size=_DEFAULT_BATCH_SIZE), "The global batch, which all ranks share.")
    dtype: Literal["float32", "float16", "uint8", "int16", "uint16"] = setting(
        "float32",
        "Of features or images. An integer type must be a volume's stored one. The stored type needs no conversion.",
    )
    normalize: Literal["none", "corpus", "utterance", "minmax", "series", "ct"] = setting(
        "none",
        "`corpus` (or `true`) subtracts each mel's or channel's mean and divides by its deviation, both from the "
        "train split. `utterance` is for speech, and takes the example's own, of its waveform too; `minmax` is for "
        "series, and so is `series`, which [scales each by its own train rows](series.md#scaling). `ct` is "
        "[nnU-Net's scheme](segmentation.md#normalisation) for volumes.",
    )
    masks: bool = setting(
        False, "Adds a bool `NAME_mask` beside each `NAME_lengths`, true within the length. Also for plain arrays."
    )
    augment: list[AugmentStep] = setting(
        [],
        "Steps for the train split, of [speech](#speech-augmentation) or [volumes](#volume-augmentation): each a "
        "name, or `name: {settings}`.",
    )
    transforms: Annotated[list[RunTimeTransform], OneOrMore] = setting(
        [], "[Your own functions](code.md#run-time-transforms): each a name, or `{function: NAME, args: {...}}`."
    )
    prefetch: Annotated[Positive, Field(le=1024)] = setting(4, "Batches made ahead.")
    threads: Positive | None = setting(
        None,
        "Each makes whole batches. Plain `float16` log-mels leave one core free. Results do not depend on it.",
        unset="one a core, at most `prefetch`",
    )
    backend: Literal["numpy", "tf", "dali", "torch", "jax"] | None = setting(
        None,
        "[What delivers batches](backends.md#devices) for `as_keras` and the scripts. `feedline bench` defaults to "
        "`numpy`.",
        unset="the one Keras runs on",
    )
    device: str | None = setting(
        None, "`gpu`, `gpu:1`, `cpu` or `auto`.", unset="[depends on the backend](backends.md)"
    )
    device_prefetch: Annotated[Positive, Field(le=64)] = setting(2, "Batches kept ready on the device.")
    stall_seconds: Annotated[float, Field(gt=0, le=1e6)] = setting(
        60, "After this long without a batch, a warning [says what is stuck](meters.md#when-no-batch-comes)."
    )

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
        if (grouped := self.changed("mix", "shuffle_window", "balance", "shard_groups")) and (
            ordered := self.changed("shuffle", "shortest_first")
        ):
            raise ValueError(f"`{grouped[0]}` has an order of its own; remove it or `{ordered[0]}`")
        if self.balance and self.shuffle_window:
            raise ValueError("`balance` draws from all shards at once; remove it or `shuffle_window`")
        if len({entry.dataset for entry in self.mix}) < len(self.mix):
            raise ValueError("`mix` names a dataset twice; keep one entry, with the sum of the weights")
        return self
