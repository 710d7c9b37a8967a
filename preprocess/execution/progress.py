"""Progress on stderr: a bar on a terminal, and a line now and then in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

from feedline.utils.formatting import duration

_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def show_progress(files: int, total_bytes: int) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with a number of finished files and their size, which foretells the time left better."""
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
    task = bar.add_task("", total=total_bytes, done=0, files=files)
    done = 0
    next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

    def advance(count: int, size: int) -> None:
        nonlocal done, next_line
        done += count
        bar.update(task, advance=size, done=done)
        if bar.disable and time.monotonic() > next_line:
            next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            console.print(f"{done:,}/{files:,} files, {duration(bar.tasks[0].time_remaining or 0)} left")

    with contextlib.nullcontext() if bar.disable else bar:
        yield advance
