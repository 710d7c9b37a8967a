"""Runs a job's tasks on a Ray cluster."""

import contextlib
import logging
import os
import pickle
from collections import deque
from collections.abc import Generator
from pathlib import Path
from typing import Any

import cloudpickle

from feedline.compat.ray import stay_on_loopback
from feedline.errors import ConfigError, FeedlineError, SetupError
from feedline.preprocess.execution.clock import StageClock
from feedline.preprocess.execution.local import run_tasks
from feedline.preprocess.execution.progress import Advance
from feedline.preprocess.execution.tasks import Task, TaskContext, TaskResult
from feedline.preprocess.execution.workers import Workers, pickling_problem
from feedline.preprocess.sources.source_table import SourceTable

# After the loss of a node or a process. Faults in files and settings are never tried again.
_RETRIES = 5
_TASKS_A_CORE = 2


def run_on_ray(
    context: TaskContext, tasks: list[Task], max_running: int | None, clock: StageClock, advance: Advance
) -> Generator[tuple[Task, TaskResult], None, None]:
    """Like `run_tasks`, but each task runs whole on some node, and results come in any order."""
    if not tasks:
        return
    if problem := pickling_problem(context.converter):
        raise ConfigError(f"{problem}. Name it by import path.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    waiting = deque(tasks)
    running = dict[Any, Task]()
    with _connected(ray):
        remote = ray.remote(num_cpus=1, max_retries=_RETRIES)(_run_task)
        shared = ray.put(cloudpickle.dumps(context))  # Ray's own pickler does not know what to send by value.
        try:
            while waiting or running:
                # Asked each time, since nodes come and go. What waits for a core tells an autoscaler to add some.
                room = max_running or _TASKS_A_CORE * max(int(ray.cluster_resources().get("CPU", 1)), 1)
                while waiting and len(running) < room:
                    task = waiting.popleft()
                    running[
                        remote.remote(
                            shared, cloudpickle.dumps((task.number, task.name, list(task.sources), task.layout))
                        )
                    ] = task
                for reference in ray.wait(list(running), timeout=1)[0]:
                    task = running.pop(reference)
                    reply = ray.get(reference)
                    if isinstance(reply, Exception):
                        raise reply
                    clock.add(reply[1])
                    advance(len(sizes := task.unit_sizes()), int(sizes.sum()))
                    yield task, reply[0]
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise SetupError(
                f"Ray could not run a task ({cause:.300}). Check that every node has this version of feedline, then "
                "run again; finished shards are kept."
            ) from None
        finally:
            for reference in running:
                ray.cancel(reference, force=True)


@contextlib.contextmanager
def _connected(ray: Any) -> Generator[None, None, None]:
    if ray.is_initialized():
        yield
        return
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        try:
            ray.init(os.environ.get("RAY_ADDRESS") or "auto", **quiet)
        except ConnectionError:
            if os.environ.get("RAY_ADDRESS"):
                raise
            stay_on_loopback()
            ray.init("local", include_dashboard=False, **quiet)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise SetupError(f"cannot reach Ray ({error!s:.200}). Check RAY_ADDRESS, or unset it.") from None
    try:
        yield
    finally:
        ray.shutdown()


def _run_task(pickled_context: bytes, pickled_task: bytes) -> tuple[TaskResult, dict[str, float]] | Exception:
    """Our own errors are returned, since Ray would wrap them in a traceback."""
    clock = StageClock()
    context: TaskContext = pickle.loads(pickled_context)
    number, name, sources, layout = pickle.loads(pickled_task)
    task = Task(number, name, SourceTable(sources), layout)
    output = context.target.output
    try:
        needed = [output.scratch] if isinstance(output.folder, Path) else []
        files = (path for source in task.sources for path in source.files())
        if not context.converter.mirror.origins and not any(path.exists() for path in files):
            needed += task.sources[0].files()
        if absent := [path for path in needed if not path.exists()]:
            advice = "Mount it at that path everywhere, or use URLs."
            raise SetupError(f"a node of the cluster has no {absent[0]}. {advice}")
        output.scratch.mkdir(parents=True, exist_ok=True)
        ((_, done),) = run_tasks(context, [task], Workers(1), clock, lambda units, size: None)
    except (FeedlineError, OSError) as error:
        return error
    return done, dict(clock.seconds)
