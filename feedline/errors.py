"""Errors that a user can act on. Each message names the file, the cause and the way out."""

import contextlib
import importlib.util
import io
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from feedline.utils.formatting import printable


class FeedlineError(Exception):
    """Base of every expected failure. `exit_status` is what a command exits with."""

    exit_status = 1


class DataError(FeedlineError):
    """A fault in source files or in a stored dataset."""


class ConfigError(FeedlineError, ValueError):
    """A wrong config or a wrong call."""

    exit_status = 2


class SetupError(FeedlineError):
    """A fault in the environment: the disk, permissions or a missing extra."""

    exit_status = 3


class FeedlineWarning(UserWarning):
    """Something that works, but perhaps not as intended."""


class BadFile(DataError):
    """One input file cannot be used. Preprocessing lists it and goes on."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(str(path), reason)
        self.path = str(path)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


def warn(message: str) -> None:
    """Issue a FeedlineWarning that points at the user's line, however deep in feedline it arose."""
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("feedline."):
        frame = frame.f_back
        level = level + 1
    warnings.warn(message, FeedlineWarning, stacklevel=level)


def require_extra(extra: str, module: str, purpose: str) -> None:
    """Raise a SetupError with the install command unless `module` is installed."""
    parent = module.partition(".")[0]
    if importlib.util.find_spec(parent) is None or importlib.util.find_spec(module) is None:
        raise SetupError(
            f"{purpose} needs {module}, which is not installed. Install it with: pip install 'feedline[{extra}]'"
        )


def require_keras(purpose: str) -> None:
    """Keras imports the framework that it is set to run on, and that may be missing too."""
    require_extra("keras", "keras", purpose)
    try:
        importlib.import_module("keras")
    except ModuleNotFoundError as error:
        framework = str(error.name).partition(".")[0]
        if framework not in ("tensorflow", "torch", "jax"):
            raise
        raise SetupError(
            f"{purpose} needs Keras, which is set to run on {framework}, and that is not installed. "
            f"Install it with: pip install 'feedline[{framework}]', or name another in KERAS_BACKEND."
        ) from None


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """For a script's `main`: show feedline's errors and warnings as plain messages, and exit with their status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may not have every character of a transcript.
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *details: Any, **named: Any) -> None:
        if issubclass(category, FeedlineWarning):
            print(f"warning: {printable(str(message))}", file=sys.stderr)
        else:
            show_others(message, category, *details, **named)

    warnings.showwarning = show
    try:
        yield
    except FeedlineError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        warnings.showwarning = show_others
