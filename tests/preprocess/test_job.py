import errno
import json
import os
import shutil
import subprocess
import sys
import warnings

import pytest

import feedline
from feedline.config.load import load_config
from feedline.preprocess.job import Job
from feedline.preprocess.output import shards
from feedline.preprocess.speech.preprocessor import SpeechPreprocessor
from tests.support import (
    build,
    epoch_of,
    files_in,
    flip_byte,
    manifest_of,
    pipeline_for,
    python,
    rejections,
    shards_of,
    write_audio,
    write_librispeech,
)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def config(corpus, out):
    preprocess = {
        "source": {"path": str(corpus)},
        "shard_size": "100kB",
        "splits": {"validation": "20%", "by": "speaker"},
    }
    return {"dataset": str(out), "preprocess": preprocess}


def run(config, *overrides, **options):
    return Job(load_config(config, overrides), **options).run()


@pytest.mark.parametrize("shard_format", ["arrow", "tfrecord"])
def test_worker_processes_write_the_same_bytes(config, corpus, tmp_path, shard_format):
    write_librispeech(corpus, 1, 130, first_speaker=8)
    flip_byte(corpus / "8/7/8-7-0100.flac", 3000)
    for workers in (1, 3):
        run(config, f"dataset={tmp_path}/by{workers}", f"preprocess.format={shard_format}", workers=workers)
    assert files_in(tmp_path / "by1") == files_in(tmp_path / "by3")
    assert list(rejections(tmp_path / "by3")) == ["8-7-0100.flac"]


def test_above_max_rejected_nothing_is_published_and_accepting_redoes_no_work(config, corpus, out):
    os.truncate(corpus / "2/7/2-7-0003.flac", 2000)
    with pytest.raises(feedline.DataError, match=r"(?s)2-7-0003\.flac: .*max_rejected=3%"):
        feedline.DatasetBuilder(config).prepare()
    written = {path: path.stat().st_mtime_ns for path in out.glob("*.arrow")}
    assert not (out / "manifest.json").exists()
    assert list(rejections(out)) == ["2-7-0003.flac"]

    assert run(config, "preprocess.max_rejected=3%").converted == 0
    assert {path: path.stat().st_mtime_ns for path in shards_of(out)} == written
    assert len(feedline.Dataset.open(out)) == 34


def test_with_no_usable_file_nothing_is_published(tmp_path, out):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.wav").write_text("x")
    with pytest.raises(feedline.DataError, match="no example could be used"):
        build(tmp_path / "in", out, max_rejected="100%")


