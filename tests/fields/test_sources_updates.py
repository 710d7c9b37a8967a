"""Changing fields converts nothing, and splits can go by them."""

import hashlib
import json
import warnings
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import feedline
from feedline.config.load import load_config
from feedline.preprocess.job import Job
from feedline.preprocess.sources import python_source
from feedline.store.index import read_table, write_table
from tests.support import build, builder_for, epoch_of, manifest_of, needs, noise, pipeline_for, shards_of, write_audio

pytestmark = pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
WORDS = ["yes", "no", "yes", "stop"]


def config_of(out, source, **preprocess):
    return {"dataset": out, "preprocess": {"source": source, **preprocess}}


def job(out, source, refit=False, **preprocess):
    return Job(load_config(config_of(out, source, **preprocess)), workers=0, refit=refit)


def write_table_of(folder, words=WORDS, speakers=None):
    lines = ["audio,text,word" + (",speaker" if speakers else "")]
    for n, word in enumerate(words):
        if not (path := folder / f"s{n % 2}/{n}.wav").exists():
            write_audio(path, noise(800, n))
        lines.append(f"s{n % 2}/{n}.wav,hi,{word}" + (f",{speakers[n]}" if speakers else ""))
    (folder / "t.csv").write_text("\n".join(lines))
    return folder / "t.csv"


def column(out, name):
    return [example.get(name) for example in sorted(feedline.Dataset.open(out), key=lambda each: each["id"][-1])]


@pytest.mark.parametrize("place", ["folder", "url", "parts"])
def test_adding_correcting_and_removing_fields_converts_nothing(tmp_path, place):
    out = f"memory://{tmp_path.name}/out" if place == "url" else tmp_path / "out"
    path = write_table_of(tmp_path / "in")
    options = {"shard_size": "1kB", "splits": {"validation": "25%"}}
    first = job(out, {"path": path}, **options).run().manifest
    pipeline = pipeline_for(out)
    state = pipeline.state_dict()
    batches = epoch_of(pipeline)

    def update(**source):
        if place == "parts":
            assert job(out, {"path": path, **source}, **options).run_part(1, 1)["tasks"] == 0
        summary = job(out, {"path": path, **source}, **options).run(only_publish=place == "parts")
        assert (summary.converted, summary.manifest.shards) == (0, first.shards)
        resumed = pipeline_for(out)
        resumed.load_state_dict(state)
        assert epoch_of(resumed) == batches
        return column(out, "word"), column(out, "speaker")

    assert update(fields="word", id_pattern="{speaker}/*") == (WORDS, ["s0", "s1", "s0", "s1"])
    write_table_of(tmp_path / "in", ["go", *WORDS[1:]])
    assert update(fields="word") == (["go", *WORDS[1:]], [None] * 4)
    assert update() == ([None] * 4, [None] * 4)


def test_a_speaker_that_shards_hold_can_be_corrected_and_removed(tmp_path):
    out = tmp_path / "out"
    first = job(out, write_table_of(tmp_path / "in", speakers="bbcc")).run().manifest
    for speakers, expected in [("abcc", list("abcc")), (None, [None] * 4), ("bbcc", list("bbcc"))]:
        summary = job(out, write_table_of(tmp_path / "in", speakers=speakers)).run()
        assert (summary.converted, summary.manifest.fingerprint) == (0, first.fingerprint)
        assert column(out, "speaker") == expected
    assert summary.manifest.index == first.index


@pytest.mark.parametrize(("before", "after"), [(None, "abcde"), ("abcd", None)])
def test_new_examples_get_the_columns_of_the_shards_that_are_kept(tmp_path, before, after):
    out = tmp_path / "out"
    job(out, write_table_of(tmp_path / "in", speakers=before)).run()
    path = write_table_of(tmp_path / "in", [*WORDS, "go"], after)
    assert [job(out, path).run().converted for _ in range(2)] == [1, 0]
    assert column(out, "speaker") == list(after or [None] * 5)
    assert ["speaker" in pa.ipc.open_file(shard).schema.names for shard in shards_of(out)] == [bool(before)] * 2


def test_class_ids_last_until_a_refit(tmp_path):
    out = tmp_path / "out"
    job(out, {"path": write_table_of(tmp_path / "in", speakers="mmnn"), "fields": "word"}).run()
    source = {"path": write_table_of(tmp_path / "in", [*WORDS, "go"], "mmnna"), "fields": "word"}
    job(out, source).run()
    assert builder_for(out).classes("word") == ["no", "stop", "yes", "go"]
    assert builder_for(out).classes("speaker") == ["m", "n", "a"]
    job(out, source, refit=True).run()
    assert builder_for(out).classes("word") == ["go", "no", "stop", "yes"]


