"""The memory that listing a table or a pack takes for each example."""

import csv
import io
import json
import os
import tarfile

import pytest

from tests.preprocess.speech.listing import AUDIO, listed, write_files
from tests.preprocess.speech.peak_memory import bytes_an_example
from tests.support import write_audio

FEW = 400
MANY = 1400
MOST_BYTES = 300
TEXT = "a sentence that is as long as one of those in an audiobook, which take about twelve seconds to read aloud " * 2


def clips(root, count):
    original = root.with_suffix(".wav")
    write_audio(original)
    (root / "clips").mkdir(parents=True)
    for number in range(count):
        os.link(original, root / "clips" / f"{number}.wav")
    return [{"path": f"clips/{number}.wav", "text": f"{TEXT}{number}", "snr": number / 7} for number in range(count)]


def write_json_lines(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def write_table(path, records):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    return path


def json_lines(root, count):
    return {"path": write_json_lines(root / "all.jsonl", clips(root, count))}


def csv_with_fields(root, count):
    write_table(root / "all.csv", clips(root, count))
    return {"path": root, "fields": ["snr"]}


def lhotse(root, count):
    recordings = []
    supervisions = []
    for clip in clips(root, count):
        name = clip["path"]
        sources = [{"type": "file", "channels": [0], "source": name}]
        recordings.append({"id": name, "sources": sources, "sampling_rate": 16000, "duration": 1})
        supervisions.append({"id": name, "recording_id": name, "start": 0, "duration": 1, "text": clip["text"]})
    write_json_lines(root / "recordings.jsonl", recordings)
    write_json_lines(root / "supervisions.jsonl", supervisions)
    return {"path": root}


def webdataset(root, count):
    root.mkdir()
    for first in range(0, count, 100):
        with tarfile.open(root / f"{first}.tar", "w") as tar:
            for number in range(first, first + 100):
                for suffix, content in (("flac", b"fLaC"), ("txt", TEXT.encode())):
                    entry = tarfile.TarInfo(f"{number}.{suffix}")
                    entry.size = len(content)
                    tar.addfile(entry, io.BytesIO(content))
    return {"path": root}


@pytest.mark.parametrize("write", [json_lines, csv_with_fields, lhotse, webdataset])
def test_a_further_example_takes_little_memory(write, tmp_path):
    assert (
        20 < bytes_an_example({count: write(tmp_path / str(count), count) for count in (100, FEW, MANY)}) < MOST_BYTES
    )


def test_names_that_python_hashes_alike_are_told_apart(tmp_path):
    assert hash("no") == hash("潮")
    beside = {"no.wav": AUDIO, "no.txt": "no", "潮.wav": AUDIO, "潮.txt": "tide"}
    kaldi = {"a.wav": AUDIO, "b.wav": AUDIO, "wav.scp": "no a.wav\n潮 b.wav", "text": "no no\n潮 tide"}
    for name, files in {"beside": beside, "kaldi": kaldi}.items():
        assert listed(write_files(tmp_path / name, files)).texts() == {"no": "no", "潮": "tide"}
