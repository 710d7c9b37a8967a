"""Times single layers, and the machine. Run as a program, it times the layers that stdin describes."""

import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from subprocess import DEVNULL, SubprocessError, check_output
from typing import Any, NamedTuple

import keras
from keras import ops

from feedline.doctor.timing import best_time


class LayerBenchmark(NamedTuple):
    layer: Any
    shape: tuple[int, ...]
    gradients: int
    """How many gradients to compute: 0, 1 (of the weights) or 2 (of the input too)."""


def machine_limits(*, large: bool) -> tuple[float, float]:
    """Floating-point operations and bytes a second."""
    width = 4096 if large else 768
    matrix = ops.ones((width, width))
    vector = ops.ones((8 * width * width,))
    rate = 2 * width**3 / best_time(lambda: ops.matmul(matrix, matrix)[0, 0])
    return rate, 4 * 8 * width**2 / best_time(lambda: ops.sum(vector))


def cost_of(layer: Any, shape: tuple[int, ...]) -> tuple[float, float]:
    """The operations and the bytes of one pass."""
    output = layer.compute_output_shape(shape)
    weights = math.prod(layer.kernel.shape)
    sliding = shape if any("Transpose" in base.__name__ for base in type(layer).__mro__) else output
    channels = sliding[1 if getattr(layer, "data_format", None) == "channels_first" else -1]
    return 2 * weights * math.prod(sliding) / channels, 4 * (math.prod(shape) + math.prod(output) + weights)


def time_alone(benchmark: LayerBenchmark, *, jit: bool) -> tuple[float, float]:
    """The seconds forward and backward."""
    layer, shape, gradients = benchmark
    inputs = keras.random.normal(shape, dtype=layer.compute_dtype, seed=0)
    forward, both = _PASSES[keras.backend.backend()](layer, gradients > 1, jit)
    seconds = best_time(lambda: forward(inputs))
    return seconds, max(best_time(lambda: both(inputs)) - seconds, 0.0) if gradients else 0.0


def time_in_subprocess(benchmarks: Sequence[LayerBenchmark], env: dict[str, str], timeout: float) -> list[float] | None:
    """The seconds forward plus backward, under settings that this process can no longer change. None if that fails."""
    try:
        described = json.dumps([(keras.layers.serialize(layer), *rest) for layer, *rest in benchmarks])
        command = [sys.executable, "-P", "-m", __name__]
        env = os.environ | {"KERAS_BACKEND": keras.backend.backend()} | env
        output = check_output(command, input=described.encode(), env=env, stderr=DEVNULL, timeout=timeout)
        return list(json.loads(output.splitlines()[-1]))
    except (SubprocessError, ValueError, TypeError, IndexError):
        return None


Passes = tuple[Callable[[Any], Any], Callable[[Any], Any]]


def _gradient_sources(layer: Any, inputs: Any, of_input: bool) -> list[Any]:
    weights = [weight.value for weight in layer.trainable_weights]
    return [*weights, inputs] if of_input else weights


def _tensorflow_passes(layer: Any, of_input: bool, jit: bool) -> Passes:
    import tensorflow as tf

    def both(inputs: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = layer(inputs)
        return tape.gradient(outputs, _gradient_sources(layer, inputs, of_input), outputs)

    return tf.function(lambda inputs: tf.reduce_sum(layer(inputs)), jit_compile=jit), tf.function(both, jit_compile=jit)


def _jax_passes(layer: Any, of_input: bool, jit: bool) -> Passes:
    import jax

    weights = [variable.value for variable in layer.trainable_variables]
    fixed = [variable.value for variable in layer.non_trainable_variables]

    def loss(weights: Any, inputs: Any) -> Any:
        return (layer.stateless_call(weights, fixed, inputs)[0] ** 2).sum()

    forward = jax.jit(loss)
    both = jax.jit(jax.grad(loss, (0, 1) if of_input else 0))
    return lambda inputs: forward(weights, inputs), lambda inputs: both(weights, inputs)


def _torch_passes(layer: Any, of_input: bool, jit: bool) -> Passes:
    import torch

    def both(inputs: Any) -> Any:
        inputs = inputs.detach().requires_grad_(of_input)
        outputs = layer(inputs)
        return torch.autograd.grad(outputs, _gradient_sources(layer, inputs, of_input), outputs)

    return layer, both


_PASSES = {"tensorflow": _tensorflow_passes, "jax": _jax_passes, "torch": _torch_passes}

if __name__ == "__main__":
    described = json.load(sys.stdin)
    given = [LayerBenchmark(keras.layers.deserialize(layer), tuple(shape), count) for layer, shape, count in described]
    print(json.dumps([sum(time_alone(benchmark, jit=False)) for benchmark in given]))
