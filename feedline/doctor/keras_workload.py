"""A Keras model, run by its own `fit` or `predict`, so that the times are those of the real loop."""

import contextlib
import functools
import itertools
import math
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import keras

from feedline.compat import keras as keras_compat
from feedline.doctor import inputs
from feedline.doctor.snapshot import attributes_set
from feedline.doctor.tensors import HOST, arrays, device_of, map_arrays
from feedline.doctor.timing import Stopwatch
from feedline.doctor.workload import Workload

_MIN_BATCHES = 3
_PLAIN_RECURRENT = (keras.layers.LSTM, keras.layers.GRU, keras.layers.SimpleRNN)
_PLAIN_SCOPE = "plain_recurrent_layer"


class KerasWorkload(Workload):
    backend: str = keras.backend.backend()

    def __init__(self, model: Any, x: Any, *, training: bool, **options: Any) -> None:
        """`options` are those of `fit` that describe the data."""
        self.model = model
        self.training = training
        self.x = x
        self.input_kind = inputs.ARRAYS if isinstance(x, list) and arrays(x) else inputs.kind_of(x)
        if self.input_kind in (inputs.GENERATOR, inputs.OTHER):
            self.input_kind = inputs.GENERATOR
            x = (tuple(batch) if isinstance(batch, list | tuple) else (batch,) for batch in x)
        with warnings.catch_warnings(action="ignore"):
            self._adapter = keras_compat.get_data_adapter(x, **options)
        if self.input_kind == inputs.ARRAYS and self._adapter.num_batches < _MIN_BATCHES:
            self.why_no_input = "the arrays make too few batches to time"

    @functools.cached_property
    def _dataset(self) -> Any:
        return self._adapter.get_tf_dataset()

    def batches(self) -> Generator[Any, None, None]:
        self._adapter.on_epoch_begin()
        try:
            if self.backend == "tensorflow":
                yield from self._dataset
            elif self.backend == "jax":
                yield from self._adapter.get_jax_iterator()
            else:
                yield from self._adapter.get_torch_dataloader()
        finally:
            self._adapter.on_epoch_end()

    def build(self, batch: Any) -> None:
        if self.backend != "tensorflow":
            return self._create_weights(batch)
        # A model with a step of its own may have no `call`, and one that runs eagerly may not be traceable.
        try:
            with self.model.distribute_strategy.scope():
                self._create_weights(self._first_replica(batch))
        except Exception:
            with contextlib.suppress(Exception):  # The first step then raises it as it would in `fit`.
                self.step_function().get_concrete_function(batch)

    def step_function(self) -> Any:
        """On TensorFlow, the whole step, optimiser included, as a `tf.function` that has not been traced before."""
        import tensorflow as tf

        step = self.model.train_step if self.training else self.model.predict_step
        return tf.function(lambda batch: self.model.distribute_strategy.run(step, args=(batch,)))

    def run_cached(self, batches: Sequence[Any], stopwatch: Stopwatch) -> None:
        if self.backend == "tensorflow":
            from feedline.doctor.tf_cached import cached_dataset

            self._run(_CachedBatches(cached_dataset(self.model, batches, self._dataset)), stopwatch)
        else:
            self._run(_CachedBatches(map_arrays(keras.ops.convert_to_tensor, list(batches))), stopwatch)

    def run_with_input(self, stopwatch: Stopwatch) -> None:
        try:
            # The same dataset each time, which outlives the iterators that `fit` abandons.
            with attributes_set(self._adapter, get_tf_dataset=lambda: self._dataset):
                self._run(self._adapter, stopwatch)
        finally:
            self._adapter.on_epoch_end()  # Ends a PyDataset's workers.

    @property
    def device(self) -> str:
        """The accelerator with the most weights, as in `gpu:0`, or else the host.

        One weight would not tell: a counter or a large embedding may be on the host while the step runs elsewhere.
        """
        sizes = Counter[str]()
        for value in [weight.value for weight in self.model.weights] or [keras.ops.zeros(())]:
            sizes[device_of(value)] += math.prod(value.shape)
        return next((device for device, _ in sizes.most_common() if device != HOST), HOST)

    @property
    def on_accelerator(self) -> bool:
        """A second CPU device counts, so that placement can be checked on a machine without a GPU."""
        return self.device != HOST

    @property
    def on_gpu(self) -> bool:
        return self.device.startswith("gpu")

    @property
    def forced_eager(self) -> bool:
        """Whether `tf.config.run_functions_eagerly` overrides what the model was compiled with."""
        return self.backend == "tensorflow" and bool(sys.modules["tensorflow"].config.functions_run_eagerly())

    @property
    def uses_xla(self) -> bool:
        eager = self.forced_eager or self.model.run_eagerly
        return self.backend != "torch" and bool(self.model.jit_compile) and not eager

    def has_custom_loop(self, batch: Any) -> bool:
        """On TensorFlow, whether the forward pass has a while loop that is not a plain recurrent layer's."""
        if any(type(layer) not in _PLAIN_RECURRENT for layer in self.layers(keras.layers.RNN)):
            return True
        kinds = {type(layer) for layer in self.layers(keras.Layer)}
        if all(kind.__module__.startswith("keras.") and kind is not keras.layers.Lambda for kind in kinds):
            return False  # This saves a trace.
        try:
            graph = self._forward_graph(self._first_replica(batch))
        except Exception:  # A model with a step of its own may have no `call`.
            return False
        nodes = itertools.chain(graph.node, *(function.node_def for function in graph.library.function))
        return any(node.op in ("While", "StatelessWhile") and _PLAIN_SCOPE not in node.name for node in nodes)

    def layers(self, kinds: Any) -> list[Any]:
        return [layer for layer in keras_compat.all_layers(self.model) if isinstance(layer, kinds)]

    def calls(self, layers: Sequence[Any], batch: Any) -> list[tuple[Any, tuple[int, ...], Any]]:
        """The layer, the shape of its input and its mask, for each call of those layers in one forward pass."""
        seen = []

        def record(layer: Any, call: Callable[..., Any], x: Any, *others: Any, **named: Any) -> Any:
            seen.append((layer, tuple(arrays(x)[0].shape), named.get("mask")))
            return call(x, *others, **named)

        with contextlib.ExitStack() as stack:
            for layer in layers:
                stack.enter_context(attributes_set(layer, call=functools.partial(record, layer, layer.call)))
            self._forward(self._first_replica(batch))
        return seen

    def _first_replica(self, batch: Any) -> Any:
        on_tensorflow = self.backend == "tensorflow"
        return self.model.distribute_strategy.experimental_local_results(batch)[0] if on_tensorflow else batch

    def _forward(self, batch: Any) -> None:
        self.model(keras.utils.unpack_x_y_sample_weight(batch)[0])

    def _forward_graph(self, batch: Any) -> Any:
        """The `GraphDef` of a forward pass, in which the plain recurrent layers have a name scope of their own."""
        import tensorflow as tf

        def scoped(call: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
            with tf.name_scope(_PLAIN_SCOPE):
                return call(*arguments, **named)

        with contextlib.ExitStack() as stack:
            for layer in self.layers(_PLAIN_RECURRENT):
                stack.enter_context(attributes_set(layer, call=functools.partial(scoped, layer.call)))
            return tf.function(lambda batch: self._forward(batch)).get_concrete_function(batch).graph.as_graph_def()

    def _create_weights(self, batch: Any) -> None:
        if self.training:
            keras_compat.build_for_training(self.model, batch)
        elif not self.model.built:
            self._forward(batch)

    def _run(self, adapter: Any, stopwatch: Stopwatch) -> None:
        one_pass = self.input_kind == inputs.GENERATOR and adapter is self._adapter
        timer = _StepTimer(self.model, stopwatch, one_pass=one_pass)
        # Each of these is put back afterwards.
        reset = {"history": vars(self.model).get("history"), keras_compat.INITIAL_EPOCH: None, "stop_training": False}
        with attributes_set(self.model, **reset), warnings.catch_warnings(action="ignore"):
            if self.training:
                # Swapping in the moving average would, on JAX, leave two variables with one buffer for the next run.
                with attributes_set(self.model.optimizer or timer, finalize_variable_values=lambda variables: None):
                    keras.Model.fit(self.model, adapter, epochs=2**31, callbacks=timer, verbose=0)
            while not self.training and not timer.finished:
                stopwatch.begin_pass()
                keras.Model.predict(self.model, adapter, callbacks=timer, verbose=0)


class _StepTimer(keras.callbacks.CallbackList):  # type: ignore[misc]
    """Ticks the stopwatch. It is a CallbackList, because Keras waits for the device before it calls a Callback."""

    def __init__(self, model: Any, stopwatch: Stopwatch, *, one_pass: bool) -> None:
        super().__init__()
        self._timed_model = model
        self._stopwatch = stopwatch
        self._one_pass = one_pass
        self._stepped = False
        self.finished = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._stopwatch.begin_pass()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._stopwatch.tick(logs, self._timed_model.steps_per_execution)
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
            self.finished = True
            self._timed_model.stop_training = True
            self._timed_model.stop_predicting = True


class _CachedBatches(keras_compat.DataAdapter):  # type: ignore[misc]
    num_batches = None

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
