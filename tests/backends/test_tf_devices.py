import contextlib
import gc
import threading
import time

import numpy as np
import psutil
import pytest

import feedline
from feedline.speech import kernels
from tests.backends.routes import assert_same
from tests.support import mirrored_strategy, needs, on_host, pipeline_for

tf = needs("tensorflow")
keras = needs("keras")

from feedline.backends.tensorflow.threads import wait_for_aside  # noqa: E402
from feedline.models import SpeechRNN  # noqa: E402


class Recorder(keras.Model):
    def __init__(self):
        super().__init__()
        self.seen = []

    def train_step(self, batch):
        tf.numpy_function(lambda index: self.seen.append(index.tolist()), [batch["index"]], [])
        return {}


@pytest.fixture
def mirrored():
    return mirrored_strategy()


@pytest.mark.parametrize("device", [None, "/CPU:1"])
def test_fit_finishes_a_resumed_epoch_and_then_takes_whole_ones(stored, device):
    reference, pipeline = pipeline_for(stored()), pipeline_for(stored())
    expected = [batch["index"].tolist() for _ in range(4) for batch in reference]
    dataset, done = pipeline.as_tf(device), len(pipeline) + 3
    pipeline.load_state_dict(reference.state_dict(step=done))
    model = Recorder()
    model.compile()
    model.fit(dataset, epochs=3, shuffle=False, verbose=0)
    assert model.seen == expected[done:]
    assert pipeline.state_dict() == reference.state_dict()


def test_tuples_and_the_count_survive_the_device_prefetch(stored):
    pipeline = pipeline_for(stored())
    dataset = pipeline.as_tf(device=tf.config.list_logical_devices("CPU")[1], x="features", y="tokens")
    assert len(dataset) == len(pipeline)
    assert [tensor.backing_device[-5:] for tensor in next(iter(dataset))] == ["CPU:1"] * 3


@pytest.mark.parametrize("distributed", [False, True])
def test_collecting_an_abandoned_iterator_on_a_prefetch_thread_does_not_stick(
    stored, monkeypatch, mirrored, distributed
):
    pipeline, gather = pipeline_for(stored(), threads=1, prefetch=1), kernels.gather_converted

    def slow_and_collecting(*arguments):
        time.sleep(0.05)
        gc.collect()
        return gather(*arguments)

    def abandon_then_loop():
        dataset = pipeline.as_tf(mirrored if distributed else "/CPU:1")
        cycle = [iter(dataset)]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        time.sleep(0.5)
        counts.append(len(list(dataset)))

    monkeypatch.setattr(kernels, "gather_converted", slow_and_collecting)
    counts, consumer = [], threading.Thread(target=abandon_then_loop, daemon=True)
    consumer.start()
    consumer.join(30)
    pipeline.close()
    assert counts == [len(pipeline)]


def test_abandoned_iterators_do_not_pile_up(stored, mirrored):
    def threads_after_abandoning(dataset, count):
        for _ in range(count):
            next(iter(dataset))
        wait_for_aside()  # The last one is freed on another thread, and has ten threads or more until then.
        return psutil.Process().num_threads()

    for dataset in map(pipeline_for(stored()).as_tf, ("/CPU:1", mirrored)):
        threads = threads_after_abandoning(dataset, 1)
        assert threads_after_abandoning(dataset, 20) < threads + 10


def test_a_closed_pipeline_is_an_error_and_not_an_empty_epoch(stored):
    pipeline = pipeline_for(stored())
    dataset = pipeline.as_tf("/CPU:1")
    pipeline.close()
    with pytest.raises(tf.errors.OpError, match="pipeline is closed"):
        list(dataset)


