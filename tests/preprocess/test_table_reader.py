"""The reader of text, tables and JSON records that every kind of data shares."""

import csv
import gzip
import io
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline.errors import BadFile
from feedline.preprocess.sources import delimited
from feedline.preprocess.sources.table import read_rows, read_table
from feedline.preprocess.speech.records import read_records
from feedline.utils.textfile import read_head, read_lines, read_text


def saved(tmp_path, content, name="a.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def rows_of(tmp_path, content, name="a.csv"):
    table = read_table(saved(tmp_path, content, name), lambda columns: "wav" in columns)
    return [(row.line, *row.cells.values()) for row in table.rows]


class Rejections(list):
    def reject(self, path, reason):
        self.append(reason)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["a", "wav,text\na.wav,?!?!?!--**\n", "\u2581a\n\u2581b\n€\n§\n", "“Hello,” he said"])
def test_short_texts_that_mislead_statistical_detectors(tmp_path, text, encoding):
    for content in (text.encode(encoding), gzip.compress(text.encode(encoding))):
        assert read_text(saved(tmp_path, content)) == read_head(tmp_path / "a.csv") == text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("wav,text\na.wav,schön\n\n".encode("cp1252"), "line 2 is not valid UTF-8; save"),
        (b"\xef\xbb\xbfa\nb\n\xe9", "line 3 is not valid UTF-8; save"),
        (b"wav,text\n" + bytes(100), "binary data"),
        (gzip.compress(b"wav,text\n" * 100)[:-12], "damaged or cut short"),
    ],
    ids=["code page", "after a mark", "zeros", "gzip"],
)
def test_what_is_not_unicode_text_is_refused(tmp_path, content, cause):
    with pytest.raises(BadFile, match=cause):
        read_text(saved(tmp_path, content))


@pytest.mark.parametrize("read", [read_text, lambda path: list(read_records(path, Rejections()))])
def test_a_small_gzip_file_is_not_unpacked_without_end(tmp_path, read):
    path = saved(tmp_path, gzip.compress(b"1" * 10_000_000) * 50, "a.gz")
    tracemalloc.start()
    try:
        with pytest.raises(BadFile, match=r"more than 100 times its size.*unpack it yourself"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 150e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ('Title\n"Take\nnumber",wav\n1,a\n\n2,b', [(4, "1", "a"), (6, "2", "b")]),
        ('wav,text\na,"Dear Sir,\n\nwell, well"\nb,two', [(2, "a", "Dear Sir,\n\nwell, well"), (5, "b", "two")]),
        ('wav,text\n"a" , "one, two" \nb,"Hi" he said', [(2, "a", "one, two"), (3, "b", '"Hi" he said')]),
        (
            'wav\ttext\na\t"one\nb\ttwo\nc\t"3\n4"\nd\tx',
            [(2, "a", '"one'), (3, "b", "two"), (4, "c", "3\n4"), (6, "d", "x")],
        ),
        ("wav,text\n#1,one\n#N/A,two", [(2, "#1", "one"), (3, "#N/A", "two")]),
        (gzip.compress("wav;text\r\na;é\r\n".encode("utf-16")), [(2, "a", "é")]),
    ],
    ids=["header", "cell", "spaces", "lone quote", "hash", "gzip"],
)
def test_quotes_are_read_before_lines_and_each_row_keeps_its_line(tmp_path, content, rows):
    assert rows_of(tmp_path, content) == rows


@pytest.mark.parametrize("body", ['a,"one\nb,two"', 'a, "one\nb, two"', 'a,"one\nb,two\n'])
def test_a_quote_that_would_swallow_a_row_is_named(tmp_path, body):
    with pytest.raises(BadFile, match="line 2 opens a quote"):
        rows_of(tmp_path, f"wav,text\n{body}")


