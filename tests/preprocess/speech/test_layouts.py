import codecs
import gzip
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline
from feedline.preprocess.speech import reading
from feedline.preprocess.speech.pipes import read_pipe
from tests import corpora
from tests.corpora import SAID, TALKS, append, contents, expected, write
from tests.support import build, cli_in_process, manifest_of, needs, noise, rejections, write_audio, write_librispeech

pytestmark = pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
PCM = {"speech": {"store": "pcm"}}
LENIENT = {"max_rejected": "100%", **PCM}
TEXT_LAYOUTS = ["kaldi", "common_voice", "nemo", "tedlium", "vystadial", "folder", "shtooka", "table"]
SAVED = [
    lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    lambda text: text.encode("utf-16"),
    lambda text: ("\n" + text.replace("\n", " \n\n")).replace("he said", "he   said").encode(),
]


def lists_in(root):
    return [path for path in root.rglob("*") if path.is_file() and path.suffix not in (".wav", ".flac", ".sph")]


def reasons(dataset):
    return "\n".join(json.loads(line)["reason"] for line in (dataset / "rejected.jsonl").read_text().splitlines())


@pytest.mark.parametrize("layout", [*TEXT_LAYOUTS, "embedded"])
def test_each_layout_is_detected_and_gives_exact_samples_text_speakers_and_splits(tmp_path, layout):
    truth = getattr(corpora, layout)(tmp_path / "in")
    assert contents(build(tmp_path / "in", tmp_path / "out", **PCM)) == expected(truth)
    assert not rejections(tmp_path / "out")


@pytest.mark.parametrize("layout", TEXT_LAYOUTS)
def test_lists_as_people_save_them(tmp_path, layout):
    truth = getattr(corpora, layout)(tmp_path / "in")
    clean = {path: path.read_text() for path in lists_in(tmp_path / "in")}
    for number, save in enumerate(SAVED):
        for path, text in clean.items():
            path.write_bytes(save(text.replace("wav/", "wav\\") if path.suffix in (".scp", ".csv") else text))
        assert contents(build(tmp_path / "in", tmp_path / f"out{number}", **PCM)) == expected(truth)


@given(layout=st.sampled_from(TEXT_LAYOUTS), data=st.data())
def test_any_edit_of_a_list_gives_a_dataset_or_a_plain_error(tmp_path_factory, layout, data):
    root = tmp_path_factory.mktemp("edited")
    getattr(corpora, layout)(root / "in")
    path = data.draw(st.sampled_from(sorted(lists_in(root / "in"))))
    words = re.findall(r"[\w.]+|.|\n", path.read_text())
    strange = st.sampled_from(
        ["", "\n", '"', ",", "\t", "[", "}", "|", "-1", "1e999", "nan", "null", "../..", "\\ud800", "\\u0000"]
    )
    for place, word in data.draw(st.dictionaries(st.integers(0, len(words) - 1), strange, max_size=4)).items():
        words[place] = word
    path.write_text("".join(words))
    try:
        dataset = build(root / "in", root / "out", **LENIENT)
    except feedline.FeedlineError:
        return
    talks = [(talk / 32768).astype(np.float32).tobytes() for talk in [*TALKS.values(), noise(4000)]]
    assert all(any(example["audio"].tobytes() in talk for talk in talks) for example in dataset)


@pytest.mark.parametrize("ending", ["", "\t"])
def test_a_tab_in_a_common_voice_sentence_is_rejected_though_the_last_column_is_empty(tmp_path, ending):
    truth = corpora.common_voice(tmp_path / "in")
    header, *rows = (table := tmp_path / "in/en/train.tsv").read_text().splitlines()
    rows.append("someone\tunvalidated.flac\tcut\tshort\t2\t")
    table.write_text("\n".join([header, *(row + ending for row in rows)]))
    assert contents(build(tmp_path / "in", tmp_path / "out", 0, **LENIENT)) == expected(truth)
    assert re.fullmatch(rf"line {len(rows) + 1} .* a cell too many; fix it", reasons(tmp_path / "out"))


