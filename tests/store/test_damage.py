import gc
import json
import os
import sys

import psutil
import pytest

import feedline
from feedline.store import files, native, recovery
from feedline.store.reader import Store
from tests.support import epoch_of, flip_byte, manifest_of, pipeline_for, python, shards_of


@pytest.mark.parametrize("shard_format", ["arrow", "tfrecord"])
@pytest.mark.parametrize(
    ("damage", "cause"), [(os.unlink, "is missing"), (lambda path: os.truncate(path, 1000), "is truncated")]
)
def test_a_missing_or_truncated_shard_is_named_on_opening(own_copy, shard_format, damage, cause):
    dataset = own_copy("logmel", shard_format)
    shard = shards_of(dataset)[1]
    damage(shard)
    for attempt in (feedline.Dataset.open, pipeline_for):
        with pytest.raises(feedline.DataError, match=f"{shard.name} {cause}.*feedline preprocess"):
            attempt(dataset)


@pytest.mark.parametrize(("store", "dtype"), [("logmel", "float16"), ("logmel", "float32"), ("flac", "float32")])
def test_a_shard_truncated_after_opening_is_an_error_and_mending_it_lets_the_loop_go_on(
    own_copy, monkeypatch, store, dtype
):
    monkeypatch.setattr(recovery, "COPY_IDLE_SECONDS", 0)
    dataset = own_copy(store)
    expected = epoch_of(pipeline_for(dataset, dtype=dtype))
    pipeline, shard = pipeline_for(dataset, dtype=dtype), shards_of(dataset)[0]
    content = shard.read_bytes()
    os.truncate(shard, 100)
    with pytest.raises(feedline.DataError, match=f"{shard.name} is truncated"):
        list(pipeline)
    shard.write_bytes(content)
    done = pipeline.state_dict()["step"]
    assert epoch_of(pipeline) == expected[done:]


TRUNCATE_DURING_COPIES = """
import os, sys, threading, time, feedline
dataset, shard = sys.argv[1:]
content = open(shard, "rb").read()
config = {"dataset": dataset, "pipeline": {"dtype": "float16"}, "storage": {"retry_seconds": 0}}
pipeline = feedline.DatasetBuilder(config).pipeline()
def vandalise():
    for _ in range(300):
        os.truncate(shard, 0)
        with open(shard, "r+b") as file:
            file.write(content)
        time.sleep(0.002)
thread = threading.Thread(target=vandalise)
thread.start()
errors = 0
while thread.is_alive():
    try:
        list(pipeline)
    except feedline.DataError:
        errors += 1
print(errors)
"""


def test_truncating_a_shard_in_the_middle_of_copies_never_crashes(own_copy):
    dataset = own_copy()
    result = python("-c", TRUNCATE_DURING_COPIES, dataset, shards_of(dataset)[0])
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 0


@pytest.mark.skipif(sys.platform != "linux", reason="leases are Linux's")
def test_a_mapping_is_used_only_while_writers_are_kept_out(own_copy):
    store = Store(own_copy())
    shard, leases = shards_of(store.folder)[0], native.no_leases(store.files)
    ranges = store.ranges("features")
    row = int(ranges.shard.argmin())
    if not native.mapped_address(store.files, leases, ranges, row, 0, 8):
        pytest.skip("the temporary folder's file system is not mapped, or grants no leases")
    with pytest.raises(BlockingIOError):
        os.open(shard, os.O_WRONLY | os.O_NONBLOCK)
    native.release(leases)
    with shard.open("r+b"):
        assert native.mapped_address(store.files, native.no_leases(store.files), ranges, row, 0, 8) == 0


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("name", "value"), [("MAX_OPEN_SHARDS", 1), ("_LOCAL_FILE_SYSTEMS", ())])
def test_unmapped_and_unopened_shards_give_the_same_batches_and_leak_nothing(stored, monkeypatch, name, value, dtype):
    expected = epoch_of(pipeline_for(stored(), dtype=dtype))
    monkeypatch.setattr(files, name, value)
    assert len(Store(stored()).files.addresses) <= 1
    gc.collect()
    before = psutil.Process().num_fds()
    with pipeline_for(stored(), dtype=dtype) as pipeline:
        assert epoch_of(pipeline) == expected
    assert len(list(feedline.Dataset.open(stored()))) == 35
    del pipeline
    gc.collect()
    assert psutil.Process().num_fds() <= before


def test_damaged_flac_in_a_shard_names_the_shard(own_copy):
    dataset = own_copy("flac")
    shard = shards_of(dataset)[0]
    flip_byte(shard, 5000)
    with pytest.raises(feedline.DataError, match=f"{shard.name} is damaged"):
        list(pipeline_for(dataset))


def test_a_damaged_index_is_refused(own_copy):
    dataset = own_copy()
    flip_byte(dataset / manifest_of(dataset)["index"]["name"], 3000)
    with pytest.raises(feedline.DataError, match=r"index-.* is damaged"):
        feedline.Dataset.open(dataset)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "format version 99.*Upgrade"),
        ({"kind": "video"}, "'video' data.*Upgrade"),
        ({"shards": 3}, "damaged"),
        ({"index": {"name": "../index.feather", "bytes": 1, "sha256": ""}}, "damaged"),
    ],
)
def test_a_newer_or_broken_manifest_is_refused(own_copy, change, message):
    dataset = own_copy()
    (dataset / "manifest.json").write_text(json.dumps(manifest_of(dataset) | change))
    with pytest.raises(feedline.DataError, match=message):
        feedline.Dataset.open(dataset)
