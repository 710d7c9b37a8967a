"""Headers that contradict themselves, label maps as tools save them, and transforms that lose the geometry."""

import tracemalloc
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import pytest
from scipy import ndimage

import feedline
from feedline.preprocess.volume.cases import ClassMask, VolumeSource, image_at
from feedline.preprocess.volume.label_maps import looks_like_label_map, read_label_map
from feedline.preprocess.volume.scan import Image, read_scan
from feedline.volume.config import VolumeSettings
from tests import support, volumes
from tests.support import manifest_of, needs
from tests.volumes import LAS, ramp, write_nifti, write_text

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")

CLASSES = (ramp() % 13).astype(np.uint8)
UNIT = np.eye(4)

build = partial(support.build, workers=0)
reasons = partial(volumes.reasons, workers=0)


def only_example(source, out, **volume):
    (example,) = build(source, out, volume=volume)
    return example


def write_two_spacings(path, voxels=None, sform=UNIT, pixdim=(1.5, 1.5, 10), qform_code=0):
    image = nibabel.Nifti1Image(ramp() if voxels is None else voxels, None)
    image.header.set_sform(sform, 1)
    image.header["qform_code"] = qform_code
    image.header["pixdim"][1:4] = pixdim
    path.parent.mkdir(parents=True, exist_ok=True)
    image.to_filename(path)
    return path


def notes_of(out):
    return " | ".join(manifest_of(out)["notes"])


@pytest.mark.parametrize(
    "qform_code", [0, pytest.param(1, id="both codes set, as in rordenlab/dcm2niix#186 and nifti_clib#127")]
)
def test_a_pixdim_that_contradicts_the_sform_is_named_and_can_be_chosen(tmp_path, qform_code):
    path, out = write_two_spacings(tmp_path / "a.nii", qform_code=qform_code), tmp_path / "out"
    with pytest.warns(feedline.FeedlineWarning) as caught:
        np.testing.assert_array_equal(only_example(path, out)["affine"], nibabel.load(path).affine)
    assert any("pixdim" in str(each.message) and "nifti_spacing" in str(each.message) for each in caught)
    assert "nifti_spacing" not in manifest_of(out)["settings"]["volume"]

    example, by_itk = only_example(path, out, nifti_spacing="pixdim"), needs("SimpleITK").ReadImage(path)
    for key in ("affine", "source_affine"):
        point = (example[key] @ [1, 2, 3, 1])[:3] * [-1, -1, 1]
        np.testing.assert_allclose(point, by_itk.TransformIndexToPhysicalPoint((1, 2, 3)))
    assert by_itk.GetSpacing() == (1.5, 1.5, 10)


def test_choosing_the_sform_ends_the_warning(tmp_path):
    example = only_example(write_two_spacings(tmp_path / "a.nii"), tmp_path / "out", nifti_spacing="sform")
    np.testing.assert_array_equal(example["affine"], UNIT)


@pytest.mark.parametrize("affine", [UNIT, np.diag([1.5, 1.5, 10, 1])], ids=["by nibabel", "by ITK"])
def test_a_label_map_fits_whichever_spacing_its_tool_believed(tmp_path, affine):
    write_two_spacings(tmp_path / "in/images/a.nii")
    write_nifti(tmp_path / "in/labels/a.nii", CLASSES, affine)
    example = only_example(tmp_path / "in", tmp_path / "out", nifti_spacing="pixdim")
    np.testing.assert_array_equal(example["label"], CLASSES)
    np.testing.assert_array_equal(example["affine"], np.diag([1.5, 1.5, 10, 1]))


def test_a_label_map_that_fits_only_by_its_pixdim_draws_a_warning(tmp_path):
    write_nifti(tmp_path / "in/images/a.nii", affine=np.diag([1.5, 1.5, 10, 1]))
    write_two_spacings(tmp_path / "in/labels/a.nii", CLASSES)
    with pytest.warns(feedline.FeedlineWarning, match="fit their image by pixdim"):
        np.testing.assert_array_equal(only_example(tmp_path / "in", tmp_path / "out")["label"], CLASSES)


@pytest.mark.parametrize("saved_again", [False, True])
def test_labels_stored_with_a_slope_are_rounded(tmp_path, saved_again):
    """As Colin27's (TorchIO-project/torchio#220): 13 classes spread over the 256 steps of a byte."""
    write_nifti(tmp_path / "in/images/a.nii")
    path = write_nifti(tmp_path / "in/labels/a.nii")
    image = nibabel.Nifti1Image(np.rint(CLASSES * (255 / 12)).astype(np.uint8), LAS)
    image.header.set_slope_inter(12 / 255, 0)
    image.to_filename(path)
    stored = nibabel.load(path, mmap=False).get_fdata()
    assert np.unique(stored)[:3].round(3).tolist() == [0, 0.988, 1.976]
    if saved_again:
        write_nifti(path, stored.astype(np.float32))
    np.testing.assert_array_equal(only_example(tmp_path / "in", tmp_path / "out")["label"], CLASSES)
    assert "stored with a slope" in notes_of(tmp_path / "out")


