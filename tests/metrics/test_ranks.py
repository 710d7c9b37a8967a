import json
import shutil

import pytest

from feedline.metrics import recorder
from feedline.metrics.meters import Meters
from feedline.metrics.run import read_run
from feedline.plan.plan import Rank
from tests.clock import Clock
from tests.metrics.test_recording import Page
from tests.support import cli_in_process, python


@pytest.fixture
def record(tmp_path, monkeypatch):
    """Records one rank, whose steps take 100 ms with their wait. The wait and the stages are in milliseconds."""
    monkeypatch.setattr(recorder.Recorder, "_run", lambda self: None)
    monkeypatch.setattr(recorder, "_running", {})

    def run(rank, world_size, wait, *, stages=None, steps=20, early=0, name="train", folder="run"):
        clock = Clock()
        meters = Meters({}, clock)
        timer = meters.stage_timer()
        origin = recorder.Origin(name, Rank(rank, world_size))
        recording = recorder.Recorder(meters, meters, origin, tmp_path / folder, None)
        for step in range(steps):
            meters.requested()
            began = clock.now
            for stage, milliseconds in (stages or {"read": wait + 1}).items():
                timer.enter(stage)
                clock.sleep(milliseconds / 1000)
            timer.finish()
            clock.now = began  # The stages run on other threads, beside the loop.
            meters.set_waiting(True)
            clock.sleep(wait / 1000)
            meters.set_waiting(False)
            meters.delivered(step)
            clock.sleep(0.1 - wait / 1000 + (early if step == 0 else 0))
        recording._sample()
        recording.close()

    return run


@pytest.fixture
def report(tmp_path):
    def run(*folders):
        facts = json.loads(cli_in_process("report", *folders or ["run"], "--json", cwd=tmp_path).stdout)
        printed = cli_in_process("report", *folders or ["run"], cwd=tmp_path)
        return facts, printed.stdout + printed.stderr, Page(tmp_path / facts["page"]).text

    return run


@pytest.mark.parametrize(
    ("waits", "slow", "words"),
    [
        ([40, 0], [0], "Rank 0 is the slow rank"),
        ([30, 31, 60, 29], [2], "Rank 2 is the slow rank"),
        ([0, 1, 40, 45], [3, 2], "Also slow: rank 2."),
        ([0, 4, 1], [], "none waits for its input more than"),
        ([3, 6], [], "all ranks wait about alike"),
        ([50, 57, 52], [], "The usual slow stage is"),
        ([0, 50, 52, 51], [], "most ranks wait"),
    ],
)
def test_a_rank_is_named_only_if_it_waits_clearly_more(record, report, waits, slow, words):
    for rank, wait in enumerate(waits):
        record(rank, len(waits), wait)
    facts, text, page = report()
    assert facts["ranks"]["train"]["slow_ranks"] == slow
    assert (facts["slow_rank"], facts["slow_stage"]) == ((slow[0], "read") if slow else (None, None))
    assert all(words in each and "slow device" in each for each in (text, page))


@pytest.mark.parametrize(("fetch", "stage"), [(40, "fetch"), (2, "decode")])
def test_the_slow_stage_is_the_one_that_sets_the_rank_apart(record, report, fetch, stage):
    record(0, 2, 0, stages={"decode": 90, "fetch": 1})
    record(1, 2, 30, stages={"decode": 90, "fetch": fetch})
    assert report()[0]["slow_stage"] == stage


def test_a_rank_that_starts_late_is_not_slow(record, report):
    record(0, 2, 50, early=5)
    record(1, 2, 50)
    assert report()[0]["slow_rank"] is None


def test_each_source_is_compared_by_itself_and_the_costliest_leads(record, report):
    for rank in range(2):
        record(rank, 2, 30 * rank, steps=100)
        record(rank, 2, 80 * (1 - rank), name="validation", steps=10)
    record(0, 1, 0, name="test")
    facts, text, page = report()
    assert (facts["slow_source"], facts["slow_rank"], facts["ranks"]["validation"]["slow_rank"]) == ("train", 1, 0)
    assert set(facts["sources"]) == {"train-rank0", "train-rank1", "validation-rank0", "validation-rank1", "test"}
    assert "test: compute-bound" in text
    assert page.index("Ranks of train") < page.index("Ranks of validation") < page.index("Wait per step")


