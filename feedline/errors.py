"""Errors that a user can act on. Each message names the file, the cause and the way out."""

import contextlib
import importlib.util
import io
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from feedline.utils.formatting import printable


class FeedlineError(Exception):
    """The base class of every expected failure. Its message names the file, the cause and the way out.

    Attributes:
        exit_status: The status that a command exits with.

    Example:
        >>> try:
        ...     builder.prepare()
        ... except feedline.FeedlineError as error:
        ...     print(error)
    """

    exit_status = 1

    def __str__(self) -> str:
        return printable(super().__str__())


class DataError(FeedlineError):
    """Source files or a stored dataset are missing, damaged or malformed.

    Attributes:
        exit_status: 1.

    Example:
        >>> try:
        ...     batch = next(iter(pipeline))
        ... except feedline.DataError as error:
        ...     print("check the data:", error)
    """


class ConfigError(FeedlineError, ValueError):
    """A config, or the arguments of a call, are wrong. It is also a `ValueError`.

    Attributes:
        exit_status: 2.

    Example:
        >>> try:
        ...     builder.pipeline("no-such-split")
        ... except feedline.ConfigError as error:
        ...     print(error)
    """

    exit_status = 2


class SetupError(FeedlineError):
    """The machine is at fault: a full disk, missing permissions, or an extra that is not installed.

    Attributes:
        exit_status: 3.

    Example:
        >>> try:
        ...     batches = pipeline.as_dali()
        ... except feedline.SetupError:
        ...     batches = pipeline.as_torch()
    """

    exit_status = 3


class FeedlineWarning(UserWarning):
    """The category of feedline's warnings: something works, but perhaps not as intended.

    Example:
        >>> import warnings
        >>> warnings.simplefilter("error", feedline.FeedlineWarning)
    """


class BadFile(DataError):
    """One input file cannot be used. Preprocessing lists it and goes on."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(str(path), reason)
        self.path = str(path)
        self.reason = reason

    def __str__(self) -> str:
        return printable(f"{self.path}: {self.reason}")


def warn(message: str) -> None:
    """Issue a FeedlineWarning that points at the user's line, however deep in feedline it arose."""
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("feedline."):
        frame = frame.f_back
        level += 1
    # A plain str, since pytest-xdist and others that send warnings between processes refuse a subclass.
    warnings.warn("".join(printable(message)), FeedlineWarning, stacklevel=level)


@contextlib.contextmanager
def os_errors_explained(action: str, way_out: str) -> Iterator[None]:
    """Turn an OSError into a SetupError that reads "cannot ACTION: the cause. WAY OUT"."""
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot {action}: {os.strerror(error.errno) if error.errno else error}. {way_out}") from None


def check_format_version(path: object, found: int, latest: int, error: type[FeedlineError] = DataError) -> None:
    """Refuse a file that a newer feedline wrote."""
    if found > latest:
        raise error(f"{path} has format version {found}, and this feedline reads up to {latest}. Upgrade feedline.")


def require_extra(extra: str, module: str, purpose: str) -> None:
    """Raise a SetupError with the install command unless `module` is installed."""
    parent = module.partition(".")[0]
    if importlib.util.find_spec(parent) is None or importlib.util.find_spec(module) is None:
        command = f"pip install 'feedline[{extra}]'"
        raise SetupError(f"{purpose} needs {module}, which is not installed. Install it with: {command}")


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
    """Show feedline's errors and warnings as plain messages on stderr, without a traceback.

    It is meant for a script's `main`. Other exceptions and warnings pass through unchanged.

    Returns:
        A context manager, which also works as a decorator.

    Raises:
        SystemExit: With the `exit_status` of a `FeedlineError`, or with 130 after Ctrl-C.

    Example:
        >>> with feedline.plain_errors():
        ...     feedline.DatasetBuilder("speech.yaml").prepare()
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may not have every character of a transcript.
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *details: Any, **named: Any) -> None:
        if issubclass(category, FeedlineWarning):
            print(f"warning: {message}", file=sys.stderr)
        else:
            show_others(message, category, *details, **named)

    warnings.showwarning = show
    try:
        yield
    except FeedlineError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        warnings.showwarning = show_others
