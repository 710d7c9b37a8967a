"""Runs a script in a child process, and explains a crash, an early exit or a hang."""

import contextlib
import json
import math
import os
import select
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from feedline.doctor import channel, stacks
from feedline.doctor.findings import Diagnosis
from feedline.doctor.processes import descendants, end_all, python_command
from feedline.doctor.time_limits import TimeLimits, usage_of
from feedline.errors import ConfigError, DataError, FeedlineError, SetupError, os_errors_explained

_POLL_SECONDS = 0.02
_CHECK_SECONDS = 0.25
_DUMP_SECONDS = 2.0
_WORKER_DUMP_SECONDS = 0.5
_WORKERS_DUMP_SECONDS = 3.0


def diagnose_script(
    script: str, arguments: Sequence[str], *, fit_only: bool, loop: str | None, timeout: float | None
) -> Diagnosis:
    """However this ends, the script's processes have ended too, and its temporary folder is gone."""
    _check_arguments(Path(script), timeout)
    with _signals_noted() as signals, _run_folder() as folder:
        options = json.dumps({"fit_only": fit_only, "loop": loop})
        command = python_command("feedline.doctor.script", str(folder), options, script, *arguments)
        with _started(command, folder) as child:
            return _Supervisor(script, folder, child, TimeLimits(timeout), signals).wait()


def _check_arguments(script: Path, timeout: float | None) -> None:
    if timeout is not None and not 0 <= timeout < math.inf:
        raise ConfigError(f"--timeout is {timeout:g}. Give the longest time without a step in seconds, or 0 for none.")
    if not os.path.isfile(script):
        cause = "is a folder" if os.path.isdir(script) else "does not exist"
        raise ConfigError(f"{script} {cause}. Give the training script, and then its arguments.")
    if script.suffix == ".ipynb":
        raise ConfigError(f"{script} is a notebook. Call feedline.diagnose(model, data) in a cell of it.")


@contextlib.contextmanager
def _signals_noted() -> Iterator[list[int]]:
    """Collect the signals that end the command. As exceptions, they could interrupt the cleaning up."""
    noted: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, frame: noted.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN  # As under nohup.
    }
    try:
        yield noted
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _run_folder() -> Iterator[Path]:
    with contextlib.ExitStack() as cleanup:
        with os_errors_explained("make a temporary folder", "Set TMPDIR to a folder with free space."):
            folder = Path(tempfile.mkdtemp(prefix="feedline-doctor-")).resolve()
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            channel.create(folder)
        yield folder


@dataclass
class _Child:
    reaper: psutil.Process
    script: psutil.Process
    reports: int
    """The pipe on which the reaper tells the script's exit status."""

    def exit_status(self, seconds: float) -> int | None:
        if not select.select([self.reports], [], [], seconds)[0]:
            return None
        return int(os.read(self.reports, 64) or -signal.SIGKILL)  # Nothing else ends the reaper early.


@contextlib.contextmanager
def _started(command: list[str], folder: Path) -> Iterator[_Child]:
    theirs, ours = os.pipe()
    with contextlib.ExitStack() as cleanup, open(ours, "wb") as to_reaper:
        with open(theirs, "rb"), os_errors_explained("start the script", "Check the limits on memory and processes."):
            reaper = subprocess.Popen(
                python_command("feedline.doctor.reaper", str(theirs), str(folder), *command),
                bufsize=0,
                stdout=subprocess.PIPE,
                pass_fds=[theirs],
                start_new_session=True,
            )
        cleanup.callback(reaper.communicate)  # The reaper ends the script once `ours` is closed.
        assert reaper.stdout
        if not (pid := reaper.stdout.readline()):
            raise SetupError("cannot start the script. Check the limits on memory and processes.")
        parent = psutil.Process(reaper.pid)
        script = parent
        with contextlib.suppress(psutil.NoSuchProcess):  # If it has ended already, only its exit status is needed.
            script = psutil.Process(int(pid))
        child = _Child(parent, script, reaper.stdout.fileno())
        try:
            yield child
        finally:
            to_reaper.close()
            if reaper.wait():  # It was killed, and has ended nothing.
                end_all(child.script, folder)


@dataclass
class _Supervisor:
    script: str
    folder: Path
    child: _Child
    limits: TimeLimits
    signals: list[int]

    def wait(self) -> Diagnosis:
        started = time.monotonic()
        checked = 0.0
        while True:
            status = self.child.exit_status(_POLL_SECONDS)
            result = channel.read_result(self.folder)
            if isinstance(result, Diagnosis):
                return result
            if self.signals:
                raise self._interrupted(self.signals[0])
            if result:
                raise result
            if status is not None:
                raise self._ended(status)
            if (now := time.monotonic() - started) - checked >= _CHECK_SECONDS:
                checked = now
                usage = usage_of(descendants(self.child.reaper))
                if cause := self.limits.exceeded(now, channel.read_progress(self.folder), usage):
                    raise self._hung(cause)

    def _interrupted(self, number: int) -> FeedlineError:
        lines = stacks.current_lines(self.child.script, self.folder, _WORKER_DUMP_SECONDS)
        cause = "Ctrl-C" if number == signal.SIGINT else _signal_name(number)
        error = FeedlineError(f"{self.script} was stopped by {cause}{_at(lines)}, before the diagnosis was complete.")
        error.exit_status = 128 + number
        return error

    def _ended(self, status: int) -> FeedlineError:
        when = "during the measurement" if channel.read_progress(self.folder).steps else "before any training step"
        if status >= 0:
            kind = DataError if status else ConfigError
            return kind(f"{self.script} exited with {status} {when}. Run it with python to see why it ends there.")
        if status == -signal.SIGKILL:
            return DataError(
                f"{self.script} was killed by SIGKILL {when}, most likely because the machine ran out of memory. "
                "Try a smaller batch or fewer workers."
            )
        return DataError(
            f"{self.script} was ended by {_signal_name(-status)} {when}{_at(stacks.crash_lines(self.folder))}. "
            "Run it with python -X faulthandler to see the whole stack."
        )

    def _hung(self, cause: str) -> FeedlineError:
        lines = stacks.current_lines(self.child.script, self.folder, _DUMP_SECONDS) + self._workers_lines()
        others = list(dict.fromkeys(lines))[1:]
        workers = f" A worker was at {' and another at '.join(others[:3])}." if others else ""
        return DataError(
            f"{self.script} {cause}, and was stopped{_at(lines)}.{workers} If it hangs, look at what it waits for. "
            f"If it needs more time, run: feedline doctor --timeout SECONDS {self.script} (0 is no limit)."
        )

    def _workers_lines(self) -> list[str]:
        """Only forks have the handler that writes a stack, and they are known by having the script's command line."""
        deadline = time.monotonic() + _WORKERS_DUMP_SECONDS
        lines = []
        for worker in descendants(self.child.script):
            with contextlib.suppress(psutil.Error):
                if time.monotonic() < deadline and worker.cmdline() == self.child.script.cmdline():
                    lines += stacks.current_lines(worker, self.folder, _WORKER_DUMP_SECONDS)
        return lines


def _at(lines: list[str]) -> str:
    return f" at {lines[0]}" if lines else ""


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