def test_missing_ranks_and_unequal_steps_are_told(record, report):
    record(0, 8, 10, steps=200)  # It waits the most seconds, but only because it ran the longest.
    record(1, 8, 50)
    record(2, 8, 10)
    record(4, 8, 90, steps=3)
    facts, text, _ = report()
    assert (facts["slow_rank"], facts["ranks"]["train"]["missing_ranks"]) == (1, [3, 5, 6, 7])
    assert all(each in text for each in ("of ranks 3, 5-7,", "5 steps: rank 4", "from 3 steps (rank 4) to 200"))
    facts, text, _ = report("run/train-rank1.jsonl")
    assert (facts["slow_rank"], "train-rank1: input-bound" in text) == (None, True)


def test_recordings_without_a_world_size_are_joined_by_their_names(record, report, tmp_path):
    record(0, 1, 0, name="train-rank0")
    record(0, 1, 40, name="train-rank2", stages={"user:<b>\x1b": 40})
    assert "world_size" not in (tmp_path / "run/train-rank0.jsonl").read_text()
    facts, text, page = report()
    assert (facts["slow_rank"], facts["ranks"]["train"]["missing_ranks"]) == (2, [1])
    assert all("user:<b>\\x1b" in each and "\x1b" not in each for each in (text, page))


def test_a_single_process_has_no_ranks(record, report):
    record(0, 1, 40)
    facts, text, page = report()
    assert (facts["slow_rank"], facts["ranks"], "rank" in (text + page).lower()) == (None, {}, False)


def test_64_ranks_from_8_machines(record, report, tmp_path):
    for rank in range(64):
        record(rank, 64, 30 + 5 * (rank == 43) if rank // 8 == 5 else rank % 3, folder=f"node{rank // 8}", steps=6)
    facts, text, page = report(*(f"node{number}" for number in range(8)))
    assert (facts["slow_rank"], len(facts["sources"]), facts["page"]) == (43, 64, "node0/report.html")
    assert "Also slow: ranks 40-42, 44-47." in text
    assert len(text.splitlines()) < 20
    assert page.startswith("Rank 43 waits")
    assert page.count("Wait per step") == 8
    assert (tmp_path / "node0/report.html").read_text().count('<tr class="marked">') == 8


def test_a_copy_counts_once_and_of_two_recordings_of_a_rank_the_later_is_used(record, report, tmp_path):
    record(0, 2, 0)
    record(1, 2, 40)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    facts, text, _ = report("run", "copy", "run")
    assert (facts["sources"]["train-rank1"]["steps"], "warning" in text) == (20, False)
    later = json.loads((tmp_path / "run/train-rank0.jsonl").read_text())
    (tmp_path / "copy/train-rank1.jsonl").write_text(json.dumps(later | {"time": later["time"] + 1000}))
    with pytest.warns(match="run/train-rank1.jsonl is left out"):
        logs = read_run(tmp_path / "run", tmp_path / "copy")
    assert [log.total.wait_seconds for log in logs] == [0, 0]
    assert "absent does not exist" in cli_in_process("report", "run", "absent", status=2, cwd=tmp_path).stderr


TWO_RANKS = """
import multiprocessing, sys, time
import feedline

def train(rank, barrier):
    transforms = [{"function": "planted:transform", "per": "batch"}]
    settings = {"batch": {"size": 2}, "threads": 1, "transforms": transforms}
    builder = feedline.DatasetBuilder({"dataset": sys.argv[1], "pipeline": settings})
    with builder.pipeline("train", rank=rank, world_size=2).record(f"node{rank}") as pipeline:
        for batch in pipeline:
            barrier.wait(200)  # As an all-reduce does.

context = multiprocessing.get_context("fork")
barrier = context.Barrier(2)
ranks = [context.Process(target=train, args=(rank, barrier), name=f"rank{rank}") for rank in range(2)]
for rank in ranks:
    rank.start()
for rank in ranks:
    rank.join()
"""
PLANTED = """
import multiprocessing, time

def transform(batch):
    time.sleep(0.3 * (multiprocessing.current_process().name == "rank1"))
    return batch
"""


@pytest.mark.slow
def test_two_processes_in_step_one_with_a_slow_transform(stored, report, tmp_path):
    (tmp_path / "train.py").write_text(TWO_RANKS)
    (tmp_path / "planted.py").write_text(PLANTED)
    assert python("train.py", stored(), cwd=tmp_path).stderr == ""
    facts, text, _ = report("node0", "node1")
    assert (facts["slow_rank"], facts["slow_stage"]) == (1, "user:transform")
    assert facts["sources"]["train-rank0"]["steps"] == facts["sources"]["train-rank1"]["steps"]
    assert "That is your own code" in text
