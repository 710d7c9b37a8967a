"""Keeps the steps that the doctor runs from changing files. A loop may save every few steps, over a real checkpoint."""

import builtins
import contextlib
import functools
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import wrapt

from feedline.doctor.patching import Wrapper, wrapped
from feedline.doctor.user_code import callers, is_users, users_line

_CHANGES = ("remove", "unlink", "rmdir", "mkdir", "rename", "replace", "link", "symlink", "truncate")
# Those that write from native code or from other threads. All others go through `open`.
_SAVERS = {
    "torch": ["save", "jit.save"],
    "safetensors.torch": ["save_file"],
    "safetensors.numpy": ["save_file"],
    "safetensors.flax": ["save_file"],
    "transformers.modeling_utils": ["PreTrainedModel.save_pretrained"],
    "keras": ["Model.save", "Model.save_weights", "Model.export", "saving.save_model", "models.save_model"],
    "tensorflow": [
        "train.Checkpoint.save",
        "train.Checkpoint.write",
        "train.CheckpointManager.save",
        "saved_model.save",
    ],
    "orbax.checkpoint": ["CheckpointManager.save", "Checkpointer.save", "AsyncCheckpointer.save"],
}
# These write only caches and temporary files, and read them back.
_MAY_WRITE = (
    "importlib",
    "tempfile",
    "multiprocessing",
    "filelock",
    "numba",
    "triton",
    "torch._inductor",
    "torch._dynamo.convert_frame",
    "torch._functorch",
    "jax._src",
    "tensorflow.python.autograph.pyct",
    "feedline.store",
    "feedline.doctor.channel",
)


class WriteGuard:
    """While it is active on the loop's thread, a save does nothing and a file opened for writing is the null device."""

    def __init__(self) -> None:
        self.lines: dict[str, None] = {}
        """The user's lines that tried, in order."""
        self._thread: int | None = None
        self._process = os.getpid()

    @property
    def is_active(self) -> bool:
        return self._thread == threading.get_ident() and self._process == os.getpid()

    def install(self) -> None:
        """It is active from here on."""
        self._thread = threading.get_ident()
        self._wrap(builtins, "open", self._open)
        io.open = builtins.open
        for name in _CHANGES:
            self._wrap(os, name, self._skip)
        for module, names in _SAVERS.items():
            wrapt.register_post_import_hook(functools.partial(self._wrap_savers, names), module)

    @contextlib.contextmanager
    def active(self, is_active: bool = True) -> Iterator[None]:
        before = self._thread
        self._thread = threading.get_ident() if is_active else None
        try:
            yield
        finally:
            self._thread = before

    def _wrap_savers(self, names: list[str], module: Any) -> None:
        for path in names:
            *owners, name = path.split(".")
            with contextlib.suppress(AttributeError):  # Not every version has them all.
                self._wrap(functools.reduce(getattr, owners, module), name, self._skip)

    def _wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        original = getattr(owner, name)
        replacement = wrapped(original, wrapper)
        setattr(owner, name, replacement)
        # The script may have written `from torch import save`.
        for module in list(sys.modules.values()):
            names = vars(module) if type(module) is type(sys) else {}
            if isinstance(names.get("__file__"), str) and is_users(names["__file__"]):
                names.update({key: replacement for key, value in names.items() if value is original})

    def _skip(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        return None if self._blocks() else original(*arguments, **named)

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *others: Any, **named: Any) -> Any:
        if not isinstance(file, int) and set(mode) & set("wax+") and self._blocks():
            file = os.devnull
            mode = mode.replace("x", "w")
        return original(file, mode, *others, **named)

    def _blocks(self) -> bool:
        if not self.is_active:
            return False
        for frame in callers():
            if is_users(frame.f_code.co_filename):
                break
            if str(frame.f_globals.get("__name__")).startswith(_MAY_WRITE):
                return False
        if line := users_line():
            self.lines[line] = None
        return True
