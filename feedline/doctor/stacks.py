"""Finds the user's line in a process that hangs or has crashed, from the stacks that faulthandler writes."""

import re
import time
from pathlib import Path

import psutil

from feedline.doctor.channel import CRASH_STACKS, DUMP_SIGNAL, HANG_STACKS
from feedline.doctor.processes import send
from feedline.doctor.user_code import is_users, place

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in ', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_POLL_SECONDS = 0.02


def current_line(process: psutil.Process, folder: Path, seconds: float) -> str | None:
    """Where a process stands. Its handler needs no GIL. One that has no handler takes all of `seconds`."""
    path = folder / HANG_STACKS
    path.write_bytes(b"")
    send([process], DUMP_SIGNAL)
    deadline = time.monotonic() + seconds
    dump = ""
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        earlier = dump
        dump = path.read_text(errors="replace")
        if dump and dump == earlier:
            break
    return _users_line(dump.split("\n\n")[::-1])  # The main thread is written last.


def crash_line(folder: Path) -> str | None:
    dump = (folder / CRASH_STACKS).read_text(errors="replace").rpartition("Fatal Python error")[2]
    threads = dump.split("\n\n")[::-1]
    return _users_line(sorted(threads, key=lambda thread: not thread.startswith("Current thread")))


def _users_line(threads: list[str]) -> str | None:
    """The innermost line of the user's, in the first thread that has one."""
    for escaped, line in _FRAME.findall("\n".join(threads)):
        filename = _ESCAPE.sub(lambda match: chr(int(match[1][1:], 16)), escaped)
        if is_users(filename):
            return place(filename, int(line))
    return None
