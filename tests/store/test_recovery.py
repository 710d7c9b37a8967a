"""A cache that is damaged or deleted, and a dataset that is copied over or pruned, while it is read."""

import errno
import os
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import feedline
from feedline.store import files, recovery
from feedline.store.reader import Store
from tests.store.readers import READERS, batches, builder_of, examples
from tests.support import build, cli_in_process, manifest_of, noise, python, shards_of, write_audio


def zero(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


def cached(cache, entry):
    return cache / "files" / entry["sha256"]


@pytest.mark.parametrize("reader", READERS)
def test_a_cached_shard_zeroed_in_place_is_fetched_again(sound, tmp_path, reader):
    kind, read, settings = READERS[reader]
    expected = list(read(builder_of(sound(kind), settings)))
    running = builder_of(f"file://{sound(kind)}", settings, cache=tmp_path)
    assert list(read(running)) == expected
    copy = cached(tmp_path, manifest_of(sound(kind))["shards"][1])
    for builder in (running, builder_of(f"file://{sound(kind)}", settings, cache=tmp_path)):
        zero(copy)
        with pytest.warns(feedline.FeedlineWarning, match=f"{copy.name}, the cached copy of .* is damaged"):
            assert list(read(builder)) == expected
        assert copy.read_bytes() == shards_of(sound(kind))[1].read_bytes()


def test_a_cached_shard_whose_blocks_are_trusted_is_checked_again_after_a_write(sound, tmp_path):
    store = builder_of(f"file://{sound('arrays')}", cache=tmp_path)._store()
    expected = store.read("steps", 0)
    copy = cached(tmp_path, manifest_of(sound("arrays"))["shards"][store.index.numbers("shard")[0]])
    os.utime(copy, (1, 1))
    with store.holding(0):  # Before any read, which could set the atime by itself.
        assert copy.stat().st_mtime == 1 < copy.stat().st_atime
    assert np.array_equal(store.read("steps", 0), expected)
    zero(copy)
    os.utime(copy, (2, 2))
    with pytest.warns(feedline.FeedlineWarning, match="is damaged, and is fetched again"):
        assert np.array_equal(store.read("steps", 0), expected)


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES])
def test_a_cached_shard_that_cannot_be_read_is_fetched_again_or_named(sound, tmp_path, monkeypatch, code):
    def fail(_):
        raise OSError(code, os.strerror(code))

    store = builder_of(f"file://{sound('arrays')}", cache=tmp_path)._store()
    expected = store.read("steps", 0)
    zero(copy := cached(tmp_path, manifest_of(sound("arrays"))["shards"][store.index.numbers("shard")[0]]))
    monkeypatch.setattr("feedline.store.cache.sha256_of", fail)
    if code == errno.EIO:
        with pytest.warns(feedline.FeedlineWarning, match="is damaged, and is fetched again"):
            assert np.array_equal(store.read("steps", 0), expected)
    else:
        with pytest.raises(feedline.FeedlineError, match=f"{copy.name}.*Permission denied.*`storage.cache`"):
            store.read("steps", 0)


@pytest.mark.parametrize("second_reader", [False, True])
def test_a_repair_does_not_wait_for_a_thread_that_waits_for_its_room(sound, tmp_path, monkeypatch, second_reader):
    first, second = manifest_of(sound("arrays"))["shards"][:2]
    room = max(first["bytes"], second["bytes"])
    store = builder_of(f"file://{sound('arrays')}", cache=tmp_path, cache_size=room, retry_seconds=60)._store()
    row, other_row = (int(np.argmax(store.index.numbers("shard") == shard)) for shard in (0, 1))
    expected = store.read("steps", row)
    is_waiting, found_it_missing, readers = threading.Event(), threading.Event(), []
    reserve, download, renew = store.cache._space.reserve, store.cache._download, store.cache._locks.renew

    def download_beside_a_reader(*arguments):
        monkeypatch.setattr(store.cache, "_download", download)
        monkeypatch.setattr(store.cache._locks, "renew", lambda: found_it_missing.set() or renew())
        readers.append(threads.submit(store.read, "steps", row))
        assert found_it_missing.wait(60)
        download(*arguments)

    monkeypatch.setattr(store.cache._space, "reserve", lambda *args, **more: reserve(*args, **more) or is_waiting.set())
    if second_reader:
        monkeypatch.setattr(store.cache, "_download", download_beside_a_reader)
    with ThreadPoolExecutor(2) as threads:
        with store.holding(row):
            other = threads.submit(store.read, "steps", other_row)
            assert is_waiting.wait(60)
            zero(cached(tmp_path, first))
            with pytest.warns(feedline.FeedlineWarning, match="is damaged, and is fetched again"):
                assert np.array_equal(store.read("steps", row), expected)
            assert [np.array_equal(reader.result(30), expected) for reader in readers] == [True] * second_reader
            assert not other.done()
        assert np.array_equal(other.result(), Store(sound("arrays")).read("steps", other_row))


NO_DESCRIPTORS = """
import resource, sys, feedline
from feedline.store import files
files.MAX_OPEN_SHARDS = 0
store = feedline.DatasetBuilder({"dataset": sys.argv[1], "storage": {"cache": sys.argv[2]}})._store()
store.keep_cached()
store.read("steps", 0)
resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
try:
    store.read("steps", 0)
except feedline.SetupError as error:
    print(error)
"""


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_a_reader_that_has_no_descriptors_left_says_so(sound, tmp_path, prefix):
    assert "ulimit -n" in python("-c", NO_DESCRIPTORS, f"{prefix}{sound('arrays')}", tmp_path).stdout


