"""Hashes a function of the user's with all that it uses: its closure, module-level data, helpers and classes.

joblib hashes the data. It knows a function or a class only by name, so those that the user wrote are described to it.
"""

import contextlib
import dis
import inspect
import json
import logging
import os
import pickle
import random
import sys
from collections.abc import Iterator
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, ClassVar

import numpy as np
from joblib.hashing import NumpyHasher

# Their contents differ in every process.
_VOLATILE = (random.Random, np.random.RandomState, np.random.Generator, logging.Logger, type(os.environ))
# For a table this long, JSON is many times as fast as joblib's pickler, which is written in Python.
_LONG_TABLE = 1000


def hash_code(code: Any, args: dict[str, Any]) -> str:
    """The same in any project folder, whatever the comments, docstrings and line numbers."""
    return str(_CodeHasher(getattr(code, "func", code)).hash((code, sorted(args.items()))))[:16]


class _CodeHasher(NumpyHasher):  # type: ignore[misc]
    # joblib sorts a dict, but the order of a table of replacements changes the result.
    _batch_setitems = vars(pickle._Pickler)["_batch_setitems"]
    # Importing dill, as Hugging Face's datasets does, changes how the standard pickler writes dicts, locks and more.
    dispatch: ClassVar[dict[type, Any]] = {dict: vars(pickle._Pickler)["save_dict"]} | {
        kind: save for kind, save in NumpyHasher.dispatch.items() if not save.__module__.startswith("dill")
    }

    def __init__(self, code: Any) -> None:
        super().__init__()
        home = inspect.getmodule(code)
        name = getattr(home, "__name__", "")
        # An object may be a library's, such as a chain of transforms, and all of a library is too much to follow.
        self._home = name.partition(".")[0] if inspect.isfunction(code) else name
        self._project = ""
        if file := getattr(home, "__file__", None):
            self._project = str(Path(file).absolute().parents[name.count(".") + file.endswith("__init__.py")])
        self._described: dict[Any, int] = {}

    def save(self, value: Any) -> None:
        try:
            super().save(self._stand_in(value))
        except Exception:  # Such as a lock or an open file. What is stored beside it still counts.
            super().save(type(value).__qualname__)

    def _stand_in(self, value: Any) -> Any:
        """What to hash in place of the value. Whatever that holds comes through here in turn."""
        if value is None or type(value) in (int, float, bool, bytes):
            return value
        if isinstance(value, str | PurePath):
            is_inside = self._project and f"{value}/".startswith(f"{self._project}/")
            return str(value).removeprefix(self._project) if is_inside else str(value)
        if isinstance(value, FunctionType | type):
            return self._definition(value)
        if isinstance(value, CodeType):
            return _instructions(value)
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, property):
            return [value.fget]
        if inspect.ismethod(value):
            return value.__func__, value.__self__
        is_wrapper = (callable(value) or isinstance(value, classmethod)) and hasattr(value, "__wrapped__")
        if is_wrapper and not self._is_users(type(value)):
            return [value.__wrapped__]
        if type(value) in (dict, list, tuple) and len(value) > _LONG_TABLE:
            with contextlib.suppress(TypeError, ValueError):
                text = json.dumps(value, ensure_ascii=False, default=_sorted_set)
                return text.replace(f'"{self._project}/', '"/')
        return _data(value)

    def _definition(self, value: FunctionType | type) -> Any:
        if value in self._described:  # It may refer to itself.
            return self._described[value]
        self._described[value] = len(self._described)
        if isinstance(value, type):
            return _class(value) if self._is_users(value) else (value.__module__, value.__qualname__)
        if self._is_users(value):
            return self._function(value)
        # It may be a library's decorator around the user's function, or one that a library made to order.
        wrapped = getattr(value, "__wrapped__", None)
        return [wrapped] if wrapped else [value.__module__, value.__qualname__, _cells(value)]

    def _is_users(self, value: FunctionType | type | ModuleType) -> bool:
        """Installed packages count by name, unless the hashed function is part of one."""
        if isinstance(value, FunctionType):
            module = value.__globals__
        else:
            module = vars(value if isinstance(value, ModuleType) else sys.modules.get(value.__module__, sys))
        name = module.get("__name__", "")
        package = name.partition(".")[0]
        if package == "feedline" or package in sys.stdlib_module_names:
            return False
        return self._home in (package, name) or "-packages/" not in (module.get("__file__") or "")

    def _function(self, function: FunctionType) -> Any:
        steps = list(_all_instructions(function.__code__))
        read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")} - {"__name__", "__doc__"}
        used = {name: function.__globals__[name] for name in sorted(read & function.__globals__.keys())}
        used |= _cells(function)
        attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        used = {name: self._used_part(value, attributes) for name, value in used.items()}
        return function.__code__, function.__defaults__, function.__kwdefaults__, used

    def _used_part(self, value: Any, names: set[str]) -> Any:
        """Of a module of the user's, what a function may take from it, as in `helpers.scale`."""
        if not isinstance(value, ModuleType) or not self._is_users(value):
            return value
        members = vars(value)
        return {name: self._used_part(members[name], names - {name}) for name in sorted(names & members.keys())}


def _data(value: Any) -> Any:
    if isinstance(value, _VOLATILE):
        return type(value).__qualname__
    if isinstance(value, np.memmap):  # It may be larger than the memory.
        return value.filename, value.shape, value.dtype
    if type(value).__module__.startswith("torch") and hasattr(value, "__dlpack__"):  # Its pickle holds an address.
        return value.detach().cpu().double().numpy()
    if isinstance(value, frozenset):
        return set(value)
    # What `str.maketrans` makes of a set of characters to delete, in another order in each process.
    if type(value) is dict and all(type(key) is int and each is None for key, each in value.items()):
        return dict(sorted(value.items()))
    if isinstance(value, MappingProxyType):
        return dict(value)
    return value


def _sorted_set(value: Any) -> list[Any]:
    if not isinstance(value, set | frozenset):
        raise TypeError
    return sorted(value)


def _cells(function: FunctionType) -> dict[str, Any]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            cells[name] = cell.cell_contents
    return cells


def _class(cls: type) -> Any:
    """Without what Python adds to a class, some of it only on first use."""
    members = {name: each for name, each in vars(cls).items() if not name.endswith("__") or inspect.isfunction(each)}
    return cls.__name__, cls.__bases__, members


def _instructions(code: CodeType) -> Any:
    """With each constant in place of its number, since a docstring is a constant too."""
    steps = [
        (step.opname, code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval)
        for step in dis.get_instructions(code)
    ]
    return code.co_varnames, code.co_exceptiontable, steps


def _all_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _all_instructions(constant)
