"""Runs on whichever backend Keras has; tests/models/test_keras_backends.py runs it on the others."""

import importlib
from types import SimpleNamespace

import numpy as np

from feedline.doctor.checks import cudnn
from tests.support import needs

keras = needs("keras")

from feedline.doctor.keras_workload import KerasWorkload  # noqa: E402

layers, BACKEND = keras.layers, keras.backend.backend()
X = np.ones((2, 1, 1), np.float32)


def advice(layer, device="gpu:0", **compiling):
    """The check alone, with no timings, as if the weights were on that device."""
    model = keras.Sequential([layer])
    model.compile("sgd", "mse", **compiling)
    workload = type("Placed", (KerasWorkload,), {"device": device})(model, X, training=True)
    measured = SimpleNamespace(keras=workload, cached=[(X,)], step=SimpleNamespace(seconds=1))
    return " ".join(f"{evidence} {fix}" for _, evidence, fix in cudnn.check(measured))


def tanh(values):
    return keras.ops.tanh(values)


def test_the_advice_is_that_for_this_backend():
    assert advice(layers.LSTM(1)) == ""
    assert "has a custom activation. Set activation='tanh'." in advice(layers.LSTM(1, activation=tanh))
    assert ("jit_compile=False" in advice(layers.LSTM(1), jit_compile=True)) == (BACKEND == "torch")
    found = advice(layers.GRU(1, recurrent_dropout=0.5))
    assert ("Set recurrent_dropout=0." in found) == (BACKEND != "jax")
    assert ("Use keras.layers.LSTM, or run Keras on TensorFlow." in found) == (BACKEND == "jax")


def test_a_kernel_that_this_keras_lacks_is_named_and_no_setting_is_blamed(monkeypatch):
    """As in Keras 3.10, where JAX has neither, torch has no GRU, and torch's LSTM always fails."""

    def missing(*arguments, **options):
        raise NotImplementedError

    def failing(inputs):
        raise RuntimeError

    rnn = importlib.import_module(f"keras.src.backend.{BACKEND}.rnn")
    monkeypatch.setattr(rnn, "gru", missing)
    monkeypatch.setattr(rnn, *(("_cudnn_lstm", failing) if BACKEND == "torch" else ("lstm", missing)))
    for layer in (layers.LSTM(1, unroll=True, name="reader"), layers.RNN(layers.LSTMCell(1), name="reader")):
        cause = f"Keras {keras.__version__} on {BACKEND} has none for the LSTM 'reader'"
        assert (
            advice(layer) == f"The fused cuDNN kernel cannot run: {cause}. Upgrade Keras, or run Keras on TensorFlow."
        )
        assert advice(layer, "cpu:0") == ""


def test_a_subclass_or_a_stack_of_cells_counts_unless_it_has_a_step_of_its_own():
    class Renamed(layers.LSTMCell):
        pass

    class OwnStep(layers.LSTMCell):
        def call(self, inputs, states, training=False):
            return super().call(2 * inputs, states, training)

    assert "Use keras.layers.LSTM." in advice(layers.RNN(Renamed(1)))
    assert "Use keras.layers.LSTM for each cell." in advice(layers.RNN([Renamed(1), layers.LSTMCell(1)]))
    assert advice(layers.RNN(OwnStep(1))) == ""
