import itertools

import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage

import feedline
from feedline.preprocess.volume.geometry import in_c_order
from feedline.preprocess.volume.intensity import percentiles
from tests.support import build, needs
from tests.volumes import LAS, assert_same_in_world, only_example, ramp, reasons, world, write_nifti, write_text

NOISE = np.random.default_rng(0).normal(100, 30, (11, 14, 9, 2)).astype(np.float32)


def converted(tmp_path, voxels, **volume):
    return only_example(write_nifti(tmp_path / "a.nii", voxels), tmp_path / "out", **volume)


def old_coordinates(example, affine=LAS):
    places = np.moveaxis(np.indices(example["image"].shape[:3]), 0, -1)
    return np.moveaxis(world(np.linalg.inv(affine) @ example["affine"], places), -1, 0)


@pytest.mark.parametrize("orientation", ["RAS", "lps", "SAR", "PIL"])
def test_reorientation_moves_no_voxel_in_the_world(tmp_path, orientation):
    example = converted(tmp_path, ramp(), orientation=orientation)
    assert "".join(nibabel.aff2axcodes(example["affine"])) == orientation.upper()
    assert_same_in_world(example, ramp(), LAS)


@pytest.mark.parametrize("spacing", [(1, 1, 1), (2, 4, 1.3), (7, 1.5, 3), (50, 50, 50)])
def test_resampling_equals_scipys_smoothing_and_linear_interpolation(tmp_path, spacing):
    example, factors = converted(tmp_path, NOISE, spacing=spacing), np.divide(spacing, (2, 1.5, 3))
    np.testing.assert_allclose(nibabel.affines.voxel_sizes(example["affine"]), spacing)
    assert example["image"].shape[:3] == tuple(np.ceil(NOISE.shape[:3] / factors - 1e-6))
    places = old_coordinates(example)
    np.testing.assert_allclose(places.mean(axis=(1, 2, 3)), (5, 6.5, 4))
    for channel in range(2):
        smooth = ndimage.gaussian_filter(NOISE[..., channel], np.maximum(factors - 1, 0) / 2, mode="nearest")
        expected = ndimage.map_coordinates(smooth, places, order=1, mode="nearest")
        np.testing.assert_allclose(example["image"][..., channel], expected, rtol=1e-3 if spacing[0] == 50 else 1e-5)


def test_upsampling_equals_itks(tmp_path):
    sitk, example = needs("SimpleITK"), converted(tmp_path, NOISE[..., 0], spacing=1, orientation="RAS")
    grid = sitk.ReadImage(write_nifti(tmp_path / "grid.nii", example["image"][..., 0], example["affine"]))
    expected = sitk.GetArrayFromImage(sitk.Resample(sitk.ReadImage(tmp_path / "a.nii"), grid)).T
    np.testing.assert_allclose(example["image"][..., 0], expected, atol=1e-3)


def test_labels_are_resampled_by_nearest_neighbour(tmp_path):
    label = np.random.default_rng(0).choice([0, 7, 300], NOISE.shape[:3]).astype(np.float32)
    write_nifti(tmp_path / "in/images/a.nii", NOISE)
    write_nifti(tmp_path / "in/labels/a.nii", label)
    example = only_example(tmp_path / "in", tmp_path / "out", spacing=(0.93, 2.3, 1.27), orientation="ASR")
    assert example["label"].dtype == np.int16
    places = old_coordinates(example)
    untied = (np.abs(places % 1 - 0.5) > 1e-6).all(axis=0)
    expected = ndimage.map_coordinates(label, places, order=0, mode="nearest")
    np.testing.assert_array_equal(example["label"][untied], expected[untied])


def test_cropping_keeps_the_bright_box_its_margin_and_every_landmark(tmp_path):
    voxels = np.full((12, 12, 12), -1000, np.int16)
    voxels[4:7, 5:9, 6:8], voxels[0, 0, 0] = 50, -990
    assert converted(tmp_path, voxels, crop_foreground=True)["image"].shape == (7, 9, 8, 1)
    example = converted(tmp_path, voxels, crop_foreground={"above": -500, "margin_mm": 3})
    np.testing.assert_array_equal(example["image"][..., 0], voxels[2:9, 3:11, 5:9])
    np.testing.assert_allclose(example["affine"][:3, 3], world(LAS, (2, 3, 5)))
    source = {
        "path": tmp_path / "a.nii",
        "landmarks": write_text(tmp_path / "p.txt", "10,5,6"),
        "landmark_space": "voxel",
    }
    example = only_example(source, tmp_path / "out", crop_foreground={"above": -500})
    assert example["image"].shape == (7, 4, 2, 1)
    np.testing.assert_allclose(example["landmarks"], [[6, 0, 0]], atol=1e-9)


def test_intensity_is_scaled_for_each_channel(tmp_path):
    voxels, space = NOISE * [1, 10], (0, 1, 2)
    low, high = np.percentile(voxels, [10, 99], axis=space)
    shares = np.clip((voxels - low) / (high - low), 0, 1)
    np.testing.assert_allclose(
        converted(tmp_path, voxels, intensity={"percentiles": [10, 99]})["image"], shares, atol=1e-5
    )
    narrow = converted(tmp_path, voxels, intensity={"percentiles": [10, 99]}, dtype="uint8")["image"]
    assert narrow.dtype == np.uint8
    assert np.abs(narrow - shares * 255).max() <= 0.501
    window = converted(tmp_path, voxels, intensity={"window": [50, 150]})["image"]
    np.testing.assert_allclose(window, np.clip((voxels - 50) / 100, 0, 1), atol=1e-6)
    scores = converted(tmp_path, voxels, intensity="zscore")["image"]
    np.testing.assert_allclose(scores, (voxels - voxels.mean(space)) / voxels.std(space), atol=1e-5)


