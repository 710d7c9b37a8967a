"""The disk cache under forks, few descriptors, NFS's rules for locks, several users, and deletion."""

import contextlib
import errno
import fcntl
import gc
import hashlib
import multiprocessing
import os
import re
import resource
import shutil
import tempfile
import threading
import warnings
from concurrent.futures import Future
from pathlib import Path

import pytest

import feedline
from feedline.config.storage import StorageSettings
from feedline.runtime.fetch_ahead import FetchAhead
from feedline.store.cache import Cache
from feedline.store.cache_locks import CacheLocks
from feedline.store.manifest import StoredFile
from feedline.utils.url import Url
from tests.support import as_bytes, epoch_of, eventually, manifest_of, needs, pipeline_for
from tests.web import WebServer

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")

SIZE = 1000
TIMEOUT = 60
FORK = multiprocessing.get_context("fork")
BATCHES = {"batch": {"size": 4, "buckets": 3}}


def remotes_in(folder, count, url=None):
    folder.mkdir(exist_ok=True)
    remotes = []
    for number in range(count):
        content = b"%*d" % (SIZE, number)
        (folder / f"{number}.bin").write_bytes(content)
        file = StoredFile(name=f"{number}.bin", bytes=SIZE, sha256=hashlib.sha256(content).hexdigest())
        remotes.append((Url(url or f"file://{folder}"), file))
    return remotes


def cache_in(folder, files, retry_seconds=0):
    return Cache(StorageSettings(cache=folder, cache_size=files * SIZE, retry_seconds=retry_seconds))


def use(cache, *remotes):
    with cache.pinned(remotes):
        return [int(cache.path_of(file).read_bytes()) for _, file in remotes]


def cached(cache, remotes):
    return [number for number, (_, file) in enumerate(remotes) if cache.path_of(file).exists()]


def in_thread(function, *arguments):
    """A daemon, so that a test that hangs still ends."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@contextlib.contextmanager
def child(function):
    """Runs the function in a forked process. Yields a call that waits for its result, or for its error's message."""
    ours, theirs = FORK.Pipe()

    def run():
        try:
            theirs.send(function())
        except Exception as error:
            theirs.send(f"{type(error).__name__}: {error}")
        theirs.recv()

    process = FORK.Process(target=run)
    process.start()
    try:
        yield lambda: ours.recv() if ours.poll(TIMEOUT) else "the child hangs"
    finally:
        process.kill()
        process.join()


def in_child(function):
    with child(function) as result:
        return result()


@contextlib.contextmanager
def held_download(server, name):
    """The server holds that file back until the block ends. Yields a call that waits for it to be asked for."""
    asked = threading.Event()
    released = threading.Event()

    def hold(path):
        if path == f"/{name}":
            asked.set()
            released.wait()

    server.before_headers = hold
    try:
        yield lambda: eventually(asked.is_set)
    finally:
        released.set()


@pytest.fixture
def remotes(tmp_path):
    return remotes_in(tmp_path / "remote", 6)


@pytest.fixture
def server(tmp_path):
    needs("aiohttp")
    with WebServer(tmp_path / "remote") as server:
        yield server


def test_a_pool_forked_during_a_download_keeps_no_lock(server, tmp_path):
    remotes = remotes_in(server.folder, 2, server.url)
    cache = cache_in(tmp_path, 2, TIMEOUT)
    with contextlib.ExitStack() as stack:
        with held_download(server, "0.bin") as wait_until_asked:
            first = in_thread(use, cache, remotes[0])
            wait_until_asked()
            stack.enter_context(FORK.Pool(1))
        assert first.result(TIMEOUT) == [0]
        assert in_thread(use, cache, *remotes).result(TIMEOUT) == [0, 1]


def test_a_child_forked_during_a_download_can_use_the_cache_and_shares_that_download(server, tmp_path):
    remotes = remotes_in(server.folder, 2, server.url)
    cache = cache_in(tmp_path, 2, TIMEOUT)
    with contextlib.ExitStack() as stack:
        with held_download(server, "0.bin") as wait_until_asked:
            first = in_thread(use, cache, remotes[0])
            wait_until_asked()
            result = stack.enter_context(child(lambda: use(cache, *remotes)))
        assert result() == [0, 1]
    assert first.result(TIMEOUT) == [0]
    assert server.downloads() == ["/0.bin", "/1.bin"]


