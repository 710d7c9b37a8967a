"""Wraps other packages' functions, which is how the doctor sees into a script that it may not edit."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

Wrapper = Callable[..., Any]
"""It is called with the original function, and then with that function's arguments."""


def wrapped(function: Callable[..., Any], wrapper: Wrapper) -> Callable[..., Any]:
    """A plain function with the original's name and module, so that AutoGraph and pickle treat the two alike."""

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        return wrapper(function, *arguments, **named)

    return call


def patch(owner: Any, name: str, wrapper: Wrapper) -> None:
    """Wraps a module's function or a class's method for the rest of the process."""
    setattr(owner, name, wrapped(getattr(owner, name), wrapper))


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of a module or class for the length of a block. It may be inherited, or new."""
    before = dict(vars(owner))
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in before:
            setattr(owner, name, before[name])
        else:
            delattr(owner, name)