def test_an_interrupted_job_keeps_its_finished_shards_and_ends_with_the_same_bytes(config, tmp_path, out, monkeypatch):
    convert = SpeechPreprocessor.convert

    def interrupted(preprocessor, source, *rest):
        if source.id == "4-7-0003":
            raise KeyboardInterrupt
        return convert(preprocessor, source, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(SpeechPreprocessor, "convert", interrupted)
        run(config, workers=0)
    assert not (out / "manifest.json").exists()
    assert 0 < run(config).converted < 35
    run(config, f"dataset={tmp_path}/undisturbed")
    assert files_in(out) == files_in(tmp_path / "undisturbed")


def test_a_full_disk_is_a_setup_error_and_leaves_the_published_dataset(config, out, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run(config)
    before = files_in(out)
    monkeypatch.setattr(shards.WRITERS["arrow"], "finish", fail)
    with pytest.raises(feedline.SetupError, match="No space left on device"):
        run(config, "preprocess.speech.mels=40", workers=0)
    assert files_in(out) == before


def test_prepare_only_warns_of_a_stale_dataset(config, corpus, out):
    feedline.DatasetBuilder(config).prepare()
    before = files_in(out)
    with warnings.catch_warnings(action="error"):
        feedline.DatasetBuilder(config, overrides=["pipeline.seed=3", "preprocess.max_rejected=9%"]).prepare()
        feedline.DatasetBuilder({"dataset": out}).prepare()
    with pytest.warns(feedline.FeedlineWarning, match="`preprocess.speech.mels` was 80 and is now 40"):
        feedline.DatasetBuilder(config, overrides=["preprocess.speech.mels=40"]).prepare()
    write_librispeech(corpus, 1, 2, first_speaker=6)
    with pytest.warns(feedline.FeedlineWarning, match="added, changed or removed"):
        assert len(feedline.DatasetBuilder(config).prepare()) == 35
    assert files_in(out) == before
    assert len(feedline.DatasetBuilder(config).prepare(update=True)) == 37


@pytest.mark.parametrize("empty", [False, True])
def test_an_absent_or_empty_source_removes_nothing(config, corpus, out, empty):
    run(config)
    before = files_in(out)
    shutil.rmtree(corpus)
    if empty:
        corpus.mkdir()
    assert len(feedline.DatasetBuilder(config).prepare()) == 35
    with pytest.raises(feedline.FeedlineError, match=str(corpus)):
        run(config, prune=True)
    assert files_in(out) == before


def test_an_update_keeps_splits_vocabulary_statistics_and_old_shards_until_told(config, corpus, out):
    first = run(config).manifest
    splits = {example["id"]: example["split"] for example in feedline.Dataset.open(out)}
    expected, running = epoch_of(pipeline_for(out)), pipeline_for(out)
    write_librispeech(corpus, 6, 1, first_speaker=6)
    changed = next(name for name, split in splits.items() if split == "train")
    transcript = next(corpus.rglob(f"{changed[0]}-7.trans.txt"))
    transcript.write_text(transcript.read_text().replace(f"{changed} ", f"{changed} Q"))

    update = run(config)
    assert 6 < update.converted < 16
    assert update.manifest.fitted == first.fitted
    assert splits.items() < {example["id"]: example["split"] for example in feedline.Dataset.open(out)}.items()
    assert feedline.Dataset.open(out)[changed]["text"].startswith("Q")
    assert {file.name for file in first.files()} <= files_in(out).keys()

    (out / "notes.arrow").write_text("mine")
    last = run(config, refit=True, prune=True)
    assert last.converted == 0
    assert "Q" in last.manifest.fitted["vocabulary"]["characters"]
    assert last.manifest.fitted["mean"] != first.fitted["mean"]
    assert files_in(out).keys() == {
        "manifest.json",
        "rejected.jsonl",
        "notes.arrow",
        *(file.name for file in last.manifest.files()),
    }
    assert epoch_of(running) == expected


def test_new_feature_settings_refit_the_statistics_and_going_back_converts_nothing(config):
    first = run(config).manifest
    changed = run(config, "preprocess.speech.mels=20")
    assert len(changed.manifest.fitted["mean"]) == 20
    assert "`preprocess.speech.mels` was 80 and is now 20" in str(changed)
    back = run(config)
    assert (back.converted, back.manifest) == (0, first)


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 9), lambda path: flip_byte(path, 5000)])
def test_a_damaged_shard_is_rebuilt_alone(config, out, damage):
    shard = run(config).manifest.shards[1]
    before = files_in(out)
    damage(out / shard.name)
    assert run(config).converted == shard.examples
    assert files_in(out) == before


def test_a_damaged_manifest_or_receipt_is_replaced_but_a_newer_manifest_never(config, out):
    run(config)
    before = files_in(out)
    (out / "manifest.json").write_text("{")
    next(out.rglob("*.receipt")).write_text("x")
    run(config)
    assert files_in(out) == before
    (out / "manifest.json").write_text(json.dumps(manifest_of(out) | {"format_version": 99}))
    with pytest.raises(feedline.DataError, match="Upgrade"):
        run(config)
    assert manifest_of(out)["format_version"] == 99


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_someone_elses_folder_is_never_written_to(config, out, name):
    out.mkdir()
    (out / name).write_text("{}")
    with pytest.raises(feedline.FeedlineError, match="not a feedline"):
        run(config)
    assert os.listdir(out) == [name]


def test_a_dataset_with_no_train_split_is_fitted_to_all_it_has(tmp_path, out):
    write_audio(tmp_path / "in/a.wav")
    assert build(tmp_path / "in", out, splits={"test": "*"}).splits == {"test": 1}
    assert abs(next(iter(pipeline_for(out, "test", normalize="corpus")))["features"][0].mean()) < 0.01


UNGUARDED_SCRIPT = """
import json, os, sys, feedline
print(len(feedline.DatasetBuilder(json.loads(sys.argv[1])).prepare(workers=2)))
print(os.stat(json.loads(sys.argv[1])["dataset"] + "/manifest.json").st_mtime_ns)
print([name for name in ("tensorflow", "keras", "torch", "jax") if name in sys.modules])
"""


def test_eight_ranks_prepare_once_without_a_main_guard_or_a_framework(config, corpus, tmp_path):
    write_librispeech(corpus, 1, 70, first_speaker=8)
    (tmp_path / "train.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, tmp_path / "train.py", json.dumps(config)]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(8)]
    (output,) = {rank.communicate(timeout=200)[0] for rank in ranks}
    assert output.splitlines()[::2] == ["105", "[]"]


def test_a_users_own_preprocess_module_is_left_alone(config, tmp_path):
    (tmp_path / "preprocess.py").write_text("MINE = True")
    script = f"import feedline, preprocess; print(len(feedline.DatasetBuilder({config}).prepare()), preprocess.MINE)"
    assert python("-c", script, cwd=tmp_path).stdout == "35 True\n"
