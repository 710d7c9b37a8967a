"""Fields from the columns of tables and manifests."""

import json

import nibabel
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import feedline
from tests.support import build, manifest_of, needs, noise, rejections, write_audio

pytestmark = pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
NOT_FIELDS = {
    "id",
    "split",
    "features",
    "audio",
    "image",
    "affine",
    "source_affine",
    "source_shape",
    "values",
    "times",
    "columns",
}


def fields_of(dataset):
    return [{key: value for key, value in example.items() if key not in NOT_FIELDS} for example in dataset]


def notes_of(folder):
    return manifest_of(folder / "out")["notes"]


def from_csv(folder, header, rows, fields, delimiter=",", **options):
    """A clip for each row. `header` and `rows` are the cells after the audio's and the text's."""
    lines = [delimiter.join(["audio", "text", *header])]
    for number, row in enumerate(rows):
        write_audio(folder / f"in/{number}.wav", noise(800, number))
        lines.append(delimiter.join([f"{number}.wav", "hi", *row]))
    (folder / "in/clips.csv").write_text("\n".join(lines))
    return build({"path": folder / "in/clips.csv", "fields": fields}, folder / "out", 0, **options)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "-20", "+3"], [1, -20, 3]),
        (["1", "2.5", "1e3"], [1.0, 2.5, 1000.0]),
        (["1,5", "2", "0,25"], [1.5, 2.0, 0.25]),
        (["1.250", "2.125"], [1.25, 2.125]),
        (["007", "12", "3"], ["007", "12", "3"]),
        (["1", "99999999999999999999"], ["1", "99999999999999999999"]),
        (["1", "9007199254740993"], [1, 9007199254740993]),
        (["TRUE", "false", "", "NA"], [True, False, None, None]),
        (["4", "", "NA", "NaN", "n/a", "null"], [4, None, None, None, None, None]),
        (["EU", "NA", " two  words "], ["EU", "NA", "two words"]),
    ],
)
def test_a_column_gets_the_type_of_all_its_cells(tmp_path, cells, expected):
    dataset = from_csv(tmp_path, ["x"], [[cell] for cell in cells], ["x"], ";")
    found = [example.get("x") for example in dataset]
    assert [(value, type(value)) for value in found] == [(value, type(value)) for value in expected]
    missing = {"examples with no value for the field 'x'": expected.count(None)} if None in expected else {}
    assert notes_of(tmp_path) == missing


@pytest.mark.parametrize(
    ("cells", "note"),
    [
        (["31", "45", "unknown"], "no numbers, such as 'unknown', and so make the field 'x' text"),
        (["950", "1,200"], "may have thousands, and were read with decimals, such as '1,200'"),
        (["950", "1.200"], "may have thousands, and were read with decimals, such as '1.200'"),
        (["Yes", "yes", "no"], "are nearly alike, 'Yes' and 'yes'"),
        (["", ""], "the column 'x' is empty"),
    ],
)
def test_a_doubtful_column_draws_a_warning(tmp_path, cells, note):
    with pytest.warns(feedline.FeedlineWarning, match=f"check: .*{note}"):
        from_csv(tmp_path, ["x"], [[cell] for cell in cells], ["x"], ";")


def test_names_match_in_any_spelling_and_all_takes_the_columns_that_are_left(tmp_path):
    header = ["Speaker ID", "Age Group", "Weight", ""]
    rows = [["1", "teens", "70", "x"]]
    named = from_csv(tmp_path, header, rows, ["AGE-group", "speaker"])
    assert fields_of(named) == [{"text": "hi", "speaker": "1", "AGE-group": "teens"}]
    assert fields_of(from_csv(tmp_path, header, rows, "all")) == [{"text": "hi", "speaker": "1", "age_group": "teens"}]
    assert list(notes_of(tmp_path)) == [
        "check: the column 'weight' is not stored as a field, since feedline uses that name itself"
    ]


