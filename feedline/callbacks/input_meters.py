"""Shows a source's meters wherever Keras shows its metrics."""

from typing import Any

import keras

from feedline.errors import ConfigError


class InputMeters(keras.callbacks.Callback):  # type: ignore[misc]
    """Adds this epoch's wait for input, and the mean depth of each queue, to Keras's logs.

    The keys are `input_wait`, a fraction of the time, and `host_queue` and so on. List it before TensorBoard, which
    logs what it finds.

    Args:
        source: A pipeline, a replay, or what `feedline.watch` returned.

    Raises:
        ConfigError: `source` has no `stats()`.

    Example:
        >>> model.fit(pipeline.as_keras(), callbacks=[feedline.callbacks.InputMeters(pipeline)])
    """

    def __init__(self, source: Any) -> None:
        super().__init__()
        if not callable(getattr(source, "stats", None)):
            raise ConfigError("InputMeters takes the pipeline itself, a replay, or what feedline.watch returned")
        self._source = source
        self._at_start = source.stats()
        self._latest: dict[str, float] = {}

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._at_start = self._source.stats()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        stats = self._source.stats().since(self._at_start)
        self._latest = {"input_wait": stats.wait_fraction}
        self._latest |= {f"{name}_queue": queue.mean_depth for name, queue in stats.queues.items()}
        logs.update(self._latest)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs.update(self._latest)  # Not a new reading, which would include validation.
