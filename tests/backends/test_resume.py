"""Properties of positions and ranks, over configs and backends."""

import itertools
import json
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.routes import through
from tests.support import as_bytes, epoch_of, on_host, pipeline_for, shards_of

speech = st.fixed_dictionaries(
    {
        "batch": st.sampled_from([{"size": 5, "buckets": 3}, {"seconds": 8, "buckets": 4}]),
        "augment": st.just(["spec_augment"]),
        "shortest_first": st.booleans(),
    }
)
volumes = st.fixed_dictionaries(
    {
        "batch": st.sampled_from([{"size": 5}, {"size": 7}]),
        "patch": st.just({"size": 8, "per_volume": 4, "foreground": 0.5}),
        "augment": st.sampled_from([["flip", "intensity_shift"], ["affine", "gaussian_noise"]]),
    }
)
configs = st.builds(lambda config, seed: config | {"seed": seed}, speech | volumes, st.integers(0, 2**40))


@pytest.fixture
def dataset_for(stored, scans):
    return lambda config: scans() if "patch" in config else stored()


def endless(batches):
    return itertools.chain.from_iterable(itertools.repeat(batches))


def real_rows(parts):
    """Each real row's bytes, whichever rank it is on."""
    return sorted(
        b"".join(array[row].tobytes() for array in part.values() if array.ndim)
        for part in parts
        for row in np.flatnonzero(part["weight"])
    )


@pytest.mark.parametrize("backend", ["numpy", "tf", "torch", "jax", "dali"])
@settings(max_examples=6)
@given(config=configs, stop=st.integers(0, 20), threads=st.tuples(*[st.integers(1, 4)] * 2), ahead=st.integers(1, 5))
def test_stopped_anywhere_and_restored_the_stream_goes_on_byte_for_byte(
    dataset_for, backend, config, stop, threads, ahead
):
    first, second = (pipeline_for(dataset_for(config), threads=n, device_prefetch=ahead, **config) for n in threads)
    with first, second:
        original = endless(through(backend, first))
        assert len(list(itertools.islice(original, stop))) == stop
        state = first.state_dict(step=stop) if backend == "tf" else first.state_dict()
        second.load_state_dict(json.loads(json.dumps(state)))
        restored = endless(through(backend, second))
        assert epoch_of(itertools.islice(restored, 12)) == epoch_of(itertools.islice(original, 12))


@settings(max_examples=30)
@given(config=configs, stop=st.integers(0, 20), sizes=st.tuples(*[st.integers(1, 5)] * 2))
def test_restored_on_another_world_size_each_global_batch_is_the_same(dataset_for, config, stop, sizes):
    before, after = (
        [pipeline_for(dataset_for(config), "train", rank, size, **config) for rank in range(size)] for size in sizes
    )
    original = zip(*map(endless, before), strict=True)
    assert len(list(itertools.islice(original, stop))) == stop
    for pipeline in after:
        pipeline.load_state_dict(before[-1].state_dict())
    for old, new in itertools.islice(zip(original, zip(*map(endless, after), strict=True), strict=True), 10):
        assert real_rows(new) == real_rows(old)
        assert len({tuple(array.shape for array in part.values()) for part in new}) == 1
        assert {float(part["global_weight"]) for part in new} == {len(real_rows(new))}


@settings(max_examples=30)
@given(config=speech, size=st.integers(1, 5), backend=st.sampled_from(["numpy", "torch"]))
def test_ranks_have_equal_steps_and_evaluation_counts_each_example_once(stored, config, size, backend):
    ranks = [pipeline_for(stored(), "validation", rank, size, **config) for rank in range(size)]
    steps = list(zip(*(through(backend, pipeline) for pipeline in ranks), strict=True))
    assert {len(pipeline) for pipeline in ranks} == {len(steps)}
    batches = [on_host(batch) for step in steps for batch in step]
    assert sorted(row for batch in batches for row in batch["index"][batch["weight"] == 1]) == list(range(28, 35))


@pytest.mark.parametrize("backend", ["numpy", "tf", "torch", "jax", "dali"])
def test_restoring_reads_no_data(own_copy, backend):
    dataset = own_copy()
    pipeline, reference = pipeline_for(dataset), pipeline_for(dataset)
    far, contents = reference.state_dict(step=10**9), {shard: shard.read_bytes() for shard in shards_of(dataset)}
    for shard in contents:
        shard.write_bytes(b"")  # Any read would fail.
    with warnings.catch_warnings(action="error"):
        pipeline.load_state_dict(far)
        assert pipeline.state_dict() == far
    for shard, content in contents.items():
        shard.write_bytes(content)
    reference.load_state_dict(far)
    first = on_host(next(iter(through(backend, pipeline))))
    assert as_bytes({"it": first["features"]}) == as_bytes({"it": next(iter(reference))["features"]})
    assert pipeline.stats().stages["read"].batches <= 10
