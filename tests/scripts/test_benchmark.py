import json
import re
import shutil

import numpy as np
import pytest

import feedline
from tests.support import ROOT, needs, python

COMPARE = ROOT / "scripts/benchmarks/compare.py"


@pytest.fixture(autouse=True)
def _importable_benchmarks(monkeypatch):
    needs("psutil")
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")


@pytest.fixture
def other_checkout(tmp_path):
    for folder in ("feedline", "preprocess"):
        shutil.copytree(ROOT / folder, tmp_path / "other" / folder)
    return tmp_path / "other"


def test_every_other_round_runs_in_reverse():
    from rounds import alternate

    clock = iter(range(9))
    assert alternate("abc", lambda _: next(clock), 3) == {"a": [0, 5, 6], "b": [1, 4, 7], "c": [2, 3, 8]}


def test_every_contender_is_timed_and_reported(real_data, tmp_path):
    needs("tensorflow")
    options = ("--librispeech", real_data / "librispeech", "--hours=0.02", "--rounds=2", "--seconds=0")
    options += ("--contenders=memcpy|NumPy|^tf.data", "--json", tmp_path / "figures.json")
    result = python(COMPARE, "speech", "meters", *options)
    assert result.returncode == 0, result.stderr
    contenders = json.loads((tmp_path / "figures.json").read_text())[0]["contenders"]
    assert {name: len(each["timings"]) for name, each in contenders.items()} == {
        "memcpy": 2,
        "feedline, NumPy": 2,
        "tf.data": 2,
    }
    peaks = {name: each["peak_bytes"] for name, each in contenders.items()}
    assert peaks["memcpy"] < peaks["feedline, NumPy"] < peaks["tf.data"]
    rates = {
        name: np.array([timing["amount"] / timing["seconds"] for timing in each["timings"]])
        for name, each in contenders.items()
    }
    printed = re.search(r"^\| feedline, NumPy \| memcpy \| ([\d.]+) ", result.stdout, re.MULTILINE)
    assert float(printed[1]) == pytest.approx(np.median(rates["feedline, NumPy"] / rates["memcpy"]), rel=0.01)
    assert re.search(r"calls take [\d.]+ µs", result.stdout)


@pytest.mark.parametrize(("name", "amount"), [("patches", 4), ("replay", 1)])
def test_a_copy_counts_as_much_as_a_batch(tmp_path, monkeypatch, name, amount):
    from comparisons import references
    from comparisons.inputs import Inputs
    from comparisons.suite import COMPARISONS

    monkeypatch.setattr(references, "REPLAY_CAPACITY", references.TRANSITIONS)
    copy = {"patches": references.copy_patches, "replay": references.copy_frames}[name]
    assert COMPARISONS[name].amount(next(copy(Inputs(tmp_path, tmp_path, 0, 1))[""]())) == amount


def test_padding_is_measured_on_the_lengths_that_were_asked_for():
    from comparisons.standalone import inspect_plan

    plan = inspect_plan(np.array([4000] * 9 + [10_000] * 3))
    assert [(bucket["length"], bucket["examples"]) for bucket in plan["buckets"]] == [(4000, 9), (10_000, 3)]
    assert all(bucket["rows"] * bucket["length"] <= 40_000 for bucket in plan["buckets"])


def test_a_faster_baseline_is_noticed(other_checkout, tmp_path):
    (other_checkout / "feedline/__main__.py").write_text("")
    options = ("--librispeech=unused", "--contenders=--help", "--rounds=5", "--seconds=0", "--json", tmp_path / "out")
    result = python(COMPARE, "start-up", "--baseline", other_checkout, *options)
    assert result.returncode == 1, result.stderr
    [pair] = json.loads((tmp_path / "out").read_text())
    printed = re.search(r"\| ([\d.]+) \([^|]*\| \*\*slower", result.stdout)
    assert float(printed[1]) == pytest.approx(np.median(np.divide(pair["rates"], pair["baseline_rates"])), rel=0.01)


@pytest.mark.parametrize(
    ("rates", "verdict"), [([1, 3, 9], "**slower**"), ([1, 4, 9], "within the spread"), ([1, 7, 9], "faster")]
)
def test_the_verdict_compares_the_median_with_the_baselines_range(rates, verdict):
    from comparisons.baseline import Pair

    assert Pair(None, "", np.array([4, 5, 6]), np.array(rates)).verdict == verdict


def test_a_baseline_that_imports_from_another_checkout_is_refused(other_checkout):
    (other_checkout / "feedline/errors.py").unlink()
    init = other_checkout / "feedline/__init__.py"
    init.write_text(f"__path__.append({str(ROOT / 'feedline')!r})\n{init.read_text()}")
    result = python(COMPARE, "start-up", "--baseline", other_checkout, "--librispeech=unused", "--contenders=--help")
    assert result.returncode == feedline.SetupError.exit_status
    assert f"feedline.errors was imported from {ROOT}" in result.stderr


def test_a_contender_that_does_other_work_is_refused(real_data, tmp_path):
    from comparisons import inputs, outputs

    data = inputs.Inputs(tmp_path, real_data / "librispeech", 0.02, 1)
    plain = next(iter(data.speech(dtype="float32").pipeline()))
    masked = next(iter(data.speech(dtype="float32", augment=["spec_augment"]).pipeline()))
    outputs.check_speech(data, plain)
    outputs.check_masked_speech(data, masked)
    for check, batch in ((outputs.check_speech, masked), (outputs.check_masked_speech, plain)):
        with pytest.raises(feedline.DataError, match="does not do the same work"):
            check(data, batch)
