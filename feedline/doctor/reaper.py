"""The process between the supervisor and the script. It ends the script's processes even if the supervisor is killed.

It prints the script's process id, and later its exit status. The supervisor holds the other end of a pipe, which
closes when it is done or dead.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from feedline.doctor.processes import MARKER, end_all

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.02


def main(pipe: str, folder: str, *command: str) -> None:
    if sys.platform == "linux":
        # Orphans, such as daemons, then become children of this process instead of init's, and can still be found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    # The script, native code and child processes all print to stderr, which leaves stdout to the result.
    script = subprocess.Popen(command, stdout=2, env=os.environ | {MARKER: folder}, start_new_session=True)
    # A scheduler may signal every process of a job. This one has to outlive the others.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    try:
        _tell(script.pid)
        while not select.select([int(pipe)], [], [], _POLL_SECONDS)[0]:
            if (status := _reap().get(script.pid)) is not None:
                _tell(status)
    finally:
        end_all(psutil.Process(), Path(folder))
        _reap()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)


def _tell(number: int) -> None:
    os.write(1, f"{number}\n".encode())


def _reap() -> dict[int, int]:
    """The exit status of each child that has ended since the last call."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended
