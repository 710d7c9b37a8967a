"""Sources and datasets on a real S3 server."""

import json
import pickle
import shutil
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import feedline
from feedline.config.load import load_config
from feedline.preprocess.job import Job
from tests import corpora
from tests.support import (
    as_bytes,
    build,
    cli,
    epoch_of,
    eventually,
    flip_byte,
    manifest_of,
    pipeline_for,
    shards_of,
    write_librispeech,
)
from tests.volumes import write_scans

WINDOWED = {"batch": {"size": 4, "buckets": 2}, "shuffle_window": 3}
RANK = """
import json, sys, feedline
pipeline = feedline.DatasetBuilder(json.loads(sys.argv[1])).pipeline(rank=int(sys.argv[2]), world_size=2)
for batch in pipeline:
    print(batch["index"].tolist(), float(batch["features"].sum()), flush=True)
    input()
"""


@pytest.fixture(scope="module")
def many_shards(tmp_path_factory):
    root = tmp_path_factory.mktemp("many")
    write_librispeech(root / "in", 10, 30)
    build(root / "in", root / "out", shard_size="180kB", splits={"validation": "10-*"})
    assert len(shards_of(root / "out")) > 24
    return root / "out"


def config_for(url, cache, size="2MB", **pipeline):
    return {
        "dataset": url,
        "storage": {"cache": str(cache), "cache_size": size, "retry_seconds": 30},
        "pipeline": pipeline,
    }


def cached_bytes(cache):
    for _ in range(100):
        try:
            sizes = {path: path.stat().st_size for path in cache.glob("files/*")}
            if all(path.exists() for path in sizes):
                return sum(sizes.values())
        except FileNotFoundError:
            continue
    raise AssertionError("the cache never held still")


def train_shards(dataset):
    return sorted(path.name for path in shards_of(dataset) if path.name.startswith("train"))


def test_from_a_bucket_to_a_bucket_the_shards_are_a_local_runs_and_an_update_fetches_little(s3, corpus, tmp_path):
    flip_byte(corpus / "2/7/2-7-0003.flac", 3000)
    settings = {"shard_size": "100kB", "max_rejected": "5%", "format": "tfrecord"}
    source, out = s3.url(corpus), s3.url()
    with pytest.warns(feedline.FeedlineWarning, match=f"{source}/2/7/2-7-0003.flac: "):
        dataset = build(source, out, **settings)
    with warnings.catch_warnings(action="ignore"):
        local = build(corpus, tmp_path / "local", **settings)
    assert all(s3.system.cat(f"{out}/{path.name}") == path.read_bytes() for path in (tmp_path / "local").glob("*-*"))
    np.testing.assert_equal(pickle.loads(pickle.dumps(dataset))[7], local[7])

    config = {"dataset": out, "preprocess": {"source": source, **settings}}
    with warnings.catch_warnings(action="error"):
        feedline.DatasetBuilder(config).prepare()
    before = len(s3.downloads(source, ".flac"))
    s3.system.put(str(corpus / "2/7/2-7-0002.flac"), f"{source}/2/7/2-7-0003.flac")
    with pytest.warns(feedline.FeedlineWarning, match="stale"):
        feedline.DatasetBuilder(config).prepare()
    assert Job(load_config(config), workers=0).run().converted == len(s3.downloads(source, ".flac")) - before == 1

    shard = shards_of(tmp_path / "local")[1]
    s3.system.pipe(f"{out}/{shard.name}", shard.read_bytes()[::-1])
    assert f"{out}/{shard.name} is damaged" in cli("verify", out, status=1).stdout
    Job(load_config(config), workers=0, prune=True).run()
    assert s3.system.cat(f"{out}/{shard.name}") == shard.read_bytes()
    assert len(s3.system.glob(f"{out}/index-*")) == 1


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
def test_manifests_archives_and_volumes_behind_urls(s3, tmp_path):
    truth, pcm = corpora.expected(corpora.table(tmp_path / "in")), {"speech": {"store": "pcm"}}
    shutil.make_archive(tmp_path / "packed/a", "gztar", tmp_path / "in")
    url, listing = s3.url(tmp_path / "in"), (tmp_path / "in/list.csv").read_text()
    s3.system.pipe(f"{url}/list.csv", listing.replace("wav/b", f"{url}/wav/b").encode())
    for number, source in enumerate(
        [
            f"{url}/list.csv",
            f"{s3.url(tmp_path / 'packed')}/a.tar.gz",
            f"zip://::{shutil.make_archive(tmp_path / 'z', 'zip', tmp_path / 'in')}",
        ]
    ):
        assert corpora.contents(build(source, tmp_path / f"out{number}", 0, **pcm)) == truth

    s3.system.pipe(f"{url}/list.csv", listing.replace("wav/b", f"{tmp_path}/in/wav/b").encode())
    with pytest.raises(feedline.DataError, match=f"line 4 of {url}/list.csv, and was not found inside the source"):
        build(f"{url}/list.csv", tmp_path / "escape", 0)

    scans = write_scans(tmp_path / "scans")
    remote = build(scans | {"path": s3.url(scans["path"])}, f"file://{tmp_path}/volumes", 0)
    np.testing.assert_equal(list(remote), list(build(scans, tmp_path / "local")))


