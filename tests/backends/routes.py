"""Every way in which batches reach a framework, on the CPU and on a GPU."""

import numpy as np
import pytest

import feedline
from feedline.runtime.backend import Backend
from tests.support import needs, on_host

MODULES = {"tf": "tensorflow", "keras": "tensorflow", "torch": "torch", "jax": "jax", "dali": "nvidia.dali"}
DEVICES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]


def through(backend, source, device="cpu", **options):
    """Skips where the framework, or the GPU asked for, is missing."""
    if backend == "numpy":
        return source
    needs(MODULES[backend])
    try:
        return getattr(source, f"as_{backend}")(device, **options)
    except feedline.SetupError as error:
        if "finds no GPU" not in str(error):
            raise
        pytest.skip(str(error))


def widen_on_the_cpu(monkeypatch):
    """Take the path of an accelerator, which gets stored types and finishes the batch itself."""
    always = property(lambda backend: True, lambda backend, value: None)
    monkeypatch.setattr(Backend, "runs_device_stage", always, raising=False)


def assert_same(batches, expected, tolerance=0.0, narrowed=False):
    """`narrowed`: JAX has no int64 unless asked to."""
    batches, expected = [on_host(batch) for batch in batches], list(expected)
    assert len(batches) == len(expected) > 0
    for batch, reference in zip(batches, expected, strict=True):
        assert batch.keys() == reference.keys()
        for key, wanted in reference.items():
            dtype = np.int32 if narrowed and wanted.dtype == np.int64 else wanted.dtype
            assert (key, batch[key].dtype, batch[key].shape) == (key, dtype, wanted.shape)
            allowed = tolerance if key in ("features", "image") else 0
            np.testing.assert_allclose(batch[key], wanted, rtol=0, atol=allowed, err_msg=key)


def filled_replay(dataset, **pipeline):
    config = {
        "dataset": dataset,
        "pipeline": pipeline,
        "environment": {"agents": 4, "crop": 5, "history": 2, "max_steps": 8},
        "replay": {"batch_size": 6, "warmup": 40, "steps_per_update": 4, "prioritized": True},
    }
    builder = feedline.DatasetBuilder(config)
    environment, replay = builder.environment(), builder.replay()
    environment.reset()
    for actions in np.random.default_rng(0).integers(0, 6, (20, 4)):
        replay.add(environment.step(actions)[-1])
    return replay
