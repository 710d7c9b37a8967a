"""feedline's sides, with its default settings."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import feedline
from comparisons.inputs import FRAMES_A_SECOND, PATCH, PATCHES, PERCENTILES, Inputs
from comparisons.outputs import Job
from comparisons.sides import Tunings

_AGENTS = 64
_STEPS = 1000


def speech(inputs: Inputs, through_tf: bool = False, **settings: Any) -> Tunings:
    pipeline = inputs.speech(**settings).pipeline(world_size=1)
    return {"": lambda: pipeline.as_tf().repeat() if through_tf else _endless(pipeline)}


def speech_for_tf_step(inputs: Inputs, compiled: bool) -> Tunings:
    """`compiled` takes each batch inside a `tf.function` that returns one number, as Keras's `fit` does."""
    import tensorflow as tf

    pipeline = inputs.speech().pipeline(world_size=1)
    # Reading a tensor's lengths would wait for the GIL again, so every batch counts as the mean one.
    mean = {"seconds": inputs.lengths().sum() / FRAMES_A_SECOND / len(pipeline)}
    step = tf.function(lambda batches: next(batches)["global_weight"]) if compiled else next

    def start() -> Iterator[Any]:
        batches = iter(pipeline.as_tf().repeat())
        yield next(batches) | mean  # For the check.
        while True:
            step(batches)
            yield mean

    return {"": start}


def log_mels(inputs: Inputs) -> Tunings:
    seconds = inputs.lengths().sum() / FRAMES_A_SECOND

    def job(out: Path) -> Job:
        dataset = _preprocess(out, {"source": inputs.corpus()})
        return Job(seconds, dataset.__len__, lambda: dataset[0]["features"])

    return {"": lambda: inputs.jobs(job)}


def resampled(inputs: Inputs) -> Tunings:
    volume = {"orientation": "RAS", "spacing": [1, 1, 1], "intensity": {"percentiles": PERCENTILES}, "dtype": "uint8"}
    paths = inputs.scan_files()

    def job(out: Path) -> Job:
        dataset = _preprocess(out, {"source": paths[0].parent, "volume": volume})
        return Job(len(paths), dataset.__len__, lambda: dataset[0]["image"][..., 0])

    return {"": lambda: inputs.jobs(job)}


def patches(inputs: Inputs, **settings: Any) -> Tunings:
    pipeline = {"batch": {"size": PATCHES}, "patch": {"size": PATCH, "per_volume": 100}, **settings}
    return {"": lambda: _endless(inputs.volumes("float32", pipeline=pipeline).pipeline(world_size=1))}


def frames(inputs: Inputs, scale: tuple[int, int], **settings: Any) -> Tunings:
    """Agents walk at random, and never go finer."""
    rules = {"agents": _AGENTS, "scales": [scale], "max_steps": 100, "oscillation": {"visits": 100, "window": 200}}
    replay = inputs.volumes("uint8", environment=rules, pipeline=settings).replay(world_size=1)
    # The steps are the same whatever the agents see, and a crop of one voxel makes them quick.
    agents = inputs.volumes("uint8", environment=rules | {"crop": 1}).environment(world_size=1)
    agents.reset()
    for actions in np.random.default_rng(0).integers(0, 6, (_STEPS, _AGENTS)):
        replay.add(agents.step(actions)[-1])
    return {"": lambda: iter(replay.sample, None)}


def windows(inputs: Inputs, through_tf: bool = False) -> Tunings:
    pipeline = inputs.series().pipeline(world_size=1)
    if through_tf:
        return {"": lambda: pipeline.as_tf(x="inputs", y="targets").repeat()}
    return {"": lambda: ((batch["inputs"], batch["targets"]) for batch in _endless(pipeline))}


def _preprocess(out: Path, settings: dict[str, Any]) -> "feedline.Dataset":
    from feedline.preprocess.execution.workers import end_resting

    dataset = feedline.DatasetBuilder({"dataset": out, "preprocess": settings}).prepare()
    end_resting()  # So that every job pays for starting its workers.
    return dataset


def _endless(epoch: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(epoch))
