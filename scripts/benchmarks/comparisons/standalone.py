"""The figures that are not compared with anything."""

import json
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import feedline
from comparisons import segmentation
from comparisons.inputs import BATCH_SECONDS, BUCKETS, FRAMES_PER_SECOND, Inputs
from tables import markdown_table

_HOURS = 100
# Seconds of an utterance in LibriSpeech test-clean, whose long tail makes it the hardest part to bucket.
_SHORTEST = 1.3
_MEAN = 7.4
_DEVIATION = 5.2
_LONGEST = 35
# Padding depends only on the number of frames. At one sample a frame, 100 hours of frames are quick to store.
_SAMPLE_RATE = 1000
_TINY_FEATURES = {"sample_rate": _SAMPLE_RATE, "hop_ms": 1, "window_ms": 8, "mels": 1}


def padding(inputs: Inputs) -> str:
    random = np.random.default_rng(0)
    real = inputs.lengths() / FRAMES_PER_SECOND
    excess = _MEAN - _SHORTEST
    count = _HOURS * 3600  # Enough utterances, since none is shorter than a second.
    gamma = _SHORTEST + random.gamma((excess / _DEVIATION) ** 2, _DEVIATION**2 / excess, count)
    distributions = {
        "the corpus's own, each stretched by up to 10%": random.choice(real, count) * random.uniform(0.9, 1.1, count),
        f"a gamma distribution of {_MEAN} ± {_DEVIATION} s, from {_SHORTEST} to {_LONGEST}": gamma[gamma < _LONGEST],
    }
    rows = []
    for name, seconds in distributions.items():
        plan = inspect_plan((seconds[seconds.cumsum() <= _HOURS * 3600] * FRAMES_PER_SECOND).astype(np.int64))
        rows.append((name, str(len(plan["buckets"])), f"{plan['padding']:.1%}"))
    return "## Padding\n\n" + markdown_table((f"{_HOURS} hours of lengths", "batch shapes", "padding"), rows)


def inspect_plan(frame_counts: NDArray[np.int64]) -> Any:
    """What `feedline inspect` says about batches of utterances with these numbers of frames."""

    def utterances() -> Iterator[dict[str, Any]]:
        for frames in frame_counts:
            yield {"audio": np.full(frames - 1, 0.1, np.float32), "sample_rate": _SAMPLE_RATE}

    with tempfile.TemporaryDirectory(prefix="feedline-benchmark-") as folder:
        dataset = Path(folder, "shards")
        preprocess = {"kind": "speech", "source": {"examples": utterances}, "speech": _TINY_FEATURES}
        feedline.DatasetBuilder({"dataset": dataset, "preprocess": preprocess}).prepare(workers=0)
        batch = {"seconds": BATCH_SECONDS * FRAMES_PER_SECOND / _SAMPLE_RATE, "buckets": BUCKETS}
        arguments = ["inspect", str(dataset), "--json", f"--set=pipeline.batch={json.dumps(batch)}"]
        return json.loads(subprocess.check_output([sys.executable, "-m", "feedline", *arguments]))["plans"]["train"]


def meters(inputs: Inputs) -> str:
    """Times every call that one batch makes to the meters when the consumer waits. No public call isolates these."""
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


STANDALONE = {
    "padding": padding,
    "meters": meters,
    "nnunet-waiting": segmentation.waiting,
    "nnunet-sizes": segmentation.sizes,
    "nnunet-memory": segmentation.memory,
}
