"""Names the parts of a step: layers with their class, and the user's lines with their function."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from feedline.doctor.user_code import callers, is_users

Frame = tuple[str, str, int]
"""A function, its file and a line."""

_WORKLOADS = tuple(
    os.path.join("feedline", "doctor", name) for name in ("workload.py", "keras_workload.py", "loops/script_loop.py")
)


def layer_name(name: str, layer: Any) -> str:
    return f"{name} ({type(layer).__name__})"


def running_frames() -> Iterator[Frame]:
    return ((frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno) for frame in callers())


def users_line(frames: Iterable[Frame]) -> str | None:
    """Names the first of these frames, which start at the innermost, that is the user's and is inside the step."""
    for function, filename, line in frames:
        if filename.endswith(_WORKLOADS):
            break
        if is_users(filename):
            place = f"{os.path.basename(filename)}:{line}"
            function = function.rpartition("<locals>.")[2]
            return place if function in ("", "<module>") else f"{function} ({place})"
    return None


def variable_holding(value: Any) -> str | None:
    """The name of a variable with that value, in the user's running code."""
    for frame in callers():
        if is_users(frame.f_code.co_filename):
            for name, held in [*frame.f_locals.items(), *frame.f_globals.items()]:
                if held is value and name != "self":
                    return name
    return None


def numbered(names: Mapping[int, str]) -> dict[int, str]:
    """The same names, with a number added to each repeat."""
    counts = Counter[str]()
    unique = {}
    for key, name in names.items():
        counts[name] += 1
        unique[key] = name if counts[name] == 1 else f"{name} #{counts[name]}"
    return unique
