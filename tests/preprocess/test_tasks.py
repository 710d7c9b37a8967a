"""How a job is divided, who writes its shards, and the listing that its parts share."""

import contextlib
import os
import pickle
import shutil
import tarfile

import numpy as np
import pytest

import feedline
from feedline.config.load import load_config
from feedline.preprocess.execution import local, tasks
from feedline.preprocess.job import Job
from feedline.preprocess.output.receipts import Inventory
from feedline.preprocess.output.shards import ShardPacker, ShardTarget
from feedline.preprocess.sources import gather
from feedline.preprocess.sources.source import Source
from feedline.preprocess.sources.source_table import SourceTable
from tests.support import files_in, flip_byte, rejections, write_librispeech
from tests.volumes import write_scans

pytestmark = pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
FAULTS = """
import os, pathlib

def crash_once(example):
    if example["id"] == "2-7-0009" and not (mark := pathlib.Path(__file__).with_name("crashed")).exists():
        mark.touch()
        os.abort()
    return example

def crash_always(example):
    return os.abort() if example["id"] == "2-7-0009" else example

def drop(example):
    return None if example["id"] == "2-7-0009" else example

def odd_second_and_a_crash(example):
    if example["id"] == "000000050" and not (mark := pathlib.Path(__file__).with_name("crashed")).exists():
        mark.touch()
        if os.getpid() != int(os.environ["JOB"]):
            os.abort()
        raise KeyboardInterrupt
    return example | {"x": example["x"] / 1} if example["id"] == "000000001" else example

def crash_while_writing(example):
    from feedline.store.arrow import ArrowWriter
    ArrowWriter.finish = lambda self: os.abort()
    return example

def fill_the_disk(example):
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    return example
"""


def job_for(out, workers=0, **settings):
    return Job(load_config({"dataset": out, "preprocess": {"shard_size": "100kB", **settings}}), workers=workers)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    write_librispeech(root := tmp_path_factory.mktemp("tasks") / "in", 4, 20)
    return root


