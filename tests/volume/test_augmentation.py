"""The steps of nnU-Net's recipe, against batchgeneratorsv2, SciPy and nnU-Net's own trainer."""

import itertools
import types

import numpy as np
import pytest
import yaml
from scipy import ndimage, stats
from scipy.spatial.transform import Rotation

import feedline
from feedline.volume.augment import filters
from tests.support import build, cli_in_process, epoch_of, needs, on_host, pipeline_for
from tests.volumes import patches, sliced, world, write_nifti

# Of the range of the values. docs/segmentation.md states it.
TOLERANCE = 1e-5
SIZE = (9, 7, 11)


def transforms(module):
    return needs(f"batchgeneratorsv2.transforms.{module}")


def assert_agrees(dataset, steps, reference, size=SIZE, **pipeline):
    """`reference` gets the patch without the steps, as float32 [C, X, Y, Z]."""
    rows = patches(dataset, patch={"size": size, "per_volume": 2}, augment=steps, channels="first", **pipeline)
    for example, row in rows:
        plain = np.moveaxis(sliced(example["image"], row["origin"], (*size, 1)[:3]), 3, 0).reshape(row["image"].shape)
        np.testing.assert_allclose(row["image"], reference(plain.copy()), atol=TOLERANCE * 255, rtol=0)
    assert len(rows) == 8


def applied(transform):
    torch = needs("torch")
    return lambda image: transform(image=torch.from_numpy(image))["image"].numpy()


@pytest.fixture
def dataset(scans):
    return scans("float32", 2)


@pytest.mark.parametrize("size", [SIZE, (9, 11)])
@pytest.mark.parametrize("sigma", [0.5, 0.59, 1.0])
def test_blur_equals_batchgenerators(dataset, sigma, size):
    reference = transforms("noise.gaussian_blur").GaussianBlurTransform(sigma)
    assert_agrees(dataset, [{"gaussian_blur": {"sigma": sigma}}], applied(reference), size)


def test_a_blur_wider_than_the_patch_equals_scipys(dataset):
    def reference(image):
        return ndimage.gaussian_filter(image, 3, mode="mirror", radius=9, axes=(1, 2, 3))

    assert_agrees(dataset, [{"gaussian_blur": {"sigma": 3}}], reference, (4, 1, 11))


@pytest.mark.parametrize("keep_range", [True, False])
@pytest.mark.parametrize("factor", [0.75, 1.25])
def test_contrast_equals_batchgenerators(dataset, factor, keep_range):
    reference = transforms("intensity.contrast").ContrastTransform(factor, keep_range, False)
    assert_agrees(dataset, [{"contrast": {"factor": factor, "keep_range": keep_range}}], applied(reference))


@pytest.mark.parametrize(("gamma", "invert", "keep"), list(itertools.product([0.7, 1.5], [False, True], [False, True])))
def test_gamma_equals_batchgenerators(dataset, gamma, invert, keep):
    reference = transforms("intensity.gamma").GammaTransform(gamma, invert, False, 1, keep)
    step = {"gamma": {"gamma": gamma, "invert": invert, "keep_statistics": keep}}
    assert_agrees(dataset, [step], applied(reference), (30, 27, 31))


@pytest.mark.parametrize("size", [SIZE, (16, 20, 18), (9, 11)])
@pytest.mark.parametrize("scale", [0.13, 0.5, 0.71, 0.93, 1.0])
def test_low_resolution_equals_batchgenerators(dataset, scale, size):
    reference = transforms("spatial.low_resolution").SimulateLowResolutionTransform(scale, False, True, None)
    assert_agrees(dataset, [{"low_resolution": {"scale": scale}}], applied(reference), size)


def test_low_resolution_equals_batchgenerators_at_every_length(dataset):
    for length, scale in itertools.product(range(2, 21), [0.3125, 0.5, 0.625, 0.8125]):  # Exact in float32.
        reference = transforms("spatial.low_resolution").SimulateLowResolutionTransform(scale, False, True, None)
        assert_agrees(dataset, [{"low_resolution": {"scale": scale}}], applied(reference), (length, 2, length))


