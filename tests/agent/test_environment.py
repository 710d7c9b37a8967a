import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline

MOVES = np.array([(1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0), (0, 0, 1), (0, 0, -1)])


def environment_for(dataset, split="train", rank=0, world_size=1, **settings):
    config = {"dataset": dataset, "environment": {"agents": 3, "crop": 5, **settings}}
    return feedline.DatasetBuilder(config).environment(split, rank=rank, world_size=world_size)


def crop(image, position, stride, size):
    places = [
        centre + (np.arange(extent) - extent // 2) * stride for centre, extent in zip(position, size, strict=True)
    ]
    padded = np.pad(image, (0, 1))
    return padded[
        np.ix_(
            *(
                np.where((each >= 0) & (each < length), each, -1)
                for each, length in zip(places, image.shape, strict=True)
            )
        )
    ]


class PlainAgent:
    """One agent's episode, written out from the rules."""

    def __init__(self, example, info, agent, settings, training):
        self.example, self.settings, self.training = example, settings, training
        self.image = example["image"][..., settings["channel"]]
        self.position, self.scale, self.steps = info["position"][agent], 0, 0
        self.lowest = -info["shift"][agent]
        self.beyond = self.lowest + np.maximum(self.image.shape, settings["field"] or 0)
        self.visited = [tuple(self.position)]
        self.frames = [np.zeros(settings["crop"], np.uint8)] * settings["history"]
        self.look()

    def look(self):
        stride = self.settings["scales"][self.scale][0]
        self.frames = [*self.frames[1:], crop(self.image, self.position, stride, self.settings["crop"])]

    def distance(self):
        return np.linalg.norm(self.example["affine"][:3, :3] @ (self.position - self.example["landmarks"][0]))

    def step(self, action):
        before, moved = self.distance(), self.position + MOVES[action] * self.settings["scales"][self.scale][1]
        if (moved >= self.lowest).all() and (moved < self.beyond).all():
            self.position = moved
        self.steps += 1
        self.visited.append(tuple(self.position))
        terminated = self.training and self.distance() <= self.settings["tolerance_mm"]
        if self.visited[-20:].count(tuple(self.position)) >= 4:
            if self.scale == len(self.settings["scales"]) - 1:
                terminated = True
            else:
                self.scale, self.visited = self.scale + 1, [tuple(self.position)]
        self.look()
        return before - self.distance(), terminated, not terminated and self.steps >= self.settings["max_steps"]


@pytest.mark.usefixtures("either_way_of_reading")
@given(
    settings=st.fixed_dictionaries(
        {
            "crop": st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(1, 35)),
            "history": st.integers(1, 4),
            "scales": st.sampled_from([[(3, 9), (2, 3), (1, 1)], [(5, 4), (4, 2)], [(1, 1)]]),
            "field": st.sampled_from([None, 15, 60]),
            "max_steps": st.sampled_from([7, 200]),
            "tolerance_mm": st.sampled_from([1, 6]),
        }
    ),
    channels=st.sampled_from([1, 3]),
    split=st.sampled_from(["train", "validation"]),
    seed=st.integers(0, 99),
)
def test_it_equals_plain_agents(scans, settings, channels, split, seed):
    settings |= {"channel": channels - 1}
    examples, random = list(feedline.Dataset.open(scans(channels=channels))), np.random.default_rng(seed)
    environment = environment_for(scans(channels=channels), split, **settings)

    def begin(info, agent):
        assert examples[info["index"][agent]]["split"] == split
        return PlainAgent(examples[info["index"][agent]], info, agent, settings, split == "train")

    observations, info = environment.reset(seed=seed)
    agents = [begin(info, agent) for agent in range(3)]
    for _ in range(45):
        np.testing.assert_array_equal(observations, [agent.frames for agent in agents])
        actions = np.array([random.integers(6), random.integers(2), random.integers(4)])
        observations, rewards, terminated, truncated, info = environment.step(actions)
        for number, agent in enumerate(agents):
            assert agent.step(actions[number]) == (
                pytest.approx(rewards[number], abs=1e-5),
                terminated[number],
                truncated[number],
            )
            if terminated[number] or truncated[number]:
                np.testing.assert_array_equal(info["final_obs"][number], agent.frames)
                assert info["final_info"]["distance_mm"][number] == pytest.approx(agent.distance())
                agents[number] = begin(info, number)


