import json
import re

import numpy as np
import pytest

import feedline
from tests.support import ROOT, needs, python


@pytest.fixture
def comparisons(monkeypatch):
    needs("psutil")
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    from comparisons import inputs, outputs

    return inputs, outputs


def test_the_sides_take_turns_and_every_figure_is_reported(real_data, tmp_path):
    needs("tensorflow")
    options = ("--librispeech", real_data / "librispeech", "--hours=0.02", "--rounds=2", "--seconds=0")
    options += ("--sides=memcpy|NumPy|^tf.data", "--json", tmp_path / "figures.json")
    result = python(ROOT / "scripts/benchmarks/compare.py", "speech", "padding", *options)
    assert result.returncode == 0, result.stderr
    sides = json.loads((tmp_path / "figures.json").read_text())[0]["sides"]
    assert {name: len(side["turns"]) for name, side in sides.items()} == {
        "memcpy": 2,
        "feedline, NumPy": 2,
        "tf.data": 2,
    }
    assert sides["memcpy"]["peak_bytes"] < sides["feedline, NumPy"]["peak_bytes"] < sides["tf.data"]["peak_bytes"]
    ours, bare = (
        np.array([turn["amount"] / turn["seconds"] for turn in sides[name]["turns"]])
        for name in ("feedline, NumPy", "memcpy")
    )
    printed = re.search(r"^\| feedline, NumPy \| memcpy \| ([\d.]+) ", result.stdout, re.MULTILINE)
    assert float(printed[1]) == pytest.approx(np.median(ours / bare), rel=0.01)
    assert re.search(r"\| 16 \| [\d.]+% \| 8% \|", result.stdout)


def test_a_side_that_does_other_work_is_refused(comparisons, real_data, tmp_path):
    inputs, outputs = comparisons
    data = inputs.Inputs(tmp_path, real_data / "librispeech", 0.02, 1)
    plain = next(iter(data.speech(dtype="float32").pipeline()))
    masked = next(iter(data.speech(dtype="float32", augment=["spec_augment"]).pipeline()))
    outputs.check_speech(data, plain)
    outputs.check_masked_speech(data, masked)
    for check, batch in ((outputs.check_speech, masked), (outputs.check_masked_speech, plain)):
        with pytest.raises(feedline.DataError, match="does not do the same work"):
            check(data, batch)