@pytest.mark.parametrize("size", [(8, 7, 9), (8, 7, 30)], ids=["inside", "padded"])
def test_steps_apply_in_their_order_although_scaling_is_done_first(dataset, size):
    deviations = np.std(
        np.concatenate([each["image"].reshape(-1, 2) for each in list(feedline.Dataset.open(dataset))[:4]]), axis=0
    )
    blur = applied(transforms("noise.gaussian_blur").GaussianBlurTransform(0.8))
    contrast = applied(transforms("intensity.contrast").ContrastTransform(1.25, True, False))
    gamma = applied(transforms("intensity.gamma").GammaTransform(0.7, 1, False, 1, 1))
    steps = [
        {"gaussian_blur": {"sigma": 0.8}},
        {"intensity_scale": {"by": [1.2, 1.2]}},
        {"contrast": {"factor": 1.25}},
        {"gamma": {"gamma": 0.7, "invert": True}},
        {"intensity_shift": {"by": [0.5, 0.5]}},
    ]
    shift = 0.5 * deviations[:, None, None, None]
    assert_agrees(dataset, steps, lambda image: gamma(contrast(blur(image) * 1.2)) + shift, size)


def test_noise_is_blurred_only_if_it_comes_first(dataset):
    def roughness(*steps, gain=1):
        settings = {"patch": {"size": 9, "per_volume": 9}, "normalize": "corpus"}
        pairs = zip(
            patches(dataset, augment=list(steps), **settings), patches(dataset, augment=[blur], **settings), strict=True
        )
        return np.std([row["image"] / gain - plain["image"] for (_, row), (_, plain) in pairs])

    blur, noise = {"gaussian_blur": {"sigma": 1}}, {"gaussian_noise": {"std": 0.2}}
    assert roughness(blur, noise) == pytest.approx(0.2, rel=0.02)
    assert roughness(noise, blur) < 0.05
    assert roughness(blur, noise, {"intensity_scale": {"by": [3, 3]}}, gain=3) == pytest.approx(0.2, rel=0.02)


def test_gamma_keeps_its_precision_with_a_lone_bright_spot_in_the_middle(tmp_path):
    voxels = np.full((65, 65, 65), 10.1, np.float32)
    voxels[31:34, 31:34, 31:34] = 255
    build(write_nifti(tmp_path / "a.nii", voxels), tmp_path / "out")
    (batch,) = pipeline_for(tmp_path / "out", augment=[{"gamma": {"gamma": 1.5}}], batch={"size": 1})
    reference = applied(transforms("intensity.gamma").GammaTransform(1.5, 0, False, 1, 1))
    np.testing.assert_allclose(batch["image"][..., 0], reference(voxels[None].astype(float)), atol=TOLERANCE * 255)


def test_tiny_float16_values_survive_a_warp_on_tensorflows_threads(tmp_path):
    needs("tensorflow")
    voxels = np.random.default_rng(0).normal(size=(9, 9, 9)).astype(np.float32) * 5e-5
    build(write_nifti(tmp_path / "a.nii", voxels), tmp_path / "out", volume={"dtype": "float16"})
    settings = {"augment": [{"affine": {"degrees": 0.001, "scale": "0%"}}], "batch": {"size": 1}}
    (batch,) = pipeline_for(tmp_path / "out", **settings).as_tf()
    np.testing.assert_allclose(on_host(batch)["image"][0, ..., 0], voxels, atol=1e-7)


def test_the_thick_axis_is_spared_after_any_rotation(tmp_path):
    voxels = np.random.default_rng(0).normal(size=(20, 20, 20)).astype(np.float32)
    build(write_nifti(tmp_path / "a.nii", voxels, np.diag([1, 1, 5, 1])), tmp_path / "out")
    settings = {"patch": {"size": 4, "per_volume": 40}}
    steps = [{"affine": {"degrees": 60}}, {"low_resolution": {"scale": 0.25, "in_plane": True}}]
    for _, row in patches(tmp_path / "out", augment=steps, **settings):
        assert not np.ptp(row["image"], axis=(0, 1)).any()


