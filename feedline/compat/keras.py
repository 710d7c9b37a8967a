"""The private names of Keras that feedline uses.

Each is looked up only when it is used, so a version of Keras that lacks one can still do everything else.
"""

import importlib
from typing import Any

# An attribute of a model that `fit` prefers to its `initial_epoch` argument. Keras's own BackupAndRestore sets it.
INITIAL_EPOCH = "_initial_epoch"

# Where each of this module's re-exported names lives.
_MODULES = {
    # The base class of the inputs that `fit` reads.
    "DataAdapter": "keras.src.trainers.data_adapters.data_adapter",
    # Wraps any data in a DataAdapter.
    "get_data_adapter": "keras.src.trainers.data_adapters",
    # Stacks every few batches into one, which is what `steps_per_execution` takes on JAX.
    "super_batch_iterator": "keras.src.trainers.data_adapters.data_adapter_utils",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module(_MODULES[name]), name)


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