def test_the_defaults_go_finer_on_oscillation_and_end_at_the_finest(scans):
    environment = feedline.DatasetBuilder({"dataset": scans(), "environment": {"field": 64}}).environment("validation")
    observations, info = environment.reset()
    assert observations.shape == (16, 4, 45, 45, 45)
    assert not observations[:, :3].any()
    assert (info["position"] + info["shift"] == 32).all()
    start, seen = info["position"][0, 0], []
    for step in range(18):
        _, _, terminated, _, info = environment.step(np.full(16, step % 2))
        facts = info.get("final_info", info)
        seen.append((facts["position"][0, 0] - start, facts["stride"][0], terminated[0]))
    assert [move for move, _, _ in seen[::2]] == [9] * 3 + [3] * 3 + [1] * 3
    assert [stride for _, stride, _ in seen] == [3] * 5 + [2] * 6 + [1] * 7
    assert [ended for _, _, ended in seen] == [False] * 17 + [True]


def test_each_round_of_episodes_visits_every_volume_once_and_ranks_differ(scans):
    infos = [environment_for(scans(), rank=rank, world_size=2, agents=20, field=40).reset()[1] for rank in range(2)]
    order = np.argsort(np.concatenate([info["episode_number"] for info in infos]))
    rounds = np.concatenate([info["index"] for info in infos])[order].reshape(10, 4)
    assert (np.sort(rounds) == range(4)).all()
    assert len({tuple(each) for each in rounds}) > 3
    starts = np.concatenate([info["position"] + info["shift"] for info in infos])
    assert (starts.min(), starts.max()) == (8, 31)


def test_a_seed_repeats_the_episodes_and_a_plain_reset_goes_on(scans):
    environment = environment_for(scans())
    first, later, again, other = (environment.reset(seed=seed)[1]["position"].tolist() for seed in (1, None, 1, 2))
    assert first == again
    assert first not in (later, other)


def test_gymnasiums_wrappers_work_on_it(scans):
    wrappers = gymnasium.wrappers.vector
    environment = wrappers.DictInfoToList(
        wrappers.RecordEpisodeStatistics(environment_for(scans(), "validation", max_steps=3))
    )
    observations, infos = environment.reset(seed=0)
    assert observations in environment.observation_space
    before = infos[0]["distance_mm"]
    for _ in range(3):
        *_, infos = environment.step(environment.action_space.sample())
    assert infos[0]["episode"]["l"] == 3
    assert infos[0]["episode"]["r"] == pytest.approx(before - infos[0]["final_info"]["distance_mm"], abs=1e-4)


def test_mistakes_are_explained(scans):
    with pytest.raises(feedline.ConfigError, match="dtype: uint8"):
        environment_for(scans("float32"))
    with pytest.raises(feedline.ConfigError, match="'s0' has 1 landmarks"):
        environment_for(scans(), landmark=1)
    with pytest.raises(feedline.ConfigError, match="no channel 1"):
        environment_for(scans(), channel=1)
    environment = environment_for(scans())
    with pytest.raises(feedline.ConfigError, match="reset"):
        environment.step([0, 0, 0])
    environment.reset()
    for actions in ([0, 0], [0, 0, 6], [0, -1, 0], [0.5, 0, 0]):
        with pytest.raises(feedline.ConfigError, match="from 0 to 5 for each of 3"):
            environment.step(actions)


@pytest.mark.parametrize("settings", [{}, {"field": 21}, {"start_margin": "50%"}], ids=str)
def test_no_evaluation_episode_is_a_copy_of_an_earlier_one(scans, settings):
    info = environment_for(scans(), "validation", agents=400, crop=1, **settings).reset()[1]
    episodes = np.column_stack([info["index"], info["shift"], info["position"]])
    assert len(np.unique(episodes, axis=0)) == 400
    shapes = np.array([feedline.Dataset.open(scans())[row]["label"].shape for row in (4, 5)] * 200)
    field = np.maximum(shapes, settings.get("field", 0))
    starts = info["position"] + info["shift"]
    assert ((starts >= 0) & (starts < field)).all()
    # Only an episode that would be a copy starts anywhere but in the middle.
    firsts = np.unique(episodes[:, :4], axis=0, return_index=True)[1]
    assert sorted(firsts) == np.flatnonzero((starts == field // 2).all(axis=1)).tolist()
