"""Data that is already packed. Each format is written by its own library."""

import gzip
import json
import os
import shutil
import tarfile
import tracemalloc
import warnings

import numpy as np
import pytest

import feedline
from feedline.config.load import load_config
from feedline.preprocess.output.staleness import staleness
from feedline.preprocess.speech import packed_audio, utterances
from feedline.preprocess.speech.reading import audio_of, read_unit, target_of
from tests.preprocess.speech.listing import listed, summary_of
from tests.support import build, cli_in_process, flip_byte, needs, noise, python, rejections, write_audio

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_DATASETS_OFFLINE"] = "1"

WORDS = ("yes", "no", "maybe")
ROWS = [
    {"id": f"u{n}", "text": "Grüße," + " a" * n, "speaker": f"s{n % 2}", "word": WORDS[n % 3], "age": 20 + n}
    for n in range(6)
]
SPLITS = {"train": ROWS[:4], "test": ROWS[4:]}


def samples_of(row, clean=False):
    return noise(1600 + 160 * row["age"], [row["age"], clean])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    for split, rows in SPLITS.items():
        lines = [json.dumps(row | {"audio": f"{row['id']}.flac"}) for row in rows]
        (folder / f"{split}.jsonl").write_text("\n".join(lines))
        for row in rows:
            write_audio(folder / f"{row['id']}.flac", samples_of(row))
    return folder


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return {row["id"]: write_audio(folder / f"{row['id']}.flac", samples_of(row, True)) for row in ROWS}


def contents(source, out, workers=0):
    with warnings.catch_warnings(action="error", category=feedline.FeedlineWarning):
        dataset = build({"fields": ["word", "age"], **source}, out, workers, speech={"store": "pcm"})
    return sorted(({key: np.asarray(value).tolist() for key, value in each.items()} for each in dataset), key=str)


@pytest.fixture(scope="module")
def expected(plain, tmp_path_factory):
    examples = contents({"path": plain}, tmp_path_factory.mktemp("expected") / "out")
    assert {(each["id"], each["split"], each["word"]) for each in examples} >= {
        ("u1", "train", "no"),
        ("u5", "test", "maybe"),
    }
    return examples


def flac(plain, row):
    return (plain / f"{row['id']}.flac").read_bytes()


