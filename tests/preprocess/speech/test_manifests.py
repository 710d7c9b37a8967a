"""Manifests as other toolkits and public corpora write them. Any warning that a test does not expect fails it."""

import gzip
import io
import json
import tarfile
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline
from feedline.preprocess.sources.source import digest
from tests.corpora import contents, flac_of, write
from tests.preprocess.speech.listing import AUDIO, listed, summary_of, warnings_of, write_files
from tests.support import build, noise, write_audio

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")
PCM = {"speech": {"store": "pcm"}}
TALK = noise(9 * 16000, 3)


def read(source, tmp_path, **options):
    return build(source, tmp_path / "out", 0, **PCM, **options)


def said(dataset):
    """{text: samples}"""
    return {text: samples for samples, text, *_ in contents(dataset).values()}


def part(start, end):
    return TALK[round(start * 16000) : round(end * 16000)].tolist()


@pytest.mark.parametrize(
    "table",
    [
        "wav,start,stop,text\na.wav,0,2,one\na.wav,3,5,two",
        pytest.param("file_name,begin_time,end_time,text\na.wav,0,2,one\na.wav,3,5,two", id="AMI and GigaSpeech"),
        pytest.param("filename\tonset\toffset\ttext\na.wav\t0\t2\tone\na.wav\t3\t5\ttwo", id="DCASE"),
        pytest.param(
            "ID,duration,start,stop,wav,words\nu1,2.0,0,32000,a.wav,one\nu2,2.0,48000,80000,a.wav,two",
            id="SpeechBrain's Switchboard, in samples",
        ),
        pytest.param(
            "ID,duration,wav,start,stop,wrd\nu1,9.0,a.wav,0,32000,one\nu2,9.0,a.wav,48000,80000,two",
            id="SpeechBrain's VoxCeleb, with the duration of the file",
        ),
        "wav,start,stop,duration,text\na.wav,0,2000,2,one\na.wav,3000,5000,2,two",
        "wav,start_ms,end_ms,text\na.wav,0,2000,one\na.wav,3000,5000,two",
        "wav,start_sample,stop_sample,text\na.wav,0,32000,one\na.wav,48000,80000,two",
        "wav;Start (s);End (s);text\na.wav;0,0;2,0;one\na.wav;3;5;two",
    ],
)
def test_columns_that_cut_are_read_in_their_unit(tmp_path, table):
    write_audio(tmp_path / "a.wav", TALK)
    assert said(read(write(tmp_path / "m.csv", table), tmp_path)) == {"one": part(0, 2), "two": part(3, 5)}


def test_a_stop_that_could_be_milliseconds_is_read_as_samples_with_a_warning(tmp_path):
    write_audio(tmp_path / "a.wav", TALK)
    table = write(tmp_path / "m.csv", "wav,start,stop,text\na.wav,1600,8000,one")
    with pytest.warns(feedline.FeedlineWarning, match="read as samples.*_ms"):
        assert said(read(table, tmp_path)) == {"one": part(0.1, 0.5)}
    write(table, "wav,start_ms,stop_ms,text\na.wav,1600,8000,one")
    source = {"path": table, "columns": {"start": "start_ms", "end": "stop_ms"}}
    assert said(read(source, tmp_path)) == {"one": part(1.6, 8)}


def test_samples_are_those_of_the_file_and_not_of_the_dataset(tmp_path):
    write_audio(tmp_path / "a.wav", TALK, 8000)
    dataset = read(write(tmp_path / "m.csv", "wav,start,stop,duration,text\na.wav,8000,24000,2,one"), tmp_path)
    assert (dataset[0]["id"], len(dataset[0]["audio"])) == ("a-000008000-000024000", 32000)


@pytest.mark.parametrize("stop", ["144000", "9.0"])
def test_a_stop_that_only_repeats_the_duration_leaves_the_released_stamp(tmp_path, stop):
    status = write_audio(tmp_path / "a.wav", TALK).stat()
    table = write(tmp_path / "m.csv", f"ID,duration,wav,start,stop,spk_id\nu1,9.0,a.wav,0,{stop},s")
    (example,) = listed(table).examples.values()
    assert example.stamp == digest(
        ["u1", {"speaker": "s"}, status.st_size, status.st_mtime_ns, [0, 9.0, None, 9.0], None]
    )