def test_a_field_that_cannot_be_had_is_explained(tmp_path):
    with pytest.raises(feedline.ConfigError, match=r"no column 'acent'; it has: audio, text, accent\. Did you mean"):
        from_csv(tmp_path, ["accent"], [["us"]], ["acent"])
    with pytest.raises(feedline.ConfigError, match="'weight' cannot name a field"):
        from_csv(tmp_path, ["weight"], [["70"]], ["weight"])
    write_audio(tmp_path / "plain/a.wav")
    with pytest.raises(feedline.ConfigError, match=r"is not read from a table.*id_pattern"):
        build({"path": tmp_path / "plain", "fields": "all"}, tmp_path / "out", 0)


def test_types_are_decided_over_all_files_and_sources(tmp_path):
    tables = {"a/train.csv": "x,y\n1,1", "a/test.csv": "x\n2.5", "b/more.csv": "x,y\n3,low"}
    for number, (name, table) in enumerate(tables.items()):
        header, row = table.split("\n")
        write_audio((tmp_path / name).with_name(f"{number}.wav"))
        (tmp_path / name).write_text(f"audio,text,{header}\n{number}.wav,hi,{row}\n")
    sources = [{"path": tmp_path / name, "fields": ["x", "y"]} for name in "ab"]
    builder = feedline.DatasetBuilder({"dataset": tmp_path / "out", "preprocess": {"source": sources}})
    found = [(example["x"], example.get("y")) for example in builder.prepare(workers=0)]
    assert repr(found) == "[(1.0, '1'), (2.5, None), (3.0, 'low')]"


def test_rows_that_differ_only_in_a_field_are_duplicates(tmp_path):
    write_audio(tmp_path / "a.wav")
    write_audio(tmp_path / "b.wav")
    (tmp_path / "t.csv").write_text("audio,text,word\na.wav,hi,yes\na.wav,hi,no\nb.wav,hi,no\nb.wav,hi,no\n")
    dataset = build({"path": tmp_path / "t.csv", "fields": "word"}, tmp_path / "out", 0, max_rejected="90%")
    assert [example["id"] for example in dataset] == ["b"]
    assert "duplicate id" in rejections(tmp_path / "out")["a.wav"]


@pytest.mark.parametrize("suffix", ["json", "parquet"])
def test_json_lines_and_parquet_give_their_values(tmp_path, suffix):
    records = [
        {"audio_filepath": "0.wav", "text": "a", "Snr": 3.0, "ok": True, "n": 1, "at": [1.5, 2.0], "m": {"k": 1}},
        {"audio_filepath": "1.wav", "text": "b", "Snr": None, "ok": False, "n": 2, "at": [0.0, 1.0], "m": {"k": 2}},
    ]
    for record in records:
        write_audio(tmp_path / record["audio_filepath"])
    path = tmp_path / f"list.{suffix}"
    if suffix == "json":
        path.write_text("\n".join(map(json.dumps, records)))
    else:
        pyarrow.parquet.write_table(pa.Table.from_pylist(records), path, row_group_size=1)
    found = fields_of(build({"path": path, "fields": "all"}, tmp_path / "out", 0))
    assert [example.pop("at").tolist() for example in found] == [[1.5, 2.0], [0.0, 1.0]]
    assert found == [{"text": "a", "snr": 3.0, "ok": True, "n": 1}, {"text": "b", "ok": False, "n": 2}]
    assert any("the column 'm' is not stored" in note for note in notes_of(tmp_path))
    with pytest.raises(feedline.ConfigError, match="the column 'm' cannot be a field"):
        build({"path": path, "fields": "m"}, tmp_path / "out", 0)


def test_parquet_that_holds_its_audio_keeps_its_text_as_text(tmp_path):
    audio = {"bytes": write_audio(tmp_path / "a.wav").read_bytes(), "path": "a.wav"}
    pyarrow.parquet.write_table(pa.table({"audio": [audio], "zip": ["12"], "label": [4]}), tmp_path / "t.parquet")
    dataset = build({"path": tmp_path / "t.parquet", "fields": "all"}, tmp_path / "out", 0)
    assert fields_of(dataset) == [{"zip": "12", "label": 4}]


