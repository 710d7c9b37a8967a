"""The object that a training script loops over."""

import logging
import operator
import os
import pickle
import threading
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from feedline.backends.source import BatchSource, DeviceBatches, MakeBackend
from feedline.batch import Batch, Collator, Tensors
from feedline.compat.lightning import running_trainer, train_loaders
from feedline.config.compose import refuse_other_kinds
from feedline.config.schema import Config
from feedline.dataset import open_store
from feedline.errors import ConfigError, warn
from feedline.kind import kind_of
from feedline.plan.plan import Rank
from feedline.plan.split import Split
from feedline.plan.state import check_identity, decode_state, encode_state
from feedline.runtime.dataloader_workers import refuse_dataloader_workers
from feedline.runtime.fields import with_fields
from feedline.runtime.lightning_epochs import LightningEpochs
from feedline.runtime.loader import Loader
from feedline.runtime.masks import with_masks
from feedline.runtime.padding import check_padding
from feedline.runtime.prefetch import ClosedError
from feedline.runtime.ranks import RankLookup
from feedline.runtime.stalls import warning_of_stall
from feedline.runtime.transforms import with_transforms
from feedline.store.reader import Store

_log = logging.getLogger(__name__)
_changing_rank = threading.Lock()


def make_collator(store: Store, config: Config, name: str, rank: Rank) -> Collator:
    return collator_of(_split_of(store, config, name, rank))


def collator_of(split: Split[Any]) -> Collator:
    store = split.store
    settings = split.settings
    refuse_other_kinds(settings, store.manifest.kind, store.folder)
    collator = with_fields(kind_of(store).collator(split), split)
    check_padding(collator, split, settings.batch.max_padding)
    store.index.release_pages()
    if settings.transforms:
        # Each is tried here, so this is where one that always hangs does so.
        with warning_of_stall(settings.stall_seconds, "transforms", "loading and trying them"):
            collator = with_transforms(collator, settings.transforms, is_train=split.is_train)
    return with_masks(collator) if settings.masks else collator


def _split_of(store: Store, config: Config, name: str, rank: Rank) -> Split[Any]:
    return Split(store, config.pipeline, name, rank, list(config.weights().values()), kind_of(store).fold_by)


