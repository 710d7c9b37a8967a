"""Both shard formats, read by their own libraries and without feedline."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline.store import tfrecord
from feedline.store.example import Example
from feedline.store.formats import WRITERS
from tests.support import build, needs, rejections, shards_of, write_audio

EXAMPLES = st.lists(
    st.builds(
        lambda name, text, number, frames, blob: Example(
            name,
            {"text": text, "count": number},
            {"grid": np.arange(frames * 3, dtype=np.float16).reshape(-1, 3), "blob": blob},
        ),
        st.text(min_size=1),
        st.text(max_size=200),
        st.integers(-(2**63), 2**63 - 1),
        st.integers(0, 3000),
        st.binary(max_size=300),
    ),
    min_size=1,
    max_size=4,
)


def write(shard_format, path, examples):
    writer = WRITERS[shard_format](path)
    for example in examples:
        writer.add(example)
    return writer.finish()


@pytest.mark.parametrize(("shard_format", "alignment"), [("arrow", 8), ("tfrecord", 64)])
@given(examples=EXAMPLES)
def test_each_array_lies_whole_and_aligned_at_its_offset(tmp_path, shard_format, alignment, examples):
    offsets, _ = write(shard_format, tmp_path / "shard", examples)
    content = (tmp_path / "shard").read_bytes()
    for number, example in enumerate(examples):
        for name, raw in (("grid", example.arrays["grid"].tobytes()), ("blob", example.arrays["blob"])):
            assert content[offsets[name][number] :][: len(raw)] == raw
            assert offsets[name][number] % alignment == 0


@given(examples=EXAMPLES)
def test_protobuf_reads_what_was_encoded_and_the_dali_index_frames_each_record(tmp_path, examples):
    tf = needs("tensorflow")
    _, sidecars = write("tfrecord", tmp_path / "shard", examples)
    records = list(tf.data.TFRecordDataset(str(tmp_path / "shard")).as_numpy_iterator())
    content, end = (tmp_path / "shard").read_bytes(), 0
    for example, record, line in zip(examples, records, sidecars[".idx"].splitlines(), strict=True):
        features = tf.train.Example.FromString(record).features.feature
        assert features["id"].bytes_list.value == [example.id.encode()]
        assert features["text"].bytes_list.value == [example.labels["text"].encode()]
        assert features["count"].int64_list.value == [example.labels["count"]]
        assert features["grid_shape"].int64_list.value == list(example.arrays["grid"].shape)
        assert features["blob"].bytes_list.value == [example.arrays["blob"]]
        start, size = map(int, line.split())
        assert (start, content[start + 12 : start + size - 4]) == (end, record)
        end = start + size
    assert end == len(content)


def test_plain_pyarrow_reads_a_dataset(stored, truth):
    table = pa.concat_tables(pa.ipc.open_file(path).read_all() for path in stored("pcm", "arrow").glob("*.arrow"))
    assert pa.types.is_large_list(table["pcm"].type)  # 64-bit offsets
    rows = {row["id"]: (row["pcm"], row["text"]) for row in table.to_pylist()}
    assert rows == {name: (samples.tolist(), text) for name, (samples, text) in truth.items()}


def test_plain_tf_data_reads_a_dataset(stored, truth):
    tf = needs("tensorflow")
    schema = {name: tf.io.FixedLenFeature([], tf.string) for name in ("id", "text", "pcm")}
    records = tf.data.TFRecordDataset(list(map(str, stored("pcm", "tfrecord").glob("*.tfrecord"))))
    parsed = records.map(lambda record: tf.io.parse_single_example(record, schema)).as_numpy_iterator()
    rows = {row["id"].decode(): (row["pcm"], row["text"].decode()) for row in parsed}
    assert rows == {name: (samples.tobytes(), text) for name, (samples, text) in truth.items()}


@pytest.mark.parametrize("shard_format", WRITERS)
def test_shards_keep_to_their_size_and_fill_it(stored, shard_format):
    sizes = [path.stat().st_size for path in shards_of(stored("pcm", shard_format))]
    assert max(sizes) <= 150_000
    assert np.median(sizes) > 100_000


def test_an_example_too_large_for_a_tfrecord_is_rejected_naming_arrow(tmp_path, monkeypatch):
    monkeypatch.setattr(tfrecord, "MAX_RECORD_BYTES", 20_000)
    write_audio(tmp_path / "in/a.wav", np.zeros(40_000))
    write_audio(tmp_path / "in/b.wav")
    with pytest.warns(UserWarning, match="1 rejected"):
        dataset = build(tmp_path / "in", tmp_path / "out", workers=0, format="tfrecord", max_rejected="50%")
    assert [example["id"] for example in dataset] == ["b"]
    assert "format: arrow" in rejections(tmp_path / "out")["a.wav"]
