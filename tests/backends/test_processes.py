"""Real ranks and servers. They would listen on every interface, so each job gets a network with only a loopback."""

import json
from pathlib import Path

import numpy as np
import pytest

import feedline
from tests.support import needs

PROGRAMS = Path(__file__).parent / "programs"


@pytest.fixture
def config(stored):
    pipeline = {"batch": {"size": 5, "buckets": 2}, "normalize": "corpus"}
    return json.dumps({"dataset": str(stored("logmel", "tfrecord")), "pipeline": pipeline})


def assert_as_one_process(results, config):
    """Two epochs of the programs' regression, in NumPy on whole batches."""
    pipeline, weights = feedline.DatasetBuilder(json.loads(config)).pipeline(), np.zeros(80)
    for batch, *parts in zip([*pipeline, *pipeline], *(result["seen"] for result in results), strict=True):
        assert sorted(row for part in parts for row in part if row >= 0) == sorted(set(batch["index"]) - {-1})
        inputs = batch["features"][:, 0]
        errors = (inputs @ weights - batch["token_lengths"]) * batch["weight"]
        weights -= 0.01 * 2 * errors @ inputs / batch["global_weight"]
    assert len(results) == 2
    for result in results:
        np.testing.assert_allclose(result["weights"], weights, rtol=1e-3, atol=1e-5)


def test_two_ranks_of_torch_ddp_under_torchrun(job, config):
    needs("torch")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    assert_as_one_process(job([*torchrun, PROGRAMS / "torch_ddp.py", config]), config)


@pytest.mark.parametrize(("framework", "program"), [("tensorflow", "tf_worker.py"), ("jax", "jax_process.py")])
def test_two_workers(job, config, framework, program):
    needs(framework)
    results = job(*([PROGRAMS / program, config, str(number)] for number in range(2)))
    assert_as_one_process(results, config)
    assert all("world_size 1" in result["refusal"] for result in results)


def test_a_tf_data_service_with_two_workers(job, config):
    needs("tensorflow")
    (rows,) = job(*([PROGRAMS / "data_service.py", role, config] for role in ("dispatcher", "a", "b", "trainer")))
    pipeline = feedline.DatasetBuilder(json.loads(config)).pipeline()
    expected = {
        row: each.sum() for batch in pipeline for row, each in zip(batch["index"], batch["features"], strict=True)
    }
    assert sorted(row for row, _ in rows) == list(range(28))
    assert [total for _, total in rows] == pytest.approx([expected[row] for row, _ in rows], abs=0.01)
