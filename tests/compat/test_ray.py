from tests.support import needs, python

# In a process of its own, since the switch lasts.
SCRIPT = """
import os
from ray._private import ray_constants
from ray._private.services import resolve_ip_for_localhost
from feedline.compat.ray import stay_on_loopback

assert isinstance(ray_constants.ENABLE_RAY_CLUSTER, bool)
stay_on_loopback()
print(os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"], resolve_ip_for_localhost("127.0.0.1"))
"""


def test_ray_still_has_the_switch_that_keeps_it_on_loopback():
    needs("ray")
    assert python("-c", SCRIPT).stdout == "0 127.0.0.1\n"