def write_tar(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    with needs("webdataset").TarWriter(str(path)) as writer:
        for sample in samples:
            writer.write(sample)
    return path


def write_webdataset(folder, plain, clean=None, suffix=".tar"):
    for split, rows in SPLITS.items():
        for start in range(0, len(rows), 2):
            samples = [
                {
                    "__key__": row["id"],
                    "txt": row["text"],
                    "json": {key: row[key] for key in ("speaker", "word", "age")},
                }
                | (
                    {"noisy.flac": flac(plain, row), "clean.flac": clean[row["id"]].read_bytes()}
                    if clean
                    else {"flac": flac(plain, row)}
                )
                for row in rows[start : start + 2]
            ]
            write_tar(folder / f"{split}-{start // 2:06}{suffix}", samples)


def write_shar(folder, plain, clean=None):
    lhotse = needs("lhotse")
    for split, rows in SPLITS.items():
        (folder / split).mkdir(parents=True)
        fields = {"recording": "flac", "word": "jsonl"} | ({"clean": "wav"} if clean else {})
        with needs("lhotse.shar").SharWriter(folder / split, fields, shard_size=2) as writer:
            for row in rows:
                cut = lhotse.Recording.from_file(plain / f"{row['id']}.flac").to_cut()
                labels = {"text": row["text"], "speaker": row["speaker"]}
                cut.supervisions = [lhotse.SupervisionSegment(row["id"], cut.recording_id, 0, cut.duration, **labels)]
                cut.custom = {"word": row["word"], "age": row["age"]}
                cut.custom |= {"clean": lhotse.Recording.from_file(clean[row["id"]])} if clean else {}
                writer.write(cut.with_id(row["id"]))


def write_huggingface(folder, plain, clean=None, as_samples=False):
    datasets = needs("datasets")
    parts = {}
    for split, rows in SPLITS.items():
        columns = {key: [row[key] for row in rows] for key in ("text", "speaker", "age")}
        columns["word"] = [WORDS.index(row["word"]) for row in rows]
        files = {"sound": [str(plain / f"{row['id']}.flac") for row in rows]}
        files |= {"clean": [str(clean[row["id"]]) for row in rows]} if clean else {}
        if as_samples:
            files = {}
            columns["id"] = [row["id"] for row in rows]
            columns["audio"] = [{"array": (samples_of(row) / 32768).tolist(), "sampling_rate": 16000} for row in rows]
        parts[split] = datasets.Dataset.from_dict(columns | files).cast_column("word", datasets.ClassLabel(names=WORDS))
        for name in files:
            parts[split] = parts[split].cast_column(name, datasets.Audio())
    datasets.DatasetDict(parts).save_to_disk(str(folder), num_shards={"train": 2, "test": 1})


def write_records(path, records, compression=""):
    tf = needs("tensorflow")

    def feature(value):
        if isinstance(value, str | bytes):
            return {"bytes_list": {"value": [value.encode() if isinstance(value, str) else value]}}
        values = np.atleast_1d(value)
        return {"float_list" if values.dtype.kind == "f" else "int64_list": {"value": values.tolist()}}

    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            if isinstance(record, dict):
                features = {"feature": {name: feature(value) for name, value in record.items()}}
                record = tf.train.Example(features=features).SerializeToString()
            writer.write(record)
    return path


def write_tfrecord(folder, plain, clean=None, compression="", audio=None):
    for split, rows in SPLITS.items():
        records = [
            row
            | (audio(row) if audio else {"audio/encoded": flac(plain, row)})
            | ({"clean": clean[row["id"]].read_bytes()} if clean else {})
            for row in rows
        ]
        write_records(folder / f"corpus-{split}.tfrecord-00000-of-00001", records, compression)


def floats(row):
    return {"audio": samples_of(row) / 32768, "sample_rate": 16000}


FORMATS = {
    "webdataset": (write_webdataset, {}, {}),
    "webdataset gzipped": (write_webdataset, {"suffix": ".tar.gz"}, {}),
    "lhotse": (write_shar, {}, {}),
    "huggingface": (write_huggingface, {}, {}),
    "huggingface samples": (write_huggingface, {"as_samples": True}, {}),
    "tfrecord": (write_tfrecord, {}, {}),
    "tfrecord gzipped": (write_tfrecord, {"compression": "GZIP"}, {}),
    "tfrecord floats": (write_tfrecord, {"audio": floats}, {}),
    "tfrecord integers": (
        write_tfrecord,
        {"audio": lambda row: {"pcm": samples_of(row)}},
        {"columns": {"audio": "pcm"}, "sample_rate": 16000},
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_what_the_plain_files_give(tmp_path, plain, expected, name):
    write, options, source = FORMATS[name]
    write(tmp_path / "in", plain, **options)
    assert contents({"path": tmp_path / "in", **source}, tmp_path / "out") == expected
    listing = listed(tmp_path / "in", fields=["word", "age"], **source)
    assert (listing.layout, listing.unread, listing.rejected) == (name.split()[0], [], [])


@pytest.mark.parametrize(
    ("write", "options", "columns"),
    [
        (write_webdataset, {}, {"audio": "noisy.flac", "target": "clean"}),
        (write_webdataset, {"suffix": ".tgz"}, {"target": "clean.flac"}),
        (write_shar, {}, {"target": "clean"}),
        (write_huggingface, {}, {"target": "clean"}),
        (write_tfrecord, {"compression": "GZIP"}, {"target": "clean"}),
    ],
)
def test_each_format_may_hold_a_target(tmp_path, plain, clean, write, options, columns):
    write(tmp_path / "in", plain, clean, **options)
    listing = listed(tmp_path / "in", columns=columns, fields=["word", "age"])
    assert (listing.unread, listing.rejected) == ([], [])
    for row in ROWS:
        content = read_unit(example := listing.examples[row["id"]])
        np.testing.assert_array_equal(audio_of(example, content, []).frames[:, 0], samples_of(row))
        np.testing.assert_array_equal(target_of(example, content).frames[:, 0], samples_of(row, True))


@pytest.fixture
def tars(tmp_path, plain):
    write_webdataset(tmp_path / "in", plain)
    return tmp_path / "in"


@pytest.mark.parametrize(
    ("glob", "ids"),
    [("train-{000000..000001}.tar", "0123"), ("{train,test}-000000.tar", "0145"), ("../i*/test*.tar", "45")],
)
def test_a_glob_or_a_brace_range_names_the_tars(tars, glob, ids):
    assert list(listed(tars / glob).examples) == [f"u{number}" for number in ids]


def test_a_glob_that_lacks_a_file_or_is_not_speech_is_refused(tars):
    with pytest.raises(feedline.ConfigError, match=r"train-000002\.tar, which is part of .* does not exist"):
        listed(tars / "train-{000000..000002}.tar")
    with pytest.raises(feedline.ConfigError, match="fits no file"):
        listed(tars / "dev-*.tar")
    with pytest.raises(feedline.ConfigError, match="a brace without its partner"):
        listed(tars / "{train-{0..1}.tar")
    (tars / "a.csv").write_text("x,y\n1,2\n3,4\n")
    with pytest.raises(feedline.ConfigError, match="series data cannot be"):
        listed(tars / "*.csv")


def test_a_single_tar_gives_the_same_ids_and_text_as_it_does_among_others(tars, tmp_path):
    alone = build(tars / "test-000000.tar", tmp_path / "alone", 0)
    streamed = build(tars / "test-*.tar", tmp_path / "streamed", 0)
    pairs = [(row["id"], row["text"]) for row in SPLITS["test"]]
    assert [[(each["id"], each["text"]) for each in dataset] for dataset in (alone, streamed)] == [pairs, pairs]


@pytest.mark.parametrize("place", ["in a member", "between members", "between examples", "gzipped"])
def test_a_cut_tar_is_named(tars, place):
    path = tars / "train-000001.tar"
    with tarfile.open(path) as tar:
        members = tar.getmembers()
    ends = {"between members": members[4].offset, "between examples": members[3].offset}
    data = gzip.compress(path.read_bytes()) if place == "gzipped" else path.read_bytes()
    path.write_bytes(data[: ends.get(place, members[0].offset_data + 100)])
    listing = listed(tars)
    assert list(listing.examples) == ["u0", "u1", "u4", "u5"]
    assert list(listing.reasons()) == [path.name]
    assert "damaged or cut short" in listing.reasons()[path.name]


def test_bad_examples_of_a_tar_are_named_and_the_others_are_read(tmp_path, plain):
    sound = flac(plain, ROWS[0])
    samples = [
        {"__key__": "good", "flac": sound, "txt": "a", "cls": 3, "noise.wav": sound, "json": {"text": "A.", "end": 1}},
        {"__key__": "cut", "flac": sound[:500], "txt": "b"},
        {"__key__": "silent", "txt": "c"},
        {"__key__": "broken", "flac": sound, "json": b"{"},
        {"__key__": "latin", "flac": sound, "txt": "é".encode("latin-1")},
    ]
    write_tar(tmp_path / "in" / "a.tar", samples)
    with pytest.warns(feedline.FeedlineWarning):
        dataset = build({"path": tmp_path / "in", "columns": {"audio": "flac"}}, tmp_path / "out", 0, max_rejected=0.9)
    assert [(each["id"], each["text"]) for each in dataset] == [("good", "a")]
    reasons = rejections(tmp_path / "out")
    assert "truncated" in reasons["cut.flac"]
    assert "has no audio file" in reasons["silent.txt"]
    assert "not valid JSON" in reasons["broken.json"]
    assert "'latin' has something other than one number or UTF-8 text" in reasons["a.tar"]
    unread = listed(tmp_path / "in", columns={"audio": "flac"}).unread
    assert {name: group.warn for group in unread for name in group.columns} == {
        "noise.wav": True,
        "end": True,
        "cls": False,
        "json.text": False,
    }


def test_keys_that_repeat_or_have_dots_get_ids_of_their_own(tmp_path, plain):
    sound = flac(plain, ROWS[0])
    write_tar(tmp_path / "a.tar", [{"__key__": key, "flac": sound, "txt": key} for key in ("0", "talk.1", "talk.2")])
    write_tar(tmp_path / "b.tar", [{"__key__": "0", "flac": sound, "txt": "other"}])
    assert listed(tmp_path).texts() == {"a/0": "0", "b/0": "other", "talk.1": "talk.1", "talk.2": "talk.2"}


def test_times_and_channels_of_packed_audio_apply_when_they_are_named(tmp_path):
    stereo = noise(8000, 1, (2,))
    samples = [
        {"__key__": key, "audio.npy": stereo, "json": {"start": 0.25, "end": 0.5, "channel": side, "sample_rate": 8000}}
        for key, side in (("a", 1), ("b", 2))
    ]
    write_tar(tmp_path / "a.tar", samples)

    def frames(**columns):
        examples = listed(tmp_path, columns=columns).examples.values()
        return [audio_of(each, read_unit(each), []).frames.tolist() for each in examples]

    assert frames() == [stereo.tolist()] * 2
    assert frames(start="start", channel="channel") == [stereo[2000:4000, [side]].tolist() for side in (0, 1)]


@pytest.mark.slow
def test_a_gzipped_pack_is_read_a_block_at_a_time(tmp_path, monkeypatch):
    for module in (utterances, packed_audio):
        monkeypatch.setattr(module, "BLOCK_BYTES", 100_000)
    monkeypatch.setattr(packed_audio, "_OVERHANG_BYTES", 20_000)
    sounds = {f"{number:03}": noise(20_000, number) for number in range(200)}
    write_tar(tmp_path / "a.tar.gz", [{"__key__": key, "audio.npy": sound} for key, sound in sounds.items()])
    listed(tmp_path, sample_rate=16000)  # So that imports do not count.
    tracemalloc.start()
    try:
        units = {}
        for example in listed(tmp_path, sample_rate=16000).examples.values():
            units.setdefault(example.unit, []).append(example)
        for unit in units.values():
            content = read_unit(unit[0])
            for example in unit:
                assert np.array_equal(audio_of(example, content, []).frames[:, 0], sounds.pop(example.id))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert not sounds
    assert max(map(len, units.values())) > 1
    assert peak < 4_000_000  # Of 8 MB.


def test_an_update_converts_only_the_new_tar(tars, tmp_path):
    late = shutil.move(tars / "train-000001.tar", tmp_path)
    arguments = ("preprocess", "--source", tars, "--out", tmp_path / "out", "--workers", "0", "--json")
    cli_in_process(*arguments)
    config = load_config({"dataset": tmp_path / "out", "preprocess": {"source": tars}})
    assert staleness(config) is None
    shutil.move(late, tars)
    assert "were added, changed or removed" in staleness(config)
    report = json.loads(cli_in_process(*arguments).stdout)
    assert (report["converted"], report["reused"]) == (2, 4)


def test_a_dataset_is_not_stale_where_its_source_is_absent(tmp_path, plain):
    path = write_records(tmp_path / "a.tfrecord", [{"audio": flac(plain, ROWS[0])}])
    build(path, tmp_path / "out", 0)
    path.unlink()
    assert staleness(load_config({"dataset": tmp_path / "out", "preprocess": {"source": path}})) is None


def test_an_example_that_fails_after_decoding_is_named_within_its_pack(tmp_path):
    samples = [{"__key__": key, "audio.npy": noise(800, 0, (count,))} for key, count in (("wide", 3), ("narrow", 2))]
    path = write_tar(tmp_path / "in" / "a.tar", samples)
    with pytest.warns(feedline.FeedlineWarning):
        build({"path": path.parent, "sample_rate": 16000}, tmp_path / "out", 0, max_rejected=0.9, speech={"channel": 2})
    assert "(for 'narrow')" in rejections(tmp_path / "out")["a.tar"]


def test_a_feature_called_audio_counts_for_more_than_another_that_holds_a_file(tmp_path, plain):
    listing = listed(write_records(tmp_path / "a.tfrecord", [floats(ROWS[0]) | {"room": flac(plain, ROWS[1])}]))
    (example,) = listing.examples.values()
    assert example.cell.name == "record 1/audio"
    assert "room" in listing.warnings()[0]


def test_a_dry_run_shows_the_member(tars, tmp_path):
    summary = summary_of(tars, tmp_path)
    assert "layout webdataset" in summary
    assert "6 examples: train 4, test 2" in summary
    assert "member:   u0.flac" in summary


@pytest.mark.parametrize("write", [write_webdataset, write_shar, write_huggingface, write_tfrecord])
def test_packed_data_behind_a_url_is_refused_with_the_way_out(tmp_path, plain, write):
    write(tmp_path / "in", plain)
    with pytest.raises(feedline.ConfigError, match=r"file://.* lies behind a URL.*Copy or mount"):
        build(f"file://{tmp_path}/in", tmp_path / "out", 0)
    with pytest.raises(feedline.ConfigError, match="is a glob, which a URL cannot be"):
        build(f"file://{tmp_path}/in/train-{{0..1}}.tar", tmp_path / "out", 0)


def test_a_shar_whose_tar_is_cut_or_missing_names_it_for_each_cut(tmp_path, plain, clean):
    write_shar(tmp_path / "in", plain, clean)
    path = tmp_path / "in/train/recording.000001.tar"
    with tarfile.open(path) as tar:
        os.truncate(path, tar.getmembers()[2].offset)
    (tmp_path / "in/test/recording.000000.tar").unlink()
    listing = listed(tmp_path / "in")
    assert list(listing.examples) == ["u0", "u1"]
    assert len(listing.rejected) == 4
    assert "cut short" in listing.reasons()["recording.000001.tar"]
    assert "No such file" in listing.reasons()["recording.000000.tar"]
    assert any("clean" in line and "columns.target" in line for line in listing.warnings())


def test_a_saved_dataset_names_its_cut_missing_and_stale_files(tmp_path, plain):
    write_huggingface(root := tmp_path / "in", plain)
    assert list(listed(root / "test").examples) == ["u4", "u5"]
    shutil.copy(root / "test/data-00000-of-00001.arrow", root / "test/data-00000-of-00009.arrow")
    cut = root / "train/data-00000-of-00002.arrow"
    os.truncate(cut, cut.stat().st_size - 8)
    (root / "train/data-00001-of-00002.arrow").unlink()
    listing = listed(root)
    assert list(listing.examples) == ["u4", "u5"]
    assert "no end mark" in listing.reasons()[cut.name]
    assert "No such file" in listing.reasons()["data-00001-of-00002.arrow"]
    assert any("00009.arrow" in line and "does not list them" in line for line in listing.warnings())


def test_a_saved_dataset_may_name_its_files_and_lack_labels(tmp_path, plain):
    datasets = needs("datasets")
    part = datasets.Dataset.from_dict({"path": [str(plain / "u0.flac"), str(plain / "u1.flac")], "label": [1, -1]})
    part = part.cast_column("label", datasets.ClassLabel(names=["7", "3"]))
    datasets.DatasetDict({"train.100": part.take(1), "test.other": part.skip(1)}).save_to_disk(str(tmp_path / "in"))
    examples = listed(tmp_path / "in", fields=["label"]).examples
    assert {name: (each.split, each.fields) for name, each in examples.items()} == {
        "u0": ("train", {"label": "3"}),
        "u1": ("test-other", {}),
    }


def test_bad_records_are_named_and_the_others_are_read(tmp_path, plain):
    tf = needs("tensorflow")
    good = {"audio": flac(plain, ROWS[0])}
    sequence = tf.train.SequenceExample(feature_lists={"feature_list": {"a": {}}}).SerializeToString()
    path = write_records(tmp_path / "a.tfrecord", [good, good, b"\xff\xff", sequence, {"other": 1}, good, good])
    flip_byte(path, 100)
    os.truncate(path, path.stat().st_size - 100)
    listing = listed(path)
    assert list(listing.examples) == ["a/0000002", "a/0000006"]
    causes = ["1 is damaged", "3 is no tf.train", "be a SequenceExample", "5 has nothing", "cut short in record 7"]
    for cause, (name, reason) in zip(causes, listing.rejected, strict=True):
        assert name == str(path)
        assert cause in reason


def test_the_records_before_a_cut_in_a_gzipped_file_are_converted(tmp_path, plain):
    records = [{"audio": flac(plain, row)} for row in ROWS]
    path = write_records(tmp_path / "in" / "a-00001-of-00002", records, "GZIP")
    os.truncate(path, path.stat().st_size - 100)
    with pytest.warns(feedline.FeedlineWarning):
        assert len(build(path.parent, tmp_path / "out", 0, max_rejected=0.9)) == 5
    reasons = rejections(tmp_path / "out")
    assert "cut short" in reasons[path.name]
    assert "is missing" in reasons["a-00000-of-00002"]


@pytest.mark.parametrize(
    ("record", "source", "error", "message"),
    [
        ({"x": [0.1, 0.2], "y": "a"}, {}, feedline.ConfigError, r"they have: x, y\. Name .*columns\.audio"),
        ({"audio": [0.1, 0.2]}, {"columns": {"text": "words"}}, feedline.ConfigError, "nothing named 'words'"),
        ({"audio": [0.1, 0.2]}, {}, feedline.DataError, r"no rate; set `preprocess\.source\.sample_rate`"),
        ({"audio": [0, 70000]}, {"sample_rate": 8000}, feedline.DataError, "beyond 16 bits"),
        ({"audio": [0, 1], "num_channels": 2}, {"sample_rate": 8000}, feedline.DataError, "several channels"),
    ],
)
def test_records_that_leave_a_doubt_are_refused(tmp_path, record, source, error, message):
    path = write_records(tmp_path / "a.tfrecord", [record])
    with pytest.raises(error, match=message):
        build({"path": path, **source}, tmp_path / "out", 0)


def test_a_sample_rate_that_nothing_uses_is_refused(plain):
    with pytest.raises(feedline.ConfigError, match=r"To resample, set `preprocess\.speech\.sample_rate`"):
        listed(plain, sample_rate=8000)


def test_a_list_of_examples_with_plain_lists_is_not_taken_for_sources(tmp_path):
    examples = [{"audio": [0.1] * 800, "sample_rate": 16000}]
    config = load_config({"dataset": tmp_path, "preprocess": {"kind": "speech", "source": examples}})
    assert config.preprocess.source[0].examples


@pytest.mark.slow
def test_parts_and_workers_read_all_formats_without_their_libraries(tmp_path, plain):
    writers = {"a": write_webdataset, "b": write_shar, "c": write_huggingface, "d": write_tfrecord}
    for name, write in writers.items():
        write(tmp_path / name, plain)
    sources = [{"path": name, "name": name} for name in writers]
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps({"dataset": "out", "preprocess": {"source": sources, "shard_size": "10kB"}}))
    reports = [cli_in_process("preprocess", config, "--part", f"{n}/2", "--workers", "1", "--json") for n in (0, 1)]
    counts = [json.loads(report.stdout)["converted"] for report in reports]
    assert all(counts)
    assert sum(counts) == 24
    script = (
        "import json, sys, feedline\n"
        "config = json.load(open('config.yaml')) | {'dataset': 'again'}\n"
        "dataset = feedline.DatasetBuilder(config).prepare(workers=0)\n"
        "print(len(dataset), {'tensorflow', 'datasets', 'webdataset', 'lhotse'} & set(sys.modules))"
    )
    assert python("-c", script, cwd=tmp_path).stdout.strip() == "24 set()"


def test_an_update_that_would_rename_examples_and_so_move_them_is_refused(tmp_path, plain):
    def write(name):
        write_tar(tmp_path / "in" / name, [{"__key__": str(n), "flac": flac(plain, ROWS[n])} for n in range(6)])

    def update(*names):
        source = [{"path": tmp_path / f"in/{each}.ta?", "name": each if each != "a" else None} for each in names]
        settings = {"source": source or tmp_path / "in", "splits": {"validation": "34%"}}
        builder = feedline.DatasetBuilder({"dataset": tmp_path / "out", "preprocess": settings})
        return {(each["id"], each["split"]) for each in builder.prepare(update=True, workers=0)}

    write("a.tar")
    before = update()
    write("b.tar")
    with pytest.raises(feedline.ConfigError, match="such as '0' would get new ids"):
        update()
    assert before < update("a", "b")


def test_the_rate_that_the_audio_once_had_is_not_taken_for_its_own(tmp_path):
    rates = {"original_sample_rate": 48000, "sample_rate": 16000}
    write_tar(tmp_path / "in/a.tar", [{"__key__": "a", "audio.npy": noise(16000), "json": rates | {"text": "a"}}])
    assert len(build(tmp_path / "in", tmp_path / "out", 0, speech={"store": "pcm"})[0]["audio"]) == 16000


def test_a_records_own_rate_counts_before_the_sources_unless_it_is_none(tmp_path):
    facts = [{"rate": 8000}, {"rate": 4}, {"rate": "fast"}, {"rate": "fast", "sample_rate": 8000}]
    facts += [{"rate": 8000, "sample_rate": None}, {"sr": "senior", "fs": 8000}, {"sr": "senior"}]
    facts += [{"sr": [8000]}, {"sample_rate": None, "sampling_rate": 8000}, {"sr": [1, 2], "rate": 8000}]
    write_tar(
        tmp_path / "in/a.tar",
        [{"__key__": f"k{number}", "audio.npy": noise(8000), "json": own} for number, own in enumerate(facts)],
    )
    dataset = build({"path": tmp_path / "in", "sample_rate": 16000}, tmp_path / "out", 0, speech={"store": "pcm"})
    assert [len(example["audio"]) for example in dataset] == [16000, 8000, 8000, 16000, 16000, 16000, 8000] + [
        16000
    ] * 3


@pytest.mark.parametrize("rate", ["8kHz", -1, 0, 22050.5, 10**30])
def test_a_sample_rate_that_cannot_be_used_is_named(tmp_path, rate):
    write_tar(tmp_path / "in/a.tar", [{"__key__": "a", "audio.npy": noise(8000), "json": {"sample_rate": rate}}])
    with pytest.raises(feedline.FeedlineError, match=f"'{rate}' in 'sample_rate', which is no sample rate"):
        build({"path": tmp_path / "in", "sample_rate": 16000}, tmp_path / "out", 0)


@pytest.mark.parametrize(("own", "of_source"), [({"sample_rate": 800}, 16000), ({}, 800)])
def test_a_rate_that_is_too_low_is_named(tmp_path, own, of_source):
    write_tar(tmp_path / "in/a.tar", [{"__key__": "a", "audio.npy": noise(8000), "json": own}])
    with pytest.raises(feedline.FeedlineError, match="800 Hz"):
        build({"path": tmp_path / "in", "sample_rate": of_source}, tmp_path / "out", 0)


def test_a_transcript_without_its_audio_does_not_make_a_webdataset_an_archive(tmp_path):
    whole = [{"__key__": key, "audio.npy": noise(8000), "trans.txt": key} for key in "abc"]
    write_tar(tmp_path / "in/a.tar", [*whole, {"__key__": "d", "trans.txt": "d"}])
    source = {"path": tmp_path / "in", "sample_rate": 16000, "columns": {"text": "trans"}}
    dataset = build(source, tmp_path / "out", 0, max_rejected="50%")
    assert [example["text"] for example in dataset] == ["a", "b", "c"]


@pytest.mark.parametrize("text_beside_audio", [False, True], ids=["LibriSpeech", "LibriTTS"])
def test_an_archive_of_a_corpus_in_a_folder_is_not_taken_for_a_webdataset(tmp_path, corpus, text_beside_audio):
    for path in list(corpus.rglob("*.flac")) if text_beside_audio else ():
        path.with_suffix(".normalized.txt").write_text("a")
    shutil.make_archive(tmp_path / "downloads/corpus", "gztar", corpus)
    with pytest.raises(feedline.ConfigError, match="Give the archive itself"):
        build(tmp_path / "downloads", tmp_path / "out", 0)


def test_a_stray_table_does_not_make_a_webdataset_an_archive(tmp_path, plain):
    sample = {"__key__": "a", "flac": flac(plain, ROWS[0]), "transcript.txt": "a"}
    write_tar(tmp_path / "in/a.tar", [sample, {"__key__": "metadata", "csv": b"a,b"}])
    with pytest.warns(feedline.FeedlineWarning, match="1 rejected"):
        assert build(tmp_path / "in", tmp_path / "out", 0, max_rejected="50%")[0]["text"] == "a"


def test_removing_a_pack_does_not_rename_examples_in_silence(tmp_path, plain):
    for name in "ab":
        write_records(tmp_path / f"in/{name}.tfrecord", [{"audio": flac(plain, row), "id": row["id"]} for row in ROWS])
    build(tmp_path / "in", tmp_path / "out", 0, splits={"validation": "34%"})
    (tmp_path / "in/b.tfrecord").unlink()
    with pytest.raises(feedline.ConfigError, match="were added or lost"):
        build(tmp_path / "in", tmp_path / "out", 0, splits={"validation": "34%"})


def test_one_missing_text_among_dotted_keys_costs_one_example(tmp_path, plain):
    samples = [{"__key__": f"talk.{n}", "flac": flac(plain, ROWS[n]), "txt": "a"} for n in range(4)]
    del samples[0]["txt"]
    write_tar(tmp_path / "in/a.tar", samples)
    with pytest.warns(feedline.FeedlineWarning, match="1 rejected"):
        assert len(build(tmp_path / "in", tmp_path / "out", 0, max_rejected="30%")) == 3


def test_an_array_beside_a_tfrecord_is_still_a_time_series(tmp_path, plain):
    write_records(tmp_path / "in/export.tfrecord", [{"audio": flac(plain, ROWS[0])}])
    np.save(tmp_path / "in/x.npy", np.arange(20.0).reshape(10, 2))
    assert "values" in build(tmp_path / "in", tmp_path / "out", 0)[0]
