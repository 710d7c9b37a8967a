"""For the processes that tests start. With a framework loaded, the garbage collector takes a quarter of their time."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
