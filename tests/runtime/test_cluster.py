"""`pipeline.shard_groups` with real shards, for every kind of data."""

import json
import re

import numpy as np
import pytest

import feedline
from tests.support import ROOT, build, builder_for, cli_in_process, epoch_of, needs, pipeline_for, python_in_process

pytestmark = pytest.mark.filterwarnings("ignore:.*do not divide evenly")


def signals(count, first):
    for number in range(first, first + count):
        length = 20 + number // 25 % 7 * 5 + number * 7 % 31
        yield {
            "id": f"{number:05}",
            "signal": np.full(length, number, np.float32),
            "tags": np.full(100 - length, 1, np.int8),  # Longest in the shortest bucket.
            "label": ["rare", "usual", "usual", "usual"][number % 4],
            "speaker": f"s{number // 25}",
        }


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    root = tmp_path_factory.mktemp("signals")
    for name, count, first in (("main", 800, 0), ("other", 200, 800)):
        build({"examples": signals, "args": {"count": count, "first": first}}, root / name, 0, shard_size="10kB")
    return root / "main", root / "other"


def real_rows(batch):
    return batch["index"][batch["weight"] > 0].tolist()


def global_batches(dataset, world_size, state=None, split="train", **settings):
    """One loop of all ranks, which must agree on steps and shapes."""
    ranks = [pipeline_for(dataset, split, rank, world_size, **settings) for rank in range(world_size)]
    for rank in ranks if state else ():
        rank.load_state_dict(state)
    steps = []
    for batches in zip(*ranks, strict=True):
        assert len({str({key: array.shape for key, array in batch.items()}) for batch in batches}) == 1
        steps.append([row for batch in batches for row in real_rows(batch)])
        assert {float(batch["global_weight"]) for batch in batches} == {len(steps[-1])}
    return steps


@pytest.mark.slow
def test_eight_ranks_fetch_the_dataset_about_once_an_epoch_and_resume_on_two(tmp_path, monkeypatch):
    needs("aiohttp")
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    from cluster import build_corpus, run_ranks

    dataset = build_corpus(tmp_path / "shards", 1600, 48, each=40)
    settings = {"batch": {"size": 32, "buckets": 4}}
    plain = run_ranks(dataset, settings, 1.1, 2)
    # With room for half of the shards, none is evicted before its last use, however the threads run.
    grouped = run_ranks(dataset, settings | {"shard_groups": 8}, 0.5, 5)
    assert plain.fetched * 2 == pytest.approx(8)
    assert 0.5 < grouped.fetched <= 1.25
    assert grouped.padding <= plain.padding + 0.03
    assert grouped.speakers_in_global_batch >= 0.95 * plain.speakers_in_global_batch
    assert grouped.each_example_once
    assert grouped.resumes_on_two


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"batch": {"size": 14, "buckets": 3, "last": "short"}},
        {"shuffle_window": 8},
        {"where": {"label": "rare"}},
        {"fold": {"index": 1, "count": 4, "by": "speaker"}},
    ],
    ids=lambda more: next(iter(more), "plain"),
)
def test_the_same_examples_come_once_and_a_state_resumes_on_any_ranks(datasets, more):
    plain = {"batch": {"size": 14, "buckets": 3}} | more
    settings = plain | {"shard_groups": 4}
    whole = global_batches(datasets[0], 4, **settings)
    expected = sorted(row for rows in global_batches(datasets[0], 1, **plain) for row in rows)
    assert sorted(row for rows in whole for row in rows) == expected
    state = pipeline_for(datasets[0], rank=1, world_size=4, **settings).state_dict(step=5)
    for world_size in (1, 3, 7):
        assert global_batches(datasets[0], world_size, state, **settings) == whole[5:]


def test_an_example_that_moves_to_a_longer_bucket_keeps_all_its_arrays(datasets):
    moved = 0
    pipeline = pipeline_for(datasets[0], shard_groups=8, batch={"size": 16, "buckets": 6})
    batches = list(pipeline)
    widths = sorted({batch["signal"].shape[1] for batch in batches})
    for batch in batches:
        for slot, row in enumerate(real_rows(batch)):
            length = batch["signal_lengths"][slot]
            assert batch["signal"][slot].sum() == row * length
            assert batch["tags"][slot].sum() == 100 - length
            moved += widths[np.searchsorted(widths, length)] < batch["signal"].shape[1]
    assert moved