def test_a_child_that_downloads_leaves_its_parents_connections_open(server):
    url = remotes_in(server.folder, 1, server.url)[0][0].with_retry_seconds(0) / "0.bin"
    assert int(url.read_bytes()) == 0
    assert in_child(lambda: (int(url.read_bytes()), gc.collect())[0]) == 0
    assert int(url.read_bytes()) == 0


def test_a_child_keeps_no_pin_of_its_parent(remotes, tmp_path):
    cache = cache_in(tmp_path, 1)
    with contextlib.ExitStack() as stack:
        with cache.pinned(remotes[:1]):
            assert stack.enter_context(child(lambda: "idle"))() == "idle"
        assert use(cache, remotes[1]) == [1]


def test_a_child_that_leaves_an_inherited_block_releases_neither_its_own_pin_nor_its_parents(remotes, tmp_path):
    cache = cache_in(tmp_path, 1)

    def leave_and_evict():
        inherited.close()
        return use(cache, remotes[1])

    def pin_and_leave():
        own.enter_context(cache.pinned(remotes[:1]))
        inherited.close()

    with contextlib.ExitStack() as inherited, contextlib.ExitStack() as own:
        inherited.enter_context(cache.pinned(remotes[:1]))
        assert "full of files that are in use" in in_child(leave_and_evict)
        with child(pin_and_leave) as result:
            assert result() is None
            inherited.close()
            with pytest.raises(feedline.SetupError, match="full of files that are in use"):
                use(cache, remotes[1])
    assert use(cache, remotes[1]) == [1]


def test_a_child_forked_while_a_thread_takes_a_lock_does_not_wait_for_that_thread(remotes, tmp_path, monkeypatch):
    cache = cache_in(tmp_path, 2)
    use(cache, remotes[0])
    inside = threading.Event()
    forked = threading.Event()
    lockf = fcntl.lockf

    def pause_once(*arguments):
        if not inside.is_set():
            inside.set()
            forked.wait()
        return lockf(*arguments)

    monkeypatch.setattr(fcntl, "lockf", pause_once)
    reading = in_thread(use, cache, remotes[0])
    eventually(inside.is_set)
    try:
        assert in_child(lambda: use(cache, *remotes[:2])) == [0, 1]
    finally:
        forked.set()
    assert reading.result(TIMEOUT) == [0]


@pytest.mark.slow
def test_a_child_can_close_a_pipeline_whose_threads_were_busy_at_the_fork(stored, tmp_path):
    config = {"dataset": f"file://{stored()}", "storage": {"cache": tmp_path}, "pipeline": BATCHES}
    inside = threading.Event()
    forked = threading.Event()
    with feedline.DatasetBuilder(config).pipeline() as pipeline:
        next(iter(pipeline))

        def hold():
            with pipeline._loader._ahead._changed:
                inside.set()
                forked.wait()

        in_thread(hold)
        eventually(inside.is_set)
        try:
            assert in_child(pipeline.close) is None
        finally:
            forked.set()


def test_threads_that_queue_for_a_failing_server_fail_together_and_may_try_again(server, tmp_path, monkeypatch):
    def fail_once_all_are_waiting(name):
        eventually(lambda: len(waiting) == len(remotes))
        return 503

    remotes = remotes_in(server.folder, 3, server.url)
    cache = cache_in(tmp_path, 3)
    waiting = []
    turn = CacheLocks.turn
    monkeypatch.setattr(CacheLocks, "turn", lambda *given: waiting.append(True) or turn(*given))
    server.before_headers = fail_once_all_are_waiting
    for thread in [in_thread(use, cache, remote) for remote in remotes]:
        with pytest.raises(feedline.SetupError, match="HTTP 503"):
            thread.result(TIMEOUT)
    assert len(server.requests) == 1
    server.before_headers = lambda name: None
    assert use(cache, *remotes) == [0, 1, 2]


def lower_descriptor_limit(limit):
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


@pytest.mark.slow
def test_1500_files_are_pinned_and_wanted_with_a_few_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    *remotes, extra = remotes_in(tmp_path / "remote", 1501)
    cache = cache_in(tmp_path, 1500)

    def hold_all():
        lower_descriptor_limit(len(os.listdir("/dev/fd")) + 20)
        for _, file in remotes:
            cache.mark_wanted(file)
        pins.enter_context(cache.pinned(remotes))
        return len(cached(cache, remotes))

    with contextlib.ExitStack() as pins, child(hold_all) as result:
        assert result() == 1500
        assert not cache.fetch(*extra, urgent=True)
    assert use(cache, extra) == [1500]


