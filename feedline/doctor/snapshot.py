"""Undoes training. A step function may train anything, so this looks at every object in the process."""

import contextlib
import copy
import functools
import gc
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from feedline.compat.keras import is_constructed, trained_variables
from feedline.errors import warn

Undo = Callable[[], Any]
Finder = Callable[..., list[Any]]


@contextlib.contextmanager
def randomness_kept() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                undo.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state())
        yield


@contextlib.contextmanager
def state_kept() -> Iterator[None]:
    """Keeps weights, optimisers, metrics and the global random states."""
    find = _finder()
    known = set[int]()
    keras = sys.modules.get("keras")
    layers = find(keras.Layer) if keras else []
    unbuilt = [layer for layer in layers if is_constructed(layer) and not layer.weights]
    steps = [step for keep in (_keep_keras, _keep_tensorflow, _keep_torch) for step in keep(find, known)]
    del find, layers
    with randomness_kept():
        try:
            yield
        finally:
            for step in steps:
                step()
    if trained := [layer.name for layer in unbuilt if layer.trainable_weights]:
        warn(f"diagnose built {trained[0]!r}, whose new weights have had some steps. Build the model beforehand.")


def _finder() -> Finder:
    """A function from classes to their live instances."""
    gc.collect()
    by_type = defaultdict[type, list[Any]](list)
    for each in gc.get_objects():
        by_type[type(each)].append(each)  # Not isinstance, which would wake lazy modules and proxies.
    return lambda *kinds: [each for kind, members in by_type.items() if issubclass(kind, kinds) for each in members]


def _keep_keras(find: Finder, known: set[int]) -> Iterator[Undo]:
    if not (keras := sys.modules.get("keras")):
        return
    for variable in find(keras.Variable):
        try:
            value = np.array(keras.ops.convert_to_numpy(variable.value))
        except Exception:  # It has no value, as after a failed trace.
            continue
        known.add(id(variable.value))
        if getattr(variable, "synchronization", None) != "on_read" or not hasattr(variable.value, "values"):
            yield functools.partial(variable.assign, value)
    for optimizer in find(keras.optimizers.Optimizer):
        if not getattr(optimizer, "built", True):
            yield functools.partial(_as_new, optimizer, len(optimizer.variables))


def _as_new(optimizer: Any, kept: int) -> None:
    """Its first step has built it. Not all slots start at zero, so a twin shows what they should be."""
    if optimizer.built:
        twin = type(optimizer).from_config(optimizer.get_config())
        twin.build(trained_variables(optimizer))
        for variable, fresh in list(zip(optimizer.variables, twin.variables, strict=True))[kept:]:
            variable.assign(fresh)


def _keep_tensorflow(find: Finder, known: set[int]) -> Iterator[Undo]:
    if not (tf := sys.modules.get("tensorflow")):
        return
    from feedline.compat.tensorflow import is_plain_variable

    for variable in find(tf.Variable):
        if id(variable) not in known and is_plain_variable(variable):
            with contextlib.suppress(Exception):  # It belongs to a graph.
                yield functools.partial(variable.assign, np.array(variable.numpy()))


def _keep_torch(find: Finder, known: set[int]) -> Iterator[Undo]:
    if not (torch := sys.modules.get("torch")):
        return
    modules = find(torch.nn.Module)
    optimizers = find(torch.optim.Optimizer)
    tensors = [
        *find(torch.nn.Parameter),
        *(buffer for module in modules for buffer in vars(module).get("_buffers", {}).values()),
        *(tensor for each in optimizers for group in getattr(each, "param_groups", ()) for tensor in group["params"]),
    ]
    for tensor in {id(tensor): tensor for tensor in tensors if tensor is not None}.values():
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_inference():
            continue
        if id(tensor) not in known:
            yield functools.partial(tensor.data.copy_, tensor.detach().to("cpu", copy=True))
        if tensor.is_leaf and tensor.requires_grad:
            yield functools.partial(setattr, tensor, "grad", copy.deepcopy(tensor.grad))
    for module in modules:
        if "training" in vars(module):
            yield functools.partial(setattr, module, "training", module.training)
    for holder in (*optimizers, *find(torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)):
        with contextlib.suppress(AttributeError):  # Its constructor failed.
            if state := holder.state_dict():
                yield functools.partial(holder.load_state_dict, copy.deepcopy(state))
