"""When XLA is tried on a Keras model, what is said when it is not, and what its gain is."""

import sys

import numpy as np
import pytest

import feedline
from feedline.doctor import checks
from feedline.doctor.checks import compiling
from feedline.doctor.findings import Trial
from feedline.doctor.measurements import Measurements
from feedline.doctor.timing import Timing
from tests.support import needs

tf = needs("tensorflow")
keras = needs("keras")

from feedline.doctor.keras_workload import KerasWorkload  # noqa: E402

pytestmark = pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="on a GPU XLA is always tried")
layers = keras.layers
X = np.ones((4, 3, 2), np.float32)


class OwnRecurrent(layers.RNN):
    def __init__(self):
        super().__init__(layers.SimpleRNNCell(2))


class Scan(layers.Layer):
    def call(self, x):
        return tf.scan(tf.add, x)


class Doubling(layers.Layer):
    def call(self, x):
        return 2 * x


@pytest.fixture
def checked(clock):
    """Runs the check on a model whose step is not run. It takes 0.1 s, or `xla` seconds with XLA."""

    def check(*stack, xla=0.05, jit_compile=False, **measurements):
        class Pretended(KerasWorkload):
            def run_cached(self, batches, stopwatch):
                while not stopwatch.done:
                    clock.sleep(xla if self.model.jit_compile else 0.1)
                    stopwatch.tick()

        model = keras.Sequential([keras.Input(X.shape[1:]), *stack])
        model.jit_compile = jit_compile
        workload = Pretended(model, X, training=False)
        measured = Measurements(workload, cached=[(tf.constant(X),)], step=Timing(0.1, 0, 9), **measurements)
        return measured, list(compiling.check(measured))

    return check


@pytest.mark.parametrize("layer", [OwnRecurrent, lambda: layers.Bidirectional(layers.RNN(layers.GRUCell(2))), Scan])
def test_a_custom_loop_gets_a_trial_even_if_the_gain_is_too_small_for_a_finding(checked, layer):
    measured, found = checked(layer())
    assert (measured.trials, found, measured.not_made) == ([Trial("jit_compile=True", pytest.approx(2))], [], {})


def test_the_reason_is_given_whenever_xla_is_not_tried(checked):
    def reason(*stack, **options):
        measured, _ = checked(*stack, **options)
        assert not measured.trials
        return measured.not_made.get("xla")

    refusing = OwnRecurrent()
    refusing.supports_jit = False
    assert "only for custom recurrent layers" in reason(Doubling(), layers.LSTM(2))
    assert "vary in shape" in reason(OwnRecurrent(), shapes=[1, 2, 3])
    assert "Keras refuses" in reason(refusing)
    assert "too long" in reason(OwnRecurrent(), started=-1e9)
    assert reason(OwnRecurrent(), jit_compile=True) is None


@pytest.mark.parametrize(
    ("alone", "together", "gain"),
    [(0, 0.1, 10), (0.05, 0.15, 2.5), (0.05, 0.1, 2), (0.2, 0.2, 1)],
    ids=["instant", "sequential", "prefetched", "input-bound"],
)
def test_the_gain_is_that_of_the_whole_loop(checked, alone, together, gain):
    _, [found] = checked(OwnRecurrent(), xla=0.01, input=Timing(alone, 0, 9), together=Timing(together, 0, 9))
    assert (found.gain, found.gain_measured) == (pytest.approx(gain), True)


def test_a_step_that_xla_makes_far_slower_is_run_only_twice(checked, clock):
    started = clock()
    measured, _ = checked(OwnRecurrent(), xla=10)
    assert (clock() - started, measured.trials[0].gain) == pytest.approx((20, 0.01))


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="tkan needs an older Python")
def test_tkan_gets_a_trial(cpu_clock, monkeypatch):
    monkeypatch.setattr(checks, "CHECKS", {"not-compiled": compiling.check})
    model = keras.Sequential([keras.Input(X.shape[1:]), needs("tkan").TKAN(2)])
    model.compile("sgd", "mse", jit_compile=False)
    found = feedline.diagnose(model, (X, X[:, 0]))
    assert ([trial.change for trial in found.trials], found.not_made) == (["jit_compile=True"], {})
