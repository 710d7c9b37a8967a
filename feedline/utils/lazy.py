"""Names that are imported on first use, so that `feedline --help` does not wait for numba and pyarrow."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any


def lazy_attributes(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """A `__getattr__` for a package. `modules` says where in it each name is defined; "" stands for a submodule."""

    def load(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{modules[name] or name}")
        return getattr(module, name) if modules[name] else module

    return load


def imported(name: str) -> Any:
    """An attribute whose value is `package.module:name`, which is imported when the attribute is first read."""
    return functools.cached_property(lambda _: pkgutil.resolve_name(name))
