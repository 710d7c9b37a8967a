"""Every file below a source and every column of a table is used, is clutter, or is named."""

import json
import os
import shutil
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline
from feedline.config.load import load_config
from feedline.config.path_pattern import PathPattern
from feedline.preprocess.job import Job
from feedline.preprocess.sources.detection import preprocessor_of
from feedline.preprocess.sources.discovery import Discovery
from feedline.preprocess.sources.file_list import FileList
from feedline.preprocess.sources.source import Source
from feedline.preprocess.sources.source_table import SourceTable
from feedline.preprocess.sources.unread import MAX_GROUPS, group_unread, unused_files
from tests.support import build, cli_in_process, manifest_of, needs, write_audio
from tests.volumes import write_nifti, write_text

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")


def unread(tmp_path, source, **preprocess):
    """{pattern, or columns: (count, whether it warns)}"""
    config = load_config({"dataset": tmp_path / "out", "preprocess": {"source": source, **preprocess}})
    with Job(config).dry_run() as run:
        groups = run.to_dict()["unread"]
    return {each["pattern"] or tuple(each["columns"]): (each["count"], each["warn"]) for each in groups}


def touch(root, *names):
    for name in names:
        write_text(root / name, "x")


@pytest.fixture
def clips(tmp_path):
    write_audio(tmp_path / "clips/a.wav")
    return tmp_path / "clips"


def test_what_is_unread_reaches_the_summary_the_warnings_and_inspect(clips, tmp_path):
    touch(clips, "more/1/a.zip", "more/2/b.zip", "pictures/a.png")
    out = tmp_path / "out"
    with pytest.warns(feedline.FeedlineWarning, match=r"more/\*/\*\.zip \(2 files.*`preprocess.source`") as caught:
        build(clips, out, 0)
    assert len(caught) == 1
    for command in (("preprocess", "--source", clips, "--out", out), ("inspect", out)):
        text = cli_in_process(*command).stdout
        assert "\n  check: unread: more/*/*.zip (2 files, such as more/1/a.zip): archives" in text
        assert "\n  unread: pictures/a.png (1 file): " in text
        groups = json.loads(cli_in_process(*command, "--json").stdout)["unread"]
        assert [(each["pattern"], each["count"]) for each in groups] == [("more/*/*.zip", 2), ("pictures/a.png", 1)]
    assert manifest_of(out)["format_version"] == 1


def test_an_unread_file_does_not_make_a_dataset_stale(clips, tmp_path):
    build(clips, tmp_path / "out", 0)
    touch(clips, "b.zip")
    assert len(feedline.DatasetBuilder({"dataset": tmp_path / "out", "preprocess": {"source": clips}}).prepare()) == 1


def test_clutter_and_the_datasets_own_files_need_no_mention(clips):
    touch(clips, "README", "LICENSE.txt", "docs/paper.pdf", "MD5SUMS", "Thumbs.db", ".git/HEAD", "__MACOSX/a.zip")
    for _ in range(2):
        build(clips, clips / "shards", 0)
    assert manifest_of(clips / "shards")["unread"] == []


@pytest.mark.parametrize("name", ["librispeech", "spoken-digits", "flac", "hippocampus", "volume-formats", "series"])
def test_real_corpora_leave_nothing_unread(real_data, tmp_path, name):
    if name == "volume-formats":
        needs("nrrd")
    assert unread(tmp_path, real_data / name) == {}


def test_archives_that_are_still_packed_draw_a_warning(tmp_path):
    """AISHELL-1 (openslr.org/33) unpacks to wav/S0002.tar.gz and so on, each of which holds train/S0002/."""
    write_audio(tmp_path / "wav/train/S0002/BAC009S0002W0122.wav")
    touch(tmp_path / "wav", "S0003.tar.gz", "S0004.tar.gz")
    assert unread(tmp_path, tmp_path / "wav") == {"*.tar.gz": (2, True)}


def test_a_download_beside_its_own_folder_draws_none(clips, tmp_path):
    shutil.make_archive(clips, "gztar", clips)
    assert unread(tmp_path, tmp_path) == {"clips.tar.gz": (1, False)}


