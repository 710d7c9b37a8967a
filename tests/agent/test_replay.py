import gc
import json
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import feedline
from tests.support import as_bytes, epoch_of, eventually, flip_byte, needs


def builder_for(dataset, environment=(), pipeline=(), **replay):
    return feedline.DatasetBuilder(
        {
            "dataset": dataset,
            "environment": {"agents": 3, "crop": 4, "max_steps": 9, "tolerance_mm": 5, **dict(environment)},
            "pipeline": dict(pipeline),
            "replay": {"capacity": 30, "batch_size": 8, "warmup": 6, "steps_per_update": 3, **replay},
        }
    )


def infos_of(builder, steps):
    environment, random = builder.environment(), np.random.default_rng(0)
    environment.reset()
    return [environment.step(random.integers(0, 6, environment.num_envs))[-1] for _ in range(steps)]


def filled(builder, steps=20, **rank):
    replay = builder.replay(**rank)
    for info in infos_of(builder, steps):
        replay.add(info)
    return replay


class NaiveReplay:
    """Keeps every frame that the environment showed."""

    def __init__(self, agents, n_step, gamma):
        self.agents, self.n_step, self.gamma, self.steps = agents, n_step, gamma, []

    def add(self, before, actions, after, rewards, terminated, truncated, info):
        for agent in range(self.agents):
            ended = terminated[agent] or truncated[agent]
            following = (info["final_obs"] if ended else after)[agent].copy()
            self.steps.append(
                [before[agent].copy(), actions[agent], rewards[agent], following, terminated[agent], ended]
            )

    def cut_episodes_short(self):
        for step in self.steps[-self.agents :]:
            step[-1] = True

    def transition(self, number):
        total, discount = 0.0, 1.0
        for _, _, reward, following, terminated, ended in self.steps[number :: self.agents][: self.n_step]:  # noqa: B007
            total, discount = total + discount * reward, discount * self.gamma
            if ended:
                break
        return *self.steps[number][:2], total, following, 0 if terminated else discount


