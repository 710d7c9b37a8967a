"""A second aligned signal, and a table's column of channels."""

import io
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import soundfile

import feedline
from feedline.config.load import load_config
from feedline.preprocess.sources.gather import gather
from feedline.preprocess.speech.reading import audio_of, has_target, read_unit, target_of
from tests.preprocess.speech.listing import listed
from tests.support import build, noise, write_audio

STEREO = noise(16000, 1, (2,))
CLEAN = noise(16000, 2, (2,))


def signals(example):
    content = read_unit(example)
    target = target_of(example, content)
    assert has_target(example) == (target is not None)
    return audio_of(example, content, []).frames.tolist(), target and target.frames.tolist()


def mono(seed):
    return noise(800, seed, (1,))


def table(folder, text):
    write_audio(folder / "a.wav", STEREO)
    write_audio(folder / "b.wav", STEREO[::-1])
    (folder / "list.csv").write_text(text)
    return folder / "list.csv"


@pytest.mark.parametrize(
    ("noisy", "clean", "patterns"),
    [
        ("noisy/{}.wav", "clean/{}.flac", {"audio": "noisy/{id}.wav", "target": "clean/{id}.flac"}),
        ("noisy/{}.wav", "clean/{}.wav", {"audio": "noisy/*.wav", "target": "clean/*.wav"}),
        ("noisy/{}.wav", "clean/{}.wav", {"target": "clean/{id}.wav"}),
        ("{}.wav", "{}_clean.wav", {"audio": "{id}.wav", "target": "{id}_clean.wav"}),
        ("{}_noisy.wav", "{}.wav", {"audio": "{id}_noisy.wav", "target": "{id}.wav"}),
        ("{}/mix.wav", "{}/voice.wav", {"audio": "{song}/mix.wav", "target": "{song}/voice.wav"}),
        ("{}_snr5.wav", "clean/{}.wav", {"audio": "{clip}_snr{snr}.wav", "target": "clean/{clip}.wav"}),
    ],
)
def test_patterns_pair_each_file_with_its_target(tmp_path, noisy, clean, patterns):
    for number, name in enumerate("ab"):
        write_audio(tmp_path / "in" / noisy.format(name), mono(number))
        write_audio(tmp_path / "in" / clean.format(name), mono(number + 10))
    listing = listed(tmp_path / "in", **patterns)
    assert list(map(signals, listing.examples.values())) == [(mono(n).tolist(), mono(n + 10).tolist()) for n in (0, 1)]
    assert not listing.rejected
    assert not listing.unread


def test_audio_without_a_target_a_target_without_audio_and_two_targets_are_named(tmp_path):
    for name in (
        "noisy/a.wav",
        "noisy/b.wav",
        "noisy/d.wav",
        "clean/a.wav",
        "clean/c.wav",
        "clean/d.wav",
        "clean/d.flac",
    ):
        write_audio(tmp_path / "in" / name)
    listing = listed(tmp_path / "in", audio="noisy/{id}.wav", target="clean/{id}.*")
    assert list(listing.examples) == ["a"]
    reasons = listing.reasons()
    assert "has no target" in reasons["b.wav"]
    assert "a target with no audio" in reasons["c.wav"]
    assert "several targets" in reasons["d.wav"]
    with pytest.raises(feedline.ConfigError, match="fits both `audio` and `target`"):
        listed(tmp_path / "in", audio="noisy/{id}.wav", target="noisy/*.wav")
    with pytest.raises(feedline.ConfigError, match=r"columns\.target` does not apply"):
        listed(tmp_path / "in", audio="noisy/{id}.wav", columns={"target": "clean"})


@pytest.mark.parametrize(("column", "named"), [("target", "target"), ("Clean", "clean")])
def test_a_tables_target_is_cut_to_the_same_span_and_channel(tmp_path, column, named):
    folder = tmp_path / "in"
    table(folder, f"audio,text,start,end,channel,{column}\na.wav,x,0.25,0.5,B,c.wav\nb.wav,y,0,0.5,B,m.wav\n")
    write_audio(folder / "c.wav", CLEAN)
    write_audio(folder / "m.wav", CLEAN[:, 0])
    listing = listed(folder, columns={"target": named})
    assert list(map(signals, listing.examples.values())) == [
        (STEREO[4000:8000, 1:].tolist(), CLEAN[4000:8000, 1:].tolist()),
        (STEREO[::-1][:8000, 1:].tolist(), CLEAN[:8000, :1].tolist()),
    ]
    assert not listing.rejected
    assert not listing.unread


def test_times_in_samples_count_at_the_rate_of_the_audio(tmp_path):
    path = table(tmp_path, "audio,start_sample,stop_sample,target\na.wav,4000,8000,c.wav\n")
    write_audio(tmp_path / "c.wav", CLEAN[:8000], 8000)
    (example,) = listed(
        path, columns={"start": "start_sample", "end": "stop_sample", "target": "target"}
    ).examples.values()
    assert signals(example)[1] == CLEAN[2000:4000].tolist()


def test_a_column_called_target_is_no_signal_unless_the_config_says_so(tmp_path):
    unnamed = listed(table(tmp_path, "audio,target\na.wav,b.wav\n"))
    assert not has_target(unnamed.examples["a"])
    assert "target" in str(unnamed.unread)
    classes = listed(table(tmp_path, "audio,target\na.wav,3\n"), fields="all").examples["a"]
    files = listed(table(tmp_path, "audio,target\na.wav,b.wav\n"), fields=["target"]).examples["a"]
    assert [(each.fields, has_target(each)) for each in (classes, files)] == [
        ({"target": 3}, False),
        ({"target": "b.wav"}, False),
    ]