def test_nonzero_leaves_the_background_out_and_at_zero(tmp_path):
    voxels = NOISE[..., 0] * (np.arange(9) > 3)
    image = converted(tmp_path, voxels, intensity={"zscore": True, "nonzero": True})["image"][..., 0]
    assert not image[..., :4].any()
    np.testing.assert_allclose([image[..., 4:].mean(), image[..., 4:].std()], [0, 1], atol=1e-5)


@pytest.mark.parametrize(
    "volume", [{}, {"spacing": 1}, {"intensity": "zscore"}, {"intensity": {"percentiles": [1, 99]}, "spacing": 4}]
)
def test_no_voxel_that_is_not_finite_is_stored(tmp_path, volume):
    voxels = NOISE[..., 0].copy()
    voxels[0], voxels[1, 1, 1], voxels[2, 2, 2] = np.nan, np.inf, -np.inf
    with pytest.warns(feedline.FeedlineWarning, match=r"NaN or infinite.*such as 'a' \(1\)"):
        image = converted(tmp_path, voxels, **volume)["image"][..., 0]
    assert np.isfinite(image).all()
    if volume == {"intensity": "zscore"}:
        finite = voxels[np.isfinite(voxels)]
        np.testing.assert_allclose(
            image, np.where(np.isfinite(voxels), (voxels - finite.mean()) / finite.std(), 0), atol=1e-5
        )


@pytest.mark.parametrize("intensity", ["zscore", {"percentiles": [1, 99]}])
@pytest.mark.parametrize("value", [0.1, np.nan])
def test_a_constant_volume_becomes_zeros(tmp_path, intensity, value):
    with pytest.warns(feedline.FeedlineWarning):
        example = converted(tmp_path, np.full((5, 6, 7), value), intensity=intensity, spacing=1.1, crop_foreground=True)
    assert not example["image"].any()


def test_values_are_never_clipped_or_quietly_rounded(tmp_path):
    path = write_nifti(tmp_path / "a.nii", ramp() * 2)
    assert (
        "from 2 to 420, which do not fit uint8" in reasons(path, tmp_path / "out", volume={"dtype": "uint8"})["a.nii"]
    )
    with pytest.warns(feedline.FeedlineWarning, match="rounded to int16"):
        np.testing.assert_array_equal(converted(tmp_path, NOISE, dtype="int16")["image"], np.rint(NOISE))


def test_a_spacing_that_would_exhaust_memory_is_rejected(tmp_path):
    assert "more than" in reasons(write_nifti(tmp_path / "a.nii"), tmp_path / "out", volume={"spacing": 1e-5})["a.nii"]


def test_statistics_stay_fixed_when_volumes_are_added(tmp_path):
    def first_batch():
        build(tmp_path / "in", tmp_path / "out")
        config = {"dataset": tmp_path / "out", "pipeline": {"normalize": "corpus", "shuffle": False}}
        return next(iter(feedline.DatasetBuilder(config).pipeline()))["image"][0]

    write_nifti(tmp_path / "in/a.nii", NOISE)
    before = first_batch()
    np.testing.assert_allclose(before, (NOISE - NOISE.mean((0, 1, 2))) / NOISE.std((0, 1, 2)), atol=1e-4)
    write_nifti(tmp_path / "in/b.nii", NOISE * 5)
    np.testing.assert_array_equal(first_batch(), before)


@pytest.mark.parametrize(
    ("volume", "cause"),
    [
        ({"orientation": "RAL"}, "one each of R/L"),
        ({"spacing": [1, 1]}, "each of the three axes"),
        ({"spacing": 0}, "spacing"),
        ({"intensity": {"percentiles": [99, 1]}}, "lowest first"),
        ({"intensity": {"window": [0, 1], "zscore": True}}, "choose one"),
        ({"intensity": "zscore", "dtype": "uint8"}, "do not fit uint8"),
        ({"intensity": {"percentile": [1, 99]}}, "Did you mean `percentiles`"),
        ({"crop_foreground": {"margin": 2}}, "Did you mean `margin_mm`"),
    ],
)
def test_wrong_settings_are_explained(volume, cause):
    with pytest.raises(feedline.ConfigError, match=cause):
        feedline.DatasetBuilder({"dataset": "x", "preprocess": {"volume": volume}})


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    arrays(
        np.float32,
        st.integers(1, 300),
        elements=st.floats(-(2.0**100), 2.0**100, width=32) | st.floats(-1, -0.5, width=32),
    ),
    st.lists(st.floats(0, 100), min_size=2, max_size=2),
)
def test_percentiles_from_histograms_are_numpys(values, wanted):
    expected = np.percentile(values.astype(np.float64), wanted)
    np.testing.assert_allclose(percentiles(values, wanted), expected, rtol=1e-9, atol=1e-12 * np.abs(values).max())


def test_percentiles_are_exact_among_many_close_values():
    values = np.random.default_rng(0).normal(0, 1, 200_001).astype(np.float32)
    assert percentiles(values, [0, 25, 50, 75, 100]) == np.sort(values)[::50_000].tolist()


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
def test_any_order_in_memory_becomes_c_order(axes):
    for voxels in (NOISE, np.asfortranarray(NOISE)[::-1], NOISE[:, :1]):
        turned = voxels.transpose(*axes, 3)
        ordered = in_c_order(turned, np.dtype(np.float64))
        assert ordered.flags.c_contiguous
        np.testing.assert_array_equal(ordered, turned.astype(np.float64), strict=True)
