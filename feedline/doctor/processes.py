"""Starts, finds and ends the processes of a script."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

MARKER = "FEEDLINE_DOCTOR_RUN"
"""The environment variable that a script's processes inherit. It holds the run's folder, so no other process has it."""
# These remove the shared memory and semaphores of processes that died, and then exit.
_CLEANERS = ("resource_tracker", "torch_shm_manager")
_CLEANER_SECONDS = 1.0
_END_SECONDS = 5.0


def python_command(module: str, *arguments: str) -> list[str]:
    """A command that calls a module's `main`, with this interpreter, its flags and this copy of feedline."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # The script is ended on purpose, so what it leaves to the resource tracker is no leak.
    quiet = "-Wignore:resource_tracker:UserWarning"
    # Not `-m`, which would let a file in the working directory hide a module that feedline imports.
    code = f"import sys; sys.path[0] = sys.argv.pop(1); from {module} import main; main(*sys.argv[1:])"
    return [sys.executable, *flags, quiet, "-c", code, sys.path[0], *arguments]


def descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children(recursive=True)
    except psutil.Error:
        return []


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):  # psutil also refuses if the id now belongs to another process.
            process.send_signal(number)


def end_all(root: psutil.Process, folder: Path) -> None:
    """Kill `root` unless it is this process, its descendants, and every process with this run's marker."""
    started = time.monotonic()
    found: set[psutil.Process] = set()
    while time.monotonic() - started < _END_SECONDS:
        found = set(filter(_lives, {root, *found, *descendants(root), *_marked(folder)} - {psutil.Process()}))
        if not found:
            return
        spared = set(filter(_is_cleaner, found)) if time.monotonic() - started < _CLEANER_SECONDS else set()
        # All are stopped first, so that none sees another die and runs its error handling.
        send(found - spared, signal.SIGSTOP)
        send(found - spared, signal.SIGKILL)
        send(spared, signal.SIGCONT)
        time.sleep(0.01)


def _marked(folder: Path) -> list[psutil.Process]:
    marked = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.uids().real == os.getuid() and process.environ().get(MARKER) == str(folder):
                marked.append(process)
    return marked


def _lives(process: psutil.Process) -> bool:
    try:
        # A process whose main thread has exited shows as a zombie while its other threads go on.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False


def _is_cleaner(process: psutil.Process) -> bool:
    try:
        words = [word for word in process.cmdline() if not word.startswith("-W")]
    except psutil.Error:
        return False
    return any(name in word for name in _CLEANERS for word in words)