def test_a_column_in_the_key_for_patterns_is_explained(tmp_path):
    with pytest.raises(feedline.ConfigError, match=r"in `preprocess\.source\.columns\.target`"):
        build({"path": table(tmp_path, "audio,clean\na.wav,b.wav\n"), "target": "clean"}, tmp_path / "out")


def test_a_row_whose_target_is_missing_is_named(tmp_path):
    listing = listed(table(tmp_path, "audio,target\na.wav,gone.wav\nb.wav,\n"), columns={"target": "target"})
    assert "gone.wav" in listing.reasons()["a.wav"]
    assert "has no target in line 3" in listing.reasons()["b.wav"]


def test_parquet_may_hold_the_target(tmp_path):
    def embedded(seed):
        soundfile.write(file := io.BytesIO(), mono(seed), 16000, format="WAV")
        return {"bytes": file.getvalue(), "path": f"{seed}.wav"}

    columns = {"audio": [embedded(0), embedded(1)], "target": [embedded(10), embedded(11)]}
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "pairs.parquet")
    examples = listed(tmp_path / "pairs.parquet", columns={"target": "target"}).examples.values()
    assert list(map(signals, examples)) == [(mono(n).tolist(), mono(n + 10).tolist()) for n in (0, 1)]


def test_a_python_source_gives_target_audio_and_an_example_without_it_is_rejected(tmp_path):
    given = [
        {"id": "a", "audio": mono(0), "target_audio": mono(1), "target": 3, "sample_rate": 8000},
        {"id": "b", "audio": mono(2), "target": 4, "sample_rate": 8000},
    ]

    def found_in(**source):
        preprocess = {"kind": "speech", "source": {"examples": given, **source}}
        return gather(load_config({"dataset": tmp_path / "out", "preprocess": preprocess}), tmp_path, id).found

    assert list(map(has_target, found_in().sources)) == [False, False]
    found = found_in(columns={"target": "target_audio"})
    (example,) = found.sources
    assert signals(example) == (mono(0).tolist(), mono(1).tolist())
    assert target_of(example, read_unit(example)).rate == 8000
    assert example.fields == {"target": 3}
    assert [reason.partition(",")[0] for _, reason in found.rejected] == ["has no samples in 'target_audio'"]


def test_the_stamp_follows_the_target_and_is_the_released_one_without(tmp_path):
    def stamp(text):
        path = table(tmp_path, text)
        os.utime(tmp_path / "a.wav", (1, 1))
        return listed(path, columns={"target": "target" if "target" in text else None}).examples["a"].stamp

    write_audio(tmp_path / "c.wav", CLEAN)
    first = stamp("audio,target\na.wav,c.wav\n")
    assert stamp("audio,target\na.wav,c.wav\n") == first
    os.utime(tmp_path / "c.wav", (2, 2))
    assert stamp("audio,target\na.wav,c.wav\n") != first
    twin = tmp_path / "other" / "c.wav"
    os.utime(write_audio(twin, CLEAN[::-1]), (2, 2))
    assert stamp("audio,target\na.wav,other/c.wav\n") != stamp("audio,target\na.wav,c.wav\n")
    assert stamp("audio\na.wav\n") == "6ee97f425e041930"


@pytest.mark.parametrize(("first", "second"), [("0", "1"), ("1", "2"), ("A", "b"), ("left", "R"), ("0.0", "1.0")])
def test_a_row_takes_its_channel_however_they_are_counted(tmp_path, first, second):
    path = table(tmp_path / "in", f"audio,text,Channel\na.wav,x,{first}\na.wav,y,{second}\nb.wav,z,{second}\n")
    dataset = build(path, tmp_path / "out", 0, speech={"store": "pcm"})
    expected = {f"a-{first}": STEREO[:, 0], f"a-{second}": STEREO[:, 1], "b": STEREO[::-1, 1]}
    assert {example["id"] for example in dataset} == set(expected)
    for example in dataset:
        np.testing.assert_array_equal(example["audio"] * 32768, expected[example["id"]])


@pytest.mark.parametrize(("cell", "is_warned"), [("1", True), ("2", False)])
def test_channels_in_doubt_are_picked_only_if_the_config_names_them(tmp_path, cell, is_warned):
    path = table(tmp_path, f"audio,channel\na.wav,{cell}\n")
    unnamed = listed(path)
    assert signals(unnamed.examples["a"])[0] == STEREO.tolist()
    assert "from 0 or from 1, or tell how many" in unnamed.warnings()[0]
    named = listed(path, columns={"channel": "channel"})
    assert signals(named.examples["a"])[0] == STEREO[:, 1:].tolist()
    assert any("counted from 0" in warning for warning in named.warnings()) == is_warned


@pytest.mark.parametrize(
    ("audio", "cell", "source"), [("m.wav", "B", {}), ("a.wav", "TED", {}), ("a.wav", "B", {"fields": ["channel"]})]
)
def test_a_column_that_picks_no_channel_leaves_the_example_as_it_was(tmp_path, audio, cell, source):
    write_audio(tmp_path / "m.wav")
    (example,) = listed(table(tmp_path, f"audio,channel\n{audio},{cell}\n"), **source).examples.values()
    assert example.span.channel is None


def test_all_fields_still_include_the_channel(tmp_path):
    example = listed(table(tmp_path, "audio,channel\na.wav,B\n"), fields="all").examples["a"]
    assert (example.span.channel, example.fields) == (1, {"channel": "B"})


def test_a_channel_that_is_none_is_named(tmp_path):
    listing = listed(table(tmp_path, "audio,side\na.wav,both\nb.wav,C\n"), columns={"channel": "side"})
    assert "line 2 has 'both' where a channel belongs" in listing.reasons()["list.csv"]
    with pytest.raises(feedline.DataError, match="too few channels"):
        signals(listing.examples["b"])
