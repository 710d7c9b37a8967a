"""Looks into batches and results of any framework, and imports none."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Shapes = tuple[tuple[int | None, ...], ...]


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and not callable(value.shape) and not isinstance(value, type)


def leaves(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [leaf for part in value for leaf in leaves(part)]
    if (tf := sys.modules.get("tensorflow")) and isinstance(value, tf.distribute.DistributedValues):
        return leaves(value.values)
    return [value]


def arrays(value: Any) -> list[Any]:
    return list(filter(is_array, leaves(value)))


def map_arrays(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: map_arrays(function, part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        parts = [map_arrays(function, part) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    return function(value) if is_array(value) else value


def shapes_of(batch: Any) -> Shapes:
    return tuple(tuple(array.shape) for array in arrays(batch))


def size_of(value: Any) -> int:
    """In elements."""
    return sum(int(np.prod([extent or 0 for extent in shape])) for shape in shapes_of(value))


def to_numpy(array: Any) -> NDArray[Any]:
    if hasattr(array, "detach"):
        array = array.detach().cpu()
        array = array.float() if array.is_floating_point() else array
    return np.asarray(array)


def waiter_for(result: Any) -> Callable[[], Any]:
    """A function that waits until the device has done the work that gave `result`, and no later work."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        event = torch.cuda.Event()
        event.record()
        return lambda: event.synchronize()
    smallest: Any = min(arrays(result), key=size_of, default=None)

    def wait() -> None:
        if hasattr(smallest, "block_until_ready"):
            if not smallest.is_deleted():  # It may have been donated to a later step.
                smallest.block_until_ready()
        elif "GPU" in getattr(smallest, "backing_device", ""):
            smallest.numpy()

    return wait
