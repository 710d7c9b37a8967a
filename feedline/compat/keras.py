"""The private names of Keras that feedline uses.

Each is looked up only when it is used, so a version of Keras that lacks one can still do everything else.
"""

import importlib
from collections.abc import Callable, Iterator
from typing import Any

# An attribute of a model that `fit` prefers to its `initial_epoch` argument. Keras's own BackupAndRestore sets it.
INITIAL_EPOCH = "_initial_epoch"

_MODULES = {
    "DataAdapter": "keras.src.trainers.data_adapters.data_adapter",
    "get_data_adapter": "keras.src.trainers.data_adapters",
}


def __getattr__(name: str) -> Any:
    """`DataAdapter`, the base class of the inputs that `fit` reads, and `get_data_adapter`, which wraps data in one."""
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module(_MODULES[name]), name)


def super_batch_iterator(batches: Iterator[Any], size: int, stack: Callable[..., Any]) -> Any:
    """Stacks every `size` batches into one, which is what `steps_per_execution` takes on JAX."""
    from keras.src.trainers.data_adapters import data_adapter_utils

    return data_adapter_utils.super_batch_iterator(batches, size, stack)


def build_for_training(model: Any, batch: Any) -> None:
    """Creates the variables of a compiled model, its optimizer and its metrics, without taking a step."""
    model._symbolic_build(data_batch=batch)


def all_layers(model: Any) -> list[Any]:
    """The model and its layers, at any depth."""
    return list(model._flatten_layers())


def is_constructed(layer: Any) -> bool:
    """False for a layer whose constructor failed before it had set up the list of weights."""
    return "_trainable_variables" in vars(layer)


def trained_variables(optimizer: Any) -> Any:
    """The variables that an optimizer was built for."""
    return optimizer._trainable_variables


def graph_mode_attributes(model: Any, *, jit: bool) -> dict[str, Any]:
    """The attributes that make a model run as a graph, with XLA if `jit` is set and the model allows it."""
    from keras.src.trainers.trainer import model_supports_jit

    return {"_run_eagerly": False, "_jit_compile": jit and model_supports_jit(model)}
