"""Other programs slow the first timing of a step. An alternative that is timed after they end must not look faster."""

import numpy as np
import pytest

import feedline
from feedline.doctor import checks
from feedline.doctor.checks import slow_op
from tests.support import needs

tf = needs("tensorflow")
keras = needs("keras")

from feedline.doctor import keras_workload, layer_timing  # noqa: E402

X = np.ones((8, 16, 4), np.float32)
pytestmark = pytest.mark.parametrize("passing", [True, False], ids=["passing load", "truly slow"])


@pytest.fixture
def codes(clock, monkeypatch):
    """Runs one check on a real model, whose step takes `seconds(model)` and is not run."""

    def diagnose(code, model, seconds):
        def run(workload, batches, stopwatch):
            each = seconds(workload.model)
            while not stopwatch.done:
                clock.sleep(each)
                stopwatch.tick()

        monkeypatch.setattr(keras_workload.KerasWorkload, "run_cached", run)
        monkeypatch.setattr(checks, "CHECKS", {code: checks.CHECKS[code]})
        found = feedline.diagnose(model, X)
        assert found.not_made.keys() <= {"xla"}
        return [finding.code for finding in found.findings]

    return diagnose


def timings(passing, *, slow, quick):
    """Of the model as it is."""
    yield slow
    while True:
        yield quick if passing else slow


def convolution():
    return keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Conv1D(2, 3)])


def test_a_graph(codes, passing):
    model, eager = convolution(), timings(passing, slow=0.04, quick=0.01)
    model.run_eagerly = True
    found = codes("not-compiled", model, lambda model: next(eager) if model.run_eagerly else 0.01)
    assert found == ([] if passing else ["not-compiled"])


def test_the_cpu(codes, passing, monkeypatch):
    monkeypatch.setattr(keras_workload.KerasWorkload, "on_accelerator", True)
    model, on_device = convolution(), timings(passing, slow=0.016, quick=0.004)
    found = codes("call-overhead", model, lambda timed: next(on_device) if timed is model else 0.004)
    assert found == ([] if passing else ["call-overhead"])


def test_the_other_onednn_setting(codes, passing, monkeypatch):
    alone = timings(passing, slow=0.04, quick=0.01)
    operations, _ = layer_timing.cost_of((model := convolution()).layers[0], X.shape)
    monkeypatch.setattr(layer_timing, "machine_limits", lambda large: (operations / 0.004, np.inf))
    monkeypatch.setattr(layer_timing, "time_alone", lambda benchmark, jit: (next(alone), 0))
    monkeypatch.setattr(slow_op, "_other_onednn_setting", lambda *_: slow_op._OneDnnTrial("1", 0.01))
    assert codes("slow-op", model, lambda model: 0.05) == ([] if passing else ["slow-op"])