@pytest.mark.parametrize("between", [[], ["sentence_id", "sentence_domain"]])
@pytest.mark.parametrize("ending", ["", "\t"])
def test_a_tab_in_a_sentence_is_rejected_though_the_width_of_its_row_does_not_show_it(tmp_path, between, ending):
    header = ["client_id", "path", "sentence", *between, "up_votes", "down_votes", "segment"]
    texts = {"a": "whole", "b": "cut\tshort", "c": "cut\tagain", "d": "cut\tonce more"}
    rows = [
        "\t".join(["ann", f"{name}.wav", text, *["5e1f", ""][: len(between)], "2", "0"]) for name, text in texts.items()
    ]
    write(tmp_path / "in/train.tsv", "\n".join(["\t".join(header), *(row + ending for row in rows)]))
    for name in texts:
        write_audio(tmp_path / f"in/clips/{name}.wav")
    assert [example["text"] for example in build(tmp_path / "in", tmp_path / "out", 0, **LENIENT)] == ["whole"]
    assert reasons(tmp_path / "out").count("a cell too many") == 3


def test_manifests_that_lhotse_writes_give_what_lhotse_loads(tmp_path):
    lhotse = needs("lhotse")
    stereo = write_audio(tmp_path / "wav/a.flac", np.stack([noise(32000, 5), TALKS["a"]], axis=1))
    recordings = lhotse.RecordingSet(
        [
            lhotse.Recording.from_file(stereo),
            lhotse.Recording.from_file(write_audio(tmp_path / "wav/b.wav", TALKS["b"])),
        ]
    )
    supervisions = lhotse.SupervisionSet.from_segments(
        lhotse.SupervisionSegment(
            said.name,
            said.talk,
            said.start,
            round(said.end - said.start, 3),
            int(said.talk == "a"),
            said.text,
            speaker=said.speaker,
        )
        for said in SAID
    )
    cuts = (
        lhotse.CutSet.from_manifests(recordings, supervisions).trim_to_supervisions(keep_overlapping=False).to_eager()
    )
    truth = {
        cut.id: ((cut.load_audio()[0] * 32768).tolist(), cut.supervisions[0].text, cut.supervisions[0].speaker, "train")
        for cut in cuts
    }
    assert {name: each[:3] for name, each in truth.items()} == {
        name: each[:3] for name, each in expected({said.name: said.truth() for said in SAID}).items()
    }

    (tmp_path / "pair").mkdir()
    recordings.to_file(tmp_path / "pair/x_recordings.jsonl.gz")
    supervisions.to_file(tmp_path / "pair/x_supervisions.json")
    cuts.to_file(tmp_path / "cuts.jsonl.gz")
    assert contents(build(tmp_path / "pair", tmp_path / "one", **PCM)) == truth
    assert contents(build(tmp_path / "cuts.jsonl.gz", tmp_path / "two", **PCM)) == truth

    (cuts + cuts.perturb_speed(1.1) + lhotse.CutSet([cuts[0].pad(5)])).to_file(tmp_path / "more.jsonl")
    assert contents(build(tmp_path / "more.jsonl", tmp_path / "three", **LENIENT)) == truth
    assert sorted(re.findall("changed by Speed|mixed cut", reasons(tmp_path / "three"))) == ["changed by Speed"] * 3 + [
        "mixed cut"
    ]


def test_a_recording_is_decoded_once_even_for_segments_of_different_splits(tmp_path, monkeypatch):
    corpora.kaldi(tmp_path / "in")
    append(tmp_path / "in/data/train/segments", "z9 a 1 -1")
    append(tmp_path / "in/data/train/text", "z9 end")
    decoded, decode = [], reading.read_recording
    monkeypatch.setattr(reading, "read_recording", lambda path: decoded.append(path.name) or decode(path))
    dataset = build(tmp_path / "in", tmp_path / "out", 0, splits={"validation": ["a2"]}, **PCM)
    assert sorted(decoded) == ["a.wav", "b.wav"]
    assert dataset.splits == {"train": 2, "test": 1, "validation": 1}
    assert contents(dataset)["z9"] == (TALKS["a"][16000:].tolist(), "end", None, "train")


