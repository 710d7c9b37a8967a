"""Listing a corpus that is found from its files takes little memory for each example."""

import gc
import os
import sys
import tracemalloc

import pytest

from feedline.config.load import load_config
from feedline.preprocess.sources.gather import gather
from feedline.preprocess.spill import file as spill_file
from feedline.utils import textfile
from tests.preprocess.speech.listing import write_files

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


def peak_bytes(root, corpus, count, settings):
    audio, texts = corpus([f"1_2_{number:05}" for number in range(count)])
    write_files(root, texts | {audio[0]: b"Listing reads no audio."})
    for name in audio[1:]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        os.link(root / audio[0], root / name)
    config = load_config({"dataset": root.parent / "unused", "preprocess": {"source": {"path": root, **settings}}})
    # Python keeps up to 2,000 freed tuples of each size until a collection, and filling that store is no growth.
    gc.disable()
    tuples = [tuple(range(size)) for size in range(1, 21) for _ in range(2000)]
    del tuples
    tracemalloc.start()
    try:
        # What `on_walked` leaves out, such as making the mel filters, could hide the peak of a small corpus.
        gathered = gather(config, config.dataset, lambda stage: None, on_walked=lambda files: tracemalloc.reset_peak())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert len(gathered.found.sources) == count
    return peak


@pytest.mark.parametrize(
    ("corpus", "settings"),
    [
        *((corpus, {}) for corpus in (librispeech, text_beside_audio, audio_alone, mls, ljspeech, kaldi)),
        (noisy_and_clean, {"audio": "noisy/{id}.wav", "target": "clean/{id}.wav", "transcripts": "all"}),
    ],
)
def test_memory_grows_little_with_each_example(tmp_path, monkeypatch, corpus, settings):
    # Buffers of a fixed size would still be filling in so small a corpus, and so pass for growth.
    monkeypatch.setattr(spill_file, "_BUFFER_BYTES", 1024)
    monkeypatch.setattr(textfile, "_HEAD_BYTES", 1024)
    monkeypatch.setattr(textfile, "_CHUNK_BYTES", 1024)
    # pathlib interns names, and Python's table of those takes megabytes whenever it happens to be rebuilt.
    monkeypatch.setattr(sys, "intern", str)
    peak_bytes(tmp_path / "imports", corpus, 5, settings)
    few = peak_bytes(tmp_path / "few", corpus, FEW, settings)
    many = peak_bytes(tmp_path / "many", corpus, MANY, settings)
    assert (many - few) / (MANY - FEW) < MAX_BYTES_AN_EXAMPLE
