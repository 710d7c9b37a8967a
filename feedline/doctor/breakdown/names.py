"""Names the parts of a step: torch's modules by their path, and the user's lines by their function."""

import os
from collections.abc import Iterable
from typing import Any

from feedline.doctor.user_code import callers, is_users


def layer_name(name: str, layer: Any) -> str:
    return f"{name} ({type(layer).__name__})"


def line_name(function: str, filename: str, line: int) -> str:
    place = f"{os.path.basename(filename)}:{line}"
    function = function.rpartition("<locals>.")[2]
    return place if function in ("", "<module>") else f"{function} ({place})"


def running_line() -> str | None:
    """The name of the innermost line of the user's that this thread is running."""
    for frame in callers():
        if is_users(frame.f_code.co_filename):
            return line_name(frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno)
    return None


def variable_holding(value: Any) -> str | None:
    """The name of a variable with that value, in the user's running code."""
    for frame in callers():
        if is_users(frame.f_code.co_filename):
            for name, held in [*frame.f_locals.items(), *frame.f_globals.items()]:
                if held is value and name != "self":
                    return name
    return None


def numbered(names: Iterable[tuple[int, str]]) -> dict[int, str]:
    """Those names by their keys, with a number added to each repeat."""
    counts: dict[str, int] = {}
    unique = {}
    for key, name in names:
        counts[name] = counts.get(name, 0) + 1
        unique[key] = name if counts[name] == 1 else f"{name} #{counts[name]}"
    return unique