def test_times_beside_clips_that_are_already_cut_are_named_and_not_applied(tmp_path):
    write_audio(tmp_path / "a.wav", TALK[:16000])
    table = write(tmp_path / "m.csv", "wav,start_ms,end_ms,mood,wav_filesize,text\na.wav,500,1500,calm,32044,one")
    with pytest.warns(feedline.FeedlineWarning, match="start_ms.*end_ms.*preprocess.source.columns"):
        assert said(read(table, tmp_path)) == {"one": part(0, 1)}
    summary = summary_of(table, tmp_path)
    assert "mood" in summary
    assert "wav_filesize" not in summary
    assert listed(table, fields="all").examples["a"].fields["wav_filesize"] == 32044


@pytest.mark.parametrize(
    ("folders", "splits"),
    [
        pytest.param(["data/train", "data/test"], ["train", "test"], id="Hugging Face's AudioFolder"),
        pytest.param(["train-clean-5/19", "dev-clean-2/84"], ["train", "dev-clean"], id="Mini LibriSpeech"),
        (["train", "test", "dog", "cat", "rain"], ["train"] * 5),
        (["train_station", "test_tone"], ["train"] * 2),
        (["dev", "test"], ["train"] * 2),
    ],
)
def test_one_table_over_the_folders_of_several_splits(tmp_path, folders, splits):
    for folder in folders:
        write_audio(tmp_path / f"in/{folder}/a.wav")
    rows = "".join(f"{folder}/a.wav,{number}\n" for number, folder in enumerate(folders))
    table = write(tmp_path / "in/metadata.csv", "file_name,transcription\n" + rows)
    for source in (table.parent, table):
        examples = listed(source).examples
        assert [examples[f"{folder}/a"].split or "train" for folder in folders] == splits


def test_a_folder_that_is_no_split_beside_those_that_are_draws_a_warning(tmp_path):
    """The folders of huggingface/datasets issue 7529."""
    folders = ["train", "test", "validation", "custom"]
    for folder in folders:
        write_audio(tmp_path / f"in/{folder}/a.wav")
    write(tmp_path / "in/metadata.csv", "file_name,text\n" + "".join(f"{folder}/a.wav,x\n" for folder in folders))
    with pytest.warns(feedline.FeedlineWarning, match="outside the folders of the splits"):
        assert read(tmp_path / "in", tmp_path).splits == {"train": 2, "test": 1, "validation": 1}


@pytest.mark.parametrize(
    ("name", "column", "splits"),
    [
        pytest.param("m.csv", "subset", {"train/a": "test", "test/b": "train"}, id="Medley-solos-DB's column"),
        ("train.csv", "mood", {"train/a": None, "test/b": None}),
    ],
)
def test_what_a_table_says_of_splits_comes_before_the_folders(tmp_path, name, column, splits):
    for clip in splits:
        write_audio(tmp_path / f"in/{clip}.wav")
    write(tmp_path / "in" / name, f"file,text,{column}\ntrain/a.wav,x,test\ntest/b.wav,y,training")
    assert {example.id: example.split for example in listed(tmp_path / "in").examples.values()} == splits


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.json", '{"u1": {"wav": "a.wav", "wrd": "one"}}'),
        ("m.json", json.dumps({"u1": {"wav": "{data_root}/a.wav", "length": 9.0, "words": "one"}}, indent=2)),
        ("m.csv", "ID, duration, wav, wav_format, wav_opts, wrd\nu1, 9.0, $data_root/a.wav, wav, , one"),
        ("m.csv.gz", "ID,wav,wrd\nu1,${data_folder}/a.wav,one"),
    ],
)
def test_speechbrain_manifests(tmp_path, name, text):
    """After `load_data_json` and `load_data_csv` in speechbrain/dataio/dataio.py, and its templates."""
    write_audio(tmp_path / "in/a.wav", TALK)
    (tmp_path / "in/save").mkdir()
    (tmp_path / "in/save" / name).write_bytes(gzip.compress(text.encode()) if ".gz" in name else text.encode())
    assert contents(read(tmp_path / "in", tmp_path)) == {"u1": (part(0, 9), "one", None, "train")}


def test_speechbrains_parts_of_a_file(tmp_path):
    """As `read_audio` in speechbrain/dataio/dataio.py documents them."""
    write_audio(tmp_path / "a.wav", TALK)
    times = {
        "a": {"start": 8000, "stop": 16000},
        "b": {"start": 16000},
        "c": {"start": 0, "stop": 0},
        "d": {"stop": 800},
    }
    records = {name: {"wav": {"file": "a.wav", **each}, "wrd": name} for name, each in times.items()}
    dataset = read(write(tmp_path / "m.json", json.dumps(records)), tmp_path)
    assert said(dataset) == {"a": part(0.5, 1), "b": part(1, 9), "c": part(0, 9), "d": part(0, 0.05)}