def test_an_index_opens_where_shared_memory_is_forbidden(sound, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    expected = list(examples(builder_of(sound("arrays"))))
    monkeypatch.setattr("feedline.store.snapshot.SMALLEST_SHARED", 0)
    monkeypatch.setattr(os, "memfd_create", refuse)
    assert list(examples(builder_of(sound("arrays")))) == expected


def test_a_damaged_cached_index_is_fetched_again(sound, tmp_path):
    url = f"file://{sound('arrays')}"
    expected = list(examples(builder_of(url, cache=tmp_path)))
    zero(cached(tmp_path, manifest_of(sound("arrays"))["index"]))
    with pytest.warns(feedline.FeedlineWarning, match=r"index-\w+\.feather, is damaged"):
        assert list(examples(builder_of(url, cache=tmp_path))) == expected


def test_a_cache_that_is_deleted_between_a_pin_and_its_read_is_filled_again(sound, tmp_path):
    _, read, _ = READERS["frames"]  # An agent pins all of its shards once.
    frames = read(builder_of(f"file://{sound('volume')}", cache=tmp_path / "cache"))
    first = next(frames)
    shutil.rmtree(tmp_path / "cache")
    assert [first, *frames] == list(read(builder_of(sound("volume"))))


def test_a_copy_that_never_reads_right_is_blamed_on_the_cache(sound, tmp_path):
    store = builder_of(f"file://{sound('arrays')}", cache=tmp_path)._store()
    with pytest.raises(
        feedline.DataError, match=f"{re.escape(str(tmp_path))}.*the cached copy of .* again.*`storage.cache`"
    ):
        store.read_with(lambda: 0)


@pytest.mark.parametrize("as_url", [False, True])
def test_pruning_under_a_reader_says_so(tmp_path, monkeypatch, as_url):
    monkeypatch.setattr(files, "MAX_OPEN_SHARDS", 0)  # A shard that is kept open outlives its name.
    source, out = write_audio(tmp_path / "in/a.wav", noise(4000)).parent, tmp_path / "out"
    build(source, out, workers=0)
    (old,) = shards_of(out)
    builder = builder_of(f"file://{out}" if as_url else out, cache=tmp_path / "cache", retry_seconds=0)
    dataset = feedline.Dataset(builder._store())
    write_audio(source / "a.wav", noise(5000))
    cli_in_process("preprocess", "--source", source, "--out", out, "--prune", "--workers", 0)
    for read in (lambda: dataset[0], lambda: list(batches(builder))):
        with pytest.raises(
            feedline.DataError, match=f"{old.name} is gone: .* updated and pruned .* Start the run again"
        ):
            read()


@pytest.mark.parametrize("reader", ["features", "patches of tiles", "pcm examples"])
def test_a_shard_is_waited_for_as_long_as_it_grows(to_damage, monkeypatch, reader, either_way_of_reading):
    kind, read, settings = READERS[reader]
    dataset = to_damage(kind)
    builder = builder_of(dataset, settings | {"threads": 1})
    expected, shard, pauses = list(read(builder)), shards_of(dataset)[1], []
    content = shard.read_bytes()

    def copy_some(_):
        pauses.append(recovery.COPY_IDLE_SECONDS / 2)
        with shard.open("ab") as file:
            file.write(content[file.tell() :][: len(content) // 10 + 1])

    monkeypatch.setattr(recovery, "time", SimpleNamespace(sleep=copy_some, monotonic=lambda: sum(pauses)))
    os.truncate(shard, 0)
    assert list(read(builder)) == expected
    assert len(pauses) == 10


def test_a_shard_that_was_replaced_while_it_was_open_asks_for_a_restart(to_damage, sound):
    dataset = to_damage("arrays")
    store = Store(dataset)
    shard = store.shard_path(1)
    zero(shard)
    shard.unlink()
    shutil.copyfile(sound("arrays") / shard.name, shard)
    with pytest.raises(feedline.DataError, match=f"{shard.name} is intact now.*start the run again"):
        store.read("steps", 1)


COPY_OVER = """
import pathlib, subprocess, sys, feedline
from feedline.store import recovery, snapshot
original, dataset, snapshot.SMALLEST_SHARED = sys.argv[1], sys.argv[2], int(sys.argv[3])
recovery.COPY_IDLE_SECONDS = 100  # However busy the machine is.
pipeline = feedline.DatasetBuilder({"dataset": dataset, "pipeline": {"batch": {"size": 4}}}).pipeline("validation")
def epoch():
    return [{key: array.tobytes() for key, array in batch.items()} for batch in pipeline]
expected = epoch()
with subprocess.Popen(["sh", "-ec", 'for _ in $(seq 40); do cp -r "$0"/. "$1"; done', original, dataset]) as copying:
    while copying.poll() is None:
        assert epoch() == expected
assert copying.returncode == 0
for index in pathlib.Path(dataset).glob("index-*"):
    index.write_bytes(b"")  # As `cp` leaves it for a moment.
assert epoch() == expected
"""


@pytest.mark.slow
@pytest.mark.parametrize("smallest_shared", [0, 10**9])
def test_training_survives_copies_of_the_same_dataset_over_it(stored, own_copy, smallest_shared):
    result = python("-c", COPY_OVER, stored(), own_copy(), smallest_shared)
    assert result.returncode == 0, result.stderr