@pytest.mark.parametrize("values", [(0, 0.1, 0.9, 1), (0, 1 / 255), (0, 0.7), (0, 1, np.nan)])
def test_probabilities_are_not_rounded(tmp_path, values):
    write_nifti(tmp_path / "in/images/a.nii")
    write_nifti(tmp_path / "in/labels/a.nii", np.resize(np.array(values, np.float32), (6, 7, 5)))
    assert "not whole numbers" in reasons(tmp_path / "in", tmp_path / "out")["a.nii"]


@pytest.mark.parametrize(
    ("name", "orientation"),
    [("a.nii.gz", "LAS"), ("a.mha", "SPR"), pytest.param("a.seg.nrrd", "LAS", id="as in Slicer/Slicer#5323")],
)
def test_a_label_cut_to_its_box_is_padded_as_itk_resamples_it(tmp_path, name, orientation):
    sitk = needs("SimpleITK")
    image = sitk.ReadImage(write_nifti(tmp_path / "in/images/a.nii"))
    box = sitk.DICOMOrient(sitk.ReadImage(write_nifti(tmp_path / "whole.nii", CLASSES))[1:4, 2:7, 0:3], orientation)
    (tmp_path / "in/labels").mkdir()
    sitk.WriteImage(box, tmp_path / "in/labels" / name)
    expected = sitk.GetArrayFromImage(sitk.Resample(box, image, interpolator=sitk.sitkNearestNeighbor)).T
    assert expected.sum() == CLASSES[1:4, 2:7, 0:3].sum()
    np.testing.assert_array_equal(only_example(tmp_path / "in", tmp_path / "out")["label"], expected)
    assert "padded with 0" in notes_of(tmp_path / "out")


@pytest.mark.parametrize(
    ("step", "start", "cause"),
    [
        (1, (0, 0, 0), "the same origin"),
        (1, (4, 1, 1), "reaches outside"),
        (1, (-1, 1, 1), "reaches outside"),
        (1, (1, 1.3, 1), "0.3 voxels away"),
        (2, (1, 1, 1), "2 voxels away"),
    ],
)
def test_a_smaller_label_that_is_no_box_of_the_grid_is_rejected(tmp_path, step, start, cause):
    write_nifti(tmp_path / "in/images/a.nii")
    affine = LAS @ nibabel.affines.from_matvec(step * np.eye(3), start)
    write_nifti(tmp_path / "in/labels/a.nii", CLASSES[:3, :3, :3], affine)
    assert cause in reasons(tmp_path / "in", tmp_path / "out")["a.nii"]


def joined(folder, masks, dtype=np.int16):
    """`masks` has each class's voxels, or its file. Returns the label map and the notes."""
    paths = {
        value: mask if isinstance(mask, Path) else write_nifti(folder / f"{value}.nii", mask.astype(np.uint8))
        for value, mask in masks.items()
    }
    source = VolumeSource("a", "ct.nii", masks=tuple(ClassMask(value, Image(path)) for value, path in paths.items()))
    scan = read_scan(Image(folder / "ct.nii" if (folder / "ct.nii").exists() else write_nifti(folder / "ct.nii")))
    return read_label_map(source, scan, VolumeSettings(label_dtype=np.dtype(dtype).name)), scan.notes


def test_masks_join_and_the_later_one_wins(tmp_path):
    box = write_nifti(tmp_path / "box.nii", np.ones((2, 2, 2)), LAS @ nibabel.affines.from_matvec(np.eye(3), (4, 5, 3)))
    label, notes = joined(tmp_path, {7: ramp() <= 60, 2: (ramp() > 50) * (ramp() < 99) * 255, 3: ramp() < 0, 300: box})
    expected = np.select([ramp() <= 50, ramp() < 99], [7, 2])
    expected[4:, 5:, 3:] = 300
    np.testing.assert_array_equal(label, expected)
    assert "label maps joined from masks that overlap, where the later mask won" in notes
    assert not [note for note in notes if note.startswith("check")]
    assert joined(tmp_path, {1: ramp() <= 50, 2: ramp() > 50})[1] == []


def test_doubtful_masks_are_named(tmp_path):
    assert "check: label maps in which later masks hide" in joined(tmp_path, {1: ramp() < 9, 2: ramp() < 99})[1][-1]
    assert "check: masks of one class that hold several values" in joined(tmp_path, {1: CLASSES})[1][0]
    with pytest.raises(feedline.DataError, match=r"300\.nii.*label_dtype"):
        joined(tmp_path, {300: ramp() < 9}, np.uint8)
    with pytest.raises(feedline.DataError, match=r"off\.nii.*0\.5 voxels away"):
        joined(tmp_path, {1: ramp() < 9, 2: write_nifti(tmp_path / "off.nii", CLASSES, LAS + np.eye(4, k=3))})