@pytest.mark.parametrize("job", ["pin", "fetch"])
def test_a_lack_of_descriptors_is_named(server, tmp_path, job):
    remote = remotes_in(server.folder, 1, server.url)[0]
    cache = cache_in(tmp_path, 1)

    def exhaust():
        remote[0].with_retry_seconds(0).entry()
        lower_descriptor_limit(0)
        return use(cache, remote) if job == "pin" else (Url(other.url) / "0.bin").read_bytes()

    with WebServer(server.folder) as other:
        message = in_child(exhaust)
    assert re.match("SetupError: .*file descriptors.*ulimit -n", message)


def test_a_full_cache_is_not_listed_for_each_download_and_evicts_the_oldest(tmp_path, monkeypatch):
    remotes = remotes_in(tmp_path / "remote", 100)
    old = [tmp_path / "files" / hashlib.sha256(b"%d" % number).hexdigest() for number in range(2000)]
    old[0].parent.mkdir()
    for number, path in enumerate(old):
        path.write_bytes(bytes(SIZE))
        os.utime(path, (number, number))
    listings = []
    for name in ("scandir", "listdir"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path, real=real: listings.append(path) or real(path))
    # Two, as in two processes: each must count what the other adds.
    caches = [cache_in(tmp_path, len(old) + 10) for _ in range(2)]
    for number, remote in enumerate(remotes):
        use(caches[number % 2], remote)
        if number == 5:
            os.utime(old[0])
    assert listings.count(old[0].parent) == 2
    assert [number for number, path in enumerate(old) if not path.exists()] == list(range(1, 91))
    assert len(cached(caches[0], remotes)) == 100


def test_a_wanted_file_is_evicted_only_for_an_urgent_one_and_last(remotes, tmp_path):
    cache = cache_in(tmp_path, 2)
    use(cache, *remotes[:2])
    with cache.mark_wanted(remotes[0][1]), cache.mark_wanted(remotes[2][1]):
        assert in_child(lambda: cache.fetch(*remotes[2], urgent=False)) is True
        assert cached(cache, remotes) == [0, 2]
        assert in_child(lambda: cache.fetch(*remotes[3], urgent=False)) is False
        assert cache.fetch(*remotes[3], urgent=True)


def test_a_discarded_file_is_fetched_again_though_it_is_pinned(remotes, tmp_path):
    cache = cache_in(tmp_path, 1)
    with cache.pinned(remotes[:1]):
        cache.path_of(remotes[0][1]).write_bytes(bytes(SIZE))
        assert in_child(lambda: cache.discard(remotes[0][1])) is None
        assert use(cache, remotes[0]) == [0]


def test_locks_keep_the_rules_of_nfs(remotes, tmp_path, monkeypatch):
    def as_on_nfs(lock):
        def checked(file, operation, *span):
            mode = fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE
            if operation & {os.O_RDONLY: fcntl.LOCK_EX, os.O_WRONLY: fcntl.LOCK_SH}.get(mode, 0):
                raise OSError(errno.EBADF, os.strerror(errno.EBADF))
            return lock(file, operation, *span)

        return checked

    for name in ("flock", "lockf"):
        monkeypatch.setattr(fcntl, name, as_on_nfs(getattr(fcntl, name)))
    cache = cache_in(tmp_path, 2)
    with cache.pinned(remotes[:1]):
        assert [use(cache, remote) for remote in remotes] == [[number] for number in range(6)]
    assert cached(cache, remotes) == [0, 5]


@pytest.fixture
def public_folder():
    if os.geteuid():
        pytest.skip("only root can act as other users")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Other users cannot enter pytest's own.
        os.chmod(folder, 0o755)
        yield Path(folder)


def as_user(user, function):
    def run():
        os.umask(0o022)
        os.setuid(user)
        return function()

    return in_child(run)


def test_users_share_a_cache_and_one_who_may_only_read_it_uses_what_it_holds(public_folder):
    remotes = remotes_in(public_folder / "remote", 4)
    use(cache_in(public_folder / "imports", 1), remotes[0])  # Other users may be unable to read Python's own files.
    cache = cache_in(public_folder, 2)
    cache.folder.mkdir()
    cache.folder.chmod(0o777)
    assert as_user(60001, lambda: use(cache, *remotes[:2])) == [0, 1]
    assert as_user(60002, lambda: use(cache, *remotes[1:3])) == [1, 2]
    assert cached(cache, remotes) == [1, 2]

    cache.folder.chmod(0o755)
    for path in cache.folder.iterdir():
        path.chmod(0o644)
    assert as_user(60003, lambda: use(cache, *remotes[1:3])) == [1, 2]
    assert "Permission denied" in as_user(60003, lambda: use(cache, remotes[3]))
    for path in cache.folder.glob("*.lock"):
        path.unlink()
    assert as_user(60003, lambda: use(cache, *remotes[1:3])) == [1, 2]