def test_prepare_tells_when_fields_are_out_of_date(tmp_path):
    def prepare(**source):
        with warnings.catch_warnings(action="error"):
            feedline.DatasetBuilder(config_of(tmp_path / "out", {"path": path, **source})).prepare(workers=0)

    path = write_table_of(tmp_path / "in", "1234")
    prepare(fields="word")
    prepare(fields="word")
    with pytest.raises(feedline.FeedlineWarning, match=r"preprocess\.source\.fields"):
        prepare()
    write_table_of(tmp_path / "in", "1235")
    with pytest.raises(feedline.FeedlineWarning, match="were added, changed or removed"):
        prepare(fields="word")


def shout(example):
    return example | {"text": example["word"].upper()}


def test_with_transforms_a_changed_field_converts_its_shard_again(tmp_path):
    options = {"transforms": [shout], "shard_size": "1kB"}
    source = {"path": write_table_of(tmp_path / "in"), "fields": "word"}
    assert [job(tmp_path / "out", source, **options).run().converted for _ in range(2)] == [4, 0]
    write_table_of(tmp_path / "in", ["go", *WORDS[1:]])
    assert job(tmp_path / "out", source, **options).run().converted == 1
    assert column(tmp_path / "out", "text") == ["GO", "NO", "YES", "STOP"]


@pytest.mark.parametrize("name", ["speech", "volume", "series"])
def test_a_python_sources_fields_change_without_converting(tmp_path, name):
    own = {
        "speech": {"audio": noise(800), "sample_rate": 16000},
        "volume": {"image": noise(2, 0, [2, 2])},
        "series": {"values": noise(4)},
    }[name]
    steps = [{}, {"label": 1, "word": "a", "subject": "p"}, {"label": 2, "speaker": "q"}]
    for number, fields in enumerate(steps):
        assert job(tmp_path / "out", {"examples": [own | fields]}, kind=name).run().converted == (number == 0)
        example = feedline.Dataset.open(tmp_path / "out")[0]
        assert {key: example[key] for key in ("label", "word", "subject", "speaker") if key in example} == fields


def remove_fields_from_receipts(out):
    for path in (out / ".feedline/receipts").iterdir():
        table = read_table(path)
        facts = {k: v for k, v in json.loads(table.schema.metadata[b"facts"]).items() if "fields" not in k}
        write_table(table.replace_schema_metadata({"facts": json.dumps(facts)}), out / "draft")
        (out / "draft").replace(path)


def digest_of_every_array(arrays, left_out):
    content = hashlib.sha256()
    for key, array in arrays.items():
        content.update(f"{key}{array.dtype}{array.shape}".encode() + array.tobytes())
    return content.hexdigest()[:16]


def unchanged(example):
    assert set(example) == {"id", "audio", "sample_rate"}
    return example


@pytest.mark.parametrize("transforms", [[], [unchanged]])
def test_a_python_speech_dataset_from_before_fields_is_reused(tmp_path, monkeypatch, transforms):
    examples = [{"audio": noise(800, n), "sample_rate": 16000, "label": n} for n in range(2)]
    with monkeypatch.context() as patch:
        patch.setattr(python_source, "_content_digest", digest_of_every_array)
        job(tmp_path / "out", {"examples": examples}, kind="speech", transforms=transforms).run()
    remove_fields_from_receipts(tmp_path / "out")
    examples = [example | {"age": 30} for example in examples]
    assert job(tmp_path / "out", {"examples": examples}, kind="speech", transforms=transforms).run().converted == 0
    assert (column(tmp_path / "out", "label"), column(tmp_path / "out", "age")) == ([0, 1], [30, 30])


def relabel(example):
    return {"x": example["x"], "y": example["y"] + 10, "word": example["word"] * 2}


@pytest.mark.parametrize("shard_format", ["arrow", "tfrecord"])
def test_transformed_arrays_from_before_fields_get_the_fields_that_their_shards_hold(tmp_path, shard_format):
    source = {"examples": [{"x": np.ones(2), "y": n, "word": "ab"[n], "gone": 1.5} for n in range(2)]}
    options = {"transforms": [relabel], "format": shard_format}
    first = job(tmp_path / "out", source, **options).run().manifest
    remove_fields_from_receipts(tmp_path / "out")
    summary = job(tmp_path / "out", source, **options).run()
    assert (summary.converted, summary.manifest.index) == (0, first.index)
    assert read_table(tmp_path / "out" / first.index.name)["field:y"].to_pylist() == [10, 11]