def test_a_constant_patch_and_a_filler_row_stay_as_they_are(tmp_path):
    write_nifti(tmp_path / "a.nii", np.full((6, 6, 6), 1000.25, np.float32))
    with pytest.warns(feedline.FeedlineWarning, match="same value"):
        build(tmp_path / "a.nii", tmp_path / "out")
    (batch,) = pipeline_for(tmp_path / "out", augment=["gaussian_blur", "contrast", "low_resolution", "gamma"])
    np.testing.assert_allclose(batch["image"][0], 1000.25, rtol=1e-6)
    (batch,) = pipeline_for(tmp_path / "out", augment=["gamma", "gaussian_noise"])
    assert not batch["image"][1:].any()


def test_a_rotation_and_a_scale_equal_batchgenerators(tmp_path):
    torch = needs("torch")
    voxels = np.random.default_rng(0).uniform(0, 255, (24, 24, 24)).astype(np.float32)
    build(write_nifti(tmp_path / "a.nii", voxels, np.eye(4)), tmp_path / "out")
    step = {"affine": {"degrees": [20, 20], "scale": [1.3, 1.3]}}
    ((_, row),) = patches(tmp_path / "out", augment=[step])
    # nnU-Net's arrays have their axes in reverse, which makes a turn look like its opposite.
    turn = {"p_rotation": 1, "rotation": -float(np.radians(20)), "p_scaling": 1, "scaling": 1.3}
    reference = transforms("spatial.spatial").SpatialTransform((24,) * 3, 0, False, **turn)
    expected = reference(image=torch.from_numpy(voxels.T.copy()[None]))["image"][0].numpy().T
    places = world(row["transform"], np.moveaxis(np.indices(voxels.shape), 0, -1))
    inside = ((places >= 0) & (places <= 23)).all(axis=-1)  # At the border, it fades out over one voxel.
    assert inside.mean() > 0.3
    np.testing.assert_allclose(row["image"][..., 0][inside], expected[inside], atol=TOLERANCE * 255, rtol=0)


def spline_at(displacement, voxels, size):
    knots = 1 + np.clip(voxels / np.maximum(np.subtract(size, 1), 1), 0, 1) * (len(displacement) - 3)
    options = {"order": 3, "prefilter": False, "mode": "nearest"}
    return np.stack(
        [
            ndimage.map_coordinates(each, np.moveaxis(knots, -1, 0), **options)
            for each in np.moveaxis(displacement.astype(float), 3, 0)
        ],
        -1,
    )


@pytest.mark.parametrize("size", [(12, 35, 17), (12, 17)])
def test_an_elastic_warp_equals_scipys_and_the_landmarks_follow_it(dataset, size):
    steps = [{"affine": {"probability": 0.5}}, {"elastic": {"points": 5, "probability": 0.8}}, "flip"]
    rows = patches(dataset, patch={"size": size, "per_volume": 6, "fill": -7}, augment=steps)
    size = (*size, 1)[:3]
    largest = np.array([np.abs(row["displacement"]).max(axis=(0, 1, 2)) for _, row in rows])
    np.testing.assert_allclose(largest.max(axis=0), 0.4 * np.subtract(size, 1) / 2, rtol=0.01)
    assert 0 < np.mean(largest[:, 0] == 0) < 0.5
    for example, row in rows:

        def in_volume(voxels, row=row):
            return world(row["transform"].astype(float), voxels + spline_at(row["displacement"], voxels, size))

        places = in_volume(np.moveaxis(np.indices(size), 0, -1))
        inside = ((places > -0.5) & (places < row["volume_shape"] - 0.5)).all(axis=-1)
        clear = (np.abs(places % 1 - 0.5) > 1e-3).all(axis=-1)
        places = np.moveaxis(places, -1, 0)
        expected = np.where(
            inside, ndimage.map_coordinates(example["image"][..., 1], places, order=1, mode="nearest"), -7
        )
        np.testing.assert_allclose(
            row["image"][..., 1].reshape(size)[clear], expected[clear], atol=TOLERANCE * 255, rtol=0
        )
        expected = ndimage.map_coordinates(example["label"], places, order=0, mode="nearest") * inside
        np.testing.assert_array_equal(row["label"].reshape(size)[clear], expected[clear])
        np.testing.assert_allclose(in_volume(row["landmarks"][row["landmark_mask"]]), example["landmarks"], atol=1e-3)


