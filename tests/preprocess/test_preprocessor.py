import importlib.util
import os
import sys

import pyarrow.ipc
import pytest

from feedline.config.load import load_config
from feedline.preprocess.job import Job
from tests.support import rejections

OWN_FILE = """
import os
from dataclasses import dataclass

import numpy as np

from feedline.errors import BadFile
from feedline.preprocess.preprocessor import Converted, Preprocessor
from feedline.preprocess.sources.discovery import size_and_time
from feedline.preprocess.sources.source import Source
from feedline.store.example import Example


@dataclass(frozen=True, slots=True)
class Scaled(Source):
    factor: int = 1


class Numbers(Preprocessor):
    kind = "arrays"

    def discover(self, source, files, found):
        found.sources.extend(Scaled(path.stem, str(path), {}, *size_and_time(path), factor=10) for path in files)

    def read(self, source):
        try:
            return np.loadtxt(source.path, ndmin=1)
        except ValueError:
            raise BadFile(source.path, "holds no numbers") from None

    def convert(self, source, content, transforms):
        values = transforms({"id": source.id, "x": content * source.factor})["x"]
        return Converted(Example(source.id, {**source.labels, "pid": os.getpid()}, {"x": values}))
"""


@pytest.fixture
def own_preprocessor(tmp_path, monkeypatch):
    """From a file that no other process can import by name."""
    (tmp_path / "own.py").write_text(OWN_FILE)
    spec = importlib.util.spec_from_file_location("loaded_by_path", tmp_path / "own.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    monkeypatch.setattr(
        "feedline.preprocess.sources.gather.preprocessor_for", lambda config, *_: module.Numbers(config.preprocess)
    )


def test_three_methods_in_a_users_file_get_workers_labels_transforms_and_splits(own_preprocessor, tmp_path):
    (tmp_path / "in").mkdir()
    for name, text in {"ann_1": "1 2", "ann_2": "3", "bob_1": "4 5 6", "bob_2": "words"}.items():
        (tmp_path / f"in/{name}.txt").write_text(text)
    settings = {
        "source": {"path": tmp_path / "in", "id_pattern": "{speaker}_*"},
        "transforms": [lambda example: example | {"x": example["x"] + 1}],
        "splits": {"test": ["bob"], "by": "speaker"},
        "max_rejected": "50%",
    }
    manifest = Job(load_config({"dataset": tmp_path / "out", "preprocess": settings}), workers=1).run().manifest

    assert manifest.splits == {"train": 2, "test": 1}
    assert rejections(tmp_path / "out") == {"bob_2.txt": "holds no numbers"}
    tables = [pyarrow.ipc.open_file(tmp_path / "out" / shard.name).read_all() for shard in manifest.shards]
    rows = {row["id"]: row for table in tables for row in table.to_pylist()}
    assert {name: row["speaker"] for name, row in rows.items()} == {"ann_1": "ann", "ann_2": "ann", "bob_1": "bob"}
    assert rows["bob_1"]["x"] == [41, 51, 61]
    assert rows["bob_1"]["pid"] != os.getpid()
