"""What scripts/benchmarks/gpu.py needs of each framework: a copy, a step, and a way to wait for the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray


class Framework(NamedTuple):
    name: str
    """With its version and device."""
    pin: Callable[[NDArray[Any]], Any]
    """Into the memory that the framework copies from fastest."""
    copy: Callable[[Any], Any]
    """To the device, waiting until it is there."""
    step: Callable[[Any, Any, int], Any]
    """Reads all of an image, multiplies by a matrix repeatedly, and waits for the result, as logging a loss does."""


def torch_framework(on_gpu: bool) -> Framework:
    import torch

    device = torch.device("cuda" if on_gpu else "cpu")

    def step(image: Any, matrix: Any, repeats: int) -> Any:
        value = matrix * image.mean()
        for _ in range(repeats):
            value = torch.tanh(value @ matrix)
        return value.sum().item()

    return Framework(
        f"torch {torch.__version__} on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}",
        lambda array: torch.from_numpy(array).pin_memory() if on_gpu else array,
        lambda array: torch.as_tensor(array).to(device, copy=True),
        step,
    )


def jax_framework(on_gpu: bool) -> Framework:
    import jax

    device = jax.local_devices(backend="gpu" if on_gpu else "cpu")[0]
    on_device = jax.sharding.SingleDeviceSharding(device)
    pinned = jax.sharding.SingleDeviceSharding(device, memory_kind="pinned_host")

    def compute(image: Any, matrix: Any, repeats: int) -> Any:
        value = matrix * image.mean()
        for _ in range(repeats):
            value = jax.numpy.tanh(value @ matrix)
        return value.sum()

    compiled = jax.jit(compute, static_argnums=2)
    return Framework(
        f"JAX {jax.__version__} on {device.device_kind}",
        lambda array: jax.device_put(array, pinned) if on_gpu else array,
        lambda array: jax.device_put(array, on_device, may_alias=False).block_until_ready(),
        lambda *arguments: float(compiled(*arguments)),
    )


def tf_framework(on_gpu: bool) -> Framework:
    import tensorflow as tf

    device = "/GPU:0" if on_gpu else "/CPU:0"

    def copy(array: Any, to: str = device) -> Any:
        with tf.device(to):
            return tf.identity(array)

    def compute(image: Any, matrix: Any, repeats: int) -> Any:
        with tf.device(device):
            value = matrix * tf.reduce_mean(image)
            for _ in range(repeats):
                value = tf.tanh(value @ matrix)
            return tf.reduce_sum(value)

    compiled = tf.function(compute)
    return Framework(
        f"TensorFlow {tf.__version__} on {device}",
        # TensorFlow pins the host memory that it copies into from a GPU.
        lambda array: copy(copy(array), "/CPU:0") if on_gpu else array,
        copy,
        lambda *arguments: float(compiled(*arguments)),
    )


FRAMEWORKS = {"torch": torch_framework, "jax": jax_framework, "tf": tf_framework}
