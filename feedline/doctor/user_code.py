"""Tells the user's own code from that of Python, of installed packages and of feedline."""

import functools
import linecache
import os
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

_FEEDLINE = Path(__file__).resolve().parent.parent
_NOT_THE_USERS = (_FEEDLINE, _FEEDLINE.parent / "preprocess", Path(sysconfig.get_path("stdlib")).resolve())
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


@functools.cache
def is_users(filename: str) -> bool:
    path = Path(filename).resolve()
    if _PACKAGE_FOLDERS & set(path.parts) or any(map(path.is_relative_to, _NOT_THE_USERS)):
        return False
    # TensorFlow's AutoGraph runs copies of the user's functions from such files.
    return os.path.isfile(path) and not path.name.startswith("__autograph_generated_file")


def callers() -> Iterator[FrameType]:
    """This thread's frames, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def users_line() -> str | None:
    """The innermost line of the user's that this thread is running."""
    frame = next((frame for frame in callers() if is_users(frame.f_code.co_filename)), None)
    return frame and place(frame.f_code.co_filename, frame.f_lineno)


def place(filename: str, line: int) -> str:
    """A line, as a finding's `where` names it."""
    return f"{os.path.abspath(filename)}:{line}"


def source_text(filename: str, line: int) -> str:
    """That line without its comment, short enough to quote."""
    return textwrap.shorten(linecache.getline(filename, line).partition("  # ")[0], 100, placeholder=" ...")