def test_a_saved_index_is_not_offered_as_the_text(tmp_path):
    write_audio(tmp_path / "a.wav")
    assert listed(write(tmp_path / "m.csv", "Unnamed: 0,file\n0,a.wav")).warnings() == []


def test_a_folder_variable_that_leads_nowhere_is_explained(tmp_path):
    with pytest.raises(feedline.DataError, match=r"the folder that \$data_root stands for"):
        read(write(tmp_path / "m.csv", "wav,wrd\n$data_root/gone.wav,one"), tmp_path)


def test_parquet_whose_id_repeats_within_and_across_files(tmp_path):
    """FLEURS numbers its sentences, and has several readings of each."""
    files = {"train-00000": [(1, 0), (1, 1), (2, 2)], "train-00001": [(2, 3), (3, 4)]}
    (tmp_path / "in").mkdir()
    for name, rows in files.items():
        records = [
            {
                "id": sentence,
                "num_samples": 800,
                "path": f"/cache/{clip}0.wav",
                "audio": {"bytes": flac_of(noise(800, clip)), "path": f"{clip}0.wav"},
                "transcription": "x",
                "raw_transcription": "X.",
            }
            for sentence, clip in rows
        ]
        pq.write_table(pa.Table.from_pylist(records), tmp_path / f"in/{name}.parquet")
    found = {name: samples for name, (samples, *_) in contents(read(tmp_path / "in", tmp_path)).items()}
    assert found == {name: noise(800, clip).tolist() for clip, name in enumerate(["1-00", "1-10", "2-20", "2-30", "3"])}
    chosen = listed(tmp_path / "in", columns={"id": "id"})
    assert (list(chosen.examples), len(chosen.rejected)) == (["3"], 4)


def write_tarred(folder):
    """After `_create_shard` in NeMo's convert_to_tarred_audio_dataset.py, with `--force_codec flac`."""
    shards = [
        [
            {"audio_filepath": "_data_talk.flac", "offset": 0, "duration": 2, "text": "one"},
            {"audio_filepath": "_data_talk-sub1.flac", "offset": 3, "duration": 2, "text": "two"},
        ],
        [{"audio_filepath": "_data_b.wav", "duration": 1, "text": "three"}],
    ]
    lines = ["".join(json.dumps(row | {"shard_id": n}) + "\n" for row in rows) for n, rows in enumerate(shards)]
    write(folder / "tarred_audio_manifest.json", "".join(lines))
    write(folder / "metadata.yaml", "version: 0\n")
    for number, samples in enumerate([TALK, TALK[:16000]]):
        write(folder / f"sharded_manifests/manifest_{number}.json", lines[number])
        with tarfile.open(folder / f"audio_{number}.tar", "w") as tar:
            member = tarfile.TarInfo(["_data_talk.flac", "_data_b.flac"][number])
            member.size = len(audio := flac_of(samples))
            tar.addfile(member, io.BytesIO(audio))
    return {"one": part(0, 2), "two": part(3, 5), "three": part(0, 1)}


@pytest.mark.parametrize("name", ["", "tarred_audio_manifest.json", "sharded_manifests"])
def test_tarred_nemo_is_read_in_place(tmp_path, name):
    truth = write_tarred(tmp_path / "in")
    dataset = read(tmp_path / "in" / name, tmp_path)
    assert (said(dataset), len(dataset)) == (truth, 3)
    assert "unread" not in summary_of(tmp_path / "in" / name, tmp_path).replace(str(tmp_path), "").lower()


def test_members_that_differ_only_in_their_extension_keep_their_own_audio(tmp_path):
    clips = {"a.wav": TALK[:16000], "a.flac": TALK[16000:32000]}
    rows = [json.dumps({"id": name, "audio_filepath": name, "text": name}) for name in clips]
    write(tmp_path / "in/tarred_audio_manifest.json", "\n".join(rows))
    with tarfile.open(tmp_path / "in/audio_0.tar", "w") as tar:
        for name, samples in clips.items():
            tar.add(write_audio(tmp_path / "loose" / name, samples), name)
    assert said(read(tmp_path / "in", tmp_path)) == {"a.wav": part(0, 1), "a.flac": part(1, 2)}