def test_kaldi_faults_are_each_named_and_a_slight_overrun_is_clamped(tmp_path):
    corpora.kaldi(tmp_path / "in")
    folder = tmp_path / "in/data/train"
    faults = {
        "near": "a 1 2.01",
        "far": "a 1 2.6",
        "late": "a 2.01 2.02",
        "back": "a 1 0.5",
        "word": "a x 1",
        "lost": "q 0 1",
        "twice": "a 0 1",
    }
    for name, segment in faults.items():
        append(folder / "segments", f"{name} {segment}")
        append(folder / "text", f"{name} words")
    append(folder / "segments", "mute a 0 1")
    append(folder / "text", "ghost words\ntwice other words")
    dataset = build(tmp_path / "in", tmp_path / "out", **LENIENT)
    assert contents(dataset).keys() == {"a1", "a2", "b1", "near"}
    assert len(dataset["near"]["audio"]) == 16000
    assert manifest_of(tmp_path / "out")["notes"]["segments clamped to the end of their recording"] == 1
    for cause in (
        "'far' runs from 1 s to 2.6 s",
        "'late' runs",
        "'back' runs",
        "line 7 has 'x'",
        "no entry for 'q'",
        "no transcript for 'mute'",
        "'ghost' has no audio",
        "lines 9 and 11 give 'twice'",
    ):
        assert cause in reasons(tmp_path / "out")


def test_a_pipe_in_wav_scp_is_read_natively_or_rejected_and_never_run(tmp_path):
    write_audio(tmp_path / "in/a b.flac", TALKS["b"])
    write_audio(tmp_path / "in/two.sph", np.stack([noise(16000), TALKS["b"]], axis=1), format="NIST")
    good = [
        "flac -c -d -s 'a b.flac' |",
        "/opt/tools/sph2pipe -f wav -p -c 2 two.sph |",
        'sox "a b.flac" -r 16000 -b 16 -c 1 -t wav - |',
        "sox -t sph two.sph -t wav - remix 2|",
        "a b.flac",
        "ffmpeg -i 'a b.flac' -f wav -ar 16000 -ac 1 - |",
        # From ESPnet's recipes, Kaldi's for VoxCeleb 2, and Lhotse's export_to_kaldi.
        "ffmpeg -i 'a b.flac' -f wav -ar 16000 -ab 16 -ac 1 - |",
        "ffmpeg -v 8 -i 'a b.flac' -f wav -acodec pcm_s16le -|",
        "ffmpeg -threads 1 -i two.sph -ar 16000 -map_channel 0.0.1  -f wav -threads 1 pipe:1 |",
        "sph2pipe two.sph -f wav -c 2 -p | ffmpeg -threads 1 -i pipe:0 -ar 16000 -f wav -threads 1 pipe:1 |",
        "flac -cds 'a b.flac' 2>/dev/null | sox -t wav - -r 16000 -t wav - |",
    ]
    bad = [
        f"touch {tmp_path}/ran |",
        f"cat two.sph; touch {tmp_path}/ran |",
        f"flac -c -d $(touch {tmp_path}/ran) |",
        "sox two.sph -t wav - speed 0.9 |",
        "sox -v 0.5 two.sph -t wav - |",
        "sox -r 8000 two.sph -t wav - |",
        "sph2pipe -t 0:1 two.sph |",
        "flac -c -d --skip=100 two.sph |",
        "flac -c -d two.sph | sox - -t wav - reverse |",
        f"ffmpeg -i two.sph -f wav - | touch {tmp_path}/ran |",
        "ffmpeg -ss 0.5 -i two.sph -f wav - |",
        "ffmpeg -ar 8000 -i two.sph -f wav - |",
        "ffmpeg -i two.sph -af volume=2 -f wav - |",
        "ffmpeg -i two.sph -acodec pcm_mulaw -f wav - |",
        "ffmpeg -i two.sph -i two.sph -f wav - |",
        "ffmpeg -i two.sph -f wav - -t 1 |",
        "sox two.sph -c 1 -t wav - | sox - -t wav - remix 1 |",
    ]
    write(tmp_path / "in/wav.scp", "\n".join(f"u{number:02} {value}" for number, value in enumerate(good + bad)))
    dataset = build(tmp_path / "in", tmp_path / "out", **LENIENT)
    assert [samples for samples, *_ in contents(dataset).values()] == [TALKS["b"].tolist()] * len(good)
    assert reasons(tmp_path / "out").count("shell command, which is never run") == len(bad)
    assert not (tmp_path / "ran").exists()


