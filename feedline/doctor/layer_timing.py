"""Times single layers, and the machine. Run as a program, it times the layers that stdin describes."""

import json
import math
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from feedline.doctor.timing import seconds_of


class Probe(NamedTuple):
    layer: Any
    shape: tuple[int, ...]
    gradients: int
    """0, 1 for the weights', or 2 for the input's too."""


def machine_limits(*, large: bool) -> tuple[float, float]:
    """Floating-point operations and bytes a second."""
    width = 4096 if large else 768
    matrix = ops.ones((width, width))
    vector = ops.ones((8 * width * width,))
    rate = 2 * width**3 / seconds_of(lambda: ops.matmul(matrix, matrix)[0, 0])
    return rate, 4 * 8 * width**2 / seconds_of(lambda: ops.sum(vector))


def cost_of(layer: Any, shape: tuple[int, ...]) -> tuple[float, float]:
    """The operations and the bytes of one pass."""
    output = layer.compute_output_shape(shape)
    weights = math.prod(layer.kernel.shape)
    sliding = shape if "Transpose" in type(layer).__name__ else output
    channels = sliding[1 if getattr(layer, "data_format", None) == "channels_first" else -1]
    return 2 * weights * math.prod(sliding) / channels, 4 * (math.prod(shape) + math.prod(output) + weights)


def time_alone(probe: Probe, *, jit: bool) -> tuple[float, float]:
    """The seconds forward and backward."""
    layer, shape, gradients = probe
    inputs = keras.random.normal(shape, dtype=layer.compute_dtype, seed=0)
    forward, both = _PASSES[keras.backend.backend()](layer, gradients > 1, jit)
    seconds = seconds_of(lambda: forward(inputs))
    return seconds, max(seconds_of(lambda: both(inputs)) - seconds, 0.0) if gradients else 0.0


def time_elsewhere(probes: Sequence[Probe], environment: dict[str, str], timeout: float) -> list[float] | None:
    """Both ways, in a process with settings that this one can no longer change. None if that does not work."""
    try:
        described = json.dumps([(keras.layers.serialize(layer), *rest) for layer, *rest in probes])
        result = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=described,
            env=os.environ | {"KERAS_BACKEND": keras.backend.backend()} | environment,
            capture_output=True,
            text=True,
            timeout=timeout,
            check=True,
        )
        return list(json.loads(result.stdout.splitlines()[-1]))
    except (subprocess.SubprocessError, ValueError, TypeError, IndexError):
        return None


Passes = tuple[Callable[[Any], Any], Callable[[Any], Any]]


def _tensorflow_passes(layer: Any, of_input: bool, jit: bool) -> Passes:
    import tensorflow as tf

    def both(inputs: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = layer(inputs)
        sources = [weight.value for weight in layer.trainable_weights] + [inputs] * of_input
        return tape.gradient(outputs, sources, outputs)

    return tf.function(lambda inputs: tf.reduce_sum(layer(inputs)), jit_compile=jit), tf.function(both, jit_compile=jit)


def _jax_passes(layer: Any, of_input: bool, jit: bool) -> Passes:
    import jax

    weights, fixed = (
        [each.value for each in part] for part in (layer.trainable_variables, layer.non_trainable_variables)
    )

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
        return torch.autograd.grad(
            outputs, [weight.value for weight in layer.trainable_weights] + [inputs] * of_input, outputs
        )

    return layer, both


_PASSES = {"tensorflow": _tensorflow_passes, "jax": _jax_passes, "torch": _torch_passes}

if __name__ == "__main__":
    given = [
        Probe(keras.layers.deserialize(layer), tuple(shape), count) for layer, shape, count in json.load(sys.stdin)
    ]
    print(json.dumps([sum(time_alone(probe, jit=False)) for probe in given]))
