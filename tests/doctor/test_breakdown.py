"""Each step has one planted part that takes far longer than all the others together, however busy the machine is.

The tests of Keras models run on whichever backend Keras has.
"""

import gc
import linecache
import re
import sys
import time

import numpy as np
import pytest

from feedline.doctor import measurements
from feedline.doctor.breakdown import REST, break_down
from feedline.doctor.breakdown.protobuf import Message
from feedline.doctor.findings import CheckSkipped
from feedline.doctor.measurements import Measurements
from feedline.doctor.timing import Timing
from feedline.doctor.workload import FunctionWorkload
from tests.support import needs

PAUSE = 0.25
WIDTH = 768
PRODUCTS = 10


def parts_of(workload):
    measured = Measurements(workload)
    measured.cached = [next(workload.batches())]
    workload.build(measured.cached[0])
    parts = break_down(measured)
    fractions = [part.fraction for part in parts]
    assert fractions == sorted(fractions, reverse=True)
    assert sum(fractions) == pytest.approx(1)
    assert len({part.name for part in parts}) == len(parts)
    assert measured.not_made == {}
    return parts


def parts_of_step(step, batch):
    return parts_of(FunctionWorkload(step, [batch, batch], 1))


def assert_heads(parts, name, *, backward=False):
    assert parts[0].name == name, parts
    assert parts[0].fraction > 0.5, parts
    assert ((parts[0].backward_fraction or 0) > parts[0].fraction / 2) == backward, parts


def line_named_by(part):
    return linecache.getline(__file__, int(re.fullmatch(r"\w+ \(test_breakdown.py:(\d+)\)", part.name)[1]))


def heavy(x, ops):
    """Of the same shape as x, after much work that no compiler can drop or do beforehand."""
    matrix = ops.ones((WIDTH, WIDTH)) * ops.reshape(x, (-1,))[0]
    for _ in range(PRODUCTS):
        matrix = ops.tanh(ops.matmul(matrix, matrix))
    return x + 1e-9 * (ops.reduce_sum if hasattr(ops, "reduce_sum") else ops.sum)(matrix)


def test_a_step_without_a_framework_is_all_the_rest():
    assert [(part.name, part.fraction) for part in parts_of_step(lambda batch: batch.sum(), np.ones(3))] == [(REST, 1)]


def test_it_is_skipped_without_time_for_it(monkeypatch):
    monkeypatch.setattr(measurements, "_ALLOWED_SECONDS", 1)
    measured = Measurements(FunctionWorkload(pytest.fail, [1], 1), cached=[1], step=Timing(1.0, 0.0, 9))
    with pytest.raises(CheckSkipped, match="too long"):
        break_down(measured)


def test_the_wire_format_is_read_as_protobuf_writes_it():
    descriptors = needs("google.protobuf.descriptor_pb2")
    location = descriptors.SourceCodeInfo.Location(path=[1, 300, 2**30], leading_comments="é" * 200)
    option = descriptors.UninterpretedOption(positive_int_value=2**63, double_value=0.5, string_value=b"after")
    assert Message(location.SerializeToString()).packed_integers(1) == [1, 300, 2**30]
    assert Message(location.SerializeToString()).text(3) == "é" * 200
    assert Message(option.SerializeToString()).integer(4) == 2**63
    assert Message(option.SerializeToString()).data(7) == b"after"