@given(
    st.sampled_from(["sox", "flac", "sph2pipe", "cat", "ffmpeg"]),
    st.lists(st.sampled_from(["-c", "-t", "-", "1", "x", "'", "remix", "-f", "''", ";", "-i", "|"]), max_size=7),
)
def test_any_command_names_one_of_its_words_or_is_refused(program, words):
    conversion = read_pipe(" ".join([program, *words]))
    assert conversion is None or (";" not in words and set(conversion[0].split()) <= set(words))


def test_a_listed_duration_gives_way_to_the_decoded_length(tmp_path):
    rows = [{"duration": 3.5}, {"duration": 0.5}, {"offset": 0, "duration": 3.5}, {"offset": 0, "duration": 0.5}]
    for number, times in enumerate(rows):
        write_audio(tmp_path / f"in/{number}.wav", TALKS["b"])
        append(tmp_path / "in/m.jsonl", json.dumps({"audio_filepath": f"{number}.wav", "text": "x", **times}))
    with pytest.warns(feedline.FeedlineWarning, match=r"length differs from their manifest's.*'0' \(3\)"):
        dataset = build(tmp_path / "in/m.jsonl", tmp_path / "out", **PCM)
    assert [len(example["audio"]) for example in dataset] == [16000, 16000, 16000, 8000]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.csv", 'Recordings, May\n\nTon;Von;Bis;Satz;\n;;;;\nwav\\a.wav;0,25;0,75;"""Well, he said";\n'),
        ("m.tsv", 'ton\tvon\tbis\tsatz\nwav/a.wav\t0.25\t0:00:00.75\t"Well, he said\n'),
        ("m.csv", 'ton,von,bis,satz\nwav/a.wav,.25,.75,"""Well,\nhe said"\nton,von,bis,satz\n'),
        ("m.txt", 'ton|von|bis|satz\na.wav|.25|.75|"""Well, he said"\n'),
        ("m.json", '[\n {\n"ton": {"path": "wav/a.wav"},\n"von": 0.25, "bis": "0.75", "satz": "\\"Well, he said"}\n]'),
    ],
)
def test_mapped_columns(tmp_path, name, text):
    write_audio(tmp_path / "wav/a.wav", TALKS["a"])
    source = {
        "path": write(tmp_path / name, text),
        "columns": {"audio": "ton", "text": "SATZ", "start": "von", "end": "bis"},
    }
    assert contents(build(source, tmp_path / "out", **PCM)) == expected(
        {"wav/a-0000025-0000075": SAID[0].truth(speaker=False)}
    )
    source["columns"]["text"] = "words"
    with pytest.raises(feedline.ConfigError, match=r"no column named 'words'; it has: ton, von"):
        build(source, tmp_path / "out")


def test_parquet_with_paths_bare_bytes_or_samples(tmp_path):
    write_audio(tmp_path / "a.wav", TALKS["b"])
    forms = [
        "a.wav",
        {"bytes": None, "path": "a.wav"},
        corpora.flac_of(TALKS["b"]),
        {"array": TALKS["b"] / 32768, "sampling_rate": 16000},
    ]
    for number, audio in enumerate(forms):
        rows = [{"audio": audio, "id": name, "text": "x"} for name in (1, 2, 3)]
        corpora.pq.write_table(corpora.pa.Table.from_pylist(rows), tmp_path / "m.parquet", row_group_size=2)
        found = contents(build(tmp_path / "m.parquet", tmp_path / f"out{number}", **PCM))
        assert found == dict.fromkeys("123", (TALKS["b"].tolist(), "x", None, "train"))


def test_manifest_faults_are_each_named(tmp_path):
    for name in ("good", "mute", "unlisted", "twice"):
        write_audio(tmp_path / f"in/{name}.wav")
    write(tmp_path / "in/m.csv", "file,text\ngood.wav,a\nmute.wav,\ngone.wav,b\ntwice.wav,c\ntwice.wav,d\n,e\n")
    assert list(contents(build(tmp_path / "in", tmp_path / "out", **LENIENT))) == ["good"]
    causes = {
        "mute.wav": "no transcript in line 3",
        "gone.wav": "line 4",
        "twice.wav": "duplicate id",
        "m.csv": "line 7 names no audio",
        "unlisted.wav": "no manifest names it",
    }
    found = rejections(tmp_path / "out")
    assert found.keys() == causes.keys()
    assert all(cause in found[name] for name, cause in causes.items())