def test_a_prefix_that_is_not_a_dataset_is_never_written_to(s3, corpus):
    url = s3.url(corpus / "1")
    before = s3.system.find(url)
    for place in (url, f"{url}/7/1-7.trans.txt"):
        with pytest.raises(feedline.ConfigError, match="not a feedline dataset"):
            build(corpus, place)
    with pytest.raises(feedline.ConfigError, match="is not a dataset"):
        feedline.Dataset.open(url)
    assert s3.system.find(url) == before


def test_machines_that_share_no_disk_prepare_once_and_a_dead_ones_lease_runs_out(s3, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.preprocess.execution.locks._HEARTBEAT_SECONDS", 0.2)
    out = s3.url()
    s3.system.pipe(f"{out}/.feedline/job.lease", b"another machine\n1")
    jobs = [
        Job(
            load_config({"dataset": out, "preprocess": {"source": corpus}, "storage": {"cache": tmp_path / name}}),
            workers=0,
        )
        for name in "abc"
    ]
    with ThreadPoolExecutor(3) as threads:
        summaries = list(threads.map(Job.run_if_missing, jobs))
    assert [summary.converted for summary in summaries if summary] == [35]


def test_a_small_cache_fetches_each_shard_once_an_epoch_and_keeps_its_limit(s3, many_shards, tmp_path):
    url, expected = s3.url(many_shards), pipeline_for(many_shards, **WINDOWED)
    assert sum(path.stat().st_size for path in shards_of(many_shards)) > 2 * 2e6
    with feedline.DatasetBuilder(config_for(url, tmp_path, **WINDOWED)).pipeline() as pipeline:
        for epoch in (1, 2):
            for ours, local in zip(pipeline, expected, strict=True):
                assert as_bytes(ours) == as_bytes(local)
                assert cached_bytes(tmp_path) <= 2e6
                time.sleep(0.01)
            # The next epoch's first shards are on their way, and one that ends an epoch may also start the next.
            fetched, shards = s3.downloads(url, ".arrow"), train_shards(many_shards)
            assert set(fetched) == set(shards)
            assert len(fetched) <= epoch * len(shards) + 12
        stats = pipeline.stats().to_dict()
    assert stats["queues"]["cache"]["mean_depth"] > 1
    assert "fetch" in stats["stages"]


def test_ranks_share_one_cache(s3, many_shards, tmp_path):
    config = json.dumps(config_for(url := s3.url(many_shards), tmp_path, **WINDOWED))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, "-c", RANK, config, "0"], **pipes) as first,
        subprocess.Popen([sys.executable, "-c", RANK, config, "1"], **pipes) as second,
    ):
        local = [list(pipeline_for(many_shards, rank=rank, world_size=2, **WINDOWED)) for rank in (0, 1)]
        for step, batches in enumerate(zip(*local, strict=True)):
            for rank, batch in zip((first, second), batches, strict=True):
                assert rank.stdout.readline() == f"{batch['index'].tolist()} {float(batch['features'].sum())}\n"
            if step == len(local[0]) // 3:  # Nothing of the next epoch is near yet.
                fetched = s3.downloads(url, ".arrow")
                assert len(fetched) == len(set(fetched)) > 10
            assert cached_bytes(tmp_path) <= 2e6
            for rank in (first, second):
                print(file=rank.stdin, flush=True)
    assert len(s3.downloads(url, ".arrow")) <= len(train_shards(many_shards)) + 12


