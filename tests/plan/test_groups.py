"""Mixtures and the moving window."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline
from feedline.plan.buckets import BatchLimit
from feedline.plan.groups import GroupOrder
from feedline.plan.plan import Order, Plan, Rank
from tests.support import build, builder_for, epoch_of, pipeline_for, write_audio, write_librispeech


def plan_of(lengths, shards, datasets, weights, window, size=4, buckets=3, rank=(0, 1), seed=0):
    plan = Plan.of(
        np.arange(len(lengths)), np.array(lengths), BatchLimit(size), buckets, Order(seed, True), Rank(*rank)
    )
    groups = [np.array(shards)[bucket.members] for bucket in plan.buckets]
    return plan.with_groups(GroupOrder(plan.buckets, plan.limit, seed, groups, np.array(datasets), weights, window))


def rows_of(plan, epoch):
    return [
        [row for row in plan.indices(epoch * plan.steps + step).items.tolist() if row >= 0]
        for step in range(plan.steps)
    ]


EXAMPLES = st.lists(st.tuples(st.integers(1, 30), st.integers(0, 11)), min_size=1, max_size=120)


@given(EXAMPLES, st.integers(1, 13), st.integers(0, 3), st.integers(1, 4))
def test_a_window_serves_each_example_once_within_its_shards_lifetime_on_any_number_of_ranks(
    examples, window, epoch, world
):
    lengths, shards = zip(*examples, strict=True)
    plan = plan_of(lengths, shards, [0] * 12, None, window)
    batches = rows_of(plan, epoch)
    assert sorted(row for batch in batches for row in batch) == list(range(len(examples)))
    lifetimes = {shard: range(first, stop) for shard, first, stop in zip(*plan.groups.lifetimes(epoch), strict=True)}
    assert all(step in lifetimes[shards[row]] for step, batch in enumerate(batches) for row in batch)
    parts = [
        rows_of(plan_of(lengths, shards, [0] * 12, None, window, rank=(rank, world)), epoch) for rank in range(world)
    ]
    assert [sorted(row for part in same for row in part) for same in zip(*parts, strict=True)] == list(
        map(sorted, batches)
    )


def test_the_window_moves_a_shard_at_a_time_and_mixes_all_that_it_holds():
    shards = np.repeat(np.arange(100), 400)
    plan = plan_of(
        np.random.default_rng(0).integers(1, 500, len(shards)), shards, [0] * 100, None, 8, size=16, buckets=4
    )
    _, first, stop = plan.groups.lifetimes(0)
    assert max(((first <= step) & (step < stop)).sum() for step in range(plan.steps)) <= 8 + 2
    assert np.mean([len(set(shards[batch])) for batch in rows_of(plan, 0)]) > 6.5
    assert not np.array_equal(plan.groups.lifetimes(0).groups, plan.groups.lifetimes(1).groups)


@pytest.mark.parametrize("window", [None, 4])
def test_a_mixture_has_fixed_quotas_and_sees_every_example_equally_often(window):
    shards, datasets = np.repeat(np.arange(12), 200), np.array([0] * 10 + [1] * 2)
    lengths = np.random.default_rng(0).integers(1, 50, len(shards))
    plan = plan_of(lengths, shards if window else datasets[shards], datasets if window else [0, 1], [1, 3], window)
    seen = Counter()
    for epoch in range(5):
        rows = [row for batch in rows_of(plan, epoch) for row in batch]
        assert np.bincount(datasets[shards[rows]]).tolist() == [600, 1800]
        seen.update(rows)
    assert {seen[row] for row in range(2000)} == {1, 2}
    assert {seen[row] for row in range(2000, 2400)} == {22, 23}


def test_the_grouped_order_is_frozen():
    """Saved states rely on it. A change needs a new PLAN_VERSION."""
    plan = plan_of(range(1, 13), [0, 1, 2, 3] * 3, [0, 0, 0, 1], [1, 1], 2, size=3, buckets=2, seed=5)
    assert rows_of(plan, 1) == [[5, 1, 0], [11], [7, 10, 7], [2, 3, 3], [8, 9, 11]]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Ten utterances with the same ids as the first dataset's, and a vocabulary of their own."""
    root = tmp_path_factory.mktemp("other")
    write_librispeech(root / "in", 1, 10)
    (root / "in/1/7/1-7.trans.txt").write_text("".join(f"1-7-{number:04} TEN\n" for number in range(10)))
    build(root / "in", root / "out", format="tfrecord", shard_size="50kB")
    return root / "out"


