"""Rank and world size, from the arguments or from the launcher's environment."""

import operator
import os

from feedline.errors import ConfigError
from feedline.plan.plan import Rank

# SLURM_NTASKS is also set in a batch script, which is one process; SLURM_STEP_NUM_TASKS only under srun.
_LAUNCHERS = (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))


def resolve_rank(rank: int | None, world_size: int | None) -> Rank:
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        launched = _from_environment()
        if launched is None and world_size is not None:
            raise ConfigError(f"world_size is {world_size} but no launcher gave a rank; pass rank= as well")
        launched = launched or Rank()
        rank = launched.number if rank is None else rank
        world_size = launched.world_size if world_size is None else world_size
    found = Rank(operator.index(rank), operator.index(world_size))
    if not 0 <= found.number < found.world_size:
        raise ConfigError(f"rank {rank} does not fit world_size {world_size}; ranks run from 0 to world_size - 1")
    return found


def _from_environment() -> Rank | None:
    for names in _LAUNCHERS:
        if all(os.environ.get(name) for name in names):
            try:
                return Rank(*(int(os.environ[name]) for name in names))
            except ValueError:
                raise ConfigError(
                    f"the environment variables {' and '.join(names)} must be whole numbers; "
                    "correct them, or pass rank= and world_size="
                ) from None
    return None
