"""A stream as something that Keras's `fit` takes on any of its backends."""

from collections.abc import Iterator
from typing import Any

import keras
from keras.src.trainers.data_adapters import data_adapter, data_adapter_utils

from feedline.backends import carriers
from feedline.backends.frameworks import MODULES
from feedline.backends.selection import Layout
from feedline.errors import ConfigError
from feedline.runtime.backend import Carrier
from feedline.runtime.loader import Loader


class KerasBatches(data_adapter.DataAdapter):  # type: ignore[misc]
    """Keras's public inputs will not do: a generator has no epochs, and a `PyDataset` is read in any order."""

    batch_size = has_partial_batch = partial_batch_size = None

    def __init__(self, loader: Loader, layout: Layout, backend: str | None, device: Any) -> None:
        self._loader = loader
        self._layout = layout
        self._device = device
        own = next((name for name in MODULES if MODULES[name] == keras.backend.backend()), keras.backend.backend())
        self._backend = backend or (own if own in MODULES else "numpy")
        if self._backend not in (own, "dali", "numpy"):
            raise ConfigError(
                f"`pipeline.backend` is {backend}, but Keras runs on {keras.backend.backend()}. "
                f"Set KERAS_BACKEND={MODULES[self._backend]} before Keras is imported, or remove `pipeline.backend`."
            )
        self._carrier = self._make_carrier(own)
        self._dataset = self._make_dataset() if own == "tf" else None
        self._epoch: range | None = None

    def __len__(self) -> int:
        return self._loader.loop_length

    def __iter__(self) -> Iterator[Any]:
        return map(self._layout.arrange, self._loader.loop(self._carrier))

    @property
    def num_batches(self) -> int | None:
        # Keras asks within an epoch only after a look at the first batch. If that was also the last, give it back.
        if self._epoch and self._loader.position == self._epoch.stop:
            self._loader.position = self._epoch.start
        return self._loader.steps

    def on_epoch_begin(self) -> None:
        self._epoch = self._loader.next_loop()

    def on_epoch_end(self) -> None:
        self._epoch = None

    def get_tf_dataset(self) -> Any:
        return self._dataset

    def get_numpy_iterator(self) -> Iterator[Any]:
        return self._hand_over(None)

    def get_torch_dataloader(self) -> Iterator[Any]:
        return self._hand_over(self._carrier)

    def get_jax_iterator(self, super_batch: int | None = None) -> Any:
        batches = self._hand_over(self._carrier)
        return (
            data_adapter_utils.super_batch_iterator(batches, super_batch, keras.ops.stack) if super_batch else batches
        )

    def _hand_over(self, carrier: Carrier | None) -> Iterator[Any]:
        steps = self._epoch = self._loader.next_loop()
        for step in steps:
            yield self._layout.arrange(self._loader.hand_over(step, steps.start, carrier))

    def _make_carrier(self, own: str) -> Carrier | None:
        if self._backend == "numpy" or self._strategy():
            return None
        if self._backend == "dali":
            return carriers.for_dali(self._loader, self._device, own)
        device = keras.ops.zeros(()).device if self._device is None else self._device
        return carriers.for_framework(own, self._loader, device)

    def _make_dataset(self) -> Any:
        from feedline.backends.tensorflow import devices as tf_devices
        from feedline.backends.tensorflow.dataset import to_dataset

        default = None if self._backend == "numpy" else "auto"
        device = self._strategy() or tf_devices.resolve(default if self._device is None else self._device)
        carrier = None
        if self._backend == "dali":  # tf.data takes only host memory from Python.
            carrier = carriers.for_dali(self._loader, None if self._strategy() else self._device, "numpy")
        return to_dataset(self._loader, self._layout, device, carrier=carrier)

    def _strategy(self) -> Any:
        if keras.backend.backend() != "tensorflow":
            return None
        import tensorflow as tf

        if isinstance(self._device, tf.distribute.Strategy):
            return self._device
        return tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