def test_a_segment_without_its_start_is_not_taken_for_the_whole_recording(tmp_path):
    corpora.table(tmp_path / "in")
    write(path := tmp_path / "in/list.csv", path.read_text().replace(",0.25,", ",,"))
    assert list(contents(build(path, tmp_path / "out", **LENIENT))) == ["a2", "b1"]
    assert "line 2 is a segment with no start" in reasons(tmp_path / "out")


def test_a_lone_quote_in_a_csv_swallows_no_row(tmp_path):
    write_audio(tmp_path / "a.wav")
    write(tmp_path / "m.csv", 'file,text\na.wav,"one\nb.wav,two\nc.wav,three"\n')
    with pytest.raises(feedline.DataError, match=r"m\.csv: line 2 .*close its quotes"):
        build(tmp_path / "m.csv", tmp_path / "out")


def test_a_long_line_in_a_gzipped_manifest_is_refused_whatever_the_files_size(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.utils.textfile._LONGEST_LINE", 1000)
    (tmp_path / "m.jsonl.gz").write_bytes(gzip.compress(b'{"audio": "a.wav", "text": "' + b"x" * 5000))
    with pytest.raises(feedline.DataError, match="line of more than 1,000 characters"):
        build(tmp_path / "m.jsonl.gz", tmp_path / "out")


def test_an_endless_line_in_a_gzipped_manifest_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.utils.textfile._ALWAYS_UNPACKED_BYTES", 1000)
    (tmp_path / "m.jsonl.gz").write_bytes(gzip.compress(b'{"audio": "a.wav", "text": "' + b"x" * 500_000))
    with pytest.raises(feedline.DataError, match="unpacks to more than 100 times its size"):
        build(tmp_path / "m.jsonl.gz", tmp_path / "out")


def test_text_that_was_not_read_is_pointed_out(tmp_path):
    write_audio(tmp_path / "in/a.wav")
    write(tmp_path / "in/metadata.csv", "file,words\na.wav,hello\n")
    with pytest.warns(feedline.FeedlineWarning, match="'metadata.csv' was not read"):
        build(tmp_path / "in", tmp_path / "one")
    with pytest.warns(feedline.FeedlineWarning, match="no column of text; if it is among words"):
        build(tmp_path / "in/metadata.csv", tmp_path / "two")


def test_an_unknown_layout_says_what_was_found_and_what_was_looked_for(tmp_path):
    write(tmp_path / "in/a.xml", "")
    message = cli_in_process("preprocess", "--source", tmp_path / "in", "--out", tmp_path / "out", status=1).stderr
    assert re.search(r"It has 1 \.xml\. Looked for: .*kaldi \(wav\.scp\).*NIfTI.*time series", message)


def test_several_sources_keep_their_splits_and_a_name_tells_equal_ids_apart(tmp_path):
    write_librispeech(tmp_path / "dev-clean", 1, 2)
    truth = corpora.tedlium(tmp_path / "ted") | corpora.vystadial(tmp_path / "vys")
    corpora.folder(tmp_path / "own")
    sources = [tmp_path / "dev-clean", tmp_path / "ted", tmp_path / "vys", {"path": tmp_path / "own", "split": "extra"}]
    builder = feedline.DatasetBuilder({"dataset": tmp_path / "out", "preprocess": {"source": sources, **PCM}})
    with pytest.raises(feedline.DataError, match=r"duplicate id.*give each source a `name`"):
        builder.prepare()
    sources[3]["name"] = "own"
    builder = feedline.DatasetBuilder({"dataset": tmp_path / "out", "preprocess": {"source": sources, **PCM}})
    dataset = builder.prepare()
    assert dataset.splits == {"train": 4, "dev-clean": 2, "extra": 3, "test": 2}
    assert contents(dataset).items() >= expected(truth).items()
    assert dataset["own/test/b1"]["text"] == 'say "no"'
    write_audio(tmp_path / "vys/test/b1.wav")
    with pytest.warns(feedline.FeedlineWarning, match="stale"):
        builder.prepare()
