"""Calls the user's own transforms, offline and at run time."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from feedline.config.code import Transform, describe_error
from feedline.errors import ConfigError, DataError
from feedline.metrics.stats import USER_STAGE

Values = dict[str, Any]


class TransformError(DataError):
    """The user's function failed on an example. Its own exception is the cause."""


class Dropped(Exception):
    """An offline transform returned None."""


class Function:
    def __init__(self, transform: Transform, stage: str) -> None:
        self._transform = transform
        self.stage = stage
        self.name = transform.function.name

    def __reduce__(self) -> tuple[Any, tuple[Transform, str]]:
        # A worker follows an import path by itself.
        return Function, (self._transform, self.stage)

    def check(self) -> str:
        """Load the function, and return a digest of what it does."""
        _ = self._loaded
        return self._transform.function.digest()

    def __call__(self, values: Values, subject: str, make_rng: Callable[[], np.random.Generator]) -> Values | None:
        """`subject` names the example for errors."""
        function, takes_rng = self._loaded
        try:
            result = function(values, **self._transform.args, **({"rng": make_rng()} if takes_rng else {}))
        except Exception as error:
            cause = f"`{self.name}` raised {describe_error(error)} on {subject}; fix the function or the example"
            raise TransformError(cause) from error
        if result is not None and not isinstance(result, Mapping):
            raise TransformError(f"`{self.name}` returned a {type(result).__name__} for {subject}; return the dict")
        return None if result is None else dict(result)

    @cached_property
    def _loaded(self) -> tuple[Callable[..., Any], bool]:
        function = self._transform.function.resolve()
        if not callable(function) or inspect.isclass(function):
            raise ConfigError(f"`transforms`: `{self.name}` is not a function; give one from an example to an example")
        try:
            signature = inspect.signature(function)
        except ValueError:  # A compiled function may have none.
            return function, False
        takes_rng = "rng" in signature.parameters and "rng" not in self._transform.args
        try:
            signature.bind({}, **self._transform.args, **({"rng": None} if takes_rng else {}))
        except TypeError as error:
            raise ConfigError(
                f"`transforms`: `{self.name}` cannot take an example and these `args` ({error})"
            ) from None
        return function, takes_rng


def functions_of(transforms: Sequence[Transform]) -> list[Function]:
    """Each has a stage of its own in the meters."""
    names = [transform.function.name for transform in transforms]
    stages = (name if names.count(name) == 1 else f"{name}#{number}" for number, name in enumerate(names, start=1))
    return [Function(transform, USER_STAGE + stage) for transform, stage in zip(transforms, stages, strict=True)]


class Transforms:
    """`preprocess.transforms`"""

    def __init__(self, transforms: Sequence[Transform]) -> None:
        self._functions = functions_of(transforms)

    def __bool__(self) -> bool:
        return bool(self._functions)

    def digests(self) -> list[Any]:
        return [[function.check(), function._transform.model_dump(include={"args"})] for function in self._functions]

    def apply(self, example: Values, enter: Callable[[str], None], then: str = "convert") -> Values:
        """Raises Dropped or TransformError. The id stays, since splits and updates go by it."""
        example_id = example["id"]
        for number, function in enumerate(self._functions):
            enter(function.stage)
            seed = [number, *example_id.encode()]
            result = function(example, repr(example_id), lambda seed=seed: np.random.default_rng(seed))  # type: ignore[misc]
            enter(then)
            if result is None:
                raise Dropped(f"examples dropped by `{function.name}`")
            if result.setdefault("id", example_id) != example_id:
                raise TransformError(f"`{function.name}` changed the id {example_id!r}; leave ids as they are")
            example = result
        return example


def taken(example: Values, keys: Sequence[str], required: str) -> Values:
    """What a transform returned, for a kind of data that stores only these keys."""
    if strangers := [key for key in example if key not in ("id", *keys)]:
        raise TransformError(
            f"a transform gave {example['id']!r} the key {strangers[0]!r}, and this kind of data stores only "
            f"{', '.join(keys)}; remove it, or add it at run time"
        )
    if required not in example:
        raise TransformError(f"a transform left {example['id']!r} without {required!r}; return it too")
    return example
