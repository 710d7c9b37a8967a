"""The figures that have no peer."""

import os
import statistics
import subprocess
import sys
import time
import timeit

import numpy as np

from comparisons.inputs import BATCH_SECONDS, BUCKETS, FRAMES_A_SECOND, Inputs
from comparisons.report import markdown_table

_HOURS = 100
# Of the lengths in LibriSpeech test-clean, whose long tail makes it the hardest part to bucket.
_SHORTEST = 1.3
_MEAN = 7.4
_DEVIATION = 5.2
_LONGEST = 35
_STARTS = 9
_FIRST_BATCH = f"""
import os, sys, feedline
builder = feedline.DatasetBuilder({{"dataset": sys.argv[1], "pipeline": {{"batch": {{"seconds": {BATCH_SECONDS}}}}}}})
builder.prepare()
next(iter(builder.pipeline()))
os._exit(0)
"""


def padding(inputs: Inputs) -> str:
    from feedline.plan.buckets import BatchLimit
    from feedline.plan.plan import Order, Plan, Rank

    random = np.random.default_rng(0)
    own = inputs.lengths() / FRAMES_A_SECOND
    spread = _MEAN - _SHORTEST
    most = _HOURS * 3600  # Of utterances, since none is shorter than a second.
    tailed = _SHORTEST + random.gamma((spread / _DEVIATION) ** 2, _DEVIATION**2 / spread, most)
    draws = {
        "the corpus's own, each stretched by up to 10%": random.choice(own, most) * random.uniform(0.9, 1.1, most),
        f"a gamma distribution of {_MEAN} ± {_DEVIATION} s, from {_SHORTEST} to {_LONGEST}": tailed[tailed < _LONGEST],
    }
    limit = BatchLimit(seconds=BATCH_SECONDS, length_per_second=FRAMES_A_SECOND)
    rows = []
    for name, seconds in draws.items():
        lengths = (seconds[seconds.cumsum() <= _HOURS * 3600] * FRAMES_A_SECOND).astype(np.int64)
        plan = Plan(np.arange(len(lengths)), lengths, limit, BUCKETS, Order(), Rank())
        cells = sum(bucket.steps * bucket.rows * bucket.edge for bucket in plan.buckets)
        rows.append((name, str(len(plan.buckets)), f"{1 - lengths.sum() / cells:.1%}", "8%"))
    return "## Padding\n\n" + markdown_table((f"{_HOURS} hours of lengths", "shapes", "padding", "target"), rows)


def start_up(inputs: Inputs) -> str:
    commands = {
        "`feedline --help`": (["-m", "feedline", "--help"], 0.3),
        "a script's first speech batch": (["-c", _FIRST_BATCH, inputs.speech().config["dataset"]], 1.5),
    }
    rows = []
    for name, (arguments, target) in commands.items():
        _, *times = (_seconds_to_run(arguments) for _ in range(1 + _STARTS))  # The first fills the caches.
        rows.append((name, f"{statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f})", str(target)))
    return "## Start-up\n\n" + markdown_table(("from Python's start", "seconds", "target"), rows)


def meters(inputs: Inputs) -> str:
    """Every call that one batch makes to the meters when the consumer waits, timed on its own."""
    from feedline.metrics.meters import Meters

    metering = Meters({"host": 4})
    timer = metering.stage_timer()

    def batch() -> None:
        timer.enter("plan")
        timer.enter("read")
        timer.finish()
        metering.requested()
        for state in (True, False):
            metering.set_waiting(state)
            metering.set_depth("host", state)
        metering.delivered()

    return f"The meters' calls take {timeit.timeit(batch, number=50_000) / 50_000 * 1e6:.1f} µs a batch."


def _seconds_to_run(arguments: list[str]) -> float:
    # As after an ordinary install, Python has its compiled modules.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL, env=environment)
    return time.perf_counter() - started


FACTS = {"padding": padding, "start-up": start_up, "meters": meters}