@given(
    agents=st.integers(1, 4),
    history=st.integers(1, 4),
    n_step=st.integers(1, 5),
    capacity=st.integers(1, 25),
    prioritized=st.booleans(),
    max_steps=st.integers(1, 25),
    prefetch=st.integers(1, 3),
    seed=st.integers(0, 999),
)
def test_it_equals_a_naive_replay_of_stored_frames(
    scans, agents, history, n_step, capacity, prioritized, max_steps, prefetch, seed
):
    settings = {"agents": agents, "history": history, "max_steps": max_steps}
    builder = builder_for(
        scans(),
        settings,
        {"prefetch": prefetch, "device_prefetch": 1},
        capacity=capacity,
        n_step=n_step,
        prioritized=prioritized,
        warmup=1,
        steps_per_update=agents,
    )
    environment, replay, naive = builder.environment(), builder.replay(), NaiveReplay(agents, n_step, 0.9)
    random, (observations, _), checked = np.random.default_rng(seed), environment.reset(seed=seed), 0
    kept = -(-capacity // agents) * agents
    for step in range(50):
        if random.random() < 0.05:
            observations, _ = environment.reset()
            naive.cut_episodes_short()
        actions = random.integers(0, random.choice([2, 6]), agents)
        outcome = environment.step(actions)
        naive.add(observations, actions, *outcome)
        replay.add(outcome[-1])
        observations = outcome[0]
        whole = max(step + 2 - n_step, 0) * agents
        assert len(replay) == min(whole, kept)
        for batch in replay:
            assert batch["frames"].shape[1] == history + (1 if n_step == 1 else history)
            assert (batch["transition"] >= whole - kept - (prefetch + 1) * agents).all()
            for slot, number in enumerate(batch["transition"]):
                before, action, reward, following, discount = naive.transition(number)
                assert np.array_equal(batch["frames"][slot, :history], before)
                assert np.array_equal(batch["frames"][slot, -history:], following)
                found = [batch[key][slot] for key in ("action", "reward", "discount")]
                assert found == pytest.approx([action, reward, discount], abs=1e-4)
                checked += 1
            replay.update_priorities(batch["transition"], random.random(8))
    assert checked == 8 * (51 - n_step)


def test_an_episode_longer_than_its_age_counter(scans):
    builder = builder_for(
        scans(),
        {"agents": 1, "max_steps": 999, "tolerance_mm": 0, "oscillation": {"visits": 100, "window": 200}, "crop": 9},
    )
    assert filled(builder, 300).sample()["frames"].any(axis=(2, 3, 4)).all()


def test_uniform_draws_are_even_over_the_newest_transitions(scans):
    replay = filled(builder_for(scans()))
    numbers = np.concatenate([replay.sample()["transition"] for _ in range(400)])
    assert (numbers.min(), numbers.max()) == (30, 59)
    assert stats.chisquare(np.bincount(numbers - 30)).pvalue > 0.001


def test_prioritised_draws_and_weights_follow_the_formulas(scans):
    replay, errors = (
        filled(builder_for(scans(), prioritized={"alpha": 0.5, "beta": 0.7})),
        np.linspace(-4, 25, 30) + 0.5,
    )
    replay.update_priorities(np.arange(30, 60), errors)
    replay.update_priorities([-1, 3], [1e6, 1e6])  # A filler, and a transition that has since been overwritten.
    chances = np.abs(errors) ** 0.5 / (np.abs(errors) ** 0.5).sum()
    batches = [replay.sample() for _ in range(1000)]
    counts = np.bincount(np.concatenate([batch["transition"] for batch in batches]) - 30)
    assert stats.chisquare(counts, chances * 8000).pvalue > 0.001
    weights = (30 * chances[batches[0]["transition"] - 30]) ** -0.7
    np.testing.assert_allclose(batches[0]["weight"], weights / weights.max(), rtol=1e-4)


def test_a_new_transition_gets_the_highest_priority_so_far(scans):
    builder = builder_for(scans(), prioritized={"alpha": 1})
    replay, infos = filled(builder, 5), infos_of(builder, 6)
    replay.update_priorities(np.arange(15), [100] + [0] * 14)
    replay.add(infos[5])
    assert sorted(replay.sample()["transition"]) == [0, 0, 15, 15, 16, 16, 17, 17]


@pytest.mark.parametrize(
    ("steps_per_update", "expected"), [(2, [0, 1, 1, 2, 1, 2]), (9, [0, 1, 0, 0, 1, 0]), (0.5, [0, 1, 6, 6, 6, 6])]
)
def test_looping_holds_the_ratio_of_steps_to_updates(scans, steps_per_update, expected):
    builder = builder_for(scans(), steps_per_update=steps_per_update)
    replay, counts = builder.replay(), []
    for info in infos_of(builder, 6):
        replay.add(info)
        counts.append(len(list(replay)))
    assert counts == expected


def run_on(replay, infos, loop=iter):
    batches = []
    for info in infos:
        replay.add(info)
        for batch in loop(replay):
            batches.append(as_bytes(batch))
            replay.update_priorities(batch["transition"], batch["reward"])
    return batches


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("stop", [0, 1, 4, 17])
def test_a_restored_replay_goes_on_exactly(scans, tmp_path, prioritized, stop):
    builder = builder_for(scans(), prioritized=prioritized, n_step=2)
    replay, infos = builder.replay(), infos_of(builder, 30)
    run_on(replay, infos[:stop])
    replay.save(tmp_path / "replay")
    expected = run_on(replay, infos[stop:])
    fresh = builder_for(
        scans(shard_format="tfrecord"), pipeline={"threads": 3}, prioritized=prioritized, n_step=2
    ).replay()
    for restored in (fresh, replay):
        restored.load(tmp_path / "replay")
        assert run_on(restored, infos[stop:]) == expected
    assert [path.name for path in tmp_path.iterdir()] == ["replay"]


def test_a_saved_replay_serves_another_crop_and_batch_size(scans, tmp_path):
    saved = filled(builder_for(scans()))
    saved.sample()
    saved.save(tmp_path / "replay")
    replay = builder_for(scans(), {"crop": 7}, batch_size=2).replay()
    replay.load(tmp_path / "replay")
    assert replay.sample()["frames"].shape == (2, 5, 7, 7, 7)


def test_the_wrong_file_is_refused_and_changes_nothing(scans, tmp_path):
    path, replay = tmp_path / "replay.npz", filled(builder_for(scans(), capacity=60), 4)
    filled(builder_for(scans())).save(path)
    with pytest.raises(feedline.ConfigError, match=r"replay\.capacity was 30 and is now 60"):
        replay.load(path)
    np.savez(path, header=json.dumps({"format_version": 2}))
    with pytest.raises(feedline.ConfigError, match=r"format version 2.*Upgrade"):
        replay.load(path)
    filled(builder_for(scans(), capacity=60)).save(path)
    flip_byte(path, path.stat().st_size - 600)
    with pytest.raises(feedline.DataError, match="damaged"):
        replay.load(path)
    with pytest.raises(feedline.ConfigError, match="cannot be read"):
        replay.load(tmp_path / "absent")
    with pytest.raises(feedline.SetupError, match="cannot write"):
        replay.save(tmp_path / "absent/replay")
    assert len(replay) == 12


def test_tensorflow_gets_the_batches_that_are_due(scans):
    needs("tensorflow")
    builder = builder_for(scans(), prioritized=True, steps_per_update=2)
    replay, infos = builder.replay(), infos_of(builder, 10)
    dataset = replay.as_tf()
    assert run_on(replay, infos, lambda _: dataset) == run_on(builder.replay(), infos)


def test_ranks_split_the_batch(scans):
    first, second = (filled(builder_for(scans(), batch_size=5), rank=rank, world_size=2).sample() for rank in range(2))
    assert (first["weight"].tolist(), second["weight"].tolist()) == ([1, 1, 1], [1, 1, 0])
    assert (second["index"][2], second["global_weight"], second["frames"][2].any()) == (-1, 5, False)


def test_the_full_size_batch_and_the_bytes_a_transition(scans):
    builder = feedline.DatasetBuilder({"dataset": scans(), "replay": {"prioritized": True}})
    replay = filled(builder, 2)
    assert replay.sample()["frames"].nbytes == 48 * 5 * 45**3
    assert replay.nbytes / 100_000 <= 64


def test_it_is_metered_and_its_threads_end_with_it(scans):
    others, replay = set(threading.enumerate()), filled(builder_for(scans()))
    assert len(epoch_of(replay)) == 19
    facts = replay.stats().to_dict()
    assert (facts["steps"], list(facts["stages"]), facts["queues"]["host"]["capacity"]) == (19, ["crop"], 4)
    del replay
    gc.collect()
    eventually(lambda: set(threading.enumerate()) <= others)


def test_own_rewards_and_mistakes(scans):
    builder = builder_for(scans())
    replay, infos = builder.replay(), infos_of(builder, 3)
    with pytest.raises(feedline.ConfigError, match="no whole transition"):
        replay.sample()
    with pytest.raises(feedline.ConfigError, match="info from step"):
        replay.add(builder.environment().reset()[1])
    replay.add(infos[0], reward=[7, 7, 7])
    with pytest.raises(feedline.ConfigError, match="does not follow"):
        replay.add(infos[2])
    with pytest.raises(feedline.ConfigError, match="finite"):
        replay.update_priorities([0], [np.nan])
    assert (replay.sample()["reward"] == 7).all()