def test_a_file_for_each_patient_is_one_group(tmp_path):
    """The ACDC challenge has an Info.cfg beside each patient's scans."""
    for number in range(1, 6):
        write_nifti(tmp_path / f"training/patient00{number}/patient00{number}_frame01.nii.gz")
        touch(tmp_path, f"training/patient00{number}/Info.cfg")
    source = {"path": tmp_path / "training", "layout": "folder"}
    assert unread(tmp_path, source) == {"*/Info.cfg": (5, False)}


def test_folders_of_labels_and_landmarks_are_accounted_for(tmp_path):
    write_nifti(tmp_path / "scans/a.nii")
    write_nifti(tmp_path / "masks/a.nii")
    write_text(tmp_path / "points/a.txt", "1 2 3\n")
    touch(tmp_path, "masks/more.zip", "points/a.png")
    source = {"images": tmp_path / "scans", "labels": tmp_path / "masks", "landmarks": tmp_path / "points"}
    expected = {"masks/more.zip": (1, True), "points/a.png": (1, False)}
    assert unread(tmp_path, source | {"landmark_space": "voxel"}) == expected


def test_what_one_source_leaves_another_may_use(clips, tmp_path):
    write_audio(tmp_path / "more/b.wav")
    archive = shutil.make_archive(clips / "more", "zip", tmp_path / "more")
    touch(tmp_path, "clips/talk.mp4")
    cli = ("preprocess", "--dry-run", "--source", clips, "--source", archive)
    lines = [line for line in cli_in_process(*cli).stdout.splitlines() if "unread" in line]
    assert [line.partition("): ")[0] for line in lines] == ["check: unread in clips: talk.mp4 (1 file"]


def test_the_other_files_of_a_rejected_example_are_not_called_unread(tmp_path):
    for name in ("images/p1_a", "labels/p1_a", "images/odd", "labels/odd"):
        write_nifti(tmp_path / f"scans/{name}.nii")
    assert unread(tmp_path, {"path": tmp_path / "scans", "id_pattern": "{subject}_*"}) == {}


def test_a_file_that_is_reached_by_another_path_is_used(tmp_path):
    touch(tmp_path, "data/a.wav", "data/b.wav", "data/c.wav")
    (tmp_path / "link").symlink_to("data")
    (tmp_path / "b.wav").symlink_to("data/b.wav")
    found = Discovery(SourceTable([Source("a", str(tmp_path / "link/a.wav")), Source("b", str(tmp_path / "b.wav"))]))
    found.listed[tmp_path / "data"] = FileList(sorted((tmp_path / "data").iterdir()))
    assert [path.name for path in unused_files([found], tmp_path / "out")[0].values()] == ["c.wav"]


def test_a_files_name_stays_text(clips, tmp_path):
    touch(clips, os.fsdecode(b"caf\xe9\n\x1b[2J.zip"))
    text = cli_in_process("preprocess", "--source", clips, "--out", tmp_path / "out").stdout
    assert r"unread: caf\udce9\n\x1b[2J.zip (1 file)" in text


def test_a_job_that_publishes_nothing_names_what_it_passed_over(tmp_path):
    touch(tmp_path, "clips/a.wav", "clips/rest.zip")
    with pytest.raises(feedline.DataError, match=r"no example could be used.*\ncheck: unread: rest\.zip"):
        build(tmp_path / "clips", tmp_path / "out", 0)


def groups_of(names):
    root = Path(__file__).parent.resolve()  # Only the folder has to exist.
    config = load_config({"dataset": "/out", "preprocess": {"source": root}})
    found = Discovery(listed={root: FileList(root / name for name in names)})
    (files,) = unused_files([found], config.dataset)
    return group_unread(preprocessor_of("arrays", config.preprocess), config.preprocess.source[0], found, files, "")


