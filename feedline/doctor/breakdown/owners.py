"""Tells whose work an operation is, from its name scopes and from the Python calls that made it."""

import functools
import gc
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from types import CodeType
from typing import Any

from feedline.compat import keras as keras_compat
from feedline.compat.profilers import KERAS_LOSS_SCOPE
from feedline.doctor.breakdown import names
from feedline.doctor.breakdown.timeline import LOSS, UNNAMED, UPDATE, Activity, gradient_of
from feedline.doctor.user_code import is_users

_TF_GRADIENT = re.compile(r"(^|/)(gradient_tape|gradients)(_\d+)?/")
_JAX_CALL = re.compile(r"\b(p?jit|pmap)\([^()]*\)")
_JAX_TRANSFORM = re.compile(r"\w+\(|\)")
_JAX_OWN_SCOPE = re.compile(
    r"while|body|cond|scan|branch_\d+_fun|\w*_call(_jaxpr)?|checkpoint|remat\d*|rematted_computation|shard_map|p?jit"
)
_REPEAT = re.compile(r"_\d+$")
_OPTIMIZER_FOLDERS = {"optax", "optimizers"}


def live_instances(*kinds: type) -> list[Any]:
    objects = gc.get_objects()
    # Not isinstance, which would wake lazy modules and proxies.
    matching = {kind for kind in set(map(type, objects)) if issubclass(kind, kinds)}
    return [each for each in objects if type(each) in matching]


class Owners:
    def __init__(self, model: Any = None) -> None:
        """Without a Keras model, the step may use any layer that exists."""
        self._model = model
        self._layers: dict[int, Any] = {}

    def layer_names(self) -> dict[int, str]:
        return {key: names.layer_name(layer.name, layer) for key, layer in self._layers.items()}

    def of_layer(self, layer: Any) -> Activity:
        self._layers[id(layer)] = layer
        return Activity(id(layer))

    def is_whole(self, activity: Activity) -> bool:
        """Whether it is a Keras layer other than a model. The layers inside such a layer are not listed."""
        keras = sys.modules.get("keras")
        layer = self._layers.get(activity.owner) if isinstance(activity.owner, int) else None
        return bool(keras and isinstance(layer, keras.Layer) and not isinstance(layer, keras.Model))

    def of_tensorflow(self, path: str, frames: Sequence[names.Frame]) -> Activity:
        # TensorFlow's own functions open scopes too, so an unknown scope says less than a line.
        owner = self._by_scopes(path.split("/")[:-1]) or self._by_class(frames) or _by_frames(frames)
        return gradient_of(owner) if _TF_GRADIENT.search(path) else owner

    def of_jax(self, path: str, frames: Sequence[names.Frame]) -> Activity:
        path = path.partition(";")[0]  # XLA joins the names of operations that it merges.
        scopes = _JAX_TRANSFORM.sub("", _JAX_CALL.sub("", path)).split("/")[:-1]
        scopes = [each for each in scopes if re.fullmatch(r"[\w.-]+", each) and not _JAX_OWN_SCOPE.fullmatch(each)]
        owner = self._by_scopes(scopes) or _by_frames(frames, ".".join(scopes))
        return gradient_of(owner) if "transpose(" in path else owner

    def _by_scopes(self, scopes: Iterable[str]) -> Activity | None:
        keras = sys.modules.get("keras")
        owner = None
        inner: dict[str, Any] = {}
        for scope in scopes:
            # TensorFlow numbers a scope that is opened again.
            spellings = (scope, _REPEAT.sub("", scope))
            if KERAS_LOSS_SCOPE in spellings:
                return LOSS
            matches = [known[name] for known in (inner, self._named) for name in spellings if name in known]
            if not matches:
                continue
            if keras and isinstance(matches[0], keras.optimizers.Optimizer):
                return UPDATE
            owner = self.of_layer(matches[0])
            if self.is_whole(owner):
                break
            inner = {layer.name: layer for layer in matches[0].layers} if _is_model(matches[0]) else {}
        return owner

    def _by_class(self, frames: Sequence[names.Frame]) -> Activity | None:
        """For an operation without a scope: the one layer or module whose class has the line that made it."""
        for _, filename, line in frames:
            if candidates := self._by_line.get((filename, line)):
                if len(candidates) > 1 or _is_model(candidates[0]):
                    return None
                owner = self.of_layer(candidates[0])
                # All that a Keras layer does is in its scope, except for a custom gradient.
                return gradient_of(owner) if self.is_whole(owner) else owner
        return None

    @functools.cached_property
    def _by_line(self) -> dict[tuple[str, int], list[Any]]:
        instances = defaultdict[type, list[Any]](list)
        for each in self._named.values():
            instances[type(each)].append(each)
        return {line: members for kind, members in instances.items() for line in _users_lines_of(kind)}

    @functools.cached_property
    def _named(self) -> dict[str, Any]:
        """The layers, modules and optimisers, by the scope that each opens. Of two with one name, a model wins."""
        keras = sys.modules.get("keras")
        tf = sys.modules.get("tensorflow")
        if self._model is None:
            kinds = [*([keras.Layer, keras.optimizers.Optimizer] if keras else []), *([tf.Module] if tf else [])]
            found = live_instances(*kinds) if kinds else []
        else:
            layers = keras_compat.all_layers(self._model)
            held = [value for layer in layers if _is_model(layer) for value in vars(layer).values()]
            optimizers = [each for each in held if keras and isinstance(each, keras.optimizers.Optimizer)]
            found = [*reversed(layers), *optimizers]
        # An object whose constructor failed has no name.
        return {name: each for each in sorted(found, key=_is_model) if (name := getattr(each, "name", None))}


def _users_lines_of(kind: type) -> Iterator[tuple[str, int]]:
    """Each file and line of the methods of a class of the user's, and of the functions inside them."""
    methods = [inspect.unwrap(each) for each in vars(kind).values() if inspect.isfunction(each)]
    waiting = [method.__code__ for method in methods if inspect.isfunction(method)]
    while waiting:
        code = waiting.pop()
        if is_users(code.co_filename):
            yield from ((code.co_filename, line) for _, _, line in code.co_lines() if line)
            waiting += [each for each in code.co_consts if isinstance(each, CodeType)]


def _is_model(layer: Any) -> bool:
    keras = sys.modules.get("keras")
    return bool(keras and isinstance(layer, keras.Model))


def _by_frames(frames: Sequence[names.Frame], scope: str = "") -> Activity:
    for _, filename, _ in frames:
        if is_optimizer_library(filename):
            return UPDATE
    name = scope or names.users_line(frames)
    return Activity(name) if name else UNNAMED


@functools.cache
def is_optimizer_library(filename: str) -> bool:
    path = PurePath(filename)
    # Optax has losses too.
    return bool(_OPTIMIZER_FOLDERS & {*path.parts, path.stem}) and "losses" not in path.parts and not is_users(filename)
