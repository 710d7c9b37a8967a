"""The object that a training script loops over."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

from feedline.backends.source import BatchSource
from feedline.batch import Batch
from feedline.config.schema import PipelineSettings
from feedline.errors import ConfigError, warn
from feedline.plan.state import decode_state, encode_state
from feedline.runtime.epochs import EpochStream


class Pipeline(BatchSource):
    """The batches of one split for one rank. Get one from `DatasetBuilder.pipeline`."""

    _loader: EpochStream

    def __init__(self, loader: EpochStream, settings: PipelineSettings, identity: Mapping[str, Any]) -> None:
        super().__init__(loader, settings)
        self._identity = identity

    def __len__(self) -> int:
        """Steps in a whole epoch: the same in every epoch and on every rank."""
        return self._loader.steps

    def __iter__(self) -> Iterator[Batch]:
        """The train split goes on from its position to the end of the epoch. Other splits start again."""
        return self._loader.loop()

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """The position, as a few JSON values. It counts consumed batches, never prefetched ones.

        tf.data and Keras's `fit` read ahead unseen, so with them pass `step`: the steps trained since the very start,
        through all epochs and restarts. `feedline.callbacks.Checkpoint` does that for you.
        """
        loader = self._loader
        if step is None and loader.read_ahead:
            warn(
                "tf.data and fit() move the position only at the end of an epoch, so this state is from the start of "
                "their loop. Call state_dict(step=n) with the number of steps trained."
            )
        position = loader.position if step is None else operator.index(step)
        if position < 0:
            raise ConfigError(f"step is {position}; pass the number of steps trained so far")
        return encode_state(position if loader.resumable else 0, loader.steps, self._identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position without reading any data. The world size may differ from the one it was saved on."""
        self._loader.position = decode_state(state, self._loader.steps, self._identity)
        self._loader.read_ahead = False