def test_the_folder_of_an_earlier_release_is_used_as_it_is(server, tmp_path):
    remotes = remotes_in(server.folder, 2, server.url)
    cache = cache_in(tmp_path, 2)
    first, second = (cache.path_of(file) for _, file in remotes)
    cache.folder.mkdir()
    shutil.copy(server.folder / "0.bin", first)
    second.with_suffix(".part").write_bytes(bytes(SIZE))
    for name in ("lock", "turn", f"{first.name}.wanted"):
        (cache.folder / name).touch()
    assert use(cache, *remotes) == [0, 1]
    assert server.downloads() == ["/1.bin"]
    assert not [*cache.folder.glob("*.part"), *cache.folder.glob("*.wanted")]


def test_a_download_outlives_the_deletion_of_the_folder(server, tmp_path):
    remotes = remotes_in(server.folder, 2, server.url)
    cache = cache_in(tmp_path / "cache", 2, TIMEOUT)
    with held_download(server, "1.bin") as wait_until_asked:
        both = in_thread(use, cache, *remotes)
        wait_until_asked()
        shutil.rmtree(tmp_path / "cache")
    assert both.result(TIMEOUT) == [0, 1]


def test_pins_hold_again_after_the_folder_is_deleted(remotes, tmp_path):
    cache = cache_in(tmp_path / "cache", 2)
    with cache.pinned(remotes[:2]):
        shutil.rmtree(tmp_path / "cache")
        assert use(cache, remotes[0]) == [0]
        assert in_child(lambda: cache.fetch(*remotes[1], urgent=False)) is True
        assert in_child(lambda: cache.fetch(*remotes[2], urgent=True)) is False


def test_a_pipeline_fetches_ahead_again_after_the_folder_is_deleted(stored, tmp_path, monkeypatch):
    settings = {"batch": {"size": 1, "buckets": 1}, "prefetch": 1, "threads": 1}
    config = {"dataset": f"file://{stored()}", "storage": {"cache": tmp_path / "cache"}, "pipeline": settings}
    shards = [shard for shard in manifest_of(stored())["shards"] if shard["split"] == "train"]
    assert len(shards) > 3

    made = []
    monkeypatch.setattr(
        FetchAhead, "collate", lambda *given, real=FetchAhead.collate: (real(*given), made.append(True))[0]
    )

    def has_all():
        return all((tmp_path / "cache/files" / shard["sha256"]).exists() for shard in shards)

    with feedline.DatasetBuilder(config).pipeline() as pipeline:
        loop = iter(pipeline)
        batches = [as_bytes(next(loop))]
        eventually(lambda: has_all() and len(made) == 2)
        (tmp_path / "cache").rename(tmp_path / "deleted")
        batches.append(as_bytes(next(loop)))
        eventually(has_all, TIMEOUT)  # The one batch that is made now needs only one of them.
        batches += map(as_bytes, loop)
    assert batches == epoch_of(pipeline_for(stored(), **settings))


def test_a_rank_plans_to_fetch_and_needs_room_for_only_the_shards_of_its_own_groups(stored, tmp_path):
    settings = {"batch": {"size": 2, "buckets": 1}, "shard_groups": 2}
    shards = [shard for shard in manifest_of(stored())["shards"] if shard["split"] == "train"]
    fetched = []
    for rank in (0, 1):
        storage = {"cache": tmp_path / str(rank), "cache_size": sum(shard["bytes"] for shard in shards) - 1}
        with warnings.catch_warnings(action="ignore"):
            local = epoch_of(pipeline_for(stored(), rank=rank, world_size=2, **settings))
        builder = feedline.DatasetBuilder({"dataset": f"file://{stored()}", "storage": storage, "pipeline": settings})
        with warnings.catch_warnings(action="ignore"):
            warnings.filterwarnings("error", message=".*fetched again and again")
            pipeline = builder.pipeline(rank=rank, world_size=2)
            with pipeline:
                assert as_bytes(next(iter(pipeline))) == local[0]
                fetched.append(set(pipeline._loader._ahead._lifetimes(0).groups.tolist()))
    assert all(len(own) < len(shards) for own in fetched)
    assert len(fetched[0] | fetched[1]) == len(shards)