class Pipeline(BatchSource):
    """The batches of one split for one rank, as dicts of NumPy arrays. Get one from `DatasetBuilder.pipeline`.

    Every batch has `index`, each row's place in the dataset; `weight`, which is 0 for the filler rows that complete a
    short batch; and `global_weight`, the number of real rows on all ranks. The other keys depend on the kind of data.

    A pipeline can be pickled. The copy opens the dataset again, and starts at the same position.

    Example:
        >>> with builder.pipeline("train") as pipeline:
        ...     for batch in pipeline:
        ...         rows = batch["index"]
    """

    def __init__(self, store: Store, config: Config, split: str, ranks: RankLookup) -> None:
        self._store = store
        self._config = config
        self._split = split
        self._ranks = ranks
        self._made_by = os.getpid()
        super().__init__(self._make_loader(ranks))
        self._identity = {
            "dataset": store.manifest.fingerprint,
            "split": split,
            **self._loader.collator.plan.identity(),
        }
        self._epochs = LightningEpochs()
        self._known_to_be_shared = False

    def __len__(self) -> int:
        """Steps in a whole epoch: the same in every epoch and on every rank."""
        return self._loader.loop_length

    def __iter__(self) -> Iterator[Batch]:
        """The train split goes on from its position to the end of the epoch. Other splits start again."""
        return self._start_loop().loop()

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """Save the position. It counts consumed batches, never prefetched ones.

        Args:
            step: The steps trained since the very start, through all epochs and restarts. Give it with tf.data and
                Keras's `fit`, which read ahead unseen; `feedline.callbacks.Checkpoint` does that for you.

        Returns:
            A few JSON values.

        Raises:
            ConfigError: `step` is negative.

        Example:
            >>> state = pipeline.state_dict()
        """
        loader = self._loader
        if step is None and loader.position_lags:
            warn(
                "tf.data or fit() has read ahead, so this state may not match the batches trained on. "
                "Call state_dict(step=n) with the number of steps trained."
            )
        position = loader.position if step is None else operator.index(step)
        if position < 0:
            raise ConfigError(f"step is {position}; pass the number of steps trained so far")
        return encode_state(position if loader.resumable else 0, len(self), self._identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position, without reading any data.

        Args:
            state: What `state_dict` returned, on any rank and with any world size.

        Raises:
            ConfigError: The state belongs to another dataset or order of batches, or to a newer feedline.

        Example:
            >>> pipeline.load_state_dict(pipeline.state_dict(step=100))
        """
        self._loader.seek(decode_state(state, len(self), self._identity))
        self._epochs.has_state = True

    def __getstate__(self) -> dict[str, Any]:
        import cloudpickle

        # Transforms may be lambdas. The source, which may be a large Python object, is of no use at run time.
        config = cloudpickle.dumps(self._config.model_copy(update={"preprocess": None}))
        kept = {name: getattr(self, name) for name in ("_made_by", "_recording", "_epochs")}
        return {
            "config": config,
            "split": self._split,
            "ranks": self._ranks,
            "identity": self._identity,
            "position": (self._loader.position, self._loader.position_lags),
            "attributes": kept,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        config = pickle.loads(state["config"])
        Pipeline.__init__(self, open_store(config), config, state["split"], state["ranks"])
        problem = f"{config.dataset} has changed since this pipeline was pickled"
        check_identity(state["identity"], self._identity, problem, "with a new pipeline")
        position, lags = state["position"]
        self._loader.seek(position, lags=lags)
        vars(self).update(state["attributes"])

    def _make_loader(self, ranks: RankLookup) -> Loader:
        collator = make_collator(self._store, self._config, self._split, ranks.rank)
        return Loader(collator, self._config.pipeline, self._split, ranks)

    def _served_split(self) -> Split[Any]:
        return _split_of(self._store, self._config, self._split, self._current_loader().rank)

    def _current_loader(self) -> Loader:
        """The loader for the rank that this process has now. Global batches, and so positions, fit any rank."""
        if self._ranks.newer():
            with _changing_rank:
                if ranks := self._ranks.newer():  # Unless another thread came first.
                    self._change_rank(ranks)
        return self._loader

    def _change_rank(self, ranks: RankLookup) -> None:
        old = self._loader
        if old.closed:
            raise ClosedError
        self._loader = self._make_loader(ranks)
        self._loader.seek(old.position, lags=old.position_lags)
        self._ranks = ranks
        old.close()
        _log.info("the %s pipeline now serves rank %d of %d", self._split, *ranks.rank)
        if self._recording:
            folder, name = self._recording
            self.record(folder, name=name)

    def _start_loop(self) -> Loader:
        loader = self._current_loader()
        refuse_dataloader_workers(loader.rank, made_here=self._made_by == os.getpid(), resumable=loader.resumable)
        # A script that evaluates on one rank would get only that rank's part.
        changed = not loader.resumable and loader.rank != self._ranks.first_rank
        if changed and not self._known_to_be_shared and not running_trainer():
            self._known_to_be_shared = True
            warn(
                f"the {self._split} pipeline was made before the process group, and now serves the part of rank "
                f"{loader.rank.number} of {loader.rank.world_size}. If that is meant, make it afterwards. "
                "For all the examples, pass world_size=1."
            )
        return loader

    def _on_device(self, make_backend: MakeBackend) -> DeviceBatches:
        return PipelineBatches(self, make_backend)

    def _start_epoch(self, epoch: int) -> None:
        loader = self._loader
        if not loader.resumable:
            return
        trainer = running_trainer()
        if trainer is None or trainer.training:
            loader.seek(self._epochs.announce(epoch, loader.position, len(self), trainer))
        elif trainer.state.fn == "fit" and self in (
            getattr(each, "_pipeline", None) for each in train_loaders(trainer)
        ):
            warn(
                "Lightning validates on the pipeline that it trains on, which takes batches from the training epochs. "
                "Make another with builder.pipeline()."
            )


class PipelineBatches(DeviceBatches):
    """The batches of a pipeline on a device, with the methods by which trainers save and resume a loader.

    Example:
        >>> batches = pipeline.as_torch()
        >>> batches.load_state_dict(batches.state_dict())
    """

    def __init__(self, pipeline: Pipeline, make_backend: MakeBackend) -> None:
        self._pipeline = pipeline
        self._make_backend = make_backend
        self._connect(pipeline._current_loader())

    def __len__(self) -> int:
        """The steps in a whole epoch."""
        return len(self._pipeline)

    def __iter__(self) -> Iterator[Tensors]:
        """One loop, as over the pipeline itself."""
        loader = self._pipeline._start_loop()
        if loader is not self._loader:  # A new rank may mean another GPU.
            self._connect(loader)
        return super().__iter__()

    def state_dict(self) -> dict[str, Any]:
        """Save the pipeline's position.

        Returns:
            What the pipeline's own `state_dict` does.
        """
        return self._pipeline.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Move the pipeline to a saved position.

        Args:
            state: What `state_dict` returned, on any rank and with any world size.

        Raises:
            ConfigError: The state belongs to another dataset or order of batches, or to a newer feedline.
        """
        self._pipeline.load_state_dict(state)

    # Lightning calls `sampler.set_epoch`, and expects a `batch_sampler` wherever there is a `sampler`.
    batch_sampler = None

    @property
    def sampler(self) -> Any:
        return SimpleNamespace(set_epoch=self._pipeline._start_epoch)

    def __getstate__(self) -> dict[str, Any]:
        # The device is chosen at the first loop. A spawned rank is unpickled before it knows which GPU is its own.
        return {"_pipeline": self._pipeline, "_make_backend": self._make_backend, "_loader": None}

    def _connect(self, loader: Loader) -> None:
        super().__init__(loader, self._make_backend(loader))
