"""The entry point of a training script."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, cast

from feedline.config.load import ConfigSource, load_config
from feedline.config.splits import TRAIN
from feedline.dataset import Dataset, open_store
from feedline.errors import ConfigError, warn
from feedline.pipeline import Pipeline
from feedline.runtime.ranks import resolve_rank
from feedline.series.config import SeriesPipelineSettings
from feedline.speech.config import SpeechPipelineSettings
from feedline.store.manifest import MANIFEST
from feedline.store.reader import Store

if TYPE_CHECKING:
    from feedline.agent.environment import LandmarkEnvironment
    from feedline.agent.replay import Replay
    from feedline.series import Scaler
    from feedline.speech import LogMel, Vocabulary
    from feedline.volume.stored import StoredVolumes


class DatasetBuilder:
    """Builds the dataset that a config describes, and the pipelines that serve it.

    `config` is the path of a YAML file, or a dict. `overrides` are `key.path=value` strings, as for `--set`.
    """

    def __init__(self, config: ConfigSource, *, overrides: Sequence[str] = ()) -> None:
        self._config = load_config(config, overrides)
        self._opened: Store | None = None

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the config, with defaults filled in and paths made absolute."""
        return self._config.model_dump(mode="json")

    def prepare(
        self, *, update: bool = False, workers: int | None = None, executor: Literal["local", "ray"] = "local"
    ) -> Dataset:
        """Build the dataset if it is missing, and open it.

        A stale one only draws a warning, so that a restarted trainer never finds its data changed; `update=True`
        refreshes it. `workers` is the number of processes, by default one a core; with 0 this one does
        the work, as for a debugger. `executor="ray"` sends it to a Ray cluster instead.
        """
        from feedline.preprocess.output.staleness import staleness

        folder = self._config.dataset
        if update or not (folder / MANIFEST).exists():
            from feedline.preprocess.job import Job

            job = Job(self._config, workers=workers, executor=executor)
            summary = job.run() if update else job.run_if_missing()
            for message in summary.warnings() if summary else ():
                warn(message)
        elif cause := staleness(self._config):
            warn(
                f"{folder} is stale: {cause}. It is used as it is; "
                "refresh it with `feedline preprocess` or prepare(update=True)."
            )
        self._opened = None
        return Dataset(self._store())

    def pipeline(self, split: str = TRAIN, *, rank: int | None = None, world_size: int | None = None) -> Pipeline:
        """The batches of one split. `rank` and `world_size` default to the launcher's, else to 0 and 1."""
        return Pipeline(self._store(), self._config, split, resolve_rank(rank, world_size))

    def environment(
        self, split: str = TRAIN, *, rank: int | None = None, world_size: int | None = None
    ) -> "LandmarkEnvironment":
        """Agents that seek a landmark in the volumes of one split, as the config's `environment` describes."""
        from feedline.agent.environment import LandmarkEnvironment

        settings = self._config.environment
        seed = self._config.pipeline.seed
        return LandmarkEnvironment(self._volumes(), settings, split, seed, resolve_rank(rank, world_size))

    def replay(self, *, rank: int | None = None, world_size: int | None = None) -> "Replay":
        """An empty replay for that environment's steps, as the config's `replay` describes."""
        from feedline.agent.replay import Replay

        return Replay(self._volumes(), self._config, resolve_rank(rank, world_size))

    def vocabulary(self) -> "Vocabulary":
        """The vocabulary behind a speech batch's `tokens`."""
        from feedline.speech.stored import StoredSpeech

        return StoredSpeech(self._store()).vocabulary()

    def feature_extractor(self) -> "LogMel":
        """A function from one audio file to the features that this config's pipelines give, less augmentation."""
        from feedline.speech.stored import StoredSpeech

        return StoredSpeech(self._store()).feature_extractor(cast(SpeechPipelineSettings, self._config.pipeline))

    def scaler(self) -> "Scaler":
        """What this config's pipelines do to each column of a series, and its inverse."""
        from feedline.series.stored import scaler_for

        return scaler_for(self._store(), cast(SeriesPipelineSettings, self._config.pipeline))

    def _volumes(self) -> "StoredVolumes":
        from feedline.volume.stored import StoredVolumes

        if grouped := self._config.pipeline.changed("mix", "shuffle_window"):
            raise ConfigError(f"agents choose their own volumes, so `pipeline.{grouped[0]}` has no effect. Remove it.")
        volumes = StoredVolumes(self._store())
        volumes.store.keep_cached()
        return volumes

    def _store(self) -> Store:
        # Opened once, so that all of a run's pipelines see one version of the dataset.
        if self._opened is None:
            self._opened = open_store(self._config)
        return self._opened