@pytest.mark.parametrize("batch", [{"size": 4, "buckets": 3}, {"size": 5}, {"seconds": 5, "buckets": 3}])
def test_replicas_get_equal_slices_of_each_batch(stored, mirrored, batch):
    joined = []
    for step, whole in zip(
        pipeline_for(stored(), batch=batch).as_tf(mirrored), pipeline_for(stored(), batch=batch), strict=True
    ):
        parts = mirrored.experimental_local_results(step)
        assert [part["features"].backing_device[-5:] for part in parts] == ["CPU:0", "CPU:1"]
        first, second = map(on_host, parts)
        assert first["features"].shape == second["features"].shape
        assert first["global_weight"] == second["global_weight"] == first["weight"].sum() + second["weight"].sum()
        rows = len(whole["index"])
        assert (np.append(first["index"], second["index"])[rows:] == -1).all()
        joined.append({k: np.concatenate([v, second[k]])[:rows] if v.ndim else v for k, v in first.items()})
    assert_same(joined, pipeline_for(stored(), batch=batch))


@pytest.mark.parametrize("route", ["as_tf", "as_keras"])
def test_fit_under_mirrored_strategy_equals_fit_on_one_device(stored, mirrored, route):
    results = []
    for strategy in (tf.distribute.get_strategy(), mirrored):
        pipeline = pipeline_for(stored(), batch={"size": 5, "buckets": 2}, normalize="corpus", ctc_stride=2)
        with strategy.scope():
            keras.utils.set_random_seed(0)
            model = SpeechRNN(30, units=4, depth=1, stride=2, bidirectional=False)
            model.build({"features": (None, None, 80)})
            model.compile(keras.optimizers.SGD(1e-3))
        start = model.get_weights()
        batches = getattr(pipeline, route)(strategy if strategy is mirrored else None)
        history = model.fit(batches, epochs=2, shuffle=False, verbose=0)
        assert (model.optimizer.iterations.numpy(), history.params["steps"]) == (2 * len(pipeline), len(pipeline))
        results.append(
            np.concatenate([(now - then).ravel() for now, then in zip(model.get_weights(), start, strict=True)])
        )
    assert np.abs(results[0]).max() > 0.01
    np.testing.assert_allclose(*results, atol=1e-5)


def test_keras_on_another_backend_than_the_configs_is_refused(stored):
    with pytest.raises(feedline.ConfigError, match="KERAS_BACKEND=jax"):
        pipeline_for(stored(), backend="jax").as_keras()


@pytest.mark.parametrize(
    ("scope", "device"), [("model", None), ("model", "auto"), ("fit", None), ("as_keras", None), ("strategy", None)]
)
def test_as_keras_feeds_the_device_that_the_model_is_on(stored, mirrored, scope, device):
    class Placed(keras.Model):
        def build(self, shapes):
            self.scale = self.add_weight(shape=())

        def call(self, batch):
            return batch

    def within(name):
        return keras.device("cpu:1") if scope == name else contextlib.nullcontext()

    def train_function(iterator):
        parts = model.distribute_strategy.experimental_local_results(next(iterator))
        devices.update(part["features"].backing_device[-5:] for part in parts)
        return {}

    devices = set()
    with within("as_keras"):
        batches = pipeline_for(stored()).as_keras(device)
    with mirrored.scope() if scope == "strategy" else within("model"):
        model = Placed()
        if scope != "fit":
            model.build(None)
        model.compile()
    model.train_function = train_function
    with within("fit"):
        model.fit(batches, verbose=0)
    assert devices == {"as_keras": {"CPU:0"}, "strategy": {"CPU:0", "CPU:1"}}.get(scope, {"CPU:1"})


def test_the_look_at_a_first_batch_under_a_strategy_leaves_an_epoch_of_one_step(stored, mirrored):
    pipeline = pipeline_for(stored(), batch={"size": 28, "buckets": 1})
    with mirrored.scope():
        model = keras.Sequential([keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    model.fit(pipeline.as_keras(mirrored, x="features", y="token_lengths"), epochs=2, verbose=0)
    assert model.optimizer.iterations.numpy() == 2
    assert pipeline.state_dict() == pipeline.state_dict(step=2)