def test_one_mask_is_in_memory_at_a_time(tmp_path):
    organs = np.random.default_rng(0).integers(0, 41, (64, 64, 64), np.uint8)
    write_nifti(tmp_path / "ct.nii", organs)
    masks = {n: write_nifti(tmp_path / f"{n}.nii", (organs == n).astype(np.uint8)) for n in range(1, 41)}
    tracemalloc.start()
    try:
        label, _ = joined(tmp_path, masks)
        assert tracemalloc.get_traced_memory()[1] < 12 * organs.size
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(label, organs)


def test_a_label_map_that_is_taken_as_an_image_draws_a_warning(tmp_path):
    write_nifti(tmp_path / "in/first.nii")
    write_nifti(tmp_path / "in/second.nii", CLASSES % 3)
    with pytest.warns(feedline.FeedlineWarning, match=r"look like label maps.*source\.labels.*'second' \(1\)"):
        build(tmp_path / "in", tmp_path / "out")


def test_label_maps_are_told_from_images_of_few_values():
    random = np.random.default_rng(0)
    regions = np.kron(random.permutation(125).reshape(5, 5, 5), np.ones((8, 8, 8), np.int16))
    speck = np.zeros((90, 90, 90), np.uint8)
    speck[41, 43, 47] = 1
    white = (regions < 20) * np.uint8(255)
    for label in (regions, regions % 8 * 105, regions.astype(np.float32), speck, white):
        assert looks_like_label_map(label)
    smooth = ndimage.gaussian_filter(random.normal(size=(40, 40, 40)), 3)
    dim = np.clip(smooth / smooth.std() * 10 + random.normal(size=smooth.shape), 0, 255).astype(np.uint8)
    windowed = np.clip(smooth / smooth.std() * 900, 0, 255).astype(np.uint8)
    enlarged = np.kron(dim, np.ones((2, 2, 2), np.uint8))
    for image in (dim, windowed, enlarged, dim * (regions < 20), smooth, regions - 1000, np.zeros((9, 9, 9))):
        assert not looks_like_label_map(image)


def test_every_real_label_map_is_told_from_every_real_image(real_data):
    needs("pydicom")
    for path in (real_data / "hippocampus/labels").iterdir():
        assert looks_like_label_map(np.asarray(nibabel.load(path).dataobj)), path
    paths = [
        path for folder in ("hippocampus/images", "dicom", "volume-formats") for path in (real_data / folder).iterdir()
    ]
    paths = [path for path in paths if path.suffix != ".raw" and not path.name.startswith(("mixed", "uneven"))]
    assert len(paths) == 121
    for path in paths:
        voxels = read_scan(image_at(path)).voxels[..., 0]
        assert not looks_like_label_map(voxels), path
        if "hippocampus" in path.name:
            assert not looks_like_label_map((voxels * (63 / voxels.max())).astype(np.uint8)), path


def halved(example):
    return example | {"image": example["image"][::2, ::2, ::2]}


def halved_with_affine(example):
    return halved(example) | {"affine": example["affine"] @ np.diag([2, 2, 2, 1])}


@pytest.mark.parametrize(
    "transform",
    [
        halved,
        lambda example: {"image": ndimage.zoom(example["image"], (2, 2, 2, 1), order=1)},
        lambda example: example | {"image": example["image"][2:]},
        lambda example: example | {"image": example["image"].transpose(2, 1, 0, 3)},
    ],
)
def test_a_transform_that_moves_the_voxels_and_keeps_the_affine_is_refused(tmp_path, transform):
    reason = reasons(write_nifti(tmp_path / "a.nii"), tmp_path / "out", transforms=[transform])["a.nii"]
    assert "changed the shape of 'a' from (6, 7, 5)" in reason
    assert "kept its `affine`" in reason


def test_transforms_that_keep_the_geometry_right_are_accepted(tmp_path):
    def with_transform(transform):
        return build(path, tmp_path / "out", transforms=[transform])[0]

    path = write_nifti(tmp_path / "a.nii")
    np.testing.assert_array_equal(
        with_transform(halved_with_affine)["affine"], nibabel.load(path).slicer[::2, ::2, ::2].affine
    )
    example = with_transform(lambda each: each | {"image": np.pad(each["image"][:4], [(0, 0), (0, 3), (0, 0), (0, 0)])})
    assert example["image"].shape == (4, 10, 5, 1)
    np.testing.assert_array_equal(example["affine"], LAS)
    with pytest.warns(feedline.FeedlineWarning, match="another shape and an equal `affine`"):
        with_transform(lambda each: {"image": each["image"][:4] / 2, "affine": each["affine"].copy()})


def test_a_transform_that_resizes_and_keeps_the_landmarks_is_refused(tmp_path):
    points = write_text(tmp_path / "points.txt", "2,2,2")
    source = {"path": write_nifti(tmp_path / "a.nii"), "landmarks": points, "landmark_space": "voxel"}
    assert "kept its `landmarks`" in reasons(source, tmp_path / "out", transforms=[halved_with_affine])["a.nii"]
    steps = [halved_with_affine, lambda each: each | {"landmarks": each["landmarks"] / 2}]
    assert build(source, tmp_path / "out", transforms=steps)[0]["landmarks"].tolist() == [[1, 1, 1]]
