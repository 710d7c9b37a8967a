"""The entry point of a training script."""

import contextlib
import copy
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from feedline.config.load import ConfigSource, load_config
from feedline.config.splits import TRAIN
from feedline.dataset import Dataset, open_store
from feedline.errors import ConfigError, os_errors_explained, warn
from feedline.pipeline import Pipeline
from feedline.plan.split import Split
from feedline.runtime.ranks import RankLookup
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

    Args:
        config: The path of a YAML file, or a dict with the same keys.
        overrides: `key.path=value` strings, as for `--set`.

    Raises:
        ConfigError: The config cannot be read, or has a wrong key or value.

    Example:
        >>> builder = feedline.DatasetBuilder("configs/librispeech.yaml", overrides=["pipeline.seed=1"])
        >>> dataset = builder.prepare()
        >>> pipeline = builder.pipeline("train")
    """

    def __init__(self, config: ConfigSource, *, overrides: Sequence[str] = ()) -> None:
        self._config = load_config(config, overrides)
        self._opened: Store | None = None
        self._holds_new_scans = False

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the config, with defaults filled in and paths made absolute."""
        return self._config.model_dump(mode="json")

    def prepare(
        self, *, update: bool = False, workers: int | None = None, executor: Literal["local", "ray"] = "local"
    ) -> Dataset:
        """Build the dataset if it is missing, and open it.

        A stale dataset only draws a warning, so that a restarted trainer never finds its data changed.

        Args:
            update: Bring an existing dataset up to date with its sources and settings.
            workers: The number of processes, by default one a core. With 0 this process does the work, which suits a
                debugger.
            executor: `"ray"` sends the work to a Ray cluster.

        Returns:
            The open dataset.

        Raises:
            ConfigError: There is no source to build from, or the settings do not fit it.
            DataError: Too many files were rejected, or the dataset is damaged.
            SetupError: The dataset cannot be written, or an extra is missing.

        Example:
            >>> dataset = builder.prepare()
        """
        from feedline.preprocess.output.staleness import staleness

        if self._holds_new_scans:  # A job would fit statistics to them.
            return Dataset(self._store())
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
        """Make the pipeline that serves one split in batches.

        Args:
            split: Its name. Only `train` is shuffled and augmented.
            rank: This process's number. By default the launcher's, even if that starts later, or else 0.
            world_size: The number of processes. By default the launcher's, or else 1.

        Returns:
            A pipeline. Each loop over it is one epoch.

        Raises:
            ConfigError: The dataset or the split does not exist, or the `pipeline` settings do not fit the data.
            DataError: The dataset is damaged.

        Example:
            >>> for batch in builder.pipeline("validation"):
            ...     rows = batch["index"]
        """
        return Pipeline(self._store(), self._config, split, RankLookup(rank, world_size))

    def for_scans(self, source: Any, *, workers: int | None = None) -> "DatasetBuilder":
        """Read new scans, which need no labels, with the settings and the statistics of this dataset of volumes.

        They are converted into a temporary dataset, which lasts as long as the result and what it makes.

        Args:
            source: What `preprocess.source` takes: a file, a folder, a dict with a pattern for each channel, or a
                list of those.
            workers: As for `prepare`.

        Returns:
            A builder with this config, whose one split, `test`, holds the scans.

        Raises:
            ConfigError: The dataset does not hold volumes, or the scans have other channels.
            DataError: A scan cannot be read.

        Example:
            >>> feedline.volume.save(dataset[0], dataset[0]["image"], "scan.nii.gz")
            >>> pipeline = builder.for_scans("scan.nii.gz").pipeline("test")
        """
        from feedline.preprocess.volume.new_scans import config_for_scans, convert_scans

        store = self._store()
        store.require_kind("volume")
        with contextlib.ExitStack() as stack:
            with os_errors_explained("make a temporary folder", "Check the folder TMPDIR."):
                folder = Path(tempfile.mkdtemp(prefix="feedline-scans-"))
            stack.callback(_remove_folder, folder, os.getpid())
            builder = copy.copy(self)
            builder._config = config_for_scans(self._config, store.manifest, source, folder)
            convert_scans(builder._config, store, workers)
            builder._opened = None
            builder._holds_new_scans = True
            weakref.finalize(builder._store(), stack.pop_all().close)
        return builder

    def environment(
        self, split: str = TRAIN, *, rank: int | None = None, world_size: int | None = None, play: bool = False
    ) -> "LandmarkEnvironment":
        """Make an environment in which agents seek a landmark, as the config's `environment` describes.

        Args:
            split: The split whose volumes they move in.
            rank: This process's number. By default the launcher's, or else 0.
            world_size: The number of processes. By default the launcher's, or else 1.
            play: Search volumes whose landmark is not known. Rewards are then 0, and targets and distances NaN.

        Returns:
            A Gymnasium vector environment.

        Raises:
            ConfigError: The dataset does not hold volumes with that landmark.

        Example:
            >>> environment = builder.environment()
            >>> observations, info = environment.reset()
        """
        from feedline.agent.environment import LandmarkEnvironment

        ranks = RankLookup(rank, world_size)
        chosen = Split(self._store(), self._config.pipeline, split, ranks.rank, [1])
        return LandmarkEnvironment(self._volumes(), self._config.environment, chosen, ranks, play=play)

    def replay(self, *, rank: int | None = None, world_size: int | None = None) -> "Replay":
        """Make a replay buffer for that environment's steps, as the config's `replay` describes.

        Args:
            rank: This process's number. By default the launcher's, or else 0.
            world_size: The number of processes. By default the launcher's, or else 1.

        Returns:
            An empty replay buffer.

        Raises:
            ConfigError: The dataset does not hold volumes, or a batch has fewer rows than there are ranks.

        Example:
            >>> replay = builder.replay()
        """
        from feedline.agent.replay import Replay

        return Replay(self._volumes(), self._config, RankLookup(rank, world_size))

    def classes(self, field: str) -> list[str]:
        """List the values of a text field by class id.

        The ids cover all splits, and do not depend on `where` or `fold`. An update of the dataset keeps them.

        Args:
            field: Its name.

        Returns:
            The values, so that `classes[batch[field][row]]` is the text of a row.

        Raises:
            ConfigError: The dataset has no such field, or it does not hold text.

        Example:
            >>> speakers = builder.classes("speaker")
        """
        found = self._store().fields.get(field, "classes()")
        if found.classes is None:
            raise ConfigError(
                f"classes(): the field {field!r} of {self._config.dataset} holds {found.type} values, which batches "
                "have as they are. Only text has class ids."
            )
        return list(found.classes)

    def vocabulary(self) -> "Vocabulary":
        """Get the vocabulary behind a speech batch's `tokens`.

        Returns:
            The vocabulary that is stored with the dataset.

        Raises:
            ConfigError: The dataset does not hold transcribed speech.

        Example:
            >>> text = builder.vocabulary().decode(batch["tokens"][0])
        """
        from feedline.speech.stored import StoredSpeech

        return StoredSpeech(self._store()).vocabulary()

    def feature_extractor(self) -> "LogMel":
        """Get the speech features of this config's pipelines as a function, for inference.

        Returns:
            A function from an audio file or array to the same features, without augmentation.

        Raises:
            ConfigError: The dataset does not hold speech.

        Example:
            >>> features = builder.feature_extractor()("clip.flac")
        """
        from feedline.speech.stored import StoredSpeech

        return StoredSpeech(self._store()).feature_extractor(cast(SpeechPipelineSettings, self._config.pipeline))

    def scaler(self) -> "Scaler":
        """Get the scaling that this config's pipelines apply to each column of a series.

        Returns:
            A scaler, which can also undo it.

        Raises:
            ConfigError: The dataset does not hold series, or `pipeline.window` names an unknown column.

        Example:
            >>> targets = builder.scaler().unscale(batch["targets"])
        """
        from feedline.series.stored import scaler_for

        return scaler_for(self._store(), cast(SeriesPipelineSettings, self._config.pipeline))

    def _volumes(self) -> "StoredVolumes":
        from feedline.volume.stored import StoredVolumes

        if grouped := self._config.pipeline.changed("mix", "shuffle_window", "shard_groups", "balance", "fields"):
            raise ConfigError(f"agents choose their own volumes, so `pipeline.{grouped[0]}` has no effect. Remove it.")
        volumes = StoredVolumes(self._store())
        volumes.store.keep_cached()
        return volumes

    def _store(self) -> Store:
        # Opened once, so that all of a run's pipelines see one version of the dataset.
        if self._opened is None:
            self._opened = open_store(self._config)
        return self._opened


def _remove_folder(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # Not at the exit of a forked child.
        shutil.rmtree(folder, ignore_errors=True)
