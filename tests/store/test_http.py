"""Servers that stall, fail or refuse, and URLs that carry a secret."""

import csv
import json
import logging
import pickle
import shutil
import time
import warnings

import numpy as np
import pytest

import feedline
from feedline.utils.url import Url
from tests import corpora
from tests.support import build, cli_in_process, epoch_of, flip_byte, needs, pipeline_for, shards_of
from tests.web import WebServer

BATCHES = {"batch": {"size": 4, "buckets": 3}}
# aiohttp would rewrite these escapes, and fsspec would split at the colons.
QUERY = "se=2030-01-01T00%3A00Z&sig=SECRET%2Fa%7E%2B%3D&ip=::1"
RENEWED = "se=2031-01-01T00%3A00Z&sig=SECRET2"


@pytest.fixture
def server(stored, tmp_path):
    needs("aiohttp")
    shutil.copytree(stored(), tmp_path / "www/shards")
    with WebServer(tmp_path / "www") as server:
        yield server


@pytest.fixture(params=["http", "s3"])
def url(request, server, monkeypatch):
    """The dataset. To read an object, S3's client needs no more than a web server."""
    if request.param == "http":
        yield f"{server.url}/shards"
        return
    system = needs("s3fs").S3FileSystem
    (server.folder / "bucket").symlink_to(server.folder)
    settings = {"ENDPOINT_URL": server.url, "EC2_METADATA_DISABLED": "true"}
    for name, value in (settings | {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("AWS_MAX_ATTEMPTS", raising=False)
    system.clear_instance_cache()  # An instance keeps the endpoint that it began with.
    yield "s3://bucket/shards"
    system.clear_instance_cache()


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr("feedline.utils.file_systems._SHORTEST_TIMEOUT", 0)


def builder_at(url, tmp_path, retry_seconds=30, **more):
    storage = {"cache": tmp_path / "cache", "retry_seconds": retry_seconds}
    return feedline.DatasetBuilder({"dataset": url, "storage": storage, "pipeline": BATCHES, **more})


def test_a_server_that_stalls_on_the_manifest_is_waited_for_once(server, url, tmp_path, short_timeouts):
    server.before_headers = lambda name: server.stall()
    with pytest.raises(feedline.SetupError, match=r"shards/manifest.json has not answered for 0.5 s \(timed out\)"):
        builder_at(url, tmp_path, 0.5).prepare()
    assert len(server.requests) <= 2  # A HEAD, and a GET that is dropped at once.


@pytest.mark.parametrize("when", ["before_headers", "mid_body"])
def test_a_server_that_stalls_on_the_shards_is_named(server, url, tmp_path, request, when):
    def half(name, content):
        yield content[: len(content) // 2]
        server.stall()

    builder = builder_at(url, tmp_path, 0.5)
    with builder.pipeline() as pipeline:
        request.getfixturevalue("short_timeouts")
        if when == "mid_body":
            server.pieces = half
        else:
            server.before_headers = lambda name: server.stall()
        with pytest.raises(feedline.SetupError, match=r"\.arrow has not answered for 0.5 s \(timed out\)"):
            next(iter(pipeline))


def test_a_stalled_connection_is_replaced_long_before_retry_seconds(server, url, monkeypatch):
    monkeypatch.setattr("feedline.utils.file_systems._LONGEST_TIMEOUT", 0.3)
    server.before_headers = lambda name: server.stall() if len(server.requests) == 1 else None
    manifest = (Url(url).with_retry_seconds(600) / "manifest.json").read_bytes()
    assert manifest == (server.folder / "shards/manifest.json").read_bytes()


def test_a_slow_download_is_not_cut_off_and_is_retried_if_it_then_breaks(server, url, short_timeouts):
    def trickle(name, content):
        if len(server.downloads()) > 1:
            yield content
            return
        for start in range(60):
            time.sleep(0.02)
            yield content[start : start + 1]
        reached_the_end.append(name)
        raise ConnectionAbortedError

    reached_the_end = []
    server.pieces = trickle
    shard = shards_of(server.folder / "shards")[0]
    chunks = (Url(url).with_retry_seconds(0.8) / shard.name).chunks(shard.stat().st_size)
    assert b"".join(chunks) == shard.read_bytes()
    assert reached_the_end
    assert len(server.downloads()) == 2


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (503, r"manifest.json has been unavailable for 0.2 s \(HTTP 503"),
        (429, r"manifest.json has been unavailable for 0.2 s \(HTTP 429"),
        (403, r"access to \S+manifest.json is refused \(HTTP 403"),
        (401, r"access to \S+manifest.json is refused \(HTTP 401"),
    ],
)
def test_a_failing_server_is_not_taken_for_a_missing_dataset(server, url, corpus, tmp_path, status, message):
    server.before_headers = lambda name: status
    builder = builder_at(url, tmp_path, 0.2, preprocess={"source": corpus})
    for call in (builder.prepare, builder.pipeline):
        with pytest.raises(feedline.SetupError, match=message):
            call()
    with pytest.raises(feedline.SetupError, match=f"HTTP {status}"):
        builder.prepare(update=True)
    assert f"HTTP {status}" in cli_in_process("inspect", url, "--set", "storage.retry_seconds=0", status=3).stderr


def test_a_passing_503_is_retried(server, url, corpus, tmp_path):
    server.before_headers = lambda name: 503 if len(server.requests) <= 3 else None
    assert len(builder_at(url, tmp_path).prepare()) == 35


@pytest.mark.parametrize("status", [404, 410])
def test_only_these_mean_that_there_is_no_dataset(server, status):
    server.before_headers = lambda name: status
    assert not Url(f"{server.url}/shards/manifest.json").exists()
    with pytest.raises(feedline.ConfigError, match="is not a dataset"):
        feedline.Dataset.open(f"{server.url}/shards")


def test_an_empty_shard_is_damaged_and_not_a_failing_server(server, tmp_path):
    shard = shards_of(server.folder / "shards")[0]
    shard.write_bytes(b"")
    with pytest.raises(feedline.DataError, match=f"{shard.name} is damaged"):
        list(builder_at(f"{server.url}/shards", tmp_path, 0).prepare())


def signed(server, name, query=QUERY):
    server.query = query
    server.user = "SECRETuser:SECRET/word"
    return f"{server.url.replace('://', '://SECRETuser:SECRET%2Fword@')}/{name}?{query}"


def files_with_secrets(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [path for path in files if "SECRET" in str(path.relative_to(folder)) or b"SECRET" in path.read_bytes()]


def test_a_signed_dataset_is_served_and_resumes_from_the_cache_with_a_new_signature(server, stored, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    builder = builder_at(signed(server, "shards"), tmp_path)
    dataset = builder.prepare()
    with builder.pipeline() as pipeline:
        assert epoch_of(pipeline) == epoch_of(pipeline_for(stored()))
        state = pipeline.state_dict()
        shown = [repr(dataset), repr(pipeline), repr(builder._config), str(pipeline.stats()), json.dumps(state)]
    np.testing.assert_equal(pickle.loads(pickle.dumps(dataset))[0], dataset[0])
    for command in ("inspect", "verify"):
        shown.append(cli_in_process(command, builder.config["dataset"], "--json").stdout)
    assert f"{server.url}/shards" in shown[0]
    assert f"{server.url}/shards" in caplog.text
    assert "SECRET" not in "".join([*shown, caplog.text])
    assert not files_with_secrets(tmp_path / "cache")

    before = server.downloads(".arrow")
    with builder_at(signed(server, "shards", RENEWED), tmp_path).pipeline() as pipeline:
        pipeline.load_state_dict(state)
        assert epoch_of(pipeline)
    assert server.downloads(".arrow") == before


@pytest.mark.parametrize("fault", [400, 403, 404, 503, "closed", "as a local path", "as a source", "bad port"])
def test_no_error_shows_a_secret(server, tmp_path, fault):
    url = signed(server, "shards")
    more = {}
    if isinstance(fault, int):
        server.before_headers = lambda name: fault
    elif fault == "closed":
        server.__exit__()
    elif fault == "as a local path":
        more = {"storage": {"cache": url}}
    elif fault == "as a source":
        more = {"dataset": tmp_path / "out", "preprocess": {"source": signed(server, "absent.tar")}}
    else:
        url = url.replace("%2Fword", "/word")
    with pytest.raises(feedline.FeedlineError) as caught:
        builder_at(url, tmp_path, 0, **more).prepare(workers=0) if more else builder_at(url, tmp_path, 0).pipeline()
    assert server.url in str(caught.value)
    assert "SECRET" not in f"{caught.value} {caught.value!r}"


@pytest.mark.parametrize("source", ["in", "in/list.csv", "packed/a.tar.gz", "zip"])
def test_a_signed_source_is_read_and_stays_fresh_with_a_new_signature(server, tmp_path, source):
    def config(query):
        query = query.replace("::", "") if source == "zip" else query  # In a chain, it has to be escaped.
        url = f"zip://::{signed(server, 'packed/a.zip', query)}" if source == "zip" else signed(server, source, query)
        return {"dataset": tmp_path / "out", "preprocess": {"source": url, "speech": {"store": "pcm"}}}

    truth = corpora.expected(corpora.table(server.folder / "in"))
    for kind in ("gztar", "zip"):
        shutil.make_archive(server.folder / "packed/a", kind, server.folder / "in")
    with warnings.catch_warnings(action="ignore"):
        assert corpora.contents(feedline.DatasetBuilder(config(QUERY)).prepare(workers=0)) == truth
    with warnings.catch_warnings(action="error"):
        feedline.DatasetBuilder(config(RENEWED)).prepare()
    assert not files_with_secrets(tmp_path / "out")


def test_a_list_may_name_signed_urls_and_rejections_hide_their_secrets(server, corpus, tmp_path):
    folder = shutil.copytree(corpus / "1/7", server.folder / "in")
    (folder / "1-7-0000.flac").rename(folder / "a #1?.flac")
    flip_byte(folder / "1-7-0001.flac", 3000)
    names = ["a%20%231%3F", "1-7-0001", "1-7-0002", "absent"]
    with (folder / "list.csv").open("w") as file:
        csv.writer(file).writerows([("audio", "text"), *((signed(server, f"in/{name}.flac"), "a") for name in names)])
    with pytest.warns(feedline.FeedlineWarning) as warned:
        dataset = build(signed(server, "in/list.csv"), tmp_path / "out", 0, max_rejected="50%")
    assert len(dataset) == 2
    rejected = (tmp_path / "out/rejected.jsonl").read_text()
    assert all(f"{server.url}/in/{name}.flac" in rejected for name in names[1::2])
    assert "SECRET" not in "".join(str(each.message) for each in warned)
    assert not files_with_secrets(tmp_path / "out")


def test_sources_that_differ_only_in_their_query_are_both_downloaded(server, tmp_path):
    def with_next_version(name, content):
        yield (server.folder / f"{len(server.downloads())}.npy").read_bytes()

    for name, value in (("a", 0), ("1", 1), ("2", 2)):
        np.save(server.folder / f"{name}.npy", np.full(50, float(value)))
    server.pieces = with_next_version
    sources = [{"path": f"{server.url}/a.npy?version={number}", "name": f"v{number}"} for number in (1, 2)]
    feedline.DatasetBuilder({"dataset": tmp_path / "out", "preprocess": {"source": sources}}).prepare(workers=0)
    assert server.downloads() == ["/a.npy"] * 2


def test_a_signature_for_one_file_is_enough_for_a_file_that_holds_its_audio(server, corpus, tmp_path):
    pyarrow = needs("pyarrow")
    audio = [{"path": path.name, "bytes": path.read_bytes()} for path in sorted(corpus.glob("1/7/*.flac"))]
    table = pyarrow.table({"name": [each["path"] for each in audio], "audio": audio, "text": ["a"] * len(audio)})
    needs("pyarrow.parquet").write_table(table, server.folder / "a.parquet", compression="none")
    server.before_headers = lambda name: None if name == "/a.parquet" else 403
    with warnings.catch_warnings(action="ignore"):
        assert len(build(signed(server, "a.parquet"), tmp_path / "out", 0)) == len(audio)


def test_a_question_mark_is_a_wildcard_or_part_of_a_name_unless_it_starts_a_query(server, stored, tmp_path):
    for source, message in [
        (f"{server.url}/shard-?.tar", "starts a query"),
        (f"{server.url}/*.tar?sig=SECRET", r"\*.tar is a glob"),
        (f"{server.url}/a.tar?sig=SECRET*", "a.tar does not exist. Check"),
        (f"file://{tmp_path}/shard-?.tar", r"shard-\?.tar is a glob"),
    ]:
        with pytest.raises(feedline.ConfigError, match=message):
            build(source, tmp_path / "out", 0)
    (tmp_path / "a?b=c").symlink_to(stored())
    assert len(list(feedline.Dataset.open(f"file://{tmp_path}/a?b=c"))) == 35


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://token@host/a/?sig=x#y", "https://host/a/b"),
        ("https://me:p@ss@[::1]:8000/a@b?x", "https://[::1]:8000/a@b/b"),
        ("sftp://me:word@host:22/a", "sftp://host:22/a/b"),
        ("abfs://container@account.net/a?sig=x", "abfs://container@account.net/a/b"),
        ("s3://bucket/why?", "s3://bucket/why?/b"),
        ("zip://a::https://me:word@host/z.zip?sig=x", "zip://a/b::https://host/z.zip"),
    ],
)
def test_what_is_shown_of_a_url(text, shown):
    assert str(Url(text) / "b") == shown
    assert Url(text) / "b" == Url(shown)
