"""The memory that listing a table or a pack takes for each example."""

import csv
import gc
import io
import json
import os
import sys
import tarfile
import tracemalloc

import pytest

from feedline.config.load import load_config
from feedline.preprocess.sources.gather import gather
from feedline.preprocess.spill import file as spill_file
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


def config_of(source):
    return load_config({"dataset": source["path"].parent / "unused", "preprocess": {"source": source}})


def peak_bytes(source, count):
    config = config_of(source)
    gc.collect()
    tracemalloc.start()
    try:
        gathered = gather(config, config.dataset, lambda stage: None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(gathered.found.sources) == count
    return peak


@pytest.mark.parametrize("write", [json_lines, csv_with_fields, lhotse, webdataset])
def test_a_further_example_takes_little_memory(write, tmp_path, monkeypatch):
    # Buffers would otherwise still be filling at these sizes.
    monkeypatch.setattr(spill_file, "_BUFFER_BYTES", 4096)
    monkeypatch.setattr("feedline.utils.textfile._HEAD_BYTES", 4096)
    few = write(tmp_path / "few", FEW)
    many = write(tmp_path / "many", MANY)
    # pathlib interns names, and the table of all interned texts would be copied when it fills up.
    _interned = [sys.intern(path.name) for path in tmp_path.rglob("*")]
    config = config_of(write(tmp_path / "first", 100))
    gather(config, config.dataset, lambda stage: None)  # What is imported on first use does not count.

    assert (peak_bytes(many, MANY) - peak_bytes(few, FEW)) / (MANY - FEW) < MOST_BYTES
