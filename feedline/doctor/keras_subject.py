"""A Keras model, run by its own `fit` or `predict`, so that the times are those of the real loop."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import keras

from feedline.compat import keras as keras_compat
from feedline.doctor import loaders
from feedline.doctor.subject import Subject
from feedline.doctor.tensors import arrays, map_arrays
from feedline.doctor.timing import Stopwatch

BACKEND: str = keras.backend.backend()

_FEWEST_BATCHES = 3
_ABSENT = object()


class LayerCall(NamedTuple):
    layer: Any
    shape: tuple[int, ...]
    mask: Any


class KerasSubject(Subject):
    def __init__(self, model: Any, x: Any, *, training: bool, **options: Any) -> None:
        """`options` are those of `fit` that describe the data."""
        self.model = model
        self.training = training
        self.x = x
        self.loader = loaders.ARRAYS if isinstance(x, list) and arrays(x) else loaders.kind_of(x)
        if self.loader in (loaders.ONE_SHOT, loaders.OTHER):
            self.loader = loaders.ONE_SHOT
            x = (_as_tuple(batch) for batch in x)
        with warnings.catch_warnings(action="ignore"):
            self._adapter = keras_compat.get_data_adapter(x, **options)
        if self.loader == loaders.ARRAYS and self._adapter.num_batches < _FEWEST_BATCHES:
            self.no_input = "the arrays make too few batches to time"

    @functools.cached_property
    def _dataset(self) -> Any:
        return self._adapter.get_tf_dataset()

    def batches(self) -> Generator[Any, None, None]:
        self._adapter.on_epoch_begin()
        try:
            if BACKEND == "tensorflow":
                yield from self._dataset
            else:
                yield from (
                    self._adapter.get_jax_iterator() if BACKEND == "jax" else self._adapter.get_torch_dataloader()
                )
        finally:
            self._adapter.on_epoch_end()

    def build(self, batch: Any) -> None:
        if BACKEND == "tensorflow":
            from feedline.doctor import tf_steps

            tf_steps.build(self, batch)
        elif self.training:
            keras_compat.build_for_training(self.model, batch)
        elif not self.model.built:
            self.model(self.inputs_of(batch))

    def run_cached(self, batches: Sequence[Any], stopwatch: Stopwatch) -> None:
        if BACKEND == "tensorflow":
            from feedline.doctor import tf_steps

            self._run(_Cached(tf_steps.cached(self.model, batches, self._dataset)), stopwatch)
        else:
            self._run(_Cached(map_arrays(keras.ops.convert_to_tensor, list(batches))), stopwatch)

    def run_fed(self, stopwatch: Stopwatch) -> None:
        try:
            # The same dataset each time, which outlives the iterators that `fit` abandons.
            with attributes_set(self._adapter, get_tf_dataset=lambda: self._dataset):
                self._run(self._adapter, stopwatch)
        finally:
            self._adapter.on_epoch_end()  # Ends a PyDataset's workers.

    def inputs_of(self, batch: Any) -> Any:
        return keras.utils.unpack_x_y_sample_weight(batch)[0]

    @property
    def device(self) -> str:
        """Of the weights, as in `gpu:0`."""
        value = self.model.weights[0].value if self.model.weights else keras.ops.zeros(())
        if BACKEND == "jax":
            device = min(value.devices(), key=lambda each: each.id)
            return f"{device.platform}:{device.id}"
        name = str(value.device).lower().rpartition("device:")[2].replace("cuda", "gpu")
        return name if ":" in name else f"{name}:0"

    @property
    def on_accelerator(self) -> bool:
        """A second CPU device counts, since it stands in for one."""
        return self.device != "cpu:0"

    def layers(self, kinds: Any) -> list[Any]:
        return [layer for layer in keras_compat.all_layers(self.model) if isinstance(layer, kinds)]

    def calls(self, layers: Sequence[Any], batch: Any) -> list[LayerCall]:
        """What those layers are given in one pass forward."""
        seen = []

        def spy(layer: Any, call: Callable[..., Any], inputs: Any, *others: Any, **named: Any) -> Any:
            seen.append(LayerCall(layer, tuple(arrays(inputs)[0].shape), named.get("mask")))
            return call(inputs, *others, **named)

        with contextlib.ExitStack() as stack:
            for layer in layers:
                stack.enter_context(attributes_set(layer, call=functools.partial(spy, layer, layer.call)))
            if BACKEND == "tensorflow":
                batch = self.model.distribute_strategy.experimental_local_results(batch)[0]
            self.model(self.inputs_of(batch))
        return seen

    def _run(self, adapter: Any, stopwatch: Stopwatch) -> None:
        ticker = _Ticker(self.model, stopwatch, one_pass=self.loader == loaders.ONE_SHOT and adapter is self._adapter)
        kept = {"history": vars(self.model).get("history"), keras_compat.INITIAL_EPOCH: None, "stop_training": False}
        with attributes_set(self.model, **kept), warnings.catch_warnings(action="ignore"):
            if self.training:
                # Swapping in the moving average would, on JAX, leave two variables with one buffer for the next run.
                with attributes_set(self.model.optimizer or ticker, finalize_variable_values=lambda variables: None):
                    keras.Model.fit(self.model, adapter, epochs=2**31, callbacks=ticker, verbose=0)
            while not self.training and not ticker.finished:
                stopwatch.begin_pass()
                keras.Model.predict(self.model, adapter, callbacks=ticker, verbose=0)


@contextlib.contextmanager
def attributes_set(owner: Any, **values: Any) -> Iterator[None]:
    """For a while, and past Keras's tracking of attributes."""
    before = {name: vars(owner).get(name, _ABSENT) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                del vars(owner)[name]
            else:
                vars(owner)[name] = value


class _Ticker(keras.callbacks.CallbackList):  # type: ignore[misc]
    """A whole list, because Keras waits for the device before it calls a single callback."""

    def __init__(self, model: Any, stopwatch: Stopwatch, *, one_pass: bool) -> None:
        super().__init__()
        self._subject = model
        self._stopwatch = stopwatch
        self._one_pass = one_pass
        self._stepped = self.finished = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._stopwatch.begin_pass()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._stopwatch.tick(logs, self._subject.steps_per_execution)
        self._stepped = True
        self._finish_if(self._stopwatch.done)

    on_predict_batch_end = on_train_batch_end

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._finish_if(self._one_pass or not self._stepped)
        self._stepped = False

    def on_predict_end(self, logs: Any = None) -> None:
        self.on_epoch_end(0)
        super().on_predict_end()

    def _finish_if(self, condition: bool) -> None:
        if condition:
            self.finished = self._subject.stop_training = self._subject.stop_predicting = True


class _Cached(keras_compat.DataAdapter):  # type: ignore[misc]
    num_batches = batch_size = has_partial_batch = partial_batch_size = None

    def __init__(self, batches: Any) -> None:
        self._batches = batches

    def get_tf_dataset(self) -> Any:
        return self._batches

    def get_numpy_iterator(self) -> Iterator[Any]:
        return itertools.cycle(self._batches)

    get_torch_dataloader = get_numpy_iterator

    def get_jax_iterator(self, super_batch: int | None = None) -> Any:
        batches = self.get_numpy_iterator()
        if not super_batch:
            return batches
        groups = keras_compat.super_batch_iterator(batches, super_batch, keras.ops.stack)
        return itertools.cycle(itertools.islice(groups, len(self._batches)))


def _as_tuple(batch: Any) -> tuple[Any, ...]:
    return tuple(batch) if isinstance(batch, list | tuple) else (batch,)
