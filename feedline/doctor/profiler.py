"""Samples the stacks of this process and its workers with py-spy, to find the user's line that costs the most."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from feedline.doctor import channel
from feedline.doctor.findings import CheckSkipped
from feedline.doctor.user_code import is_users, place

_SAMPLES_A_SECOND = 200
_STOP_SECONDS = 10
_PR_SET_PTRACER = 0x59616D61
# A thread whose innermost frame is in one of these waits for another thread or process.
_WAITING = ("/threading.py", "/queue.py", "/selectors.py", "/multiprocessing/", "/concurrent/", "/gen_dataset_ops.py")


class Frame(NamedTuple):
    function: str
    filename: str
    line: int


class Sample(NamedTuple):
    frames: tuple[Frame, ...]
    """The outermost first, without those that were already running when the profile or the worker began."""
    in_worker: bool
    on_main_thread: bool

    @property
    def users_frame(self) -> Frame | None:
        return next((frame for frame in reversed(self.frames) if is_users(frame.filename)), None)

    @property
    def is_waiting(self) -> bool:
        return not self.frames or any(part in self.frames[-1].filename for part in _WAITING)


class HotLine(NamedTuple):
    frame: Frame
    fraction: float
    in_worker: bool

    @property
    def where(self) -> str | None:
        """None for a library's line."""
        return place(self.frame.filename, self.frame.line) if is_users(self.frame.filename) else None


def profile(work: Callable[[], None]) -> list[Sample]:
    """Samples all threads and workers while `work` runs, also those that sleep or wait for a disk."""
    # A virtual environment need not be activated.
    program = shutil.which("py-spy", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    if not program:
        raise CheckSkipped("py-spy is not installed; install it with: pip install py-spy")
    allow_profiling(os.getpid())
    with tempfile.TemporaryDirectory(dir=channel.temporary_folder()) as folder:
        output = Path(folder) / "profile.json"
        command = [program, "record", "--pid", str(os.getpid()), "--rate", str(_SAMPLES_A_SECOND)]
        command += ["--subprocesses", "--idle", "--nonblocking", "--full-filenames", "--threads"]
        command += ["--format", "speedscope", "--output", str(output)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, text=True, errors="replace", **pipes) as spy:  # type: ignore[call-overload]
            try:
                said = next((line for line in spy.stdout if line.strip()), "")
                if "Sampling process" in said:
                    work()
                spy.send_signal(signal.SIGINT)
                spy.communicate(timeout=_STOP_SECONDS)
            finally:
                spy.kill()
        if not output.exists():
            way_out = "It needs root on macOS, and the right to ptrace in a container"
            raise CheckSkipped(f"py-spy could not read the script's stacks ({said.strip()}). {way_out}")
        return _samples_in(output)


def allow_profiling(parent: int) -> None:
    """Under Linux's Yama, a process may be read only by its ancestors, unless it names another and its descendants."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(parent), 0, 0, 0)


def hot_lines(samples: Sequence[Sample], total: int) -> list[HotLine]:
    """The innermost line of the user's in each sample, or else the library's, as fractions of `total` samples."""
    counts = Counter((sample.users_frame or sample.frames[-1], sample.in_worker) for sample in samples)
    return [HotLine(frame, count / total, in_worker) for (frame, in_worker), count in counts.most_common()]


def _samples_in(path: Path) -> list[Sample]:
    content = json.loads(path.read_bytes())
    frames = [Frame(each["name"], each["file"] or "", each["line"] or 0) for each in content["shared"]["frames"]]
    samples = []
    for thread in content["profiles"]:
        in_worker = not thread["name"].startswith(f"Process {os.getpid()} ")
        on_main_thread = not in_worker and f'"{threading.current_thread().name}"' in thread["name"]
        for numbers in thread["samples"]:
            stack = [frames[number] for number in numbers if frames[number].filename]
            starts = [number for number, frame in enumerate(stack, 1) if _starts_work(frame)]
            # Any other process, such as an experiment tracker's, is no part of the input.
            if starts or not in_worker:
                samples.append(Sample(tuple(stack[max(starts, default=0) :]), in_worker, on_main_thread))
    return samples


def _starts_work(frame: Frame) -> bool:
    is_worker = frame.function.endswith("_bootstrap") and frame.filename.endswith("process.py")
    return is_worker or (frame.function == "profile" and frame.filename == __file__)
