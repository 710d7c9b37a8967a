"""How the script's process reports its steps and its result to the supervisor, through files in a shared folder."""

import contextlib
import faulthandler
import json
import mmap
import os
import signal
import struct
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from feedline.doctor.findings import Diagnosis, diagnosis_from
from feedline.errors import FeedlineError
from feedline.utils.formatting import join_lines

# A process ignores this signal by default, so it does not end one that has no handler, such as a spawned worker.
DUMP_SIGNAL = signal.SIGURG
HANG_STACKS = "hang-stacks"
CRASH_STACKS = "crash-stacks"
_PROGRESS = "progress"
_RESULT = "result.json"
_SCRATCH = "scratch"
_PROGRESS_LAYOUT = struct.Struct("qq")


class ScriptProgress(NamedTuple):
    steps: int
    preparing: bool
    """Whether the script may stay busy for any time before its next step."""


@dataclass(frozen=True)
class _Connection:
    folder: Path
    pid: int
    progress: memoryview
    """The fields of `ScriptProgress`, in memory that forks share."""


_connection: _Connection | None = None


def connect(folder: Path) -> None:
    """Called once, in the script's process, before the script runs."""
    global _connection
    with open(folder / _PROGRESS, "r+b") as file:
        _connection = _Connection(folder, os.getpid(), memoryview(mmap.mmap(file.fileno(), 0)).cast("q"))
    flags = os.O_WRONLY | os.O_APPEND
    faulthandler.enable(os.open(folder / CRASH_STACKS, flags))
    faulthandler.register(DUMP_SIGNAL, os.open(folder / HANG_STACKS, flags))


def progress() -> None:
    """Count a step, which restarts the time limits and ends `preparing`. Without a supervisor it does nothing."""
    if _connection:
        _connection.progress[0] += 1
        _connection.progress[1] = False


def preparing() -> None:
    """Lift the default limit on a busy script, until the next step."""
    if _connection:
        _connection.progress[1] = True


def temporary_folder() -> Path | None:
    """A folder that is removed however the script ends, or None without a supervisor."""
    return _connection.folder / _SCRATCH if _connection else None


def in_fork() -> bool:
    return _connection is not None and _connection.pid != os.getpid()


def finish(diagnosis: Diagnosis) -> NoReturn:
    """End the whole script with this result. Any thread or fork may call it, and the first to do so wins."""
    _send({"diagnosis": diagnosis.to_dict()})


def fail(error: FeedlineError) -> NoReturn:
    """End the whole script with this error. A fork prints it and ends alone, since its parent may yet train."""
    if _connection and not in_fork():
        _send({"error": str(error).split("\n"), "exit_status": error.exit_status})
    _flush()
    os.write(2, f"error: {error}\n".encode(errors="backslashreplace"))
    os._exit(error.exit_status)


def create(folder: Path) -> None:
    """Called by the supervisor, like the two functions below."""
    (folder / _PROGRESS).write_bytes(bytes(_PROGRESS_LAYOUT.size))
    (folder / HANG_STACKS).touch()
    (folder / CRASH_STACKS).touch()
    (folder / _SCRATCH).mkdir()


def read_progress(folder: Path) -> ScriptProgress:
    return ScriptProgress(*_PROGRESS_LAYOUT.unpack((folder / _PROGRESS).read_bytes()))


def read_result(folder: Path) -> Diagnosis | FeedlineError | None:
    try:
        result = json.loads((folder / _RESULT).read_bytes())
    except FileNotFoundError:
        return None
    if "diagnosis" in result:
        return diagnosis_from(result["diagnosis"])
    error = FeedlineError(join_lines(result["error"]))
    error.exit_status = result["exit_status"]
    return error


def _send(result: dict[str, Any]) -> NoReturn:
    assert _connection, "only a supervised script has somewhere to send its result"
    _flush()
    try:
        draft = _connection.folder / f"draft-{os.getpid()}-{threading.get_ident()}"
        draft.write_text(json.dumps(result, default=lambda scalar: scalar.item()))
        if not (_connection.folder / _RESULT).exists():
            draft.rename(_connection.folder / _RESULT)
        # Exiting would let a process that waits for this one go on to save. The supervisor ends them all.
        os.killpg(_connection.pid, signal.SIGSTOP)
        while True:
            time.sleep(1)
    except BaseException as error:
        os.write(2, f"feedline doctor: cannot hand over the result: {error!a}\n".encode())
    finally:
        os._exit(1)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        with contextlib.suppress(Exception):  # The script may have closed or replaced it.
            stream.flush()  # type: ignore[union-attr]
