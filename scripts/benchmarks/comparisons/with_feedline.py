"""feedline's contenders, with its default settings.

They use only the public interface, so that they also run on the checkout that `--baseline` names.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import feedline
from comparisons.definitions import Variants
from comparisons.inputs import BATCH_SECONDS, FRAMES_PER_SECOND, PATCH, PATCHES, PERCENTILES, Inputs
from comparisons.outputs import Job
from rounds import endless

_AGENTS = 64
_STEPS = 1000
_FIRST_BATCH = f"""
import os, sys, feedline
dataset, expected_file = sys.argv[1:]
assert feedline.__file__ == expected_file, feedline.__file__
builder = feedline.DatasetBuilder({{"dataset": dataset, "pipeline": {{"batch": {{"seconds": {BATCH_SECONDS}}}}}}})
builder.prepare()
next(iter(builder.pipeline()))
os._exit(0)
"""


def speech(inputs: Inputs, through_tf: bool = False, **settings: Any) -> Variants:
    pipeline = inputs.speech(**settings).pipeline(world_size=1)
    return {"": lambda: pipeline.as_tf().repeat() if through_tf else endless(pipeline)}


def whisper(inputs: Inputs, store: str) -> Variants:
    pipeline = inputs.whisper(store).pipeline(world_size=1)
    return {"": lambda: endless(pipeline)}


def icefall(inputs: Inputs) -> Variants:
    return speech(inputs, dtype="float32", augment=[{"icefall": {"noise": inputs.noises().config["dataset"]}}])


def speech_for_tf_step(inputs: Inputs, compiled: bool) -> Variants:
    """`compiled` takes each batch inside a `tf.function` that returns one number, as Keras's `fit` does."""
    import tensorflow as tf

    pipeline = inputs.speech().pipeline(world_size=1)
    # Reading a tensor's lengths would wait for the GIL again, so every batch counts as the mean one.
    mean = {"seconds": inputs.lengths().sum() / FRAMES_PER_SECOND / len(pipeline)}
    step = tf.function(lambda batches: next(batches)["global_weight"]) if compiled else next

    def start() -> Iterator[Any]:
        batches = iter(pipeline.as_tf().repeat())
        yield next(batches) | mean  # For the check.
        while True:
            step(batches)
            yield mean

    return {"": start}


def log_mels(inputs: Inputs) -> Variants:
    seconds = inputs.lengths().sum() / FRAMES_PER_SECOND

    def job(out: Path) -> Job:
        dataset = _preprocess(out, {"source": inputs.corpus()})
        return Job(seconds, dataset.__len__, lambda: dataset[0]["features"])

    return {"": lambda: inputs.jobs(job)}


def resampled(inputs: Inputs) -> Variants:
    volume = {"orientation": "RAS", "spacing": [1, 1, 1], "intensity": {"percentiles": PERCENTILES}, "dtype": "uint8"}
    paths = inputs.scan_files()

    def job(out: Path) -> Job:
        dataset = _preprocess(out, {"source": paths[0].parent, "volume": volume})
        return Job(len(paths), dataset.__len__, lambda: dataset[0]["image"][..., 0])

    return {"": lambda: inputs.jobs(job)}


def patches(inputs: Inputs, **settings: Any) -> Variants:
    pipeline = {"batch": {"size": PATCHES}, "patch": {"size": PATCH, "per_volume": 100}, **settings}
    return {"": lambda: endless(inputs.volumes("float32", pipeline=pipeline).pipeline(world_size=1))}


def recipe(inputs: Inputs, compress: bool = False, resampled: bool = False) -> Variants:
    return {"": lambda: endless(inputs.heads(compress=compress, resampled=resampled).pipeline(world_size=1))}


def frames(inputs: Inputs, scale: tuple[int, int], **settings: Any) -> Variants:
    """The agents walk at random, and stay at one scale."""
    rules = {"agents": _AGENTS, "scales": [scale], "max_steps": 100, "oscillation": {"visits": 100, "window": 200}}
    replay = inputs.volumes("uint8", environment=rules, pipeline=settings).replay(world_size=1)
    # The steps are the same whatever the agents see, and a crop of one voxel makes them quick.
    agents = inputs.volumes("uint8", environment=rules | {"crop": 1}).environment(world_size=1)
    agents.reset()
    for actions in np.random.default_rng(0).integers(0, 6, (_STEPS, _AGENTS)):
        replay.add(agents.step(actions)[-1])
    return {"": lambda: iter(replay.sample, None)}


def windows(inputs: Inputs, through_tf: bool = False) -> Variants:
    pipeline = inputs.series().pipeline(world_size=1)
    if through_tf:
        return {"": lambda: pipeline.as_tf(x="inputs", y="targets").repeat()}
    return {"": lambda: ((batch["inputs"], batch["targets"]) for batch in endless(pipeline))}


def help_command(inputs: Inputs) -> Variants:
    return {"": lambda: _run_repeatedly("-m", "feedline", "--help")}


def first_batch_script(inputs: Inputs) -> Variants:
    dataset = inputs.speech().config["dataset"]
    return {"": lambda: _run_repeatedly("-c", _FIRST_BATCH, dataset, feedline.__file__)}


def _run_repeatedly(*arguments: str) -> Iterator[Any]:
    while True:
        yield subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)


def _preprocess(out: Path, settings: dict[str, Any]) -> "feedline.Dataset":
    dataset = feedline.DatasetBuilder({"dataset": out, "preprocess": settings}).prepare()
    # feedline keeps a worker for the next job. End it, so that every job pays for starting its workers.
    for worker in psutil.Process().children():
        worker.kill()
        os.waitpid(worker.pid, 0)
    return dataset
