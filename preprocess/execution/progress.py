"""Progress of a job: a bar on a terminal, and elsewhere a line in the log now and then."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

from feedline.preprocess.execution.tasks import Task
from feedline.utils.formatting import duration

Advance = Callable[[int, int], None]
"""Takes a number of finished units, and their size. Any thread may call it."""

_SECONDS_BETWEEN_LINES = 10

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def show_progress(tasks: list[Task]) -> Iterator[Advance]:
    """Give the function that reports finished files. The time left is estimated from their size."""
    files = sum(len(task.unit_sizes()) for task in tasks)
    console = Console(stderr=True)
    bar = progress.Progress(
        progress.TextColumn("{task.fields[done]:,}/{task.fields[files]:,} files"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=console,
        disable=not console.is_terminal or not files,
        transient=True,
        redirect_stdout=False,
    )
    row = bar.add_task("", total=sum(int(task.unit_sizes().sum()) for task in tasks), done=0, files=files)
    lock = threading.Lock()
    done = 0
    next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

    def advance(count: int, size: int) -> None:
        nonlocal done, next_line
        with lock:
            done += count
            bar.update(row, advance=size, done=done)
        if bar.disable and time.monotonic() > next_line:
            next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            # A warning, since Python shows no lower level by default, and a long job must not look hung.
            _log.warning(f"{done:,}/{files:,} files, {duration(bar.tasks[0].time_remaining or 0)} left")

    with contextlib.nullcontext() if bar.disable else bar:
        yield advance
