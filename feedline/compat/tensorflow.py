"""The private names of TensorFlow that feedline uses.

Each is looked up only when it is used, so a version of TensorFlow that lacks one can still do everything else.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def map_inline(dataset: Any, function: Callable[[Any], Any]) -> Any:
    """`dataset.map` on the caller's thread. The public one hops to a thread pool and back, which costs 0.1 ms."""
    try:
        from tensorflow.python.data.ops.map_op import _MapDataset

        return _MapDataset(dataset, function, use_inter_op_parallelism=False)
    except (ImportError, TypeError):
        return dataset.map(function)


def set_cardinality(distributed_dataset: Any, steps: int | None) -> None:
    """Declares the steps of a distributed dataset, which would count each replica's slices. None means unknown."""
    distributed_dataset._cardinality = steps or tf.data.UNKNOWN_CARDINALITY


def is_plain_variable(variable: Any) -> bool:
    """False for distributed variables and other wrappers, whose values live in plain ones."""
    return type(variable).__name__ == "ResourceVariable"


def uses_xla(function: Any) -> bool:
    """Whether a `tf.function` was made with `jit_compile=True`."""
    return bool(getattr(function, "_jit_compile", False))


def onednn_enabled() -> bool:
    """Whether this process runs oneDNN's CPU kernels."""
    from tensorflow.python.util import _pywrap_util_port

    return bool(_pywrap_util_port.IsMklEnabled())


def placed_nodes(function: Any, *arguments: Any) -> list[Any]:
    """Calls a `tf.function`, and returns its graph's nodes, each with the `device` that ran it.

    Devices are recorded only when a function first runs, so it must not have been called before.
    """
    from tensorflow.python.eager import context

    context.enable_run_metadata()
    try:
        tf.function(lambda: tf.zeros(()))()
        context.export_run_metadata()  # The first export also holds every function that ran before.
        function(*arguments)
        graphs = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    return [node for graph in graphs for partition in graph.partition_graphs for node in partition.node]


def registered_kernels() -> list[Any]:
    """The `KernelDef` of every kernel in this build, for devices that the machine lacks too, and for XLA."""
    from tensorflow.python.framework import kernels

    tf.function(lambda: tf.zeros(()) + 1, jit_compile=True)()  # XLA registers its kernels when it is first used.
    return list(kernels.get_all_registered_kernels().kernel)


def default_attributes(operation: str) -> dict[str, Any]:
    """The attributes that a node of that operation may leave out."""
    from tensorflow.python.framework import op_def_registry

    attributes = op_def_registry.get(operation).attr
    return {each.name: each.default_value for each in attributes if each.HasField("default_value")}
