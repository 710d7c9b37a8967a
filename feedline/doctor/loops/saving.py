"""Keeps the steps that the doctor runs from changing files. A loop may save every few steps, over a real checkpoint."""

import builtins
import contextlib
import functools
import io
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import wrapt

from feedline.doctor import channel
from feedline.doctor.patching import Wrapper, patch, wrapped
from feedline.doctor.user_code import callers, is_users, users_line

_CHANGES = (
    "remove",
    "unlink",
    "rmdir",
    "mkdir",
    "rename",
    "replace",
    "link",
    "symlink",
    "truncate",
    "fsync",
    "fdatasync",
)
# Those that write from native code. Most others go through `open`.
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
        "io.write_file",
    ],
    "orbax.checkpoint": ["CheckpointManager.save", "Checkpointer.save", "AsyncCheckpointer.save"],
    "flax.training.checkpoints": ["save_checkpoint"],
    "cv2": ["imwrite"],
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
    """On a thread where it is active, a save does nothing, and a file opened for writing is the null device."""

    def __init__(self) -> None:
        self.lines: dict[str, None] = {}
        """The user's lines that tried, in order."""
        self._threads = threading.local()
        self._process: int | None = None
        self._blocked = 0
        self._copies: dict[str, str] = {}

    @property
    def is_active(self) -> bool:
        return getattr(self._threads, "is_active", False) and self._process == os.getpid()

    def start(self) -> None:
        """Makes it active on this thread from here on."""
        self._threads.is_active = True
        if self._process is not None:
            return
        self._process = os.getpid()
        changes = [name for name in _CHANGES if hasattr(os, name)]
        _wrap_everywhere([(builtins, "open", self._open), *((os, name, self._skip) for name in changes)])
        for module, names in _SAVERS.items():
            wrapt.register_post_import_hook(functools.partial(self._wrap_savers, names), module)
        wrapt.register_post_import_hook(lambda h5py: patch(h5py.File, "__init__", self._open_hdf5), "h5py")
        patch(threading.Thread, "start", self._start_thread)
        patch(ThreadPoolExecutor, "submit", self._submit)

    @contextlib.contextmanager
    def active(self, is_active: bool = True) -> Iterator[None]:
        before = getattr(self._threads, "is_active", False)
        self._threads.is_active = is_active
        try:
            yield
        finally:
            self._threads.is_active = before

    @contextlib.contextmanager
    def missing_files_ignored(self) -> Iterator[None]:
        """Ends the block if it misses a file that it was kept from writing, as in a copy of the latest checkpoint."""
        before = self._blocked
        try:
            yield
        except FileNotFoundError:
            if self._blocked == before:
                raise

    def _wrap_savers(self, paths: list[str], module: Any) -> None:
        targets = []
        for path in paths:
            *owners, name = path.split(".")
            with contextlib.suppress(AttributeError):  # Not every version has them all.
                owner = functools.reduce(getattr, owners, module)
                getattr(owner, name)
                targets.append((owner, name, self._skip))
        _wrap_everywhere(targets)

    def _skip(self, original: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        return None if self._blocks() else original(*arguments, **named)

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *others: Any, **named: Any) -> Any:
        if not isinstance(file, int) and set(mode) & set("wax+") and self._blocks():
            reads_too = "+" in mode and "w" not in mode and os.path.exists(file)
            file = self._copy_of(os.path.abspath(file)) if reads_too else os.devnull
            mode = mode.replace("x", "w")
        return original(file, mode, *others, **named)

    def _copy_of(self, path: str) -> str:
        """Made only once, since a loop may map a large file anew for every batch."""
        if path not in self._copies:
            with self.active(False):
                self._copies[path] = shutil.copy(path, tempfile.mkdtemp(dir=channel.temporary_folder()))
        return self._copies[path]

    def _open_hdf5(self, original: Any, file: Any, name: Any, mode: str = "r", *others: Any, **named: Any) -> None:
        if mode != "r" and isinstance(name, str | os.PathLike) and self._blocks():
            name = io.BytesIO()
            mode = "w"
        original(file, name, mode, *others, **named)

    def _start_thread(self, start: Any, thread: Any) -> None:
        """A step may save in the background."""
        if self.is_active:
            thread.run = self.active()(thread.run)
        start(thread)

    def _submit(self, submit: Any, executor: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:
        guarded = self.active(self.is_active)(function)
        with self.active(False):  # The pool's threads may also do other work.
            return submit(executor, guarded, *arguments, **named)

    def _blocks(self) -> bool:
        if not self.is_active:
            return False
        for frame in callers():
            if is_users(frame.f_code.co_filename):
                break
            if str(frame.f_globals.get("__name__")).startswith(_MAY_WRITE):
                return False
        self._blocked += 1
        if line := users_line():
            self.lines[line] = None
        return True


def _wrap_everywhere(targets: list[tuple[Any, str, Wrapper]]) -> None:
    """Wraps each owner's function, also in the modules that have imported it by name."""
    replacements = {}
    for owner, name, wrapper in targets:
        original = getattr(owner, name)
        replacements[id(original)] = wrapped(original, wrapper)
        setattr(owner, name, replacements[id(original)])
    for module in list(sys.modules.values()):
        names = vars(module) if type(module) is type(sys) else {}
        if names.get("__file__"):  # Python's built-in modules keep their own.
            names.update(
                {key: replacements[id(value)] for key, value in list(names.items()) if id(value) in replacements}
            )