def test_an_elastic_warp_is_limited_in_millimetres(dataset):
    for example, row in patches(dataset, patch={"size": 20}, augment=[{"elastic": {"max_mm": 1.5, "probability": 1}}]):
        most = np.abs(row["displacement"]).max(axis=(0, 1, 2)) * np.diag(example["affine"])[:3]
        np.testing.assert_allclose(most, 1.5, rtol=0.03)


def one_volume(folder, spacing, channels=1):
    voxels = np.random.default_rng(0).uniform(1, 255, (12, 12, 12, channels)).astype(np.float32)
    build(write_nifti(folder / "a.nii", voxels, np.diag([*spacing, 1])), folder / "out")
    return folder / "out"


def drawn(dataset, size, count=10_000, **pipeline):
    """The parameters of that many patches of a real epoch."""
    settings = {"patch": {"size": size, "per_volume": count}, "batch": {"size": count}} | pipeline
    collator = pipeline_for(dataset, **settings)._loader.collator
    indices = collator.plan.indices(0)
    return collator.augmented(indices, *collator.sampler.locate(indices.items, indices.epoch))


def assert_happens(events, probability):
    assert stats.binomtest(int(events.sum()), events.size, probability).pvalue > 0.001, events.mean()


def assert_alike(ours, theirs):
    assert stats.ks_2samp(np.ravel(ours), np.ravel(theirs)).pvalue > 0.001


def test_over_ten_thousand_patches_each_step_fires_and_draws_as_in_nnunets_trainer(tmp_path):
    trainer = needs("nnunetv2.training.nnUNetTrainer.nnUNetTrainer").nnUNetTrainer
    sample_scalar = needs("batchgeneratorsv2.helpers.scalar_type").sample_scalar
    plans = types.SimpleNamespace(
        configuration_manager=types.SimpleNamespace(patch_size=[4] * 3), print_to_log_file=str
    )
    rotation, in_plane, _, axes = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size(plans)
    recipe = trainer.get_training_transforms([4] * 3, rotation, None, axes, in_plane).transforms
    spatial, noise, blur, brightness, contrast, low_resolution, inverted_gamma, gamma = recipe[:8]
    np.random.seed(0)

    def theirs(limits):
        return [sample_scalar(limits) for _ in range(3000)]

    ours = drawn(one_volume(tmp_path, (1, 1, 1), channels=2), 4, augment=["nnunet"], normalize="corpus")
    scales = np.cbrt(np.abs(np.linalg.det(ours.linear)))
    assert_happens(~np.isclose(scales, 1, atol=1e-9), spatial.p_scaling)
    assert_alike(scales[~np.isclose(scales, 1, atol=1e-9)], theirs(spatial.scaling))
    signs = np.sign(np.diagonal(ours.linear, axis1=1, axis2=2))
    for axis in recipe[8].allowed_axes:
        assert_happens(signs[:, axis] < 0, 0.5)
    angles = Rotation.from_matrix(ours.linear * signs[:, None] / scales[:, None, None]).as_euler("XYZ")
    rotated = np.abs(angles).max(axis=1) > 1e-9
    assert_happens(rotated, spatial.p_rotation)
    assert_happens(rotated[scales > 1.001], spatial.p_rotation)
    assert_alike(angles[rotated], theirs(spatial.rotation))

    gains = ours.intensity.terms[:, 0] / np.median(ours.intensity.terms[:, 0], axis=0)
    assert_happens(gains[:, 0] != 1, brightness.apply_probability)
    assert_alike(gains[gains != 1], theirs(brightness.transform.multiplier_range))
    assert (gains[:, 0] != gains[:, 1])[gains[:, 0] != 1].all()
    sigmas = ours.intensity.terms[:, 2] / gains
    assert_happens(sigmas[:, 0] > 0, noise.apply_probability)
    assert_alike(sigmas[sigmas[:, 0] > 0, 0], theirs(noise.transform.noise_variance))
    np.testing.assert_allclose(sigmas[:, 0], sigmas[:, 1])

    expected = [
        (filters.BLUR, blur, blur.transform.blur_sigma),
        (filters.CONTRAST, contrast, contrast.transform.contrast_range),
        (filters.LOW_RESOLUTION, low_resolution, low_resolution.transform.scale),
        (filters.GAMMA, inverted_gamma, inverted_gamma.transform.gamma),
        (filters.GAMMA, gamma, gamma.transform.gamma),
    ]
    for (number, parameters), (wanted, step, limits) in zip(ours.filters, expected, strict=True):
        chosen, each_channel = parameters[..., 0] > 0, step.transform.p_per_channel
        assert number == wanted
        assert_happens(chosen[:, 0], step.apply_probability * each_channel)
        assert_happens(chosen.all(axis=1), step.apply_probability * each_channel**2)
        assert_alike(parameters[chosen][:, 1], theirs(limits))
        if number == filters.GAMMA:
            assert (parameters[..., 2:] == (step.transform.p_invert_image, step.transform.p_retain_stats)).all()


