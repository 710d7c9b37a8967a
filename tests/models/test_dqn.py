import numpy as np
import pytest

import feedline
from tests.support import needs

SMALL = {"filters": [4], "kernels": [3], "padding": "valid", "dense": [8], "target_every": 3, "updates": 12}


@pytest.fixture
def keras():
    return needs("keras")


@pytest.fixture
def models(keras):
    return __import__("feedline.models").models


def builder_for(dataset, **dqn):
    return feedline.DatasetBuilder(
        {
            "dataset": dataset,
            "environment": {"agents": 4, "crop": 5, "history": 2, "max_steps": 8, "tolerance_mm": 6},
            "replay": {"batch_size": 16, "warmup": 40, "prioritized": True, "n_step": 2},
            "dqn": SMALL | dqn,
        }
    )


def filled_replay(builder):
    environment, replay = builder.environment(), builder.replay()
    environment.reset()
    for actions in np.random.default_rng(0).integers(0, 6, (20, 4)):
        replay.add(environment.step(actions)[-1])
    return replay


def test_the_default_network_has_the_published_layers(keras, models):
    network = models.DQN({}).network

    def of(kind):
        return [layer for layer in network.layers if isinstance(layer, kind)]

    assert (network.input_shape, network.output_shape) == ((None, 4, 45, 45, 45), (None, 6))
    assert [tuple(layer.kernel.shape) for layer in of(keras.layers.Conv3D)] == [
        (5, 5, 5, 4, 32),
        (5, 5, 5, 32, 32),
        (4, 4, 4, 32, 64),
        (3, 3, 3, 64, 64),
    ]
    assert [layer.output.shape[1] for layer in of(keras.layers.MaxPooling3D)] == [22, 11, 5]
    assert len(of(keras.layers.PReLU)) == 4
    assert sorted(layer.units for layer in of(keras.layers.Dense)) == [1, 6, 128, 128, 256, 256, 512, 512]


@pytest.mark.parametrize(("double", "dueling"), [(True, True), (False, False)])
def test_the_loss_equals_the_formula(keras, models, scans, double, dueling):
    builder = builder_for(scans(), double=double, dueling=dueling)
    model, batch = models.DQN(builder.config), filled_replay(builder).sample()
    model.target.set_weights([-weights for weights in model.network.get_weights()])
    model.compile("sgd")
    batch["weight"] = np.linspace(0, 1, 16, dtype=np.float32)
    rows, now, following = np.arange(16), batch["frames"][:, :2], batch["frames"][:, -2:]
    later = model.target.predict_on_batch(following)
    best = (model.network.predict_on_batch(following) if double else later).argmax(axis=1)
    errors = (
        batch["reward"]
        + batch["discount"] * later[rows, best]
        - model.network.predict_on_batch(now)[rows, batch["action"]]
    )
    huber = np.where(np.abs(errors) < 1, errors**2 / 2, np.abs(errors) - 0.5)
    assert model.test_on_batch(batch) == pytest.approx((huber * batch["weight"]).mean(), rel=1e-4)
    np.testing.assert_allclose(model.td_errors.numpy(), errors, atol=1e-4)
    from_numpy = model.compute_loss(batch, None, model(batch), training=False)  # As torch's `fit` calls it.
    assert keras.ops.convert_to_numpy(from_numpy) == pytest.approx((huber * batch["weight"]).mean(), rel=1e-4)


def test_the_target_is_a_copy_from_every_third_update(keras, models, scans):
    builder = builder_for(scans())
    model, replay, history = models.DQN(builder.config), filled_replay(builder), []
    model.compile(keras.optimizers.Adam(0.01))
    for update in range(8):
        history.append(model.network.get_weights()[0])
        model.train_on_batch(replay.sample())
        np.testing.assert_array_equal(model.target.get_weights()[0], history[update // 3 * 3])
    assert not np.array_equal(history[0], history[1])


def test_fit_takes_the_batches_that_are_due_and_the_model_saves(keras, models, scans, tmp_path):
    builder = builder_for(scans())
    model, replay = models.DQN(builder.config), filled_replay(builder)
    model.compile("adam")
    due = replay.due
    model.train_on_batch(replay.sample())  # Else Keras spends a batch on building the model.
    model.fit(replay.as_keras(), verbose=0)
    assert (int(model.updates.numpy()), replay.due) == (due, 0)
    model.save(tmp_path / "dqn.keras")
    batch, loaded = replay.sample(), keras.saving.load_model(tmp_path / "dqn.keras")
    assert int(loaded.updates.numpy()) == due
    np.testing.assert_array_equal(loaded.predict_on_batch(batch), model.predict_on_batch(batch))


def with_the_released_counter(models):
    """The DQN of the first release, whose `updates` was int32 on every backend."""

    class Released(models.DQN):
        def add_weight(self, **options):
            return super().add_weight(**options | ({"dtype": "int32"} if options["name"] == "updates" else {}))

    return Released


@pytest.mark.slow
def test_released_weights_load_and_the_count_goes_on_exactly_beyond_what_a_float_holds(keras, models, scans, tmp_path):
    builder = builder_for(scans())
    batch, count = filled_replay(builder).sample(), 2**24 + 1  # One short of a multiple of three.
    released, model = with_the_released_counter(models)(builder.config), models.DQN(builder.config)
    for each in (released, model):
        each(batch)
    released.updates.assign(count)
    released.target.set_weights([-weights for weights in released.network.get_weights()])
    released.save_weights(tmp_path / "released.weights.h5")
    model.load_weights(tmp_path / "released.weights.h5")
    model.compile("sgd")
    for update in (1, 2):
        before = model.network.get_weights()[0]
        model.train_on_batch(batch)
        assert keras.ops.convert_to_numpy(model.updates) == count + update
        assert np.array_equal(model.target.get_weights()[0], before) == (update == 2)


def test_training_stops_at_the_configured_updates(keras, models, scans):
    builder = builder_for(scans())
    model = models.DQN(builder.config)
    model.compile("adam")
    reports = list(models.train_dqn(model, builder.environment(), builder.replay(), report_every=5))
    assert [report.updates for report in reports] == [5, 10, 12]
    assert reports[-1].epsilon == pytest.approx(0.1)


def test_final_errors_count_each_episode_once(models, scans):
    walk = {"agents": 4, "crop": 1, "scales": [[1, 1]]}
    environment = feedline.DatasetBuilder({"dataset": scans(), "environment": walk}).environment("validation")
    errors = models.final_errors(lambda frames: np.tile([0, 1, 0, 0, 0, 0], (4, 1)), environment, repeats=3)
    six = feedline.DatasetBuilder({"dataset": scans(), "environment": walk | {"agents": 6}}).environment("validation")
    starts = six.reset()[1]["position"]
    expected = []
    for example, start in zip(list(feedline.Dataset.open(scans()))[4:] * 3, starts, strict=True):
        at_the_wall = start * [0, 1, 1]
        expected.append(np.linalg.norm(example["affine"][:3, :3] @ (at_the_wall - example["landmarks"][0])))
    np.testing.assert_allclose(errors, expected)
    assert len(set(errors)) == 6


def test_a_crop_too_small_for_the_layers_is_explained(models):
    with pytest.raises(feedline.ConfigError, match="shrunk to nothing by convolution 4"):
        models.DQN({"environment": {"crop": 7}})
