"""Where patches lie, what surrounds a volume, CT normalisation, targets and 2-D slices."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, stats

import feedline
from tests.support import build, cli_in_process, manifest_of, needs, pipeline_for
from tests.volumes import patches, sliced, world, write_nifti


def write_case(root, name, image, label):
    write_nifti(root / f"images/{name}.nii", image, np.eye(4))
    write_nifti(root / f"labels/{name}.nii", label.astype(np.uint8), np.eye(4))


@pytest.mark.parametrize("compress", [False, True])
def test_a_small_lesion_is_drawn_as_often_as_a_large_organ_and_the_ignore_label_never(tmp_path, compress):
    label = np.zeros((70, 70, 70), np.uint8)
    label[:64, :64, :64], label[66:69, 66:69, 66:69], label[66:, :60] = 1, 2, 9
    write_case(tmp_path / "in", "a", label * np.float32(10.5), label)
    build(tmp_path / "in", tmp_path / "out", volume={"ignore_label": 9, "compress": compress})

    def centres(**patch):
        settings = {"patch": {"size": 1, "per_volume": 3000, "foreground": 1, **patch}, "batch": {"size": 3000}}
        (batch,) = pipeline_for(tmp_path / "out", **settings)
        return batch["label"].ravel(), batch["origin"]

    classes, origins = centres(classes="even")
    assert set(classes) == {1, 2}
    assert stats.binomtest(int((classes == 2).sum()), 3000, 0.5).pvalue > 0.001
    assert len(np.unique(origins[classes == 2], axis=0)) == 27
    np.testing.assert_allclose(origins[classes == 1].mean(axis=0), 31.5, atol=2)
    classes, _ = centres()
    assert (classes == 1).mean() > 0.999
    assert 9 not in classes


def test_even_classes_cope_with_one_class_or_none(tmp_path):
    image = np.arange(512, dtype=np.float32).reshape(8, 8, 8)
    write_case(tmp_path / "in", "empty", image, image < 0)
    write_case(tmp_path / "in", "one", image, image == 77)
    build(tmp_path / "in", tmp_path / "out")
    rows = patches(tmp_path / "out", patch={"size": 1, "per_volume": 20, "foreground": 1, "classes": "even"})
    assert {row["image"].item() for example, row in rows if example["id"] == "one"} == {77}
    assert len({row["image"].item() for example, row in rows if example["id"] == "empty"}) > 15


@pytest.fixture(scope="module")
def ct(tmp_path_factory):
    """Air, soft tissue, and an organ of another size and brightness in each scan, with a few calcifications."""
    root = tmp_path_factory.mktemp("ct")
    random = np.random.default_rng(0)
    for number in range(4):
        image = np.full((30, 30, 30), -1024.0 + number)
        image[3:27, 3:27, 3:27] = random.normal(0, 40, (24, 24, 24))
        label = np.zeros(image.shape, bool)
        label[5 : 14 + 4 * number, 5:25, 5:25] = True
        image[label] += 60 * number + 500 * (random.random(label.sum()) < 0.003)
        write_case(root / "in", f"c{number}", image.astype(np.int16), label)
    build(root / "in", root / "out", volume={"dtype": "int16"}, splits={"validation": "c3"})
    return root / "out"


@pytest.mark.parametrize("augment", [[], ["affine"]])
@pytest.mark.parametrize("fill", ["minimum", -2000, 0])
def test_a_patch_is_filled_outside_its_volume(ct, fill, augment):
    for example, row in patches(ct, patch={"size": 34, "fill": fill}, augment=augment):
        places = world(row["transform"], np.moveaxis(np.indices((34,) * 3), 0, -1))
        outside = ((places < -0.51) | (places > 29.51)).any(axis=-1)
        assert set(row["image"][outside].ravel()) == {example["image"].min() if fill == "minimum" else fill}
        assert not row["label"][outside].any()
        assert row["image"].max() > 100


@pytest.mark.parametrize("normalize", ["none", "corpus", "ct"])
def test_the_minimum_goes_through_the_same_steps_as_the_air_in_the_scan(ct, normalize):
    steps = ["intensity_scale", "intensity_shift", "gamma"]
    for _, row in patches(ct, patch={"size": 34, "fill": "minimum"}, normalize=normalize, augment=steps):
        assert row["image"][33, 33, 33] == pytest.approx(row["image"][0, 0, 0], rel=1e-4)


def test_ct_normalisation_equals_nnunets(ct):
    extractor = needs("nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor")
    schemes = needs("nnunetv2.preprocessing.normalization.default_normalization_schemes")
    collect = extractor.DatasetFingerprintExtractor.collect_foreground_intensities
    train = [example for example in feedline.Dataset.open(ct) if example["split"] == "train"]
    sample = np.concatenate(
        [collect(each["label"][None], each["image"][None, ..., 0], num_samples=10**6)[0][0] for each in train]
    )
    low, high = np.percentile(sample, [0.5, 99.5])
    theirs = {"mean": sample.mean(), "std": sample.std(), "percentile_00_5": low, "percentile_99_5": high}
    normalization = schemes.CTNormalization(False, theirs)
    for split in ("train", "validation"):
        for example, row in patches(ct, split, normalize="ct"):
            expected = normalization.run(example["image"].astype(np.float32))
            # The clipping limits are estimated from quantiles. The values between them agree more closely.
            np.testing.assert_allclose(row["image"], expected, atol=0.05)
            between = (example["image"] > low + 5) & (example["image"] < high - 5)
            np.testing.assert_allclose(row["image"][between], expected[between], atol=0.005)


def test_ct_is_clipped_before_it_is_interpolated(ct):
    plain = {example["id"]: row["image"][..., 0] for example, row in patches(ct, normalize="ct")}
    for example, row in patches(ct, normalize="ct", augment=["affine"]):
        places = np.moveaxis(world(row["transform"].astype(float), np.moveaxis(np.indices((30,) * 3), 0, -1)), -1, 0)
        inside = ((places > 0) & (places < 29)).all(axis=0)
        expected = ndimage.map_coordinates(plain[example["id"]], places, order=1)
        np.testing.assert_allclose(row["image"][..., 0][inside], expected[inside], atol=1e-4)


def test_ct_statistics_need_foreground(tmp_path):
    image = np.arange(512, dtype=np.float32).reshape(8, 8, 8)
    write_case(tmp_path / "in", "a", image, image < 0)
    build(tmp_path / "in", tmp_path / "out")
    assert "foreground_statistics" not in manifest_of(tmp_path / "out")["fitted"]
    with pytest.raises(feedline.ConfigError, match="the train split has none"):
        pipeline_for(tmp_path / "out", normalize="ct")


@pytest.mark.parametrize("compress", [False, True])
def test_a_target_moves_with_the_image_and_keeps_its_values(tmp_path, compress):
    voxels = np.random.default_rng(0).uniform(1, 99, (14, 12, 13)).astype(np.float32)
    for name, values in {"mr": voxels, "ct": voxels, "dose": -2 * voxels}.items():
        write_nifti(tmp_path / f"in/a/{name}.nii", values)
    source = {"path": tmp_path / "in", "images": "{id}/mr.nii", "target": ["{id}/ct.nii", "{id}/dose.nii"]}
    volume = {"orientation": "PIL", "spacing": 1.5, "compress": compress}
    build(source, tmp_path / "out", volume=volume)
    settings = {"patch": {"size": 16, "per_volume": 4}, "channels": "first"}
    moves = ["flip", {"affine": {"probability": 0.5}}]
    changes = ["gaussian_noise", "intensity_shift", "gaussian_blur", "gamma"]
    moved = patches(tmp_path / "out", augment=moves, **settings)
    changed = patches(tmp_path / "out", augment=moves + changes, normalize="corpus", **settings)
    for (_, expected), (_, row) in zip(moved, changed, strict=True):
        np.testing.assert_allclose(row["target"], expected["image"] * [[[[1]]], [[[-2]]]], rtol=1e-6)
        assert row["image"].max() < 10 < row["target"].max()


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_slices_are_true_2d_batches(scans, axis):
    dataset = scans("float32", 2)
    patch = {"size": [8, 12], "slice_axis": axis, "per_volume": 5, "foreground": 1}
    size = np.insert([8, 12], axis, 1)
    for example, row in patches(dataset, patch=patch, channels="first"):
        expected = {key: sliced(example[key], row["origin"], size).squeeze(axis) for key in ("image", "label")}
        np.testing.assert_array_equal(row["image"], np.moveaxis(expected["image"], 2, 0), strict=True)
        np.testing.assert_array_equal(row["label"], expected["label"], strict=True)
        assert row["label"].any()
        points = row["landmarks"][row["landmark_mask"]]
        np.testing.assert_allclose(points[:, :2], np.delete(example["landmarks"] - row["origin"], axis, 1), atol=1e-5)

    for example, row in patches(dataset, patch=patch, augment=["affine", "flip"]):
        places = world(row["transform"].astype(float), np.moveaxis(np.indices((8, 12, 1)), 0, -1))[:, :, 0]
        np.testing.assert_array_equal(places[..., axis], row["origin"][axis])
        inside = ((places >= 0) & (places <= row["volume_shape"] - 1)).all(axis=-1)
        expected = ndimage.map_coordinates(example["image"][..., 0], np.moveaxis(places, -1, 0), order=1)
        np.testing.assert_allclose(row["image"][..., 0][inside], expected[inside], atol=0.01)

    held_out = patches(dataset, "validation", patch={"size": [24, 24], "slice_axis": axis})
    assert len(held_out) == sum(feedline.Dataset.open(dataset)[row]["label"].shape[axis] for row in (4, 5))


@pytest.mark.parametrize("size", [[8, 12, 24], [8, 24]])
@pytest.mark.parametrize("channels", ["first", "last"])
def test_a_device_stage_gives_the_same_patches_in_every_layout(scans, size, channels):
    class NumPyOps:
        cast = staticmethod(np.asarray)

    settings = {"patch": {"size": size}, "channels": channels, "normalize": "corpus", "augment": ["flip"]}
    collator = pipeline_for(scans(channels=3), **settings)._loader.collator
    compact = collator.for_device(spectrograms=False)
    host, sent = (each.collate(each.plan.indices(0), lambda spec: np.empty(*spec), str) for each in (collator, compact))
    assert sent["image"].dtype == np.uint8
    np.testing.assert_allclose(compact.device_stage.apply(NumPyOps, sent)["image"], host["image"], atol=1e-6)


@pytest.mark.parametrize("size", ["8", "[8, 8]"])
def test_the_preview_draws_any_layout(scans, tmp_path, size):
    settings = (f"--set=pipeline.patch.size={size}", "--set=pipeline.channels=first")
    cli_in_process("inspect", scans(), *settings, "--preview", tmp_path / "out.png")
    assert np.asarray(Image.open(tmp_path / "out.png")).std() > 10


@pytest.mark.parametrize(
    ("pipeline", "cause"),
    [
        ({"patch": {"size": 4, "fill": "lowest"}}, "write a stored value, or minimum"),
        ({"patch": {"size": 4, "fill": -1}, "dtype": "uint8"}, "-1, which uint8 cannot hold"),
        ({"patch": {"size": [4]}}, "or two for 2-D slices"),
        ({"patch": {"size": 4, "slice_axis": 0}}, "`slice_axis` is for 2-D slices"),
        ({"channels": "middle"}, "'last' or 'first'"),
    ],
)
def test_settings_that_cannot_work_are_explained(scans, pipeline, cause):
    with pytest.raises(feedline.ConfigError, match=cause):
        pipeline_for(scans(), **pipeline)


@pytest.mark.parametrize(
    ("pipeline", "cause"),
    [
        ({"channels": "first"}, "channels: first"),
        ({"normalize": "ct"}, "normalize: ct"),
        ({"patch": {"size": 4, "fill": 0}}, "patch.fill"),
        ({"patch": {"size": [4, 4]}}, "two numbers"),
    ],
)
def test_a_tensorflow_graph_refuses_what_it_would_ignore(scans, pipeline, cause):
    needs("tensorflow")
    with pytest.raises(feedline.ConfigError, match=f"in_graph=True cannot do `.*{cause}`"):
        pipeline_for(scans(shard_format="tfrecord"), **pipeline).as_tf(in_graph=True)