@pytest.mark.parametrize(("step", "fraction"), [("gaussian_blur", 0.1), ("low_resolution", 0.125), ("gamma", 0.3)])
def test_the_patches_that_are_served_change_as_often_as_was_drawn(tmp_path, step, fraction):
    dataset = one_volume(tmp_path, (1, 1, 1))
    chances = {"probability": fraction * 2, "channel_probability": 0.5} | ({"scale": 0.5} if "low" in step else {})
    settings = {"patch": {"size": 4, "per_volume": 10_000}, "batch": {"size": 10_000}}
    (plain,), (batch,) = pipeline_for(dataset, **settings), pipeline_for(dataset, augment=[{step: chances}], **settings)
    assert_happens((plain["image"] != batch["image"]).any(axis=(1, 2, 3, 4)), fraction)


@pytest.mark.parametrize(
    ("spacing", "size", "thick"),
    [
        ((1, 5, 1), 8, 1),
        ((0.8, 0.8, 2.4), 8, 2),
        ((2, 1, 1), (2, 8, 8), 0),
        ((1, 1, 2), 8, None),
        ((1, 1, 1), (8, 8), 2),
    ],
)
def test_thick_slices_turn_and_scale_only_in_their_plane(tmp_path, spacing, size, thick):
    ours = drawn(one_volume(tmp_path, spacing), size, 2000, augment=["nnunet"])
    kept = np.isclose(np.abs(ours.linear), np.eye(3)).all(axis=0).all(axis=0)
    assert kept.tolist() == [axis == thick for axis in range(3)]
    assert (ours.filters[2][1][:, 0, 1:] == 1).all(axis=0).tolist() == kept.tolist()
    if thick is not None:
        first, second = np.flatnonzero(~kept)
        turned = ours.linear[ours.linear[:, second, first] != 0]
        angles = np.arctan2(turned[:, second, first], turned[:, first, first])
        assert stats.kstest(angles, stats.uniform(-np.pi, 2 * np.pi).cdf).pvalue > 0.001


EVERYTHING = {
    "patch": {"size": 10, "per_volume": 9, "foreground": 0.5, "classes": "even", "fill": "minimum"},
    "augment": ["nnunet", {"elastic": {"points": 4, "probability": 0.7}}],
    "batch": {"size": 6},
}


@pytest.mark.parametrize("world_size", [2, 3])
def test_the_recipe_resumes_exactly_on_another_world_size(dataset, world_size):
    def rows_of(*batches):
        return sorted(
            b"".join(each[key][row].tobytes() for key in sorted(each.keys() - {"global_weight"}))
            for each in batches
            for row in np.flatnonzero(each["weight"])
        )

    whole = pipeline_for(dataset, **EVERYTHING)
    expected = [rows_of(batch) for _ in range(2) for batch in whole]
    ranks = [
        pipeline_for(dataset, rank=rank, world_size=world_size, threads=3, **EVERYTHING) for rank in range(world_size)
    ]
    for pipeline in ranks:
        pipeline.load_state_dict(whole.state_dict(step=4))
    assert [rows_of(*parts) for _ in range(2) for parts in zip(*ranks, strict=True)] == expected[4:]