def test_mixtures_and_balance_keep_their_proportions(datasets):
    main, other = datasets
    settings = {"shard_groups": 4, "batch": {"size": 16, "buckets": 3}}
    for window in (None, 8):
        rows = np.concatenate(global_batches(main, 2, mix=[other], shuffle_window=window, **settings))
        assert np.bincount(rows >= 800).tolist() == [500, 500]
    rows = np.concatenate(global_batches(main, 2, balance="label", **settings))
    assert np.bincount(rows % 4 == 0).tolist() == [400, 400]


def rows_served(dataset, key, world_size, **settings):
    """The bytes of each real row, without its padding."""
    rows = []
    for rank in range(world_size):
        for batch in pipeline_for(dataset, "train", rank, world_size, **settings):
            for slot in range(len(real_rows(batch))):
                length = batch["feature_lengths"][slot] if key == "features" else None
                rows.append(batch[key][slot, :length].tobytes())
    return sorted(rows)


@pytest.mark.slow
def test_speech_patches_and_series_are_served_as_without_groups(stored, scans, tmp_path):
    (tmp_path / "series").mkdir()
    for number in range(6):
        np.save(tmp_path / f"series/{number}.npy", np.arange(300.0 + 40 * number) + 1000 * number)
    build(tmp_path / "series", tmp_path / "windows", 0, shard_size="2kB")
    for dataset, key, settings in (
        (stored(), "features", {"augment": ["spec_augment"]}),
        (scans(), "image", {"patch": {"size": 4}}),
        (tmp_path / "windows", "inputs", {"window": {"length": 8, "stride": 16}}),
    ):
        assert rows_served(dataset, key, 2, shard_groups=2, **settings) == rows_served(dataset, key, 1, **settings)


def test_evaluation_is_left_as_it_is(stored):
    for rank in (0, 1):
        arguments = (stored(), "validation", rank, 2)
        assert epoch_of(pipeline_for(*arguments, shard_groups=64)) == epoch_of(pipeline_for(*arguments))


def test_a_state_is_refused_under_other_groups(datasets):
    state = pipeline_for(datasets[0], shard_groups=4).state_dict()
    for groups in (2, None):
        with pytest.raises(feedline.ConfigError, match=f"shard_groups was 4 and is now {groups}"):
            pipeline_for(datasets[0], shard_groups=groups).load_state_dict(state)
    with pytest.raises(feedline.ConfigError, match="shard_groups was None and is now 4"):
        pipeline_for(datasets[0], shard_groups=4).load_state_dict(pipeline_for(datasets[0]).state_dict())


def test_what_has_an_order_of_its_own_refuses_the_key(stored, scans):
    for other in ({"shuffle": False}, {"shortest_first": True}):
        with pytest.raises(feedline.ConfigError, match="`shard_groups` has an order of its own"):
            pipeline_for(stored(), shard_groups=2, **other)
    with pytest.raises(feedline.ConfigError, match=r"`pipeline.shard_groups` has no effect"):
        builder_for(scans(), shard_groups=2).environment()


@pytest.mark.slow
def test_a_graph_refuses_the_key(stored):
    needs("tensorflow")
    with pytest.raises(feedline.ConfigError, match="in_graph=True cannot do `shard_groups`"):
        pipeline_for(stored("logmel", "tfrecord"), shard_groups=2).as_tf(in_graph=True)


def test_inspect_gives_the_steps_and_the_padding_that_are_served(datasets):
    options = ["inspect", datasets[0], "--set", "pipeline.shard_groups=8"]
    plan = json.loads(cli_in_process(*options, "--json").stdout)["plans"]["train"]
    batches = list(feedline.DatasetBuilder({"dataset": datasets[0], "pipeline": {"shard_groups": 8}}).pipeline())
    lengths = sum(batch["signal_lengths"] @ batch["weight"] for batch in batches)
    assert plan["steps"] == len(batches)
    assert plan["padding"] == pytest.approx(1 - lengths / sum(batch["signal"].size for batch in batches))
    assert re.search(r"shard groups: 8, from \d+ shards", cli_in_process(*options).stdout)


def test_the_page_runs(datasets, tmp_path, monkeypatch):
    page = (ROOT / "docs/cluster.md").read_text()
    config, script = (re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1] for language in ("yaml", "python"))
    config = config.replace("s3://bucket/shards/speech", f"file://{datasets[0]}").replace("/nvme", str(tmp_path))
    (tmp_path / "config.yaml").write_text(config.replace("seconds: 3200", "size: 32"))
    (tmp_path / "train.py").write_text(script)
    result = python_in_process(tmp_path / "train.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "position.json").read_text())["epoch"] == 3
