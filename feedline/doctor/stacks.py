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


def current_lines(process: psutil.Process, folder: Path, seconds: float) -> list[str]:
    """Where each thread stands, the main one first. This needs no GIL. With no handler, it takes all of `seconds`."""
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
    return _users_lines(dump.split("\n\n")[::-1])  # The main thread is written last.


def crash_lines(folder: Path) -> list[str]:
    dump = (folder / CRASH_STACKS).read_text(errors="replace").rpartition("Fatal Python error")[2]
    threads = dump.split("\n\n")[::-1]
    return _users_lines(sorted(threads, key=lambda thread: not thread.startswith("Current thread")))


def _users_lines(threads: list[str]) -> list[str]:
    return [line for line in map(_innermost_users_line, threads) if line]


def _innermost_users_line(thread: str) -> str | None:
    for escaped, line in _FRAME.findall(thread):
        filename = _ESCAPE.sub(lambda match: chr(int(match[1][1:], 16)), escaped)
        if is_users(filename):
            return place(filename, int(line))
    return None