@pytest.mark.parametrize("augment", [["affine", "gaussian_noise"], EVERYTHING["augment"]], ids=["cut", "filtered"])
def test_channels_first_is_the_same_patch_transposed(dataset, augment):
    settings = EVERYTHING | {"augment": augment}
    for last, first in zip(
        pipeline_for(dataset, **settings), pipeline_for(dataset, channels="first", **settings), strict=True
    ):
        assert first["image"].flags.c_contiguous
        np.testing.assert_array_equal(first["image"], np.moveaxis(last["image"], 4, 1))
        np.testing.assert_array_equal(first["label"], last["label"])


@pytest.mark.parametrize("channels", ["first", "last"])
def test_filtered_patches_in_float16_are_those_in_float32_rounded(dataset, channels):
    settings = EVERYTHING | {"augment": ["nnunet"], "channels": channels}
    for wide, narrow in zip(
        pipeline_for(dataset, **settings), pipeline_for(dataset, dtype="float16", **settings), strict=True
    ):
        np.testing.assert_array_equal(narrow["image"], wide["image"].astype(np.float16), strict=True)


@pytest.mark.parametrize(("module", "method"), [("tensorflow", "as_tf"), ("torch", "as_torch"), ("jax", "as_jax")])
def test_every_framework_gets_the_same_batches(dataset, module, method):
    needs(module)
    settings = EVERYTHING | {"channels": "first"}
    for ours, theirs in zip(
        pipeline_for(dataset, **settings), getattr(pipeline_for(dataset, **settings), method)(), strict=True
    ):
        for key in ("image", "label", "displacement"):
            np.testing.assert_array_equal(on_host(theirs)[key], ours[key])


def test_the_steps_that_inspect_prints_give_the_presets_batches(dataset, tmp_path):
    config = {"dataset": str(dataset), "pipeline": {"patch": {"size": 8, "per_volume": 9}, "augment": ["nnunet"]}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    printed = cli_in_process("inspect", tmp_path / "config.yaml").stdout
    steps = printed[printed.index("  augment:") :].partition("\n\n")[0]
    assert (len(steps.splitlines()), "nnunet" in steps) == (10, False)
    (tmp_path / "plain.yaml").write_text(f"dataset: {dataset}\npipeline:\n  patch: {{size: 8, per_volume: 9}}\n{steps}")
    preset, plain = (feedline.DatasetBuilder(tmp_path / name) for name in ("config.yaml", "plain.yaml"))
    assert epoch_of(preset.pipeline()) == epoch_of(plain.pipeline())
    assert feedline.DatasetBuilder(plain.config).config == plain.config


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"affine": {"scale": [1.4, 0.7]}}, "with the lowest first"),
        ({"affine": {"scale": [-0.1, 0.1]}}, "write numbers from 0.1 to 10"),
        ({"affine": {"scale": 1.4}}, "write a percentage"),
        ({"gamma": {"gamma": [0.5, 1, 2]}}, r"a range as \[lowest, highest\]"),
        ({"gamma": {"gamma": 0}}, "write numbers from 0.05 to 20"),
        ({"gaussian_noise": {"std": ["low", 1]}}, "valid number"),
        ({"nnunet": {"probability": 0.5}}, "unknown key"),
        ("nnUNet", "Did you mean `nnunet`"),
        ({"elastic": {"max_mm": 50}}, "more than 1.4 mm could fold"),
    ],
)
def test_steps_that_cannot_work_are_explained(dataset, step, cause):
    with pytest.raises(feedline.ConfigError, match=cause):
        pipeline_for(dataset, patch={"size": 8}, augment=[step])


def test_a_preset_is_named_where_it_does_not_fit(stored, dataset):
    with pytest.raises(feedline.ConfigError, match="`nnunet` is for volume data"):
        pipeline_for(stored(), augment=["nnunet"])
    with pytest.raises(feedline.ConfigError, match="has `elastic` twice"):
        pipeline_for(dataset, augment=["elastic", "elastic"])
