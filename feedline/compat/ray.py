"""Ray's private names."""

import os


def stay_on_loopback() -> None:
    """Make a Ray that is started next listen on this machine only.

    Ray swaps a loopback address for the machine's own unless clusters are off, and has no public switch for that.
    """
    from ray._private import ray_constants

    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"  # For the processes that Ray starts.
    ray_constants.ENABLE_RAY_CLUSTER = False
