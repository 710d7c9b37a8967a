"""Each script in slow/ earns one code, and with --repaired none. Most run in this process, to save time."""

import json
import os
import re
import runpy
from pathlib import Path
from unittest import mock

import pytest

from feedline.doctor.checks import accelerator, overhead
from feedline.doctor.diagnose import diagnose_workload, position_restored
from feedline.metrics.gpus import Gpu
from tests.support import ROOT, cli, needs

tf = needs("tensorflow")
keras = needs("keras")

from feedline.doctor.keras_workload import KerasWorkload  # noqa: E402

SLOW = Path(__file__).parent / "slow"
pytestmark = pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="the scripts are sized for a CPU")


class Diagnosed(Exception):
    pass


def diagnosis_of(name, *arguments):
    with pytest.MonkeyPatch.context() as patch, mock.patch("sys.argv", [name, *map(str, arguments)]):

        def instead(training):
            def intercept(model, x, y=None, epochs=None):
                patch.undo()
                with position_restored(x) as data:
                    raise Diagnosed(diagnose_workload(KerasWorkload(model, data, training=training, y=y)))

            return intercept

        patch.setattr(keras.Model, "fit", instead(True))
        patch.setattr(keras.Model, "predict", instead(False))
        with pytest.raises(Diagnosed) as stop:
            runpy.run_path(str(SLOW / f"{name}.py"))
    found = stop.value.args[0]
    assert not any("failed" in reason for reason in found.not_made.values()), found
    return found


def assert_only(found, code, words):
    assert [finding.code for finding in found.findings] == [code], found
    assert re.search(words, f"{found.findings[0].evidence} {found.findings[0].fix}"), found
    assert found.verdict == ("input-bound" if code == "input-bound" else "compute-bound")


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("not_compiled", "not-compiled", r"eagerly, .* as a graph, .* with XLA.*run_eagerly=False.* [\d.]+ times"),
        ("no_cudnn", "no-cudnn", r"'encoder' has recurrent_dropout=0\.2"),
        ("cpu_fallback", "cpu-fallback", r"weights are on cpu:1.*CPU: 2 of M..imum, 2 of M..imum\."),
        ("recompiles", "recompiles", r"batches have \d\d shapes"),
        ("padding", "padding", r"8\d% of the first batches"),
        ("call_overhead", "call-overhead", r"`predict` on 1 example.*In a batch of 256"),
    ],
)
def test_a_slow_script_and_its_twin(cpu_clock, monkeypatch, name, code, words):
    # The two CPU devices are equally fast, so a race between them is decided by chance.
    monkeypatch.setattr(overhead, "_CPU_SPEEDUP", 10)
    assert_only(diagnosis_of(name), code, words)
    assert not diagnosis_of(name, "--repaired").findings


def test_a_dataset_that_does_not_prefetch():
    """On the real clock, since it is about two threads that overlap."""
    assert_only(diagnosis_of("no_prefetch"), "input-bound", r"\.prefetch\(")
    assert not diagnosis_of("no_prefetch", "--repaired").findings


def test_flac_decoded_in_every_epoch(cpu_clock, real_data, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    corpus = real_data / "librispeech"
    assert_only(diagnosis_of("input_bound", corpus), "input-bound", r"slow stage is `(decode|features)`.*store: logmel")
    assert not diagnosis_of("input_bound", corpus, "--repaired").findings


def test_a_hidden_gpu(cpu_clock, machine_gpus, monkeypatch):
    machine_gpus.append(Gpu("NVIDIA L4", 0, 0))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert_only(diagnosis_of("no_accelerator"), "no-accelerator", "has NVIDIA L4.*CUDA_VISIBLE_DEVICES is '-1'")
    # There is no real one to show, so TensorFlow's answer is pretended.
    monkeypatch.setattr(accelerator, "sees_gpu", lambda framework: True)
    assert not diagnosis_of("no_accelerator", "--repaired").findings


# The command with no time limit, on the CPU clock. The child process that times oneDNN's other setting gets it too.
ON_THE_CPU_CLOCK = """
import time, types
from feedline.doctor import measurements, timing
timing.time = types.SimpleNamespace(perf_counter=time.process_time)
measurements._ALLOWED_SECONDS = 1000
measurements._ROUND_SECONDS = 0.1
measurements._ROUNDS = 1
from feedline.doctor.checks import slow_op
slow_op._PROCESS_SECONDS = 200
"""


def test_conv3d_without_onednn(tmp_path):
    """In processes of their own, since TensorFlow reads that setting once."""
    (tmp_path / "sitecustomize.py").write_text(ON_THE_CPU_CLOCK)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}

    def diagnosed(*flags):
        result = json.loads(cli("doctor", SLOW / "slow_op.py", "--json", *flags, env=environment).stdout)
        # The repaired step may be so quick that no layer of it is timed.
        assert "slow-op" not in result["not_made"] or "too short" in result["not_made"]["slow-op"], result
        return {each["code"]: each for each in result["findings"]}

    slow = diagnosed()["slow-op"]
    assert re.search("Conv3D.*for the gradient.*GFLOP/s", slow["evidence"])
    assert re.search(r"TF_ENABLE_ONEDNN_OPTS=1.* times less", slow["fix"])
    assert "slow-op" not in diagnosed("--repaired")
