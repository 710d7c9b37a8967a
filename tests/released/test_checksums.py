"""Released datasets gain checksums without being converted again."""

import os
import shutil

import pytest

import feedline
from feedline.config.load import load_config
from feedline.preprocess.job import Job
from feedline.store.reader import Store
from tests.released.reading import command
from tests.released.test_datasets import assert_holds, config_with_source, each_dataset, expected
from tests.released.versions import KEPT
from tests.support import cli_in_process, flip_byte, manifest_of, shards_of

PCM = KEPT / "dataset-1/speech-pcm-arrow"


def assert_is_checked_and_otherwise_the_same(copy, folder):
    for key in ("fingerprint", "format_version", "shards", "splits"):
        assert manifest_of(copy)[key] == manifest_of(folder)[key]
    assert_holds(feedline.Dataset.open(copy), expected(folder))
    store = Store(copy)
    array = next(iter(store.manifest.arrays))
    flip_byte(store.shard_path(0), store.index.value(f"{array}_offset", 0))
    with pytest.raises(feedline.DataError, match=f"{store.shard_path(0).name} is damaged"):
        store.read(array, 0)


@each_dataset()
def test_verify_adds_them_without_the_source_or_receipts(folder, copy_of):
    copy = copy_of(folder)
    shutil.rmtree(copy / ".feedline")
    assert [command("verify", copy, "--add-checksums")["checksums_added"] for _ in range(2)] == [True, False]
    assert_is_checked_and_otherwise_the_same(copy, folder)


@each_dataset("*-tfrecord")
def test_an_update_adds_them(folder, copy_of):
    copy = copy_of(folder)
    assert Job(load_config(config_with_source(folder, copy)), workers=0).run().converted == 0
    assert_is_checked_and_otherwise_the_same(copy, folder)


def test_verify_takes_none_from_a_damaged_shard(copy_of):
    copy = copy_of(PCM)
    flip_byte(shards_of(copy)[0], 2000)
    result = cli_in_process("verify", copy, "--add-checksums", status=feedline.DataError.exit_status)
    assert f"{shards_of(copy)[0].name} is damaged" in result.stdout + result.stderr
    assert manifest_of(copy) == manifest_of(PCM)


def test_an_update_takes_none_from_a_damaged_shard_and_the_next_rebuilds_it(copy_of):
    copy = copy_of(PCM)
    shard = shards_of(copy)[0]
    flip_byte(shard, 2000)
    os.utime(shard, (1, 1))  # A disk that fails leaves the time as it was.
    config = load_config(config_with_source(PCM, copy))
    with pytest.raises(feedline.DataError, match=f"{shard.name} is damaged.*Run `feedline preprocess` again"):
        Job(config, workers=0).run()
    assert Job(config, workers=0).run().converted == 5
    assert_holds(feedline.Dataset.open(copy), expected(PCM))