@pytest.mark.parametrize("column", ["accent", "accents"])
def test_common_voice_gives_accent_gender_and_age(tmp_path, column):
    header = f"client_id path sentence up_votes down_votes age gender {column} locale segment".split()
    rows = [["c1", "a.wav", "Hi", "2", "0", "twenties", "female", "us", "en", ""], ["c2", "b.wav", "Ho", "3", "1"]]
    (tmp_path / "cv").mkdir()
    (tmp_path / "cv/train.tsv").write_text("\n".join(map("\t".join, [header, *rows])))
    for row in rows:
        write_audio(tmp_path / "cv/clips" / row[1])
    dataset = build({"path": tmp_path / "cv", "fields": ["accent", "gender", "age", "up_votes"]}, tmp_path / "out", 0)
    assert fields_of(dataset) == [
        {"speaker": "c1", "text": "Hi", "accent": "us", "gender": "female", "age": "twenties", "up_votes": 2},
        {"speaker": "c2", "text": "Ho", "up_votes": 3},
    ]


@pytest.mark.parametrize("layout", ["supervisions", "cuts", "kaldi"])
def test_what_lhotse_writes_gives_its_fields(tmp_path, layout):
    lhotse = needs("lhotse")
    folder = tmp_path / "in"
    recordings = lhotse.RecordingSet.from_recordings(
        lhotse.Recording.from_file(write_audio(folder / f"{name}.wav")) for name in "ab"
    )
    facts = {"a": ("f", "Welsh", 30), "b": ("m", "Czech", 41)}
    supervisions = lhotse.SupervisionSet.from_segments(
        lhotse.SupervisionSegment(
            name, name, 0, 0.25, text="hi", speaker=f"s{name}", gender=gender, language=language, custom={"age": age}
        )
        for name, (gender, language, age) in facts.items()
    )
    expected = [
        {"text": "hi", "speaker": f"s{name}", "gender": gender, "language": language, "age": age}
        for name, (gender, language, age) in facts.items()
    ]
    wanted = "all"
    if layout == "supervisions":
        recordings.to_file(folder / "recordings.jsonl.gz")
        supervisions.to_file(folder / "supervisions.jsonl.gz")
    elif layout == "cuts":
        cuts = lhotse.CutSet.from_manifests(recordings, supervisions)
        cuts.map(lambda cut: cut.with_custom("snr", 1.5)).to_file(folder / "cuts.jsonl.gz")
        expected = [example | {"snr": 1.5} for example in expected]
    else:
        needs("lhotse.kaldi").export_to_kaldi(recordings, supervisions, folder)
        (folder / "wav.scp").write_text("a a.wav\nb b.wav\n")
        (folder / "spk2age").write_text("sa 30\nsb 41\n")
        wanted = ["gender", "lang", "age"]
        for example in expected:
            example["lang"] = example.pop("language")
    assert fields_of(build({"path": folder, "fields": wanted}, tmp_path / "out", 0)) == expected


def volume_table(folder, text, **options):
    for name in ("a", "b", "c", "a_seg", "b_seg"):
        nibabel.save(nibabel.Nifti1Image(np.arange(8, dtype="i2").reshape(2, 2, 2), np.eye(4)), folder / f"{name}.nii")
    (folder / "t.csv").write_text(text)
    return build({"path": folder / "t.csv", **options}, folder / "out", 0, max_rejected="70%")


