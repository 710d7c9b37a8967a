"""200 random corruptions of shards, index, manifest and cache."""

import os
import random
import shutil
import warnings
from collections import Counter

import pytest

import feedline
from feedline.store import recovery
from tests.store.readers import READERS, builder_of, swap
from tests.support import manifest_of

TARGETS = ["shard"] * 5 + ["cached shard"] * 3 + ["index", "cached index", "manifest"]


def corrupt(path, other, draw):
    size = path.stat().st_size
    start = draw.randrange(size)
    count = min(draw.choice([1, 8, 512, 4096, size]), size - start)
    how = draw.choice(["flip", "flip", "zero", "scramble", "truncate", "swap"])
    if how == "truncate":
        os.truncate(path, start)
    elif how == "swap" and other:
        swap(path, other)
    else:
        flipped = bytes([path.read_bytes()[start] ^ 1 << draw.randrange(8)])
        with path.open("r+b") as file:
            file.seek(start)
            file.write({"zero": bytes(count), "scramble": draw.randbytes(count)}.get(how, flipped))


def trial(sound, folder, seed, expected, checksums):
    """Returns the target and the outcome."""
    draw = random.Random(seed)
    reader, shard_format = draw.choice(list(READERS)), draw.choice(["arrow", "tfrecord"])
    target, is_mid_run = draw.choice(TARGETS), draw.random() < 0.4
    kind, read, settings = READERS[reader]
    if reader not in expected:
        expected[reader] = list(read(builder_of(sound(kind), settings)))
    original, is_cached = sound(kind, shard_format), target.startswith("cached")
    dataset = f"file://{original}" if is_cached else shutil.copytree(original, folder / "copy")

    def new_builder():
        return builder_of(dataset, settings, cache=folder / "cache", checksums=checksums)

    builder = new_builder()
    if is_cached or is_mid_run:
        assert list(read(builder)) == expected[reader]

    def path_of(entry):
        return folder / "cache/files" / entry["sha256"] if is_cached else dataset / entry["name"]

    manifest = manifest_of(original)
    path, other = map(path_of, draw.sample(manifest["shards"], 2))
    if not target.endswith("shard"):
        path, other = dataset / "manifest.json" if target == "manifest" else path_of(manifest["index"]), None
    content = path.read_bytes()
    corrupt(path, other, draw)
    was_changed = path.read_bytes() != content

    served = []
    try:
        served.extend(read(builder if is_mid_run else new_builder()))
    except feedline.DataError as error:
        is_named = any(each.name in str(error) for each in (path, other) if each)
        return target, "wrong" if served != expected[reader][: len(served)] else "raised" if is_named else "unnamed"
    if served != expected[reader]:
        return target, "wrong"
    return target, "repaired" if was_changed and path.read_bytes() == content else "harmless"


def outcomes(sound, folder, count, *, checksums):
    expected, counts = {}, Counter()
    with warnings.catch_warnings(action="ignore"):
        for seed in range(count):
            counts[trial(sound, folder / str(seed), seed, expected, checksums)] += 1
            shutil.rmtree(folder / str(seed))
    return counts


@pytest.fixture(autouse=True)
def _no_copy_is_awaited(monkeypatch):
    monkeypatch.setattr(recovery, "COPY_IDLE_SECONDS", 0)


def test_each_raises_or_is_repaired_or_touches_nothing_that_is_served(sound, tmp_path):
    counts = outcomes(sound, tmp_path, 200, checksums=True)
    print(*sorted(counts.items()), sep="\n")
    assert {outcome for _, outcome in counts} == {"raised", "repaired", "harmless"}
    assert not counts["cached shard", "raised"] + counts["cached index", "raised"]
    for target in ("shard", "index", "manifest"):
        assert counts[target, "raised"]
    assert counts["cached shard", "repaired"] > 25
    assert counts["cached index", "repaired"]


@pytest.mark.slow
def test_without_the_checks_the_same_corruptions_reach_the_batches(sound, tmp_path):
    counts = outcomes(sound, tmp_path, 40, checksums=False)
    assert counts["shard", "wrong"]
    assert counts["cached shard", "wrong"]
