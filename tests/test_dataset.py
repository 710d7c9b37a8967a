import copy
import hashlib

import numpy as np
import pytest

import feedline
from tests.support import build, pipeline_for


def test_examples_by_row_and_by_id(stored, truth):
    dataset = feedline.Dataset.open(stored("pcm"))
    assert (len(dataset), dataset.splits) == (35, {"train": 28, "validation": 7})
    assert [example["id"] for example in dataset] == sorted(truth)
    example = dataset["5-7-0002"]
    assert (example["split"], example["speaker"], example["text"]) == ("validation", "5", truth["5-7-0002"][1])
    assert dataset[np.int64(30)]["id"] == dataset[-5]["id"] == "5-7-0002"
    assert "5-7-0002" in dataset
    assert "5-7" not in dataset
    with pytest.raises(KeyError, match="ids look like '1-7-0000'"):
        dataset["zzz"]
    with pytest.raises(IndexError, match="35 examples"):
        dataset[35]


def test_a_copy_outlives_the_original(stored):
    twin = copy.deepcopy(feedline.Dataset.open(stored()))
    assert np.array_equal(twin[3]["features"], feedline.Dataset.open(stored())[3]["features"])


def test_a_folder_without_a_dataset_says_how_to_make_one(tmp_path):
    with pytest.raises(feedline.ConfigError, match=r"no manifest\.json.*feedline preprocess"):
        feedline.Dataset.open(tmp_path)


@pytest.mark.parametrize("shard_format", ["arrow", "tfrecord"])
@pytest.mark.parametrize("store", ["pcm", "flac"])
def test_real_librispeech_comes_back_sample_exact(real_data, tmp_path, store, shard_format):
    """The reference is the MD5 of the samples that the corpus's own encoder put in each header."""
    source = real_data / "librispeech"
    md5s = {path.stem: path.read_bytes()[26:42] for path in source.rglob("*.flac")}
    texts = dict(line.split(" ", 1) for path in source.rglob("*.trans.txt") for line in path.read_text().splitlines())

    def md5(audio):
        assert audio.dtype == np.float32
        assert np.array_equal(audio * 32768, np.rint(audio * 32768))
        return hashlib.md5((audio * 32768).astype("<i2").tobytes()).digest()

    dataset = build(source, tmp_path, format=shard_format, shard_size="4MB", speech={"store": store})
    assert {example["id"]: md5(example["audio"]) for example in dataset} == md5s
    assert {example["id"]: example["text"] for example in dataset} == texts
    batched = {
        dataset[row]["id"]: md5(audio[:length])
        for batch in pipeline_for(tmp_path, output="audio")
        for row, audio, length in zip(batch["index"], batch["audio"], batch["audio_lengths"], strict=True)
        if row >= 0
    }
    assert batched == md5s
