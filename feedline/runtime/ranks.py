"""Rank and world size, from the arguments or from whatever launched the process."""

import json
import operator
import os
import sys

from feedline.errors import ConfigError
from feedline.plan.plan import Rank

_WAY_OUT = "or pass rank= and world_size="


def resolve_rank(rank: int | None, world_size: int | None) -> Rank:
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        launched = _from_launcher()
        if launched is None and world_size is not None:
            raise ConfigError(f"world_size is {world_size} but no launcher gave a rank; pass rank= as well")
        number, size = launched or Rank()
        rank = number if rank is None else rank
        world_size = size if world_size is None else world_size
    found = Rank(operator.index(rank), operator.index(world_size))
    if not 0 <= found.number < found.world_size:
        raise ConfigError(f"rank {rank} does not fit world_size {world_size}; ranks run from 0 to world_size - 1")
    return found


def local_rank() -> int | None:
    """This process's number on its own machine."""
    found = _from_environ("LOCAL_RANK") or _from_environ("SLURM_LOCALID", "SLURM_STEP_NUM_TASKS")
    return found[0] if found else None


def _from_launcher() -> tuple[int, ...] | None:
    """A running framework knows best. SLURM comes last, because it often only starts the others."""
    return (
        _from_frameworks()
        or _from_environ("RANK", "WORLD_SIZE")
        or _from_tf_config()
        # SLURM_NTASKS is also set in a batch script, which is one process; SLURM_STEP_NUM_TASKS only under srun.
        or _from_environ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    )


def _from_frameworks() -> tuple[int, int] | None:
    jax = sys.modules.get("jax")
    torch = sys.modules.get("torch.distributed")
    if jax and jax.distributed.is_initialized():
        return jax.process_index(), jax.process_count()
    if torch and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size()
    return None


def _from_environ(*names: str) -> tuple[int, ...] | None:
    if not all(os.environ.get(name) for name in names):
        return None
    try:
        return tuple(int(os.environ[name]) for name in names)
    except ValueError:
        listed = " and ".join(names)
        raise ConfigError(f"the environment's {listed} must be whole numbers; correct that, {_WAY_OUT}") from None


def _from_tf_config() -> tuple[int, int] | None:
    """The chief and then the workers, as TensorFlow numbers its input pipelines."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG", "").strip() or "{}")
        cluster = config.get("cluster")
        task = config.get("task")
        if not cluster or not task:
            return None
        chiefs = len(cluster.get("chief", ()))
        first = {"chief": 0, "worker": chiefs}.get(task["type"])
        if first is None:  # An evaluator sees all the data.
            return 0, 1
        return first + int(task.get("index", 0)), chiefs + len(cluster.get("worker", ()))
    except (ValueError, KeyError, TypeError, AttributeError):
        cause = "the environment's TF_CONFIG is not JSON with a `cluster` and a `task`"
        raise ConfigError(f"{cause}; correct it, {_WAY_OUT}") from None