def test_a_tar_that_is_cut_short_and_a_member_without_a_row_are_named(tmp_path):
    write_tarred(tmp_path / "in")
    (tar := tmp_path / "in/audio_1.tar").write_bytes(tar.read_bytes()[:2000])
    with tarfile.open(tmp_path / "in/audio_0.tar", "a") as more:
        more.add(write_audio(tmp_path / "stray.wav"), "stray.wav")
    listing = listed(tmp_path / "in")
    assert set(listing.texts().values()) == {"one", "two"}
    causes = {"audio_1.tar": "cut short", "_data_b.wav": "add the tar", "stray.wav": "no manifest names it"}
    assert listing.reasons().keys() == causes.keys()
    assert all(cause in listing.reasons()[name] for name, cause in causes.items())


@pytest.mark.parametrize(
    ("on_disk", "in_table"),
    [(("NFD", "NFD"), "NFC"), (("NFC", "NFC"), "NFD"), (("NFC", "NFD"), "NFC")],
)
@pytest.mark.parametrize(
    "path",
    [
        "été/café",
        pytest.param("Älbûm Ñämè/01 Sömẽ Fîlè", id="quodlibet 1760"),
        pytest.param("ご/ぎ", id="Clementine 5151"),
    ],
)
def test_a_name_is_found_in_either_unicode_form_and_keeps_the_tables_as_its_id(tmp_path, path, on_disk, in_table):
    folder, name = map(unicodedata.normalize, on_disk, path.split("/"))
    audio = write_audio(tmp_path / "in" / folder / f"{name}.wav")
    path = unicodedata.normalize(in_table, path)
    write(tmp_path / "in/m.csv", f"file,text\n{path}.wav,one")
    found = listed(tmp_path / "in")
    assert (found.texts(), found.examples[path].path, found.rejected) == ({path: "one"}, str(audio), [])


def test_tables_that_are_passed_over_are_named_with_the_setting_that_reads_them(tmp_path):
    write_audio(tmp_path / "in/a.wav")
    for name in ("train", "everything"):
        write(tmp_path / f"in/{name}.csv", "file,text\na.wav,one")
    write(tmp_path / "in/test.csv", "ton,satz\nb.wav,two")
    write(tmp_path / "in/speakers.csv", "speaker,age\nann,30")
    warned = warnings_of(tmp_path / "in", tmp_path)
    assert all(word in warned for word in ("everything.csv", "test.csv", "preprocess.source.path", "`columns`"))
    assert "speakers.csv" not in warned
    assert "speakers.csv" in summary_of(tmp_path / "in", tmp_path)


@pytest.mark.parametrize(
    "table",
    [
        'wav,start,stop,duration,text\na.wav,0,"40,000",2.5,one',
        "wav;start;stop;duration;text\na.wav;0;40.000;2,5;one",
        'wav,start_sample,stop_sample,text\na.wav,0,"40,000",one\na.wav,"48,000","88,000",two',
        "wav;start_ms;end_ms;text\na.wav;0;2.000;one\na.wav;3.000;5.000;two",
    ],
)
def test_times_with_thousands_are_not_read_as_fractions(tmp_path, table):
    write_audio(tmp_path / "a.wav")
    listing = listed(write(tmp_path / "m.csv", table))
    assert not listing.examples
    assert "if that mark separates thousands, remove it" in listing.reasons()["m.csv"]


@pytest.mark.parametrize("duration", ["2.250", "9", ""])
def test_seconds_with_three_decimals_are_not_taken_for_thousands(tmp_path, duration):
    write_audio(tmp_path / "a.wav", TALK)
    table = write(tmp_path / "m.csv", f"wav,start,end,duration,text\na.wav,1.250,3.500,{duration},one")
    assert said(read(table, tmp_path)) == {"one": part(1.25, 3.5)}


def test_a_table_in_each_splits_folder_and_one_in_a_folder_that_is_no_split(tmp_path):
    """The tree of huggingface/datasets#7529."""
    files = {f"{folder}/a.wav": AUDIO for folder in ("train", "test", "validation", "custom")}
    files |= {name.replace("a.wav", "metadata.csv"): "file_name,text\na.wav,x" for name in files}
    listing = listed(write_files(tmp_path / "in", files))
    assert {name: each.split for name, each in listing.examples.items()} == {
        f"{split}/a": split for split in ("train", "test", "validation")
    }
    assert "custom/metadata.csv" in listing.warnings()[0]
