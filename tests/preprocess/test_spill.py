"""The containers that spill to disk, against Python's and Arrow's own."""

import tempfile
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline import SetupError
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.source import Source
from feedline.preprocess.sources.source_table import SourceTable
from feedline.preprocess.spill import arrow, file
from feedline.preprocess.spill.containers import SpillingDict, SpillingList
from feedline.preprocess.spill.texts import TextColumn, is_among, is_repeated

# With what a file's name may hold that is not valid Unicode, and a character that UTF-16 would sort elsewhere.
TEXTS = st.text("ab\0é\udce9\ufffd\U0001f600", max_size=3)


@pytest.fixture(autouse=True, scope="module")
def small_buffers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file, "_BUFFER_BYTES", 40)
        patch.setattr(arrow, "_BATCH_ROWS", 2)
        patch.setattr(arrow, "_WRITE_BYTES", 24)
        yield


@given(st.lists(TEXTS | st.integers(), max_size=20))
def test_a_list(items):
    spilled = SpillingList(items)
    assert list(spilled) == spilled[:] == items
    assert [spilled[-1 - place] for place in range(len(spilled))] == items[::-1]
    for outside in (len(items), -len(items) - 1):
        with pytest.raises(IndexError):
            spilled[outside]


@given(st.lists(st.tuples(TEXTS, st.none() | st.integers()), min_size=10, max_size=40))
def test_a_dict(steps):
    spilled, plain = SpillingDict(), {}
    for key, value in steps:
        if value is None:
            assert spilled.pop(key, "absent") == plain.pop(key, "absent")
        else:
            spilled[key] = plain[key] = value
        assert (len(spilled), bool(spilled), key in spilled) == (len(plain), bool(plain), key in plain)
    assert list(spilled.items()) == list(zip(spilled, spilled.values(), strict=True)) == list(plain.items())


@given(st.lists(TEXTS, max_size=20))
def test_texts_sort_as_python_sorts_them(texts):
    assert TextColumn(texts).order().tolist() == sorted(range(len(texts)), key=texts.__getitem__)


@given(st.lists(st.integers(0, 9)), st.lists(st.integers(0, 9)))
def test_sets_of_numbers(values, others):
    assert is_among(np.array(values, int), np.array(others, int)).tolist() == [each in others for each in values]
    assert is_repeated(np.array(values, int)).tolist() == [values.count(each) > 1 for each in values]


@given(st.lists(st.tuples(TEXTS, st.sampled_from([None, "train", "dev"]), st.booleans()), min_size=2, max_size=12))
def test_a_table_of_sources(rows):
    sources = [
        Source(name, "a.wav", {"text": "hi"} if has_text else {}, size, 0, split)
        for size, (name, split, has_text) in enumerate(rows)
    ]
    table = SourceTable(sources)
    table[0] = sources[0] = Source("changed", "b.wav", fields={"age": 3})
    table.pop()
    sources.pop()
    sources.sort(key=lambda source: source.id)
    table = table.sorted_by_id()
    assert list(table) == sources
    assert list(table[::3].sorted_by_id()) == sources[::3]
    assert table.stamps().tolist() == [int(source.stamp, 16) for source in sources]
    assert table.has_label("text").tolist() == ["text" in source.labels for source in sources]
    assert np.flatnonzero(table.has_fields()).tolist() == [table.find("changed")]
    assert table.find("absent") is None
    assert table.splits() == {source.split for source in sources}
    assert {source.split for source in table.all_in_split("test")} == {"test"}


@pytest.mark.parametrize("endings", [(".wav",), (".trans.txt", ".WAV"), ("text",), (".299",), (".3", ".mp3")])
def test_files_by_their_endings(endings):
    names = ["a.WAV", "b.trans.txt", "b.txt", "c.wav/text", *(f"1.2.{number}" for number in range(300)), "z.mp3"]
    expected = [Path(name) for name in names if name.lower().endswith(tuple(map(str.lower, endings)))]
    assert list(FileList(names).with_endings(*endings)) == expected != []


ROWS = st.fixed_dictionaries(
    {
        "text": st.none() | st.text("aé", max_size=30),
        "number": st.none() | st.integers(0, 99),
        "list": st.none() | st.lists(st.integers(0, 9), max_size=9),
    }
)


@given(st.lists(ROWS, min_size=1, max_size=15))
def test_a_table_is_written_as_one_batch(tmp_path, rows):
    schema = pa.schema({"text": pa.large_string(), "number": pa.int64(), "list": pa.large_list(pa.uint32())})
    table = pa.Table.from_pylist(rows, schema)
    arrow.write_spilled_table(arrow.spilled_table(arrow.in_batches(table)), tmp_path / "table")
    reader = pa.ipc.open_file((tmp_path / "table").read_bytes())
    reader.get_batch(0).validate(full=True)
    assert reader.get_batch(0).equals(table.to_batches()[0])


def test_a_table_takes_no_descriptor_for_each_column():
    before = psutil.Process().num_fds()
    table = arrow.spilled_table([pa.table({str(number): range(100) for number in range(200)})])
    assert psutil.Process().num_fds() < before + 20
    assert table["199"].to_pylist() == list(range(100))


def test_a_temporary_folder_that_cannot_be_used(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(SetupError, match=r"No such file or directory.*Set TMPDIR"):
        SpillingList(range(100))
