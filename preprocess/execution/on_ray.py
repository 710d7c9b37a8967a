"""Runs a job's tasks on a Ray cluster."""

import contextlib
import logging
import os
from collections import deque
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

from feedline.errors import ConfigError, FeedlineError, SetupError, require_extra
from feedline.preprocess.execution.clock import StageClock
from feedline.preprocess.execution.tasks import Task, TaskContext, TaskResult, run_tasks
from feedline.preprocess.execution.workers import cannot_travel

# After the loss of a node or a process. Faults in files and settings are never tried again.
_RETRIES = 5
_TASKS_A_CORE = 2


def require_ray() -> None:
    require_extra("ray", "ray", "--executor ray")


def run_on_ray(
    work: TaskContext,
    tasks: list[Task],
    most_in_flight: int | None,
    clock: StageClock,
    advance: Callable[[int, int], None],
) -> Generator[tuple[Task, TaskResult], None, None]:
    if not tasks:
        return
    if problem := cannot_travel(work.conversion):
        raise ConfigError(f"{problem}. Name it by import path.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    waiting = deque(tasks)
    running = dict[Any, Task]()
    with _connected(ray):
        remote = ray.remote(num_cpus=1, max_retries=_RETRIES)(_run_task)
        shared = ray.put(work)
        try:
            while waiting or running:
                # Asked each time, since nodes come and go. What waits for a core tells an autoscaler to add some.
                room = most_in_flight or _TASKS_A_CORE * max(int(ray.cluster_resources().get("CPU", 1)), 1)
                while waiting and len(running) < room:
                    task = waiting.popleft()
                    running[remote.remote(shared, task)] = task
                for reference in ray.wait(list(running), timeout=1)[0]:
                    task = running.pop(reference)
                    answer = ray.get(reference)
                    if isinstance(answer, Exception):
                        raise answer
                    clock.add(answer[1])
                    advance(len(task.units), task.size)
                    yield task, answer[0]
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
            # Ray swaps a loopback address for the machine's own, unless clusters are off.
            os.environ[ray._private.ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
            ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
            ray.init("local", include_dashboard=False, **quiet)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise SetupError(f"cannot reach Ray ({error!s:.200}). Check RAY_ADDRESS, or unset it.") from None
    try:
        yield
    finally:
        ray.shutdown()


def _run_task(work: TaskContext, task: Task) -> tuple[TaskResult, dict[str, float]] | Exception:
    """Our own errors are returned, since Ray would wrap them in a traceback."""
    clock = StageClock()
    output = work.output
    try:
        needed = [output.scratch] if isinstance(output.folder, Path) else []
        if not work.conversion.mirror.origins and not any(
            path.exists() for unit in task.units for path in unit[0].files()
        ):
            needed += task.units[0][0].files()
        if absent := [path for path in needed if not path.exists()]:
            raise SetupError(
                f"a node of the cluster has no {absent[0]}. Mount it at that path everywhere, or use URLs."
            )
        output.scratch.mkdir(parents=True, exist_ok=True)
        ((_, done),) = run_tasks(work, [task], 1, clock, lambda units, size: None)
    except (FeedlineError, OSError) as error:
        return error
    return done, dict(clock.seconds)
