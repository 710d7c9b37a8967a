"""The check alone, with no timings, on a Keras model or a traced loop."""

import numpy as np
import pytest

from feedline.doctor import gpu_kernels, measurements
from feedline.doctor.checks import gpu_fallback
from feedline.doctor.findings import CheckSkipped
from feedline.doctor.measurements import Measurements
from feedline.doctor.workload import FunctionWorkload
from tests.support import needs

tf = needs("tensorflow")
keras = needs("keras")

from feedline.doctor.keras_workload import KerasWorkload  # noqa: E402

pytestmark = pytest.mark.skipif(
    not tf.test.is_built_with_cuda() or bool(tf.config.list_physical_devices("GPU")),
    reason="it needs a TensorFlow that lists GPU kernels, and no GPU",
)
layers = keras.layers
X = np.ones((2, 3, 4), np.float32)
Y = np.ones((2, 1), np.float32)


def found_in(measured):
    assert not list(gpu_fallback.check(measured))
    assert all((each.code, each.cost_seconds) == ("cpu-fallback", 0) for each in measured.gpu_findings)
    return " ".join(f"{each.evidence} {each.fix}" for each in measured.gpu_findings)


def of_model(*stack, x=X, optimizer="sgd", training=True, **compiling):
    model = keras.Sequential([*stack, layers.Flatten(), layers.Dense(1, activation="sigmoid")])
    model.compile(optimizer, "binary_crossentropy", **compiling)
    workload = KerasWorkload(model, x, y=Y, training=training)
    batch = next(workload.batches())
    workload.build(batch)
    return Measurements(workload, cached=[batch])


def of_loop(step, **options):
    workload = FunctionWorkload(step, [X], 2)
    workload.traced_step = lambda: tf.function(step, **options).get_concrete_function(tf.constant(X))
    return Measurements(workload)


def applying(function):
    return layers.Lambda(function, output_shape=lambda shape: shape)


def in_python(x):
    return tf.ensure_shape(tf.py_function(lambda x: x, [x], x.dtype), x.shape)


@pytest.mark.slow
def test_healthy_models_get_none():
    convolution = layers.Conv1D(2, 2), layers.BatchNormalization(), layers.MaxPooling1D(), layers.Dropout(0.1)
    optimizer = keras.optimizers.AdamW(global_clipnorm=1)
    assert found_in(of_model(*convolution, optimizer=optimizer, metrics=["accuracy", "auc"])) == ""
    tokens = np.ones((2, 3), np.int32)
    assert found_in(of_model(layers.Embedding(3, 2, mask_zero=True), layers.LSTM(2), x=tokens)) == ""
    assert found_in(of_model(layers.Embedding(3, 2), layers.LayerNormalization(), x=tokens, optimizer="adam")) == ""


@pytest.mark.slow
def test_work_that_belongs_on_the_host_is_left_out(tmp_path):
    writer = tf.summary.create_file_writer(str(tmp_path))
    iterator = iter(tf.data.Dataset.from_tensors(X))

    def step(x):
        x += next(iterator)
        tf.debugging.assert_positive(x, message="negative")
        tf.print("loss", tf.strings.as_string(x))
        with writer.as_default():
            tf.summary.scalar("loss", tf.reduce_sum(x), step=0)
            tf.summary.histogram("values", x, step=0)
        return x

    assert found_in(of_loop(step)) == ""


def test_a_side_effect_before_a_print_is_still_named():
    def step(x):
        tf.py_function(lambda: None, [], [])
        tf.print(x)

    assert "EagerPyFunc has no GPU kernel, so it would run on the CPU" in found_in(of_loop(step))


def test_a_loop_with_ctc_loss_and_a_counter():
    counter = tf.Variable(0, name="counter")

    def step(logits):
        counter.assign_add(1)
        labels = tf.SparseTensor([[0, 0], [1, 0]], [1, 2], [2, 1])
        return tf.nn.ctc_loss(labels, logits, None, [3, 3], logits_time_major=False, blank_index=0)

    found = found_in(of_loop(step))
    assert "CTCLoss of float32 has no GPU kernel" in found
    assert "the int32 variable 'counter' would stay on the host" in found


def test_a_loop_that_asks_for_xla_is_checked_against_its_kernels():
    def step(x):
        return tf.math.special.bessel_j0(x)

    assert found_in(of_loop(step)) == ""
    assert "XLA has no GPU kernel for BesselJ0" in found_in(of_loop(step, jit_compile=True))


@pytest.mark.slow
def test_both_readings_are_given_where_keras_forgets_what_jit_compile_was():
    found = found_in(of_model(applying(in_python), training=False))
    assert "without XLA, EagerPyFunc of float32 has no GPU kernel" in found
    assert "Unless you pass jit_compile=False, Keras uses XLA on a GPU: XLA has no GPU kernel for EagerPyFunc" in found
    assert "XLA" not in found_in(of_model(applying(in_python), run_eagerly=True))
    assert found_in(of_model(applying(in_python), jit_compile=True)).startswith("On a GPU, XLA has no GPU kernel")


def test_it_says_why_it_was_not_made(monkeypatch):
    def assert_skipped(measured, reason):
        with pytest.raises(CheckSkipped, match=reason):
            gpu_fallback.check(measured)

    assert_skipped(Measurements(FunctionWorkload(abs, [X], 2)), "only a Keras model on TensorFlow")
    assert_skipped(of_model(applying(lambda x: x.numpy()), run_eagerly=True), "cannot be traced")
    monkeypatch.setattr(gpu_kernels, "_kernels", dict)
    assert_skipped(of_loop(tf.abs), "no GPU kernels")
    monkeypatch.setattr(measurements, "_ALLOWED_SECONDS", 0)
    assert_skipped(of_loop(tf.abs), "too long")
