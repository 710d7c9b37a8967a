import gc
import itertools
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import feedline
from feedline.speech import kernels
from tests.support import as_bytes, epoch_of, needs, pipeline_for, shards_of

tf = needs("tensorflow")


@pytest.mark.parametrize(
    ("store", "options"),
    [
        ("logmel", {"augment": ["spec_augment"]}),
        ("logmel", {"dtype": "float16"}),
        ("pcm", {"output": "audio"}),
        ("flac", {"split": "validation"}),
    ],
)
def test_tf_data_gives_the_same_batches_epoch_after_epoch(stored, store, options):
    reference, pipeline = (pipeline_for(stored(store), **options) for _ in range(2))
    dataset = pipeline.as_tf()
    assert dataset.cardinality() == len(pipeline)
    assert epoch_of(dataset) == epoch_of(reference)
    assert epoch_of(dataset.repeat(2).prefetch(3)) == epoch_of(reference) + epoch_of(reference)
    assert pipeline.state_dict() == reference.state_dict()
    assert pipeline.stats().to_dict()["steps"] == 3 * len(pipeline)


def test_dimensions_are_known_wherever_buckets_agree_and_auto_sharding_is_off(stored):
    dataset = pipeline_for(stored()).as_tf()
    assert dataset.element_spec["features"] == tf.TensorSpec([4, None, 80], tf.float32)
    assert dataset.options().experimental_distribute.auto_shard_policy == tf.data.experimental.AutoShardPolicy.OFF


def test_an_abandoned_iterator_moves_nothing(stored):
    expected, pipeline = epoch_of(pipeline_for(stored())), pipeline_for(stored())
    start, dataset = pipeline.state_dict(), pipeline.as_tf()
    assert epoch_of(itertools.islice(dataset, len(pipeline) - 1)) == expected[:-1]
    with pytest.warns(feedline.FeedlineWarning, match=r"state_dict\(step=n\)"):
        assert pipeline.state_dict() == start
    assert [(as_bytes(one), as_bytes(other)) for one, other in zip(dataset, dataset, strict=True)] == [
        (batch, batch) for batch in expected
    ]


def test_collecting_an_abandoned_iterator_on_a_prefetch_thread_does_not_stick(stored, monkeypatch):
    pipeline, gather = pipeline_for(stored()), kernels.gather_converted
    cycle = [iter(pipeline.as_tf())]
    cycle.append(cycle)
    next(cycle[0])
    monkeypatch.setattr(kernels, "gather_converted", lambda *arguments: (gc.collect(), gather(*arguments))[1])
    del cycle
    with pipeline:
        assert len(list(pipeline.as_tf())) == len(pipeline)


def test_kept_tensors_are_never_overwritten(stored):
    reference, dataset = pipeline_for(stored()), pipeline_for(stored()).as_tf()
    kept = [batch["features"] for batch in dataset]
    for _ in dataset.repeat(6):
        pass
    assert all(np.array_equal(tensor, batch["features"]) for tensor, batch in zip(kept, reference, strict=True))


def test_keras_tuples(stored):
    pipeline = pipeline_for(stored(), "validation")
    batch = next(iter(pipeline))
    x, y, weight = next(iter(pipeline.as_tf(x={"mel": "features", "n": "feature_lengths"}, y="tokens")))
    assert as_bytes({**x, "y": y, "w": weight}) == as_bytes(
        {"mel": batch["features"], "n": batch["feature_lengths"], "y": batch["tokens"], "w": batch["weight"]}
    )
    ((first, second),) = next(iter(pipeline.as_tf(x=["index", "weight"])))
    assert (first.numpy().tolist(), second.numpy().tolist()) == (batch["index"].tolist(), batch["weight"].tolist())
    with pytest.raises(feedline.ConfigError, match="Did you mean 'features'"):
        pipeline.as_tf(x="feature")
    with pytest.raises(feedline.ConfigError, match="y needs x"):
        pipeline.as_tf(y="tokens")


def test_an_error_keeps_its_words_in_tensorflow_and_its_type_in_a_with_block(own_copy):
    dataset = own_copy()
    pipeline, shard = pipeline_for(dataset), shards_of(dataset)[0]
    os.truncate(shard, 10)
    with pytest.raises(tf.errors.OpError, match=f"{shard.name} is truncated"):
        list(pipeline.as_tf())
    with pytest.raises(feedline.DataError, match=f"{shard.name} is truncated"), pipeline:
        list(pipeline.as_tf())


LEAVE_EARLY = """
import sys, time, keras, feedline
from feedline.speech import kernels
dataset, ending, ahead = sys.argv[1:]
gather = kernels.gather_converted
kernels.gather_converted = lambda *arguments: (time.sleep(0.05), gather(*arguments))[1]  # Keeps a call in flight.
pipeline = feedline.DatasetBuilder({"dataset": dataset, "pipeline": {"batch": {"size": 2}}}).pipeline()
batches = pipeline.as_tf(x="features", y="feature_lengths").repeat()
batches = batches.prefetch(int(ahead)) if int(ahead) else batches
if ending == "break":
    iterator = iter(batches)
    for _ in iterator:
        print("now", flush=True)
        break
else:
    def midway(step, logs):
        if step == 3:
            print("now", flush=True)
            if ending == "exception":
                raise RuntimeError("planted")
    model = keras.Sequential([keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    model.fit(batches, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=midway)])
"""


@pytest.mark.parametrize(
    ("ending", "status", "ahead"),
    [("break", 0, 50), ("exception", 1, 0), ("exception", 1, 50), ("interrupt", -signal.SIGINT, 50)],
)
def test_the_process_exits_after_leaving_a_loop_or_fit_early(stored, tmp_path, ending, status, ahead):
    with (
        (tmp_path / "stderr").open("w") as errors,
        subprocess.Popen(
            [sys.executable, "-c", LEAVE_EARLY, stored(), ending, str(ahead)],
            stdout=subprocess.PIPE,
            stderr=errors,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits it ignored.
        ) as process,
    ):
        try:
            assert process.stdout.readline() == b"now\n"
            if ending == "interrupt":
                # Mid-step: TensorFlow 2.22 corrupts its heap if Ctrl-C lands just as any tf.data step begins.
                time.sleep(0.02)
                process.send_signal(signal.SIGINT)
            assert process.wait(timeout=30) == status, (tmp_path / "stderr").read_text()
        finally:
            process.kill()


@pytest.mark.parametrize("target", ["image", "label"])
def test_keras_weighs_the_rows_of_a_target_with_several_axes(scans, target):
    keras, settings = needs("keras"), {"patch": {"size": 3}, "batch": {"size": 3}, "shuffle": False}
    *_, (_, y, weight) = pipeline_for(scans(), **settings).as_tf(x="image", y=target)
    assert weight.numpy().ravel().tolist() == [1, 0, 0]
    guess = np.random.default_rng(0).random((3, 3, 3, 3, 1 if target == "image" else 9), np.float32)
    loss = keras.losses.MeanSquaredError() if target == "image" else keras.losses.SparseCategoricalCrossentropy(True)
    assert float(loss(y, guess, weight)) == pytest.approx(float(loss(y[:1], guess[:1])) / 3, rel=1e-5)