def split_rows(folder, rows, **splits):
    examples = [{"id": f"e{n:04}", "x": np.ones(1), **row} for n, row in enumerate(rows)]
    return list(build({"examples": examples}, folder / "out", 0, splits=splits))


def test_splits_go_by_any_field(tmp_path):
    examples = split_rows(tmp_path, [{"site": n % 10} for n in range(50)], by="site", validation="20%", test=[3])
    sites = {
        split: {int(e["site"]) for e in examples if e["split"] == split} for split in ("train", "validation", "test")
    }
    assert (len(sites["train"]), len(sites["validation"]), sites["test"]) == (7, 2, {3})
    assert "stratify" not in manifest_of(tmp_path / "out")["settings"]["splits"]


@pytest.mark.parametrize(
    "sizes", [{"a": 140, "b": 40, "c": 20}, {"a": 33, "b": 7, "c": 11}, dict.fromkeys("abcdefghij", 3)]
)
def test_each_split_gets_its_fraction_of_each_class(tmp_path, sizes):
    rows = [{"word": word} for word, size in sizes.items() for _ in range(size)]
    examples = split_rows(tmp_path, rows, validation="10%", test="20%", stratify="word")
    for split, fraction in {"train": 0.7, "validation": 0.1, "test": 0.2}.items():
        counts = Counter(example["word"] for example in examples if example["split"] == split)
        assert all(abs(counts[word] - fraction * size) < 1 for word, size in sizes.items())
        assert abs(counts.total() - fraction * len(rows)) <= 1


@pytest.mark.parametrize("seed", range(4))
def test_groups_are_stratified_as_well_as_by_scikit_learn(tmp_path, seed):
    random = np.random.default_rng(seed)
    groups = random.integers(0, 25, 400)
    odds = random.dirichlet([2, 1, 0.5], 25)
    labels = np.array([random.choice(3, p=odds[group]) for group in groups])
    rows = [{"speaker": str(group), "y": label} for group, label in zip(groups, labels, strict=True)]
    examples = split_rows(tmp_path, rows, validation="20%", by="speaker", stratify="y")
    held_out = np.array([example["split"] == "validation" for example in examples])
    assert not set(groups[held_out]) & set(groups[~held_out])

    def error(rows):
        return np.abs(np.bincount(labels[rows], minlength=3) / np.bincount(labels) - 0.2).max()

    folds = needs("sklearn.model_selection").StratifiedGroupKFold(5).split(labels, labels, groups)
    assert error(held_out) <= np.mean([error(rows) for _, rows in folds])


def test_adding_data_or_correcting_a_class_moves_no_example(tmp_path):
    rows = [{"speaker": f"s{n // 4}", "word": "ab"[n % 3 == 0]} for n in range(200)]
    splits = {"validation": "20%", "by": "speaker", "stratify": "word"}
    before = split_rows(tmp_path, rows[:82], **splits)
    after = split_rows(tmp_path, [row | {"word": "b"} for row in rows[:9]] + rows[9:], **splits)
    assert [example["split"] for example in after[:82]] == [example["split"] for example in before]
    assert len({(example["speaker"], example["split"]) for example in after}) == 50
    assert sum(example["split"] == "validation" for example in after) == 40


def test_whole_series_are_stratified(tmp_path):
    examples = [{"values": noise(4, n), "faulty": n < 2} for n in range(8)]
    dataset = build(
        {"examples": examples}, tmp_path / "out", 0, kind="series", splits={"test": "50%", "stratify": "faulty"}
    )
    assert Counter(each["faulty"] for each in dataset if each["split"] == "test") == {True: 1, False: 3}


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ({"stratify": "wrod"}, r"stratify` is wrod, but .* their fields are: score, word\. Did you mean 'word'"),
        ({"by": "word"}, r"by` is word, but 'e0000' .* has no word; 1 of 4 examples lack it"),
        ({"stratify": "score"}, "holds fractions, not classes"),
        ({"stratify": "word", "by": "time"}, "cannot cut by time"),
        ({"stratify": "word", "test": ["e0001"]}, "needs a split with a fraction"),
    ],
)
def test_splits_that_cannot_be_made_are_explained(tmp_path, splits, message):
    with pytest.raises(feedline.ConfigError, match=message):
        split_rows(tmp_path, [{"word": "a" * n, "score": n / 2} for n in range(4)], **{"test": "25%"} | splits)