@pytest.mark.parametrize("classes", [[0, 1, 1], ["AD", "n/a", "AD"], [0.5, 1.5, 2.5]])
def test_a_volume_tables_label_may_be_a_class(tmp_path, classes):
    (tmp_path / str(classes[0])).mkdir()  # A class folder is no label map.
    rows = "".join(f"{name}.nii,{label},07,{age}\n" for name, label, age in zip("abc", classes, (1, 2, 3), strict=True))
    dataset = volume_table(tmp_path, "image,label,patient,age\n" + rows, fields="all")
    assert fields_of(dataset) == [{"label": each, "subject": "07", "age": n + 1} for n, each in enumerate(classes)]
    assert [example["label"] for example in volume_table(tmp_path, "image,label,patient,age\n" + rows)] == classes


@pytest.mark.parametrize("typo", ["b_sge.nii", "b_seg", "1"])
def test_a_mistyped_label_path_is_no_class(tmp_path, typo):
    dataset = volume_table(tmp_path, f"image,label\na.nii,a_seg.nii\nb.nii,{typo}\n")
    assert [example["label"].shape for example in dataset] == [(2, 2, 2)]
    assert "was not found" in rejections(tmp_path / "out")[typo]


def test_label_paths_that_are_all_wrong_are_no_classes_either(tmp_path):
    with pytest.raises(feedline.DataError, match="was not found"):
        volume_table(tmp_path, "image,label\na.nii,masks/a\nb.nii,masks/b\n")
    with pytest.raises(feedline.ConfigError, match="cannot be both"):
        volume_table(tmp_path, "image,label,mask\na.nii,0,a_seg.nii\nb.nii,1,b_seg.nii\n")


def test_a_column_named_y_may_be_a_field(tmp_path):
    assert fields_of(volume_table(tmp_path, "image,y\na.nii,1\n", fields="y")) == [{"y": 1}]


def test_a_parquet_table_of_series_gives_typed_fields(tmp_path):
    columns = {"series": list("aabb"), "zip": ["12", "12", None, None], "rate": [0.5, np.nan, 2, 2], "v": [1, 2, 3, 4]}
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "t.parquet")
    dataset = build({"path": tmp_path / "t.parquet", "fields": ["zip", "rate"]}, tmp_path / "out", 0)
    assert fields_of(dataset) == [{"series": "a", "zip": "12", "rate": 0.5}, {"series": "b", "rate": 2.0}]


SALES = """date,item_id,region,floor,open,sold
2024-01-01,a,north,120,1,5
2024-01-02,a,,120,1,6
2024-01-03,a,north,120,1,7
2024-01-01,b,south,80,1,1
2024-01-02,b,south,80,0,2
2024-01-03,b,south,80,1,3
"""


@pytest.mark.parametrize("wanted", [["region", "floor"], "all"])
def test_a_column_that_is_constant_in_each_series_is_a_field_and_no_value(tmp_path, wanted):
    (tmp_path / "t.csv").write_text(SALES)
    dataset = build({"path": tmp_path / "t.csv", "fields": wanted}, tmp_path / "out", 0, splits={"test": "33%"})
    assert [(example["id"], example["region"], example["floor"]) for example in dataset] == [
        ("a@test", "north", 120),
        ("a@train", "north", 120),
        ("b@test", "south", 80),
        ("b@train", "south", 80),
    ]
    assert (dataset[1]["columns"], dataset[1]["values"].tolist()) == (["open", "sold"], [[1, 5], [1, 6]])
    assert notes_of(tmp_path) == {}


def test_a_column_that_varies_in_any_series_is_no_field(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.csv").write_text("site,x,y\nP,0,1\nP,0,2\n")
    (tmp_path / "in/b.csv").write_text("site,x,y\nQ,1,1\nQ,2,2\n")
    dataset = build({"path": tmp_path / "in", "fields": "all"}, tmp_path / "out", 0)
    assert [(example["site"], example["columns"]) for example in dataset] == [("P", ["x", "y"]), ("Q", ["x", "y"])]
    with pytest.raises(feedline.DataError, match="line 3 has '2' under 'x', and an earlier row of its series has '1'"):
        build({"path": tmp_path / "in", "fields": "x"}, tmp_path / "out", 0)
