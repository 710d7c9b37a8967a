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
from feedline.runtime.loader import Loader
from feedline.runtime.transforms import with_transforms
from feedline.store.reader import Store


def make_collator(store: Store, config: Config, name: str, rank: Rank) -> Collator:
    refuse_other_kinds(config.pipeline, store.manifest.kind, store.folder)
    split = Split(store, config.pipeline, name, rank, list(config.weights().values()))
    collator = kind_of(store).collator(split)
    store.index.release_pages()
    return with_transforms(collator, config.pipeline.transforms, is_train=split.is_train)


class Pipeline(BatchSource):
    """The batches of one split for one rank. Get one from `DatasetBuilder.pipeline`."""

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
        """The position, as a few JSON values. It counts consumed batches, never prefetched ones.

        tf.data and Keras's `fit` read ahead unseen, so with them pass `step`: the steps trained since the very start,
        through all epochs and restarts. `feedline.callbacks.Checkpoint` does that for you.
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
        """Go to a saved position without reading any data. The world size may differ from the one it was saved on."""
        self._loader.seek(decode_state(state, len(self), self._identity))