@pytest.mark.parametrize("more", [{}, {"shuffle_window": 3}])
def test_mixed_batches_hold_the_rows_that_they_name_and_resume_on_other_ranks(stored, other, more):
    settings = {"mix": [{"dataset": f"file://{other}" if more else other, "weight": 1}], **more}
    builder = builder_for(stored(), **settings)
    dataset, vocabulary, pipeline = builder.prepare(), builder.vocabulary(), builder.pipeline()
    rows = []
    for batch in pipeline:
        for slot, row in enumerate(batch["index"][batch["weight"] > 0]):
            own = feedline.Dataset.open(other)[row - 35] if row >= 35 else feedline.Dataset.open(stored())[row]
            assert np.array_equal(batch["features"][slot, : batch["feature_lengths"][slot]], own["features"])
            assert vocabulary.decode(batch["tokens"][slot]) == own["text"] == dataset[row]["text"]
            rows.append(row)
    assert sum(row >= 35 for row in rows) == 19
    assert len(builder.pipeline("validation")) == len(pipeline_for(stored(), "validation"))

    state, rest = pipeline.state_dict(step=len(pipeline) + 2), list(pipeline)[2:]
    ranks = [pipeline_for(stored(), rank=rank, world_size=2, **settings) for rank in (0, 1)]
    for rank in ranks:
        rank.load_state_dict(state)
    for whole, *parts in zip(rest, *ranks, strict=True):
        assert sorted(whole["index"]) == sorted(np.concatenate([part["index"] for part in parts]))
    settings["mix"][0]["weight"] = 2
    with pytest.raises(feedline.ConfigError, match=r"mix was \[0.5, 0.5\]"):
        pipeline_for(stored(), **settings).load_state_dict(state)


def test_a_repeated_example_is_augmented_anew(stored, other):
    batches = pipeline_for(stored(), mix=[{"dataset": other, "weight": 9}], augment=["spec_augment"], batch={"size": 1})
    versions = [batch["features"].tobytes() for batch in batches if batch["index"][0] == 35]
    assert len(set(versions)) == len(versions) > 2


def test_volumes_and_series_mix_too(scans, tmp_path):
    mixed = pipeline_for(scans(), mix=[scans(shard_format="tfrecord")], shuffle_window=2)
    images = {
        int(row): image for batch in mixed for row, image in zip(batch["index"], batch["image"].copy(), strict=True)
    }
    assert all(np.array_equal(images[row], images[row + 6]) for row in range(4))
    for name, start in (("a", 0), ("b", 100)):
        np.save(tmp_path / "same.npy", np.arange(start, start + 10.0))
        build(tmp_path / "same.npy", tmp_path / name, splits={"test": "20%"})
    (batch,) = pipeline_for(tmp_path / "a", "test", mix=tmp_path / "b", window={"length": 2, "lead_in": True})
    assert batch["inputs"][:, 0, 0].tolist() == [6, 7, 106, 107]


def test_datasets_that_cannot_share_a_batch_are_refused(stored, scans, corpus, tmp_path):
    build(corpus, tmp_path / "narrow", speech={"mels": 40})
    build(write_audio(tmp_path / "in/a.wav"), tmp_path / "mute")
    build(corpus, tmp_path / "held", splits={"test": "*"})
    faults = {
        scans(): "kind of data",
        stored("pcm"): "stored arrays",
        tmp_path / "narrow": "{'mels': 40} against {'mels': 80}",
        tmp_path / "mute": "having text",
        tmp_path / "held": "no example to train on",
    }
    for dataset, message in faults.items():
        with pytest.raises(feedline.ConfigError, match=message):
            epoch_of(pipeline_for(stored(), mix=[dataset]))
