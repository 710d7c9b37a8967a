"""Listing a corpus that is found from its files takes little memory for each example."""

import os

import pytest

from tests.preprocess.speech.listing import write_files
from tests.preprocess.speech.peak_memory import bytes_an_example

FEW = 150
MANY = 550
MAX_BYTES_AN_EXAMPLE = 300
TEXT = "A SENTENCE OF ABOUT THE LENGTH THAT READ SPEECH HAS WHICH IS TWENTY WORDS OR A HUNDRED LETTERS"


def lines(ids, line):
    return "".join(line.format(id=each, text=TEXT) + "\n" for each in ids)


def librispeech(ids):
    chapters = {each[:-2] for each in ids}
    lists = {
        f"{name}/{name}.trans.txt": lines(filter(lambda i: i[:-2] == name, ids), "{id} {text}") for name in chapters
    }
    return [f"{each[:-2]}/{each}.flac" for each in ids], lists


def text_beside_audio(ids):
    return [f"{each}.flac" for each in ids], {f"{each}.txt": TEXT for each in ids}


def audio_alone(ids):
    return [f"train/{each}.flac" for each in ids], {"notes.txt": "Recorded in May."}


def mls(ids):
    return [f"audio/1/2/{each}.flac" for each in ids], {"transcripts.txt": lines(ids, "{id}\t{text}")}


def ljspeech(ids):
    return [f"wavs/{each}.wav" for each in ids], {"metadata.csv": lines(ids, "{id}|{text}|{text}")}


def kaldi(ids):
    line_of = {"wav.scp": "{id} {id}.wav", "text": "{id} {text}", "utt2spk": "{id} anna"}
    return [f"{each}.wav" for each in ids], {name: lines(ids, line) for name, line in line_of.items()}


def noisy_and_clean(ids):
    return [f"{folder}/{each}.wav" for each in ids for folder in ("noisy", "clean")], {"all": lines(ids, "{id} {text}")}


def written(root, corpus, count, settings):
    audio, texts = corpus([f"1_2_{number:05}" for number in range(count)])
    write_files(root, texts | {audio[0]: b"Listing reads no audio."})
    for name in audio[1:]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        os.link(root / audio[0], root / name)
    return {"path": root, **settings}


@pytest.mark.parametrize(
    ("corpus", "settings"),
    [
        *((corpus, {}) for corpus in (librispeech, text_beside_audio, audio_alone, mls, ljspeech, kaldi)),
        (noisy_and_clean, {"audio": "noisy/{id}.wav", "target": "clean/{id}.wav", "transcripts": "all"}),
    ],
)
def test_memory_grows_little_with_each_example(tmp_path, corpus, settings):
    sources = {count: written(tmp_path / f"of{count}", corpus, count, settings) for count in (5, FEW, MANY)}
    assert 20 < bytes_an_example(sources) < MAX_BYTES_AN_EXAMPLE
