"""The index and the manifest."""

import gc
import json
import re
import shutil
import sys
from pathlib import Path

import google_crc32c
import psutil
import pytest

import feedline
from feedline.store import opening, snapshot
from feedline.store.manifest import read_manifest
from tests.released.versions import KEPT
from tests.store.readers import builder_of, examples
from tests.support import flip_byte, manifest_of, python

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="memfds are Linux's")


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(snapshot, "SMALLEST_SHARED", 0)
    monkeypatch.setattr(snapshot, "_CHUNK_BYTES", 500)
    monkeypatch.setattr(opening, "_LARGEST_ALWAYS_CHECKED", 0)
    gc.collect()  # Or the copy that an earlier test made would be found.


def index_of(dataset):
    return dataset / manifest_of(dataset)["index"]["name"]


def copies_in(maps):
    """The inodes of the copies of indexes that a process has mapped."""
    return set(re.findall(r"(\d+) +/memfd:feedline-", maps))


@pytest.mark.parametrize("fits_in_memory", [True, False])
def test_a_large_index_is_checked_in_full(tmp_path, monkeypatch, as_if_large, fits_in_memory):
    dataset = shutil.copytree(KEPT / "dataset-1/arrays-arrow", tmp_path / "copy")
    monkeypatch.setattr(opening, "_memory_bytes", lambda: 10**9 if fits_in_memory else 10)
    content = index_of(dataset).read_bytes()
    flip_byte(index_of(dataset), content.index(b"e0e1") + 1)
    with pytest.raises(feedline.DataError, match=r"index-\w+\.feather is damaged.*Copy it again"):
        feedline.Dataset.open(dataset)
    assert builder_of(dataset, checksums=False)._store().index.value("id", 1) == "e1"
    index_of(dataset).write_bytes(content)
    assert feedline.Dataset.open(dataset)[0]["id"] == "e0"


@pytest.mark.parametrize(("limit", "expected"), [("4096\n", 4096), ("max\n", psutil.virtual_memory().total)])
def test_a_container_s_limit_counts_as_the_memory(tmp_path, monkeypatch, limit, expected):
    (tmp_path / "memory.max").write_text(limit)
    monkeypatch.setattr(opening, "_CONTAINER_LIMITS", (tmp_path / "absent", tmp_path / "memory.max"))
    assert opening._memory_bytes() == expected


@pytest.mark.parametrize("large", [False, True])
def test_an_index_that_is_overwritten_after_opening_changes_no_row(to_damage, request, large):
    if large:
        request.getfixturevalue("as_if_large")
    dataset = to_damage("arrays")
    builder = builder_of(dataset)
    expected = list(examples(builder))
    with index_of(dataset).open("r+b") as file:
        file.write(bytes(index_of(dataset).stat().st_size))
    builder._store().index.release_pages()
    assert list(examples(builder)) == expected


OPEN_AS_LARGE = """
import sys, feedline
from feedline.store import snapshot
snapshot.SMALLEST_SHARED = 0
dataset = feedline.Dataset.open(sys.argv[1])
print(dataset[3]["id"], open("/proc/self/maps").read())
"""


@on_linux
def test_processes_share_one_copy_of_a_large_index_which_ends_with_the_last(sound, as_if_large):
    before = copies_in(Path("/proc/self/maps").read_text())
    dataset = feedline.Dataset.open(sound("series"))
    ours = copies_in(Path("/proc/self/maps").read_text()) - before
    result = python("-c", OPEN_AS_LARGE, sound("series"))
    assert result.stdout.split()[0] == dataset[3]["id"], result.stderr
    assert len(ours) == 1
    assert copies_in(result.stdout) == ours
    del dataset
    gc.collect()
    assert not copies_in(Path("/proc/self/maps").read_text()) & ours


def test_no_changed_bit_of_a_manifest_changes_its_meaning(to_damage):
    dataset = to_damage("series")
    path, expected, raised = dataset / "manifest.json", read_manifest(dataset), 0
    content = path.read_bytes()
    head, _, last = content.rpartition(b'\n "crc32c"')
    assert json.loads(content)["crc32c"] == f"{google_crc32c.value(head):08x}"
    for position in [*range(0, len(head), 7), *range(len(head), len(content))]:
        with path.open("r+b") as file:
            file.write(content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :])
        try:
            assert read_manifest(dataset) == expected
        except feedline.DataError as error:
            raised += f"{path} is damaged" in str(error)
    assert raised >= len(head) // 7 + len(last) // 2


@pytest.mark.parametrize(
    ("sound_text", "damaged_text"),
    [('"split": "train"', '"split": "traim"'), ('"examples": 5', '"examples": 4'), ('"pcm": "', '"pcl": "')],
)
def test_a_manifest_without_a_checksum_must_fit_its_index(tmp_path, sound_text, damaged_text):
    dataset = shutil.copytree(KEPT / "dataset-1/speech-pcm-arrow", tmp_path / "copy")
    path = dataset / "manifest.json"
    path.write_text(path.read_text().replace(sound_text, damaged_text))
    with pytest.raises(feedline.DataError, match=r"manifest\.json is damaged: it does not fit the index"):
        feedline.Dataset.open(dataset)
