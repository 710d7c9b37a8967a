import dataclasses
import itertools
import math

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats

from feedline import ConfigError
from feedline.plan.buckets import BatchLimit, best_edges
from feedline.plan.plan import PLAN_VERSION, Order, Plan, Rank

LENGTHS = st.lists(st.integers(1, 60), min_size=1, max_size=70)
LIMITS = st.builds(BatchLimit, size=st.integers(1, 9)) | st.builds(BatchLimit, seconds=st.integers(60, 500))
ORDERS = st.builds(Order, seed=st.integers(0, 2**63 - 1), shuffle=st.booleans(), shortest_first=st.booleans())
SHUFFLED = Order(shuffle=True)


def make_plan(lengths, limit, buckets=4, order=SHUFFLED, rank=(0, 1)):
    return Plan.of(np.arange(len(lengths)), np.array(lengths), limit, buckets, order, Rank(*rank))


def epoch_rows(plan, epoch=0):
    return [plan.indices(epoch * plan.steps + step).items.tolist() for step in range(plan.steps)]


def real(batches):
    return [row for rows in batches for row in rows if row >= 0]


def cells(lengths, edges, limit):
    """What a set of edges costs, worked out batch by batch."""
    total = 0
    for low, edge in itertools.pairwise([0, *edges]):
        count = sum(low < length <= edge for length in lengths)
        steps = math.ceil(count / (limit.size or max(limit.seconds // edge, 1)))
        total += steps * (limit.size or math.ceil(count / steps)) * edge
    return total


@given(LENGTHS, LIMITS, st.integers(1, 6), ORDERS, st.integers(1, 4), st.integers(0, 3))
def test_ranks_share_each_example_once_in_equal_steps_and_shapes(lengths, limit, buckets, order, world, epoch):
    assume((limit.size or limit.seconds // max(lengths)) >= world)
    alone = make_plan(lengths, limit, buckets, order)
    ranks = [make_plan(lengths, limit, buckets, order, (rank, world)) for rank in range(world)]
    assert {plan.steps for plan in ranks} == {alone.steps}
    assert len(alone.buckets) <= buckets
    assert sorted(real(epoch_rows(alone, epoch))) == list(range(len(lengths)))
    for step in range(epoch * alone.steps, (epoch + 1) * alone.steps):
        whole, parts = alone.indices(step), [plan.indices(step) for plan in ranks]
        members, edge = real([whole.items]), alone.buckets[whole.bucket].edge
        assert sorted(real(part.items for part in parts)) == sorted(members)
        assert {(len(part.items), part.bucket, part.global_count) for part in parts} == {
            (math.ceil(len(whole.items) / world), whole.bucket, len(members))
        }
        assert 0 < max(lengths[row] for row in members) <= edge
        assert len(whole.items) == limit.size if limit.size else len(whole.items) * edge <= limit.seconds


@given(st.lists(st.integers(1, 12), min_size=1, max_size=40), LIMITS, st.integers(1, 4))
def test_edges_are_as_good_as_any_found_by_trying_them_all(lengths, limit, buckets):
    *inner, longest = sorted(set(lengths))
    every = ([*some, longest] for count in range(buckets) for some in itertools.combinations(inner, count))
    edges = best_edges(np.array(lengths), buckets, limit).tolist()
    assert cells(lengths, edges, limit) == min(cells(lengths, other, limit) for other in every)


def test_with_many_lengths_edges_beat_equal_counts_and_equal_widths_and_padding_is_reported_truly():
    lengths = np.random.default_rng(0).lognormal(6.4, 0.6, 5000).astype(int).clip(100, 3500).tolist()
    limit = BatchLimit(seconds=40_000)
    plan = make_plan(lengths, limit, 16)
    spent = cells(lengths, [bucket.edge for bucket in plan.buckets], limit)
    assert spent < cells(lengths, sorted(lengths)[::-313][::-1], limit)
    assert spent < cells(lengths, np.linspace(0, 3500, 17)[1:].astype(int).tolist(), limit)
    assert plan.describe()["padding"] == pytest.approx(1 - sum(lengths) / spent)


def test_eleven_examples_on_two_ranks():
    first, second = (epoch_rows(make_plan([5] * 11, BatchLimit(size=4), rank=(rank, 2))) for rank in (0, 1))
    assert [len(rows) for rows in first] == [len(rows) for rows in second] == [2, 2, 2]
    assert sorted(real(first + second)) == list(range(11))


@pytest.mark.parametrize(
    ("limit", "needed"),
    [(BatchLimit(size=3), "size` to at least 4"), (BatchLimit(seconds=150), "seconds` to at least 200")],
)
def test_a_batch_smaller_than_the_world_is_refused(limit, needed):
    with pytest.raises(ConfigError, match=needed):
        make_plan([10, 50] * 9, limit, rank=(0, 4))


def test_the_shuffle_is_uniform_over_epochs():
    plan = make_plan([1] * 5, BatchLimit(size=5))
    orders = [tuple(plan.indices(epoch).items) for epoch in range(6000)]
    counts = [orders.count(order) for order in itertools.permutations(range(5))]
    assert stats.chisquare(counts).pvalue > 0.001


def test_the_shuffle_is_global_and_seed_and_epoch_do_not_trade_off():
    def order(seed, epoch):
        return real(epoch_rows(make_plan([1] * 5000, BatchLimit(size=50), order=Order(seed, True)), epoch))

    orders = np.array([range(5000), order(0, 0), order(0, 1), order(1, 0)])
    assert np.abs(np.corrcoef(orders) - np.eye(4)).max() < 0.05
    assert abs(np.corrcoef(orders[1, 1:], orders[1, :-1])[0, 1]) < 0.05


def test_shortest_first_sorts_only_the_first_epoch():
    lengths = np.random.default_rng(1).integers(1, 99, 200)
    plan = make_plan(lengths, BatchLimit(size=8), order=Order(0, True, True))
    assert lengths[real(epoch_rows(plan, 0))].tolist() == sorted(lengths)
    assert epoch_rows(plan, 1) == epoch_rows(make_plan(lengths, BatchLimit(size=8)), 1)


def test_unshuffled_batches_follow_the_dataset():
    plan = make_plan([9, 1, 1, 9, 1, 1, 9], BatchLimit(size=2), 2, Order())
    assert epoch_rows(plan, 0) == epoch_rows(plan, 3) == [[0, 3], [1, 2], [4, 5], [6, -1]]


def test_the_order_of_plan_version_1_is_frozen():
    """Saved states rely on it. A change of order needs a new version, with this one kept."""
    assert PLAN_VERSION == 1
    plan = make_plan([3, 14, 15, 9, 26, 5, 35, 8, 9, 7, 9, 32], BatchLimit(seconds=70), 3, Order(7, True))
    assert [epoch_rows(plan, epoch) for epoch in (0, 1)] == [
        [[1], [11, 4], [7, 10, 0, 8, 5, 9, 3], [6, 2]],
        [[6, 11], [7, 3, 8, 9, 0, 5, 10], [1], [2, 4]],
    ]
    large = make_plan(np.arange(100_000) * 7919 % 3301 + 1, BatchLimit(size=3), 4, Order(7, True))
    assert ([bucket.edge for bucket in large.buckets], large.indices(10**6).items.tolist()) == (
        [825, 1650, 2475, 3301],
        [54789, 28193, 51423],
    )


def test_a_plan_is_never_changed():
    plan = make_plan([3, 5, 8], BatchLimit(size=2))
    identity = plan.identity()
    assert plan.with_settings({"speed": 0.9}).identity() == identity | {"speed": 0.9}
    assert plan.identity() == identity
    for target, name in [(plan, "order"), (plan, "steps"), (plan.buckets[0], "members")]:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(target, name, None)