def test_a_server_that_stops_and_starts_mid_epoch_changes_no_batch(s3, many_shards, tmp_path):
    batches, config = [], config_for(s3.url(many_shards), tmp_path, **WINDOWED)
    with feedline.DatasetBuilder(config).pipeline() as pipeline:
        loop = iter(pipeline)
        batches += [as_bytes(next(loop)) for _ in range(3)]
        s3.command("stop")
        try:
            trainer = threading.Thread(target=lambda: batches.extend(map(as_bytes, loop)))
            trainer.start()
            trainer.join(3)
            assert trainer.is_alive()
        finally:
            s3.command("start")
        trainer.join()
        assert pipeline.stats().to_dict()["slow_stage"] == "fetch"
    assert batches == epoch_of(pipeline_for(many_shards, **WINDOWED))


@pytest.mark.parametrize("damage", [lambda content: content[:-1] + b"?", lambda content: b""])
def test_a_damaged_object_is_named_and_the_loop_goes_on_once_it_is_mended(s3, many_shards, tmp_path, damage):
    config = config_for(url := s3.url(many_shards), tmp_path, **WINDOWED)
    config["storage"]["retry_seconds"] = 0.3
    shard, batches = shards_of(many_shards)[5], []
    s3.system.pipe(f"{url}/{shard.name}", damage(shard.read_bytes()))
    with feedline.DatasetBuilder(config).pipeline() as pipeline:
        with pytest.raises(feedline.DataError, match=f"{url}/{shard.name} is damaged: its checksum"):
            batches.extend(map(as_bytes, pipeline))
        s3.system.put(str(shard), f"{url}/{shard.name}")
        assert batches + epoch_of(pipeline) == epoch_of(pipeline_for(many_shards, **WINDOWED))


def test_a_cache_too_small_for_the_order_warns_and_one_too_small_for_a_batch_refuses(many_shards, tmp_path):
    plain = {"batch": {"size": 4, "buckets": 3}}
    builder = feedline.DatasetBuilder(config_for(f"file://{many_shards}", tmp_path, "900kB", **plain))
    with pytest.warns(feedline.FeedlineWarning, match="fetched again and again.*shuffle_window"):
        assert epoch_of(builder.pipeline()) == epoch_of(pipeline_for(many_shards))
    assert epoch_of(builder.pipeline("validation")) == epoch_of(pipeline_for(many_shards, "validation"))
    with warnings.catch_warnings(action="ignore"), pytest.raises(feedline.ConfigError, match="needed at once"):
        list(
            feedline.DatasetBuilder(config_for(f"file://{many_shards}", tmp_path / "tiny", "200kB", **plain)).pipeline()
        )


def test_the_cache_recovers_from_what_a_dead_process_left_and_spares_other_files(many_shards, tmp_path):
    (files := tmp_path / "files").mkdir()
    first, second = (shard["sha256"] for shard in manifest_of(many_shards)["shards"][:2])
    for name, size in ((f"{first}.part", 9), (second, 9), ("0" * 64 + ".part", 1_900_000), ("mine", 1)):
        (files / name).write_bytes(bytes(size))
    with feedline.DatasetBuilder(config_for(f"file://{many_shards}", tmp_path, **WINDOWED)).pipeline() as pipeline:
        assert epoch_of(pipeline) == epoch_of(pipeline_for(many_shards, **WINDOWED))
    eventually(lambda: not list(files.glob("*.part")))
    assert (files / "mine").exists()


def test_every_kind_is_served_from_a_url(scans, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(200.0))
    build(tmp_path / "a.npy", tmp_path / "series", splits={"validation": "20%"})
    cases = [
        (scans(), {"patch": {"size": 5, "foreground": 0.5}}),
        (tmp_path / "series", {"window": {"length": 9, "lead_in": True}}),
    ]
    for dataset, settings in cases:
        for split in ("validation", "train"):
            assert epoch_of(pipeline_for(f"file://{dataset}", split, **settings)) == epoch_of(
                pipeline_for(dataset, split, **settings)
            )
    seen = [
        feedline.DatasetBuilder({"dataset": place, "environment": {"crop": 5}}).environment().reset()[0]
        for place in (scans(), f"file://{scans()}")
    ]
    np.testing.assert_equal(*seen)


@pytest.mark.parametrize(
    ("url", "message"), [("nonsense://a/b", "Check how it begins"), ("file:///absent", "is not a dataset")]
)
def test_a_wrong_url(url, message):
    assert message in cli("inspect", url, status=2).stderr
