"""What a trainer leaves behind: states, checkpoints, replays and recorded runs."""

import itertools
import json

import numpy as np
import pytest

from tests.released import sources
from tests.released.reading import assert_same_batch, builder_in, command, next_batches, read_json
from tests.released.versions import kept, short_name

each_format = pytest.mark.parametrize("shard_format", ["arrow", "tfrecord"])


def assert_resumes(builder, state, wanted):
    with builder.pipeline() as pipeline:
        pipeline.load_state_dict(state)
        for earlier, batch in zip(wanted, itertools.chain(pipeline, pipeline), strict=False):
            assert_same_batch(batch, earlier)
        assert pipeline.stats().steps == len(wanted) > 0


@each_format
@pytest.mark.parametrize("folder", kept("state", "*"), ids=short_name)
def test_a_state_resumes_with_the_same_batches(folder, shard_format):
    assert_resumes(builder_in(folder, shard_format), read_json(folder / "state.json"), next_batches(folder))


@pytest.mark.parametrize("folder", kept("checkpoint"), ids=short_name)
def test_the_position_in_a_checkpoint_resumes(folder):
    assert_resumes(builder_in(folder), read_json(folder / "checkpoint.json")["pipeline"], next_batches(folder))


@each_format
@pytest.mark.parametrize("folder", kept("replay", "*"), ids=short_name)
def test_a_replay_goes_on_with_the_same_batches(folder, shard_format):
    with np.load(folder / "replay.npz") as saved:
        ring = saved["transitions"].reshape(-1)
    settings, wanted = read_json(folder / "config.json"), next_batches(folder)
    with builder_in(folder, shard_format).replay() as replay:
        replay.load(folder / "replay.npz")
        assert len(replay) == settings["replay"]["capacity"]
        for earlier in wanted:
            assert_same_batch(batch := replay.sample(), earlier)

    # The last batch was drawn after loading. The middle of a state's newest frame is the voxel that the agent stood on.
    newest, channel = settings["environment"]["history"] - 1, settings["environment"]["channel"]
    steps = ring[batch["transition"] % len(ring)]
    voxels = [sources.volume(int(step["row"]))["image"][*step["position"], channel] for step in steps]
    assert batch["frames"][:, newest, 1, 1, 1].tolist() == voxels


@pytest.mark.parametrize("folder", kept("run"), ids=short_name)
def test_a_recorded_run_is_reported(folder, copy_of):
    lines = [json.loads(line) for line in (folder / "train.jsonl").read_bytes().splitlines()]
    facts = command("report", copy := copy_of(folder))["sources"]["train"]
    assert (facts["steps"], facts["unreadable_lines"]) == (sum(line["steps"] for line in lines), 0)
    assert facts["seconds"] == pytest.approx(sum(line["seconds"] for line in lines))
    assert (facts["padding"], set(facts["queues"])) == (lines[-1]["padding"], set(lines[-1]["queues"]))
    example = next(line["longest_wait"]["examples"][0] for line in lines if "examples" in line["longest_wait"])
    assert example["id"] in (copy / "report.html").read_text()
