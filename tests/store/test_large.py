import os
import runpy

import numpy as np
import pytest

from feedline.runtime import read_ahead
from feedline.store.advice import CAN_ADVISE
from tests.support import ROOT, build, epoch_of, noise, pipeline_for, python, shards_of, write_audio

WITH_FEW_FILES = """
import resource, sys, feedline
resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
builder = feedline.DatasetBuilder({"dataset": sys.argv[1], "pipeline": {"batch": {"size": 500}}})
sums = [float(row.sum()) for batch in builder.pipeline() for row in batch["features"]]
print(len(sums), len(set(sums)), open("/proc/self/maps").read().count(".arrow"))
"""


def test_ten_thousand_shards_take_few_open_files_and_mappings(tmp_path):
    build(write_audio(tmp_path / "a.wav", noise(800)), tmp_path / "one")
    replicate = runpy.run_path(ROOT / "scripts/benchmarks/replicas.py")["replicate"]
    result = python("-c", WITH_FEW_FILES, replicate(tmp_path / "one", tmp_path / "many", 10_000))
    assert result.stdout.split()[:2] == ["10000", "1"], result.stderr
    assert int(result.stdout.split()[2]) <= 64


def evict(dataset):
    for path in shards_of(dataset):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.skipif(not CAN_ADVISE, reason="needs posix_fadvise")
def test_reading_ahead_starts_when_the_disk_is_read_and_asks_for_the_plans_own_bytes(own_copy, monkeypatch):
    dataset, asked, advise = own_copy(), [], read_ahead.will_need
    monkeypatch.setattr(read_ahead, "will_need", lambda files, spans: asked.append(spans) or advise(files, spans))
    monkeypatch.setattr("feedline.store.files._worth_mapping", lambda *_: False)
    warm = epoch_of(pipeline_for(dataset, threads=1))
    assert not asked

    evict(dataset)
    blocks = read_ahead._blocks_read()
    shards_of(dataset)[-1].read_bytes()
    if read_ahead._blocks_read() == blocks:
        pytest.skip("this file system has no disk behind it")
    with pipeline_for(dataset, threads=1) as pipeline:
        assert epoch_of(pipeline) == warm
    for spans, batch in zip(asked, warm[1:], strict=False):
        read = b"".join(
            shards_of(dataset)[shard].read_bytes()[offset : offset + size]
            for shard, offset, size in zip(*spans, strict=True)
        )
        features = np.frombuffer(batch["features"][2], np.float32)
        assert np.array_equal(np.trim_zeros(np.frombuffer(read, np.float16)[:80]), features[:80])
        assert len(read) == 2 * np.count_nonzero(features.reshape(-1, 80).any(axis=1)) * 80
    assert len(asked) > len(warm)
