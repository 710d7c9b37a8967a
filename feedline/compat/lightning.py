"""The private names of Lightning that feedline uses."""

from collections.abc import Iterator
from typing import Any

from feedline.compat.frames import callers_local


def running_trainer() -> Any:
    """The `Trainer` whose `fit`, `validate`, `test` or `predict` has called this, or None."""
    return callers_local("self", ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer"))


def should_log(trainer: Any) -> bool:
    """Whether this training step's metrics go to the loggers."""
    return bool(trainer._logger_connector.should_update_logs)


def train_loaders(trainer: Any) -> list[Any]:
    """However they are nested in lists and dicts."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def swap_train_batches(trainer: Any, batches: Iterator[Any]) -> Any:
    """Makes the epoch that is about to start go on for as long as `batches`, and returns the loader that it had.

    Both give `(batch, batch index, loader index)`.
    """
    loop = trainer.fit_loop
    fetcher = loop._data_fetcher
    fetcher.iterator = batches
    fetcher.length = None
    fetcher.batches = []
    fetcher.done = False
    loop.max_batches = float("inf")
    loop.epoch_loop.max_steps = -1
    return loop._combined_loader
