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


class ValuesWithFields(dict[str, Any]):
    """What a function is given. Further fields can be looked up by name, but are not among its keys.

    So a function that loops over the keys is not disturbed when the dataset gains a field.
    """

    def __init__(self, values: Values, look_up: Callable[[str], Any]) -> None:
        super().__init__(values)
        self._look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self._look_up(name)

    def __reduce__(self) -> tuple[Any, tuple[Values]]:
        return dict, (dict(self),)  # A function may deep-copy its example, and the dataset must not be copied too.

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default


class Function:
    """One of the user's transforms. It is imported on first use, and its failures name the example."""

    def __init__(self, transform: Transform, stage: str) -> None:
        self.transform = transform
        self.stage = stage
        self.name = transform.function.name

    def __reduce__(self) -> tuple[Any, tuple[Transform, str]]:
        # A worker follows an import path by itself.
        return Function, (self.transform, self.stage)

    def check(self) -> str:
        """Load the function, and return a digest of what it does."""
        _ = self._loaded
        return self.transform.function.digest()

    def __call__(self, values: Values, subject: str, make_rng: Callable[[], np.random.Generator]) -> Values | None:
        """The transformed example, or None to drop it. `subject` names the example in errors."""
        function, takes_rng = self._loaded
        try:
            result = function(values, **self.transform.args, **({"rng": make_rng()} if takes_rng else {}))
        except Exception as error:
            cause = f"`{self.name}` raised {describe_error(error)} on {subject}; fix the function or the example"
            raise TransformError(cause) from error
        if result is not None and not isinstance(result, Mapping):
            raise TransformError(f"`{self.name}` returned a {type(result).__name__} for {subject}; return the dict")
        return None if result is None else dict(result)

    @cached_property
    def _loaded(self) -> tuple[Callable[..., Any], bool]:
        function = self.transform.function.resolve()
        if not callable(function) or inspect.isclass(function):
            raise ConfigError(f"`transforms`: `{self.name}` is not a function; give one from an example to an example")
        try:
            signature = inspect.signature(function)
        except ValueError:  # A compiled function may have none.
            return function, False
        takes_rng = "rng" in signature.parameters and "rng" not in self.transform.args
        try:
            signature.bind({}, **self.transform.args, **({"rng": None} if takes_rng else {}))
        except TypeError as error:
            raise ConfigError(
                f"`transforms`: `{self.name}` cannot take an example and these `args` ({error})"
            ) from None
        return function, takes_rng


def functions_of(transforms: Sequence[Transform]) -> list[Function]:
    """A `Function` for each transform, with a stage name of its own for the timings."""
    names = [transform.function.name for transform in transforms]
    stages = (name if names.count(name) == 1 else f"{name}#{number}" for number, name in enumerate(names, start=1))
    return [Function(transform, USER_STAGE + stage) for transform, stage in zip(transforms, stages, strict=True)]
