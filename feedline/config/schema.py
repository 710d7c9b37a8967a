"""The config, and its `preprocess` section. Each kind of data adds keys of its own; see compose.py."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from feedline.config.agent import DQNSettings, EnvironmentSettings, ReplaySettings
from feedline.config.code import Transform
from feedline.config.pipeline import PipelineSettings
from feedline.config.source import Sources
from feedline.config.splits import Splits
from feedline.config.storage import StorageSettings
from feedline.config.values import ByteSize, OneOrMore, PathOrUrl, Proportion, Section, setting
from feedline.utils.url import Location, Url


class PreprocessSettings(Section):
    source: Sources = setting(
        [],
        "[Where the examples come from](#preprocesssource): one source, or a [list](preprocessing.md#sources). "
        "`source: PATH` is short for `source: {path: PATH}`.",
    )
    kind: str | None = setting(None, "A key that belongs to another kind is an error.", unset="detected")
    format: Literal["arrow", "tfrecord"] = setting("arrow", "Batches are the same from both.")
    shard_size: ByteSize = setting(256_000_000, "The most a shard holds, unless one example is larger.")
    max_rejected: Proportion = setting(0.01, "With a larger fraction of bad files, nothing is published.")
    max_seconds_per_file: Annotated[float, Field(gt=0, le=1e6)] = setting(
        600, "A file that takes longer to convert is rejected."
    )
    transforms: Annotated[list[Transform], OneOrMore] = setting(
        [], "[Your own functions](code.md#offline-transforms): each a name, or `{function: NAME, args: {...}}`."
    )
    splits: Splits | None = setting(
        None,
        "[Split names](preprocessing.md#splits) with a fraction, a pattern or a list, or for series a date.",
        unset="the corpus's own, else all `train`",
    )

    @field_validator("shard_size")
    @classmethod
    def _check_unit(cls, size: int) -> int:
        if size < 1000:
            raise ValueError("a shard needs at least 1kB; write the size with its unit, such as 256MB")
        return size


class Config(Section):
    dataset: PathOrUrl = Field(description="The dataset's folder or URL.")
    preprocess: PreprocessSettings = setting(PreprocessSettings, "[How the dataset is built](#preprocess).")
    pipeline: PipelineSettings = setting(PipelineSettings, "[How it is served in batches](#pipeline).")
    environment: EnvironmentSettings = setting(EnvironmentSettings(), "[The landmark environment](#environment).")
    replay: ReplaySettings = setting(ReplaySettings(), "[The replay of its steps](#replay).")
    dqn: DQNSettings = setting(DQNSettings(), "[The reference DQN and its training](#dqn).")
    storage: StorageSettings = setting(StorageSettings, "[How data behind a URL is reached](#storage).")

    @model_validator(mode="after")
    def _limit_first_requests(self) -> Self:
        """The first request to a URL has a short limit of its own, which `storage.retry_seconds` may lower."""
        sections: list[Section] = [self, *self.pipeline.mix, *self.preprocess.source]
        for section in sections:
            for key, url in list(section):
                if isinstance(url, Url) and url.retry_seconds > self.storage.retry_seconds:
                    object.__setattr__(section, key, url.with_retry_seconds(self.storage.retry_seconds))
        return self

    def weights(self) -> dict[Location, float]:
        """The datasets that pipelines serve, starting with the config's own."""
        return {self.dataset: 1.0} | {entry.dataset: entry.weight for entry in self.pipeline.mix}
