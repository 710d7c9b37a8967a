"""Traces a Keras model's train step as it would be on a GPU, and finds what could not run there. It needs no GPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from feedline.compat import keras as keras_compat
from feedline.doctor import gpu_kernels
from feedline.doctor.gpu_graph import Rehearsal, inspect_step
from feedline.doctor.snapshot import attributes_set
from feedline.errors import ConfigError, SetupError


def rehearse(model: Any, batch: Any, *, jit_compile: bool = True) -> Rehearsal:
    """Checks the step of a compiled model, which it builds if necessary. It runs no step.

    `batch` is what `train_step` takes, in any kind of array. By default XLA is assumed wherever Keras would choose it
    on a GPU. Pass `jit_compile=False` for a model that was compiled with that, since on a machine without a GPU the
    model does not remember whether it was told "auto".
    """
    if keras.backend.backend() != "tensorflow":
        raise ConfigError(f"a rehearsal needs Keras on tensorflow, not {keras.backend.backend()}. Set KERAS_BACKEND.")
    if getattr(model, "optimizer", None) is None:
        raise ConfigError("a rehearsal traces the train step, so compile the model with an optimizer first")
    if not gpu_kernels.lists_gpu_kernels():
        raise SetupError(gpu_kernels.NONE_LISTED)
    step = _trace(model, batch)
    return inspect_step(step, xla=jit_compile and would_use_xla(model))


@contextlib.contextmanager
def as_on_gpu(model: Any) -> Iterator[None]:
    """In this block the model's recurrent layers choose their kernel as on a GPU. Trace it here, but do not run it."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(keras_compat.gpu_assumed())
        for layer in _recurrent_layers(model):  # One that finds cuDNN turns XLA off for itself, for good.
            stack.enter_context(attributes_set(layer, supports_jit=layer.supports_jit))
        yield


def _trace(model: Any, batch: Any) -> Any:
    strategy = model.distribute_strategy
    batch = keras.tree.map_structure(
        lambda part: part if part is None or tf.is_tensor(part) else tf.constant(part), batch
    )
    # A model with a step of its own may have no `call`. Any other fault is raised again by the trace.
    with strategy.scope(), contextlib.suppress(Exception):
        keras_compat.build_for_training(model, batch)
    with as_on_gpu(model):
        step = tf.function(lambda batch: strategy.run(model.train_step, args=(batch,)))
        return step.get_concrete_function(batch)


def would_use_xla(model: Any) -> bool:
    """Keras's own choice for `jit_compile="auto"` beside a GPU, where a layer that suits cuDNN rules XLA out."""
    for layer in _recurrent_layers(model):
        names = ("activation", "recurrent_activation", "unroll", "use_bias", "reset_after")
        settings = {name: getattr(layer, name) for name in names if hasattr(layer, name)}
        if layer.use_cudnn and keras_compat.cudnn_accepts(**settings):
            return False
    distributed = tf.distribute.has_strategy() or model.distribute_strategy is not tf.distribute.get_strategy()
    return bool(model.jit_compile or not distributed) and not model.run_eagerly and keras_compat.supports_jit(model)


def _recurrent_layers(model: Any) -> list[Any]:
    return [each for each in keras_compat.all_layers(model) if isinstance(each, keras.layers.LSTM | keras.layers.GRU)]