def divided(sizes, shard_size=256_000_000):
    sources = SourceTable(Source(f"{row:07}", "a", size=size, split="train") for row, size in enumerate(sizes))
    nothing = np.zeros(len(sizes), bool)
    planned = tasks.plan_tasks(Inventory([], [], [], sources, nothing), ShardTarget(None, "", shard_size, ""))
    assert [each for task in planned for each in task.sources.ids()] == list(sources.ids())
    return [int(task.unit_sizes().sum()) // 1_000_000 for task in planned]


def test_a_small_job_is_one_task_a_medium_one_is_cut_evenly_and_a_large_one_fills_its_shards():
    assert divided([1_000_000] * 60) == [60]
    assert divided([1_000_000] * 640) == [40] * 16
    assert divided([10_000_000] * 640) == [200] * 32
    assert divided([100_000_000] * 445) == [1100] * 40 + [500]
    assert divided([1_000_000] * 9, shard_size=1_000_000) == [4, 4, 1]
    assert len(divided([10] * 16_000)) == 2


def test_workers_write_the_shards_and_any_way_gives_the_same_files(source, tmp_path, monkeypatch):
    settings = {"source": source, "splits": {"validation": "10%"}, "shard_size": "50kB"}
    job_for(tmp_path / "here", **settings).run()
    with monkeypatch.context() as patch:
        patch.delattr(ShardPacker, "add")  # In this process alone.
        job_for(tmp_path / "in workers", 2, **settings).run()
    monkeypatch.setattr(local, "_whole_tasks_are_quicker", lambda tasks, workers: False)
    job_for(tmp_path / "sent back", 2, **settings).run()
    assert files_in(tmp_path / "here") == files_in(tmp_path / "in workers") == files_in(tmp_path / "sent back")


def test_too_few_tasks_are_shared_among_the_workers():
    cases = [(1, 1), (1, 2), (16, 2), (5, 4), (32, 64), (2, 64)]
    assert [local._whole_tasks_are_quicker(*case) for case in cases] == [True, False, True, False, True, False]


def test_a_file_system_that_only_the_job_has(source, tmp_path):
    summary = job_for(f"memory://{tmp_path.name}", 1, source=source).run()
    assert not [file for file in summary.manifest.files() if file.fault(summary.folder, checksum=True)]


@pytest.mark.parametrize("writes_in_workers", [True, False])
def test_a_crash_in_the_middle_of_a_task_changes_no_other_example(source, tmp_path, monkeypatch, writes_in_workers):
    monkeypatch.setattr(local, "_whole_tasks_are_quicker", lambda tasks, workers: writes_in_workers)
    monkeypatch.setattr("feedline.preprocess.execution.task_in_worker._CHUNK_UNITS", 3)
    source = shutil.copytree(source, tmp_path / "in")
    flip_byte(source / "2/7/2-7-0005.flac", 3000)
    (tmp_path / "faults.py").write_text(FAULTS)

    def shards_with(name, workers):
        settings = {"source": source, "transforms": f"{tmp_path}/faults.py:{name}", "max_rejected": "5%"}
        summary = job_for(tmp_path / f"{name}{workers}", workers, **settings).run()
        assert len(summary.rejected) == 1 + (name == "crash_always")
        return summary.manifest.shards

    assert shards_with("crash_once", 1) == shards_with("crash_once", 0)
    assert shards_with("crash_always", 1) == shards_with("drop", 0)
    assert "twice crashed" in rejections(tmp_path / "crash_always1")["2-7-0009.flac"]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_odd_example_does_not_become_the_rule_when_a_task_goes_on(tmp_path, monkeypatch, workers):
    monkeypatch.setenv("JOB", str(os.getpid()))
    monkeypatch.setattr("feedline.preprocess.execution.task_in_worker._CHUNK_UNITS", 3)
    (tmp_path / "faults.py").write_text(FAULTS)
    settings = {"source": numbers, "transforms": f"{tmp_path}/faults.py:odd_second_and_a_crash", "max_rejected": "2%"}
    settings["shard_size"] = "500kB"
    with contextlib.nullcontext() if workers else pytest.raises(KeyboardInterrupt):
        job_for(tmp_path / "out", workers, **settings).run()
    if not workers:
        job_for(tmp_path / "out", **settings).run()
    assert job_for(tmp_path / "undisturbed", **settings).run().converted == 59
    assert files_in(tmp_path / "out") == files_in(tmp_path / "undisturbed")


def test_a_crash_while_writing_is_no_files_fault(source, tmp_path):
    (tmp_path / "faults.py").write_text(FAULTS)
    with pytest.raises(feedline.SetupError, match=r"twice ended while it wrote a shard \(Aborted"):
        job_for(tmp_path / "out", 1, source=source, transforms=f"{tmp_path}/faults.py:crash_while_writing").run()


def test_a_worker_that_cannot_write(source, tmp_path):
    (tmp_path / "faults.py").write_text(FAULTS)
    with pytest.raises(feedline.SetupError, match=r"cannot write to .*File too large"):
        job_for(tmp_path / "out", 1, source=source, transforms=f"{tmp_path}/faults.py:fill_the_disk").run()
    assert not (tmp_path / "out/manifest.json").exists()


@pytest.fixture
def listings(monkeypatch):
    """One entry each time that the sources are listed."""
    calls = []
    listing = gather._gather
    monkeypatch.setattr(gather, "_gather", lambda *arguments: calls.append(1) or listing(*arguments))
    return calls


def numbers():
    return ({"x": np.full(3000, number), "odd": bool(number % 2)} for number in range(60))


@pytest.mark.parametrize("kind", ["folder", "archive", "url", "python", "volumes"])
def test_parts_share_one_listing(source, tmp_path, listings, kind):
    settings = {"source": source}
    if kind == "archive":
        with tarfile.open(tmp_path / "in.tar", "w") as archive:
            archive.add(source, "in")
        settings = {"source": tmp_path / "in.tar"}
    elif kind == "url":
        settings = {"source": f"file://{source}"}
    elif kind == "python":
        settings = {"source": numbers}
    elif kind == "volumes":
        write_scans(tmp_path / "scans")
        scans = {"path": tmp_path / "scans", "landmark_space": "voxel"}
        settings = {"source": scans, "volume": {"spacing": "median"}, "shard_size": "1kB"}
    converted = [job_for(tmp_path / "out", **settings).run_part(part, 2)["converted"] for part in (1, 2)]
    assert len(listings) == 1
    assert all(converted)
    assert job_for(tmp_path / "out", **settings).run(only_publish=True).converted == 0
    assert job_for(tmp_path / "whole", **settings).run().converted == sum(converted)
    assert files_in(tmp_path / "out") == files_in(tmp_path / "whole")
    assert not (tmp_path / "out/.feedline/scratch").exists()


def test_an_interrupted_part_goes_on_without_listing(source, tmp_path, listings, monkeypatch):
    def interrupt_at_the_third(packer, split):
        if len(list(tmp_path.glob("out/*.arrow"))) == 2:
            raise KeyboardInterrupt
        finish(packer, split)

    finish = ShardPacker._finish
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(ShardPacker, "_finish", interrupt_at_the_third)
        job_for(tmp_path / "out", source=source).run_part(0, 1)
    assert 0 < job_for(tmp_path / "out", source=source).run_part(0, 1)["converted"] < 80
    assert len(listings) == 1
    job_for(tmp_path / "out", source=source).run(only_publish=True)
    job_for(tmp_path / "whole", source=source).run()
    assert files_in(tmp_path / "out") == files_in(tmp_path / "whole")


def test_a_change_between_parts_is_never_missed(source, tmp_path, listings):
    source = shutil.copytree(source, tmp_path / "in")

    def run_parts(**settings):
        return sum(job_for(tmp_path / "out", source=source, **settings).run_part(n, 2)["converted"] for n in (0, 1))

    job_for(tmp_path / "out", source=source).run_part(0, 2)
    assert run_parts(speech={"mels": 20}) == 80
    write_librispeech(source, 1, 2, first_speaker=8)
    assert run_parts(speech={"mels": 20}) == 2
    assert len(listings) == 3
    write_librispeech(source, 1, 3, first_speaker=9)
    with pytest.raises(feedline.DataError, match="left, so nothing was published"):
        job_for(tmp_path / "out", source=source, speech={"mels": 20}).run(only_publish=True)


def test_a_change_in_the_middle_of_a_round_is_found_by_the_job_that_publishes(source, tmp_path):
    source = shutil.copytree(source, tmp_path / "in")
    job_for(tmp_path / "out", source=source).run_part(0, 2)
    write_librispeech(source, 1, 2, first_speaker=8)
    job_for(tmp_path / "out", source=source).run_part(1, 2)
    with pytest.raises(feedline.DataError, match="left, so nothing was published"):
        job_for(tmp_path / "out", source=source).run(only_publish=True)


def test_a_job_on_another_machine_ends_the_round(source, tmp_path, listings):
    def on(machine):
        settings = {"preprocess": {"source": source, "shard_size": "100kB"}, "storage": {"cache": tmp_path / machine}}
        return Job(load_config({"dataset": f"file://{tmp_path}/out", **settings}), workers=0)

    on("first").run_part(0, 2)
    with pytest.raises(feedline.DataError, match="left"):
        on("second").run(only_publish=True)
    on("first").run_part(1, 2)
    assert len(listings) == 3
    assert len(list(tmp_path.glob("first/jobs/*/.feedline/scratch/shared/*/"))) == 1


def test_a_listing_that_fails_leaves_nothing(tmp_path):
    with pytest.raises(feedline.ConfigError, match="matches no id"):
        job_for(tmp_path / "out", source=numbers, splits={"test": ["absent"]}).run_part(0, 2)
    assert not list(tmp_path.glob("out/.feedline/scratch/shared/*"))


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("damage", ["cut", "code", "header"])
def test_saved_tasks_that_are_damaged_are_listed_again(source, tmp_path, listings, damage):
    first = job_for(tmp_path / "out", source=source).run_part(0, 2)["converted"]
    (saved,) = tmp_path.glob("out/.feedline/scratch/shared/" + ("*.json" if damage == "header" else "*/1.tasks"))
    saved.write_bytes(pickle.dumps(MakesAFolder(tmp_path / "ran")) if damage == "code" else saved.read_bytes()[:-20])
    assert first + job_for(tmp_path / "out", source=source).run_part(1, 2)["converted"] == 80
    assert len(listings) == 2
    assert not (tmp_path / "ran").exists()