@pytest.mark.parametrize(
    ("names", "patterns"),
    [
        (["txt/p1/p1_001.txt", "txt/p2/p2_001.txt", "doc/a/b.txt"], ["txt/*/*.txt", "doc/a/b.txt"]),
        (["c0/c0_seg.nii.gz", "c1/c1_seg.nii.gz"], ["*/*_seg.nii.gz"]),
        ([f"{word}/a{word}.npz" for word in ("up", "down", "left", "right")], ["*/*.npz"]),
        ([f"logs/{'deep/' * depth}{depth}.bin" for depth in range(5)], ["logs/**/*.bin"]),
        (["1.2.840.1", "1.2.840.2", "IM7"], ["*"]),
    ],
)
def test_files_are_grouped_by_pattern(names, patterns):
    assert [group.pattern for group in groups_of(names)] == patterns


NAMES = st.builds(
    lambda folders, name, extension: "/".join([*folders, name + extension]),
    st.lists(st.sampled_from(["a", "b", "c", "d", "p1", "p2"]), max_size=4),
    st.sampled_from(["x", "y_seg", "z_seg"]),
    st.sampled_from(["", ".TXT", ".txt", ".zip", ".nii.gz", *(f".e{number}" for number in range(15))]),
)


@given(st.lists(NAMES, min_size=25, max_size=60, unique=True))
def test_the_list_stays_short_and_every_file_is_counted_once_and_fits_a_pattern(names):
    groups = groups_of(names)
    assert len(groups) <= MAX_GROUPS
    assert sum(group.count for group in groups) == len(names)
    assert sum(group.count for group in groups if group.warn) == sum(name.endswith(".zip") for name in names)
    for group in groups:
        assert sum(PathPattern(group.pattern).match(name) is not None for name in names) >= group.count


def test_columns_are_named_and_one_that_may_select_draws_a_warning(tmp_path):
    """The header of ESC-50's meta/esc50.csv, whose folds keep the clips of one recording together."""
    write_audio(tmp_path / "audio/1-100032-A-0.wav")
    header = "filename,fold,target,category,esc10,src_file,take"
    table = write_text(tmp_path / "esc50.csv", f"{header}\n1-100032-A-0.wav,1,0,dog,True,100032,A\n")
    found = unread(tmp_path, {"path": table, "fields": ["Category"]})
    assert found[("fold",)] == (1, True)
    assert {name for names in found for name in names} == {"fold", "target", "esc10", "src_file", "take"}
    assert unread(tmp_path, {"path": table, "fields": "all"}) == {}


@pytest.mark.parametrize(
    ("column", "warns"),
    [("stop_ms", True), ("Segment End", True), ("exclude", True), ("age_of_onset", False), ("start_date", False)],
)
def test_a_column_that_may_cut_draws_a_warning(tmp_path, column, warns):
    write_nifti(tmp_path / "a.nii")
    table = write_text(tmp_path / "scans.csv", f"Unnamed: 0,image,{column}\n0,a.nii,1\n")
    with warnings.catch_warnings(record=True, action="always") as caught:
        build(table, tmp_path / "out", 0)
    name = column.lower().replace(" ", "_")
    assert [each["columns"] for each in manifest_of(tmp_path / "out")["unread"]] == [[name]]
    assert [f"'{name}'" in str(each.message) for each in caught] == [True] * warns


@pytest.mark.parametrize("fields", [None, "all"])
@pytest.mark.parametrize("name", ["", "Unnamed: 3"])
def test_a_column_without_a_name_draws_a_warning_only_if_it_holds_something(clips, tmp_path, name, fields):
    table = write_text(clips / "a.csv", f",audio,text,{name}\n0,a.wav,hello, world\n")
    assert unread(tmp_path, {"path": table, "fields": fields}) == {("unnamed:_3",): (1, True)}
    write_text(table, f',audio,text,{name}\n0,a.wav,"hello, world",\n')
    assert unread(tmp_path, {"path": table, "fields": fields}) == {}


def test_an_index_of_two_levels_and_an_empty_column_of_records_draw_none(clips, tmp_path):
    assert unread(tmp_path, write_text(clips / "a.csv", ",,audio,text\n0,1,a.wav,hello\n")) == {}
    record = {"audio": "a.wav", "text": "hello", "Unnamed: 3": None}
    assert unread(tmp_path, write_text(clips / "a.jsonl", json.dumps(record))) == {}
    pq.write_table(pa.Table.from_pylist([record]), clips / "a.parquet")
    assert unread(tmp_path, clips / "a.parquet") == {}
