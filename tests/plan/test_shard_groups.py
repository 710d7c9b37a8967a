"""`pipeline.shard_groups`, on plans alone."""

import warnings
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import feedline
from feedline.plan.buckets import BatchLimit
from feedline.plan.groups import GroupOrder
from feedline.plan.plan import Order, Plan, Rank
from feedline.plan.sharding import with_shard_groups
from feedline.runtime.shard_use import most_bytes_at_once

pytestmark = pytest.mark.filterwarnings("ignore:.*do not divide evenly")


def plan_of(lengths, shards, groups, limit, rank=(0, 1), window=None, classes=None, weights=None, buckets=4):
    """Without `groups`, the plain plan."""
    lengths, shards, items = np.array(lengths), np.array(shards, np.int32), np.arange(len(lengths))
    plan = Plan.of(items, lengths, limit, buckets, Order(3, True), Rank(*rank))
    if weights:
        own = [np.array(classes)[bucket.members] for bucket in plan.buckets]
        plan = plan.with_groups(GroupOrder(plan.buckets, limit, 3, own, np.arange(len(weights)), weights, None))
    if not groups:
        return plan
    return with_shard_groups(plan, items, lengths, shards, np.zeros(shards.max() + 1, int), groups, window)


def on_rank(plan, rank, world_size):
    buckets = tuple(replace(bucket, rows=-(-bucket.global_rows // world_size)) for bucket in plan.buckets)
    return replace(plan, rank=Rank(rank, world_size), buckets=buckets)


def batches_of(plan, epoch):
    return [plan.indices(epoch * plan.steps + step) for step in range(plan.steps)]


def real(indices):
    return indices.items[indices.items >= 0].tolist()


def rows_of(plan, epoch):
    return [row for indices in batches_of(plan, epoch) for row in real(indices)]


def shards_read(plan, shards, epoch, world_size):
    return [set(shards[rows_of(on_rank(plan, rank, world_size), epoch)]) for rank in range(world_size)]


def speakers_in_shards(examples, count):
    """Lengths, and shards of equal bytes. A speaker has 100 neighbouring examples, and a usual length."""
    random = np.random.default_rng(0)
    lengths = (np.repeat(random.uniform(600, 1400, examples // 100), 100) * random.uniform(0.3, 1.3, examples)).astype(
        int
    )
    return lengths, (lengths.cumsum() - 1) * count // lengths.sum()


@pytest.mark.slow
@settings(max_examples=150)
@given(
    examples=st.lists(st.tuples(st.integers(1, 30), st.integers(0, 11), st.integers(0, 1)), min_size=12, max_size=90),
    groups=st.integers(1, 6),
    limit=st.sampled_from([BatchLimit(2), BatchLimit(5), BatchLimit(16), BatchLimit(None, 60), BatchLimit(None, 200)]),
    last=st.sampled_from(["pad", "short", "drop"]),
    window=st.sampled_from([None, 1, 8]),
    weights=st.sampled_from([None, [1, 4]]),
    world_size=st.integers(1, 7),
    epoch=st.integers(0, 9),
)
def test_any_shards_give_whole_epochs_and_the_same_global_batches_on_any_ranks(
    examples, groups, limit, last, window, weights, world_size, epoch
):
    lengths, shards, classes = map(np.array, zip(*examples, strict=True))
    assume(groups <= len(set(shards)) and len(set(classes)) == 2)
    arguments = {"limit": replace(limit, last=last), "window": window, "classes": classes, "weights": weights}
    plain = plan_of(lengths, shards, None, **arguments)
    assume(plain.steps)
    try:
        plan = plan_of(lengths, shards, groups, **arguments)
    except feedline.ConfigError as error:
        assume("too few rows" not in str(error) and "cannot fill one batch" not in str(error))
        raise
    whole = batches_of(plan, epoch)
    rows = rows_of(plan, epoch)
    assert len(rows) == plan.count
    if last == "drop":
        assert all((indices.items >= 0).all() for indices in whole)
        assert weights or len(set(rows)) == len(rows)
    elif weights:
        assert np.bincount(classes[rows]).tolist() == plain.groups.served.tolist()
    else:
        assert sorted(rows) == list(range(len(examples)))

    ranks = [on_rank(plan, rank, world_size) for rank in range(world_size)]
    lifetimes = [
        {
            shard: range(*steps)
            for shard, *steps in zip(*plan.shard_groups.lifetimes(epoch, rank, world_size), strict=True)
        }
        for rank in range(world_size)
    ]
    widths = plan.widest(31 - lengths)
    for step, (batch, *parts) in enumerate(zip(whole, *(batches_of(rank, epoch) for rank in ranks), strict=True)):
        assert batch.global_count == len(real(batch)) > 0
        assert lengths[real(batch)].max() <= plan.buckets[batch.bucket].edge
        assert (31 - lengths[real(batch)]).max() <= widths[batch.bucket]
        assert len(batch.items) <= limit.capacity(plan.buckets[batch.bucket].edge)
        assert [row for part in parts for row in real(part)] == real(batch)
        assert len({(part.bucket, len(part.items), ranks[0].rows_at(part), part.global_count) for part in parts}) == 1
        for part, own in zip(parts, lifetimes, strict=True):
            assert (part.items[: len(real(part))] >= 0).all()
            assert len(real(part)) <= ranks[0].rows_at(part)
            assert all(step in own[shard] for shard in shards[real(part)])


@pytest.mark.parametrize(
    ("groups", "limit"),
    [(8, BatchLimit(32)), (8, BatchLimit(27)), (24, BatchLimit(16)), (16, BatchLimit(None, 160, 100))],
    ids=["even", "not dividing the batch", "more than rows", "more than the long rows"],
)
def test_ranks_read_different_shards_in_each_epoch_for_little_padding(groups, limit):
    lengths, shards = speakers_in_shards(10_000, 240)
    plan = plan_of(lengths, shards, groups, limit, buckets=8)
    plain = plan_of(lengths, shards, None, limit, buckets=8)
    assert plan.describe()["padding"] < plain.describe()["padding"] + 0.03
    first, second = (shards_read(plan, shards, epoch, 8) for epoch in (0, 1))
    assert sum(map(len, first)) == sum(map(len, second)) == 240
    assert max(len(before & after) / len(before) for before in first for after in second) < 0.7
    # Five ranks meet inside four groups.
    assert sum(map(len, shards_read(plan, shards, 0, 5))) < 240 + 4 * 1.2 * 240 / groups


@pytest.mark.parametrize("last", ["pad", "short", "drop"])
def test_the_reported_padding_is_that_of_the_batches(last):
    lengths, shards = speakers_in_shards(1000, 30)
    ranks = [plan_of(lengths, shards, 6, BatchLimit(10, last=last), (rank, 3)) for rank in range(3)]
    batches = [indices for rank in ranks for indices in batches_of(rank, 0)]
    cells = sum(ranks[0].rows_at(each) * ranks[0].buckets[each.bucket].edge for each in batches)
    assert ranks[0].describe()["padding"] == pytest.approx(
        1 - sum(lengths[real(each)].sum() for each in batches) / cells
    )


def test_dropping_leaves_no_example_out_for_good():
    lengths, shards = speakers_in_shards(1000, 40)
    plan = plan_of(lengths, shards, 4, BatchLimit(16, last="drop"))
    assert 900 < plan.count < 1000
    assert {row for epoch in range(8) for row in rows_of(plan, epoch)} == set(range(1000))


def test_shards_that_do_not_go_into_the_groups_are_shared_rather_than_filled_up():
    shards = np.repeat(np.arange(36), 100)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        plan = plan_of(np.ones(3600, int), shards, 8, BatchLimit(16))
    assert plan.describe()["padding"] < 0.02  # Five shards against four and a half would make it 10%.
    assert sum(map(len, shards_read(plan, shards, 1, 8))) == 36 + plan.facts["shard_groups"]["shared_shards"] == 40


def test_weights_keep_their_quotas_and_see_every_example_equally_often():
    lengths, shards = speakers_in_shards(2400, 48)
    classes = (np.arange(2400) >= 2000).astype(int)
    plan = plan_of(lengths, shards, 4, BatchLimit(16), classes=classes, weights=[1, 3])
    seen = Counter(row for epoch in range(5) for row in rows_of(plan, epoch))
    assert np.bincount(classes[rows_of(plan, 7)]).tolist() == [600, 1800]
    assert {seen[row] for row in range(2000)} == {1, 2}
    assert {seen[row] for row in range(2000, 2400)} == {22, 23}
    assert sum(map(len, shards_read(plan, shards, 7, 4))) <= 48 + 4


def test_a_window_is_divided_among_the_groups():
    lengths, shards = speakers_in_shards(60_000, 200)
    plan = plan_of(lengths, shards, 4, BatchLimit(64), window=16)
    for rank in range(4):
        assert 4 <= most_bytes_at_once(plan.shard_groups.lifetimes(0, rank, 4), np.ones(200, int)) <= 10
    assert np.mean([len(set(shards[real(indices)])) for indices in batches_of(plan, 0)]) > 12


def test_settings_that_cannot_work_are_refused_and_costly_ones_warned_of():
    lengths, shards = speakers_in_shards(1000, 10)
    with pytest.raises(feedline.ConfigError, match=r"shard_groups` is 11.* only 10 shards. Lower it to at most 10"):
        plan_of(lengths, shards, 11, BatchLimit(16))
    with pytest.raises(feedline.ConfigError, match=r"too few rows .* make `pipeline.batch` larger"):
        plan_of(lengths, shards, 5, BatchLimit(1))
    with pytest.raises(feedline.ConfigError, match="cannot fill one batch"):
        plan_of([1] * 9, [0] * 5 + [1] * 4, 2, BatchLimit(9, last="drop"))
    with pytest.warns(
        feedline.FeedlineWarning, match=r"raises the padding from .* fetched up to .* smaller `shard_size`"
    ):
        plan_of(lengths, shards, 8, BatchLimit(16))


def test_the_order_is_frozen():
    """Saved states rely on it. A change needs a new PLAN_VERSION."""
    plan = plan_of(range(1, 19), [0, 1, 2, 3, 4, 5] * 3, 2, BatchLimit(4), window=2, buckets=2)
    assert list(map(real, batches_of(plan, 1))) == [
        [1, 0, 4],
        [13, 7, 6, 12],
        [3, 2, 5],
        [9, 15, 10, 16],
        [8, 14, 11, 17],
    ]
    lengths, shards = np.arange(3000) ** 2 % 997 + 1, np.arange(3000) // 100
    plan = plan_of(lengths, shards, 4, BatchLimit(8), classes=shards % 2, weights=[1, 2])
    assert (plan.steps, real(plan.indices(1000))) == (396, [2067, 784, 391, 977, 2859, 1974, 2364, 1786])