def test_quotes_that_never_close_are_not_read_again_for_each_line():
    class Counted(list):
        reads = 0

        def __getitem__(self, place):
            self.reads += 1
            return super().__getitem__(place)

    lines = Counted(['5"\t"x'] * 500)
    assert [cells for _, cells in delimited.parse_rows(lines, "\t", width=2)] == [['5"', '"x']] * 500
    assert lines.reads < 10 * len(lines)


@given(
    st.lists(st.lists(st.text("ab\"#' \n", min_size=1).map(lambda text: f"x{text}x"), min_size=3, max_size=3)),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_comes_back(rows, delimiter, quoting):
    csv.writer(file := io.StringIO(), delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(rows)
    read = delimited.parse_rows(file.getvalue().split("\n"), delimiter, width=3)
    assert [cells for _, cells in read if cells] == rows


def test_a_table_with_no_header_and_no_quoting(tmp_path):
    path = saved(tmp_path, 'LJ1|"one, two|one\n\nLJ2| three"|3\n')
    assert list(read_rows(path, "|")) == [(1, ["LJ1", '"one, two', "one"]), (3, ["LJ2", 'three"', "3"])]


BY_ID = [(1, {"id": "u1", "wav": "a"}), (2, {"id": "u2", "wav": "b"})]


@pytest.mark.parametrize(
    ("content", "records", "rejected"),
    [
        ('{"u1": {"wav": "a"}, "u2": {"wav": "b"}}', BY_ID, 0),
        ('{"u1": {"wav": "a"},\n "u2": {"wav": "b"}}', BY_ID, 0),
        ('{\n "u1": {\n  "wav": "a"\n },\n "u2": {\n  "wav": "b"\n }\n}\n', BY_ID, 0),
        ('{"u1": {"wav": "a"}, "u1": {"wav": "b"}}', [BY_ID[0], (2, {"id": "u1", "wav": "b"})], 0),
        ('{"audio": {"path": "a"}}', [(1, {"audio": {"path": "a"}})], 0),
        ('{"wav": "a\tb"},\n\n{"wav": "c"}', [(1, {"wav": "a\tb"}), (3, {"wav": "c"})], 0),
        ('{"wav": {\n{"wav": "b"}', [(2, {"wav": "b"})], 1),
        ('{\n "wav": "a"\n},\n{\n "wav": "b"\n}', [(1, {"wav": "a"}), (2, {"wav": "b"})], 0),
    ],
)
def test_json_records_as_toolkits_write_them(tmp_path, content, records, rejected):
    packed = [saved(tmp_path, gzip.compress(content.encode(each)), f"{each}.json.gz") for each in ("utf-8", "utf-16")]
    for path in (saved(tmp_path, content, "a.json"), *packed):
        assert list(read_records(path, found := Rejections())) == records
        assert len(found) == rejected


def test_a_fault_in_json_is_named_with_its_line(tmp_path):
    with pytest.raises(BadFile, match=r"not valid JSON at line 4 \(Invalid \\escape"):
        list(read_records(saved(tmp_path, '[\n\n\n{"wav": "wav\\a.wav"}]', "a.json"), Rejections()))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("end", ["", "\n", "\r\n\x1a"])
def test_lines_are_read_one_at_a_time_as_the_whole_text_has_them(tmp_path, monkeypatch, pack, encoding, end):
    monkeypatch.setattr("feedline.utils.textfile._HEAD_BYTES", 16)
    path = saved(tmp_path, pack(f"one line\r\n\ufeffcafé\r\rnot\u2028two\nlast{end}".encode(encoding)))

    assert list(read_lines(path)) == ["one line", "café", "", "not\u2028two", "last", *([""] if end else [])]


@pytest.mark.parametrize(("fault", "message"), [(b"\xe9", "line 50001 is not valid UTF-8"), (b"\0", "binary data")])
def test_a_late_fault_is_raised_before_the_first_line(tmp_path, fault, message):
    with pytest.raises(BadFile, match=message):
        next(read_lines(saved(tmp_path, b"line\n" * 50_000 + fault)))
