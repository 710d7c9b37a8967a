"""What a pipeline and a replay have in common: backends, meters and closing."""

import os
from collections.abc import Iterator
from types import TracebackType
from typing import Any, Literal, Self

from feedline.backends.lookup import dali_backend, framework_backend
from feedline.backends.selection import Selection, Selector
from feedline.batch import Tensors
from feedline.errors import require_extra, require_keras
from feedline.metrics.stats import Stats
from feedline.runtime.backend import Backend
from feedline.runtime.loader import Loader


class DeviceBatches:
    """Loops as its pipeline or replay does, and moves the same position."""

    def __init__(self, loader: Loader, backend: Backend) -> None:
        self._loader = loader
        self._backend = backend
        loader.queues_for(backend)

    def __len__(self) -> int:
        return self._loader.loop_length

    def __iter__(self) -> Iterator[Tensors]:
        return self._loader.loop(self._backend)


class BatchSource:
    """Each `device` defaults to `pipeline.device`. It is `gpu`, `gpu:1`, `cpu`, `auto`, or the framework's own kind."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def as_tf(
        self, device: Any = None, *, x: Selection | None = None, y: Selection | None = None, in_graph: bool = False
    ) -> Any:
        """One loop as a `tf.data.Dataset` of the same dicts; iterate it again for the next.

        With a `device` it is prefetched there, and with a `tf.distribute.Strategy` to its replicas. With `x` and `y` it
        gives `(x, y, weight)` for Keras, and with `x` alone `(x,)`. Each is a key of the batch, a list of keys, or a
        dict from the model's input names to keys. `in_graph` reads TFRecord shards with no Python, in another order.
        """
        require_extra("tensorflow", "tensorflow", "as_tf()")
        from feedline.backends.tensorflow.dataset import to_dataset
        from feedline.backends.tensorflow.devices import resolve

        return to_dataset(self._loader, self._selector(x, y), resolve(self._device(device)), in_graph=in_graph)

    def as_torch(self, device: Any = None) -> DeviceBatches:
        """The same dicts as torch tensors, some batches ahead on `device`, else on torch's default one."""
        return DeviceBatches(self._loader, framework_backend("torch", self._loader, self._device(device)))

    def as_jax(self, device: Any = None) -> DeviceBatches:
        """The same dicts as JAX arrays, some batches ahead on `device` or a `NamedSharding`, else on JAX's default."""
        return DeviceBatches(self._loader, framework_backend("jax", self._loader, self._device(device)))

    def as_dali(self, device: Any = None, *, to: Literal["tf", "torch", "jax", "numpy"] | None = None) -> DeviceBatches:
        """The same dicts through DALI, on a GPU if there is one. `to` turns its tensors into a framework's."""
        return DeviceBatches(self._loader, dali_backend(self._loader, self._device(device), to))

    def as_keras(self, device: Any = None, *, x: Selection | None = None, y: Selection | None = None) -> Any:
        """For `fit`, `evaluate` or a loop on any Keras backend, through `pipeline.backend`. `x` and `y` are as_tf's."""
        require_keras("as_keras()")
        from feedline.backends.keras import KerasBatches

        return KerasBatches(self._loader, self._selector(x, y), self._loader.settings.backend, self._device(device))

    def stats(self) -> Stats:
        """Queue depth, wait and time per stage. Print it, or call `.to_dict()`. Safe from any thread."""
        return self._loader.meters.read()

    def record(self, folder: str | os.PathLike[str], *, name: str | None = None) -> Self:
        """Write the meters to a folder from now on, for `feedline report`, Prometheus and Perfetto.

        The files are named after the split, or `name`.
        """
        self._loader.record(folder, name)
        return self

    def close(self) -> None:
        """Stop the threads and free the buffers now; else that happens when this object is dropped."""
        self._loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        """Close, and turn an error that a framework wrapped back into the original."""
        self.close()
        original = self._loader.failure
        if error is not None and original is not None and error is not original and str(original) in str(error):
            raise original from None

    def _device(self, given: Any) -> Any:
        return self._loader.settings.device if given is None else given

    def _selector(self, x: Selection | None, y: Selection | None) -> Selector:
        return Selector(self._loader.specs[0], x, y)