class TorchLoop:
    """Pauses in one of its phases."""

    def __init__(self, slow_phase, pause=PAUSE):
        torch = needs("torch")

        def phase(name):
            time.sleep(pause if name == slow_phase else 0)

        class Identity(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                phase("forward")
                return x.clone()

            @staticmethod
            def backward(context, gradient):
                phase("backward")
                return gradient

        class Planted(torch.nn.Module):
            def forward(self, x):
                return Identity.apply(x)

        class Optimizer(torch.optim.Optimizer):
            def step(self, closure=None):
                loss = closure() if closure else None
                phase("optimizer")
                return loss

        self.phase = phase
        self.model = torch.nn.Sequential()
        self.model.encoder = torch.nn.Sequential(torch.nn.Linear(4, 4), Planted(), torch.nn.ReLU(inplace=True))
        self.model.head = torch.nn.Linear(4, 1)
        self.optimizer = Optimizer(self.model.parameters(), {})
        self.batch = torch.ones(2, 4)

    def gradients(self, batch):
        loss = self.model(batch).sum()
        loss.backward()
        self.phase("outside")
        return loss

    def step(self, batch):
        loss = self.gradients(batch)
        self.optimizer.step()
        return loss


TORCH_PARTS = {
    "forward": "encoder.1 (Planted)",
    "backward": "encoder.1 (Planted)",
    "optimizer": "optimizer",
    "outside": REST,
}


@pytest.mark.parametrize("phase", TORCH_PARTS)
def test_the_slow_part_of_a_torch_step_comes_first(phase):
    loop = TorchLoop(phase)
    parts = parts_of_step(loop.step, loop.batch)
    assert_heads(parts, TORCH_PARTS[phase], backward=phase == "backward")
    assert {"encoder.0 (Linear)", "head (Linear)", "optimizer", "backward pass"} < {part.name for part in parts}


def test_modules_are_named_by_a_holder_that_is_never_called():
    torch = needs("torch")

    class Task(torch.nn.Module):
        def training_step(self, batch):
            return self.network(batch)

    loop = TorchLoop("forward")
    task = Task()
    task.network = loop.model
    assert_heads(parts_of_step(task.training_step, loop.batch), "network.encoder.1 (Planted)")


def test_a_closure_is_not_the_optimizers_work():
    loop = TorchLoop("outside")
    assert_heads(parts_of_step(lambda x: loop.optimizer.step(closure=lambda: loop.gradients(x)), loop.batch), REST)


def test_an_optimizer_that_runs_once_in_many_steps_of_another_greenlet_is_found():
    greenlet = needs("greenlet")
    loop = TorchLoop("optimizer", pause=0.4)
    main = greenlet.getcurrent()

    def train():
        while True:
            for _ in range(16):
                loop.gradients(main.switch())
            loop.optimizer.step()

    trainer = greenlet.greenlet(train)
    trainer.switch()
    assert_heads(parts_of_step(lambda batch: trainer.switch(batch), loop.batch), "optimizer")
    trainer.throw()


@pytest.mark.slow
def test_a_compiled_torch_model_is_not_compiled_again():
    torch = needs("torch")
    compilations = []
    loop = TorchLoop(None)
    loop.model.encoder[1] = torch.nn.GELU()
    loop.model = torch.compile(loop.model, backend=lambda graph, inputs: compilations.append(graph) or graph)
    loop.step(loop.batch)
    assert "encoder.1 (GELU)" in [part.name for part in parts_of_step(loop.step, loop.batch)]
    loop.step(loop.batch)
    assert len(compilations) == 1


def test_torch_without_modules_is_named_by_the_line():
    torch = needs("torch")
    weights = torch.ones(WIDTH, WIDTH, requires_grad=True)

    def step(batch):
        product = torch.linalg.matrix_power(weights * batch, 8)
        product.sum().backward()

    first = parts_of_step(step, torch.tensor(1 / WIDTH))[0]
    assert "matrix_power" in line_named_by(first)
    assert 0 < first.backward_fraction < first.fraction


def test_a_step_that_fails_leaves_no_hook_behind():
    torch = needs("torch")
    loop = TorchLoop(None)
    calls = iter([loop.step, loop.step, lambda batch: loop.model(batch[:, :1])])

    def hooks():
        return (
            sys.gettrace(),
            gc.isenabled(),
            torch.autograd._engine_run_backward,
            torch.overrides.has_torch_function((loop.batch,)),
            len(torch.nn.modules.module._global_forward_pre_hooks),
            len(torch.nn.modules.module._global_forward_hooks),
            len(sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks),
            len(sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks),
        )

    before = hooks()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        parts_of_step(lambda batch: next(calls, lambda batch: None)(batch), loop.batch)
    assert hooks() == before


KERAS_MODES = {
    "eager": {"run_eagerly": True, "jit_compile": False},
    "graph": {"jit_compile": False},
    "xla": {"jit_compile": True},
}


def keras_parts(model, shape, optimizer="sgd", **mode):
    from feedline.doctor.keras_workload import KerasWorkload

    model.compile(optimizer, "mse", **mode)
    x = np.ones(shape, np.float32)
    return parts_of(KerasWorkload(model, x, y=np.ones(len(x), np.float32), batch_size=len(x), training=True))


@pytest.mark.slow
@pytest.mark.parametrize("mode", KERAS_MODES)
@pytest.mark.parametrize("phase", ["forward", "backward", "optimizer"])
def test_the_slow_part_of_a_keras_model_comes_first(phase, mode, capfd):
    keras = needs("keras")
    ops = keras.ops

    class Planted(keras.Layer):
        def __init__(self):
            super().__init__(name="planted")
            self.inner = keras.layers.Lambda(lambda x: heavy(x, ops), output_shape=lambda shape: shape)

        def build(self, shape):
            self.inner.build(shape)

        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            @ops.custom_gradient
            def identity(x):
                def gradient(*given, upstream=None):
                    return heavy(given[0] if upstream is None else upstream, ops)

                return x + 0.0, gradient

            if phase == "forward":
                return x + ops.stop_gradient(self.inner(ops.stop_gradient(x)))
            return identity(x) if phase == "backward" else x

    class Optimizer(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            self.assign_sub(variable, heavy(gradient, ops) * learning_rate)

        def _backend_update_step(self, gradients, variables, learning_rate):
            self.update_step(gradients[0], variables[0], learning_rate)

    encoder = keras.Sequential([keras.layers.Dense(4, name="first"), Planted()], name="encoder")
    model = keras.Sequential([keras.Input((4,)), encoder, keras.layers.Dense(1)])
    parts = keras_parts(model, (2, 4), Optimizer() if phase == "optimizer" else "sgd", **KERAS_MODES[mode])
    assert_heads(parts, "optimizer" if phase == "optimizer" else "planted (Planted)", backward=phase == "backward")
    assert not any("Lambda" in part.name for part in parts)
    assert "profiler" not in "".join(capfd.readouterr()).lower()


@pytest.mark.slow
def test_a_tkan_layer_comes_first():
    keras = needs("keras")
    layer = needs("tkan").TKAN(16)
    model = keras.Sequential([keras.Input((20, 19)), layer, keras.layers.Dense(1)])
    first = keras_parts(model, (128, 20, 19), jit_compile=False)[0]
    assert first.name == f"{layer.name} (TKAN)"
    assert 0 < first.backward_fraction < first.fraction


def tensorflow_step(tf, mode, forward, variables):
    def step(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(forward(batch))
        return tape.gradient(loss, variables)

    return step if mode == "eager" else tf.function(step, jit_compile=mode == "xla")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@pytest.mark.parametrize("kind", ["module", "line"])
def test_the_slow_part_of_a_tensorflow_step_comes_first(kind, mode):
    tf = needs("tensorflow")
    weights = tf.Variable(tf.fill((WIDTH, WIDTH), 1 / WIDTH))

    def products(x):
        for _ in range(4):
            x = tf.matmul(x, weights)
        return x

    class Block(tf.Module):
        def __call__(self, x):
            return products(x)

    step = tensorflow_step(tf, mode, Block(name="block") if kind == "module" else products, [weights])
    first = parts_of_step(step, tf.ones((WIDTH, WIDTH)))[0]
    assert first.name == "block (Block)" if kind == "module" else "tf.matmul" in line_named_by(first)
    assert 0 < first.backward_fraction < first.fraction


@pytest.mark.slow
def test_a_profiler_that_is_already_running_is_left_alone(tmp_path):
    tf = needs("tensorflow")
    step = tf.function(lambda batch: batch + 1)
    measured = Measurements(FunctionWorkload(step, [1], 1), cached=[tf.ones(2)])
    with tf.profiler.experimental.Profile(str(tmp_path)):
        assert "TensorFlow graph" in [part.name for part in break_down(measured)]
    assert "profiler" in measured.not_made["breakdown of compiled code"]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "jit"), [("scope", True), ("line", True), ("loop", True), ("line", False)])
def test_the_slow_part_of_a_jax_step_comes_first(kind, jit):
    jax = needs("jax")

    def products(weights, x):
        for _ in range(4):
            x = x @ weights
        return x

    def loss(weights, x):
        if kind == "scope":
            with jax.named_scope("Encoder"), jax.named_scope("Dense_0"):
                return products(weights, x).sum()
        if kind == "loop":
            return jax.lax.scan(lambda x, _: (products(weights, x), None), x, length=2)[0].sum()
        return products(weights, x).sum()

    gradient = jax.jit(jax.grad(loss)) if jit else jax.grad(loss)
    matrix = jax.numpy.full((WIDTH, WIDTH), 1 / WIDTH)
    first = parts_of_step(lambda batch: gradient(matrix, batch), matrix)[0]
    assert first.name == "Encoder.Dense_0" if kind == "scope" else "x @ weights" in line_named_by(first)
    assert 0 < first.backward_fraction < first.fraction


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_a_pause_beside_a_compiled_step_is_the_rest(framework):
    module = needs(framework)
    compiled = (module.jit if framework == "jax" else module.function)(lambda batch: batch * batch)

    def step(batch):
        time.sleep(PAUSE)
        return compiled(batch)

    assert_heads(parts_of_step(step, np.ones(4, np.float32)), REST)
