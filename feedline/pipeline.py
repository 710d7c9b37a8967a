"""The object that a training script loops over."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

from feedline.backends.source import BatchSource
from feedline.batch import Batch, Collator
from feedline.config.compose import refuse_other_kinds
from feedline.config.schema import Config
from feedline.errors import ConfigError, warn
from feedline.kind import kind_of
from feedline.plan.plan import Rank
from feedline.plan.split import Split
from feedline.plan.state import decode_state, encode_state
from feedline.runtime.fields import with_fields
from feedline.runtime.loader import Loader
from feedline.runtime.transforms import with_transforms
from feedline.store.reader import Store


def make_collator(store: Store, config: Config, name: str, rank: Rank) -> Collator:
    refuse_other_kinds(config.pipeline, store.manifest.kind, store.folder)
    kind = kind_of(store)
    split = Split(store, config.pipeline, name, rank, list(config.weights().values()), kind.fold_by)
    collator = with_fields(kind.collator(split), split)
    store.index.release_pages()
    return with_transforms(collator, config.pipeline.transforms, is_train=split.is_train)


class Pipeline(BatchSource):
    """The batches of one split for one rank, as dicts of NumPy arrays. Get one from `DatasetBuilder.pipeline`.

    Every batch has `index`, each row's place in the dataset; `weight`, which is 0 for the filler rows that complete a
    short batch; and `global_weight`, the number of real rows on all ranks. The other keys depend on the kind of data.

    Example:
        >>> with builder.pipeline("train") as pipeline:
        ...     for batch in pipeline:
        ...         rows = batch["index"]
    """

    def __init__(self, store: Store, config: Config, split: str, rank: Rank) -> None:
        collator = make_collator(store, config, split, rank)
        super().__init__(Loader(collator, config.pipeline, split))
        self._identity = {"dataset": store.manifest.fingerprint, "split": split, **collator.plan.identity()}

    def __len__(self) -> int:
        """Steps in a whole epoch: the same in every epoch and on every rank."""
        return self._loader.loop_length

    def __iter__(self) -> Iterator[Batch]:
        """The train split goes on from its position to the end of the epoch. Other splits start again."""
        return self._loader.loop()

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
                "tf.data and fit() move the position only at the end of an epoch, so this state is from the start of "
                "their loop. Call state_dict(step=n) with the number of steps trained."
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
