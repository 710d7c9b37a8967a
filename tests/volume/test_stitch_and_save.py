import gc
import tracemalloc
from pathlib import Path

import nibabel
import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

import feedline
from feedline.volume import save, stitch
from tests.support import build, builder_for, needs, pipeline_for
from tests.volumes import ramp, world, write_nifti, write_scans, write_text


def identity(batch):
    return batch["image"]


@pytest.mark.parametrize("split", ["train", "validation"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"patch": {"size": [6, 8, 30], "per_volume": 7, "foreground": 0.5}, "augment": ["nnunet"]},
        {"patch": {"size": 7, "overlap": "80%"}, "channels": "first", "batch": {"size": 3, "last": "drop"}},
        {"patch": {"size": [6, 8], "slice_axis": 0}, "channels": "first", "batch": {"size": 3, "last": "short"}},
        {"patch": {"size": [6, 8], "slice_axis": 1}, "fold": {"index": 1, "count": 3}},
    ],
    ids=["whole", "augmented", "channels first", "slices", "fold"],
)
def test_stitching_the_input_returns_the_input(scans, split, settings):
    pipeline = pipeline_for(scans("float32", 2), split, **settings)
    state = pipeline.state_dict()
    stitched = list(stitch(pipeline, identity))
    assert pipeline.state_dict() == state
    assert len(stitched) == (4 if split == "train" else 2)
    assert {row for batch in pipeline for row in batch["index"] if row >= 0} <= {
        int(each["id"][1]) for each, _ in stitched
    }
    for example, scores in stitched:
        assert (scores.shape, scores.dtype) == (example["image"].shape, np.float32)
        np.testing.assert_allclose(scores, example["image"], rtol=1e-5)


def test_windows_are_normalised_as_the_pipelines_batches_are(scans):
    dataset = scans("float32", 2)
    train = np.concatenate(
        [each["image"].reshape(-1, 2) for each in feedline.Dataset.open(dataset) if each["split"] == "train"]
    )
    for example, scores in stitch(pipeline_for(dataset, "validation", patch={"size": 8}, normalize="corpus"), identity):
        np.testing.assert_allclose(scores, (example["image"] - train.mean(axis=0)) / train.std(axis=0), atol=1e-4)


def test_the_blend_equals_monais(tmp_path):
    torch, inferers = needs("torch"), needs("monai.inferers")
    # Both libraries place their windows alike where the step divides the slack.
    voxels = np.random.default_rng(0).normal(size=(16, 12, 20)).astype(np.float32)
    build(write_nifti(tmp_path / "a.nii", voxels), tmp_path / "out")
    torch.manual_seed(0)
    model = torch.nn.Conv3d(1, 3, 3, padding=1)
    pipeline = pipeline_for(tmp_path / "out", patch={"size": 8}, channels="first")
    ((_, scores),) = stitch(pipeline, lambda batch: model(torch.from_numpy(batch["image"])))
    # MONAI's own map is raised to 0.001 wherever it is less.
    bell = np.exp(-0.5 * (np.arange(8) - 3.5) ** 2)
    weights = torch.from_numpy(np.einsum("i,j,k", bell, bell, bell).astype(np.float32))
    expected = inferers.sliding_window_inference(
        torch.from_numpy(voxels)[None, None], 8, 4, model, 0.5, roi_weight_map=weights
    )
    np.testing.assert_allclose(scores, expected[0].movedim(0, 3).detach(), atol=1e-5)


def test_ranks_get_whole_volumes_of_their_own(scans):
    found = [
        [(example["id"], np.allclose(scores, example["image"])) for example, scores in stitch(pipeline, identity)]
        for pipeline in (pipeline_for(scans(), "validation", rank, 3, patch={"size": 6}) for rank in range(3))
    ]
    assert found == [[("s4", True)], [("s5", True)], []]


def test_memory_holds_one_volume_at_a_time(tmp_path):
    for number in range(12):
        write_nifti(tmp_path / f"in/{number}.nii", ramp((32, 32, 32), np.float32))
    build(tmp_path / "in", tmp_path / "out")
    volumes = stitch(pipeline_for(tmp_path / "out", patch={"size": 16}), lambda batch: batch["image"].repeat(32, 4))
    size = next(volumes)[1].nbytes
    tracemalloc.start()
    assert sum(map(len, volumes)) == 22
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size < peak < 2.3 * size  # Beside the scores, two batches of half that size.


@pytest.mark.parametrize(
    ("predict", "cause"),
    [
        (lambda batch: batch["label"], r"returned the shape \[4, 6, 6, 6\], and must return \[4, 6, 6, 6, CHANNELS\]"),
        (lambda batch: np.moveaxis(batch["image"], 4, 1), "`pipeline.channels`"),
        (lambda batch: batch["image"][:, ::2], r"shape \[4, 3, 6, 6, 1\]"),
        (lambda batch: [batch["image"]], "returned a list"),
        (lambda batch: None, "returned a NoneType"),
        (lambda batch: 1.0, r"returned the shape \[\]"),
    ],
)
def test_a_prediction_of_the_wrong_shape_is_explained(scans, predict, cause):
    with pytest.raises(feedline.ConfigError, match=cause):
        list(stitch(pipeline_for(scans(), patch={"size": 6}), predict))


def test_wrong_arguments_are_explained(scans, stored):
    with pytest.raises(feedline.ConfigError, match="holds speech data"):
        stitch(pipeline_for(stored()), identity)
    with pytest.raises(feedline.ConfigError, match="not a DatasetBuilder"):
        stitch(builder_for(scans()), identity)
    with pytest.raises(feedline.ConfigError, match="overlap is 50"):
        stitch(pipeline_for(scans()), identity, overlap=50)


OBLIQUE = np.eye(4)
OBLIQUE[:3, :3] = Rotation.from_euler("xyz", [12, -20, 155], degrees=True).as_matrix() @ np.diag([0.7, -0.9, 5])
OBLIQUE[:3, 3] = 31, -12, 57
SHAPE = (40, 34, 9)


@pytest.fixture
def oblique(tmp_path):
    """A thick-sliced scan with air around it, whose values are a linear function of the place."""
    image = np.zeros(SHAPE, np.float32)
    image[5:33, 4:, 1:8] = (1000 + world(OBLIQUE, np.moveaxis(np.indices(SHAPE), 0, -1)) @ [1, 2, 3])[5:33, 4:, 1:8]
    label = np.zeros(SHAPE, np.uint8)
    label[5:12, 6:20, 1:3], label[20:31, 25:, 5] = 1, 7
    write_nifti(tmp_path / "in/images/a.nii.gz", image, OBLIQUE)
    write_nifti(tmp_path / "in/labels/a.nii.gz", label, OBLIQUE)
    return image, label


@pytest.mark.parametrize(
    "volume",
    [
        {},
        {"orientation": "SPL", "crop_foreground": True},
        {"orientation": "RAS", "spacing": 0.6, "crop_foreground": True, "compress": True},
        {"orientation": "IRA", "size": [30, 50, 45]},
        {"spacing": [0.5, 0.5, 2], "size": [52, 70, 30]},
    ],
    ids=str,
)
def test_a_saved_label_lies_on_the_scans_own_grid(oblique, tmp_path, volume):
    sitk = needs("SimpleITK")
    (example,) = build(tmp_path / "in", tmp_path / "out", volume=volume)
    save(example, example["label"].astype(np.int64), tmp_path / "new/out.nii.gz")
    saved = nibabel.load(tmp_path / "new/out.nii.gz")
    np.testing.assert_array_equal(np.asarray(saved.dataobj), oblique[1], strict=True)
    for affine, code in (saved.get_sform(coded=True), saved.get_qform(coded=True)):
        np.testing.assert_allclose(affine, OBLIQUE, atol=1e-4)
        assert code
    ours, scan = (sitk.ReadImage(tmp_path / name) for name in ("new/out.nii.gz", "in/images/a.nii.gz"))
    for facts in ("GetSize", "GetSpacing", "GetOrigin", "GetDirection"):
        np.testing.assert_allclose(getattr(ours, facts)(), getattr(scan, facts)(), atol=1e-5)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(ours).T, oblique[1])
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["out.nii.gz"]


def test_saved_scores_are_interpolated_and_zero_where_the_scan_was_cropped(oblique, tmp_path):
    volume = {"orientation": "RAS", "spacing": 0.6, "crop_foreground": True}
    (example,) = build(tmp_path / "in", tmp_path / "out", volume=volume)
    save(example, example["image"] * [1, -1], tmp_path / "out.nii")
    scores = np.asarray(nibabel.load(tmp_path / "out.nii").dataobj)
    assert (scores.shape, scores.dtype) == ((*SHAPE, 2), np.float32)
    np.testing.assert_array_equal(scores[..., 0] > 0, oblique[0] > 0)
    interior = ndimage.binary_erosion(oblique[0] > 0)
    np.testing.assert_allclose(scores[interior], oblique[0][interior, None] * [1, -1], rtol=1e-6)


def test_a_label_of_a_sheared_scan_keeps_the_shear(tmp_path):
    sheared = np.array([[1, 0, 0, 4], [0, 1, 0.8, 5], [0, 0, 3, 6], [0, 0, 0, 1.0]])
    with pytest.warns(feedline.FeedlineWarning, match="right angles"):
        (example,) = build(
            write_nifti(tmp_path / "a.nii", affine=sheared), tmp_path / "out", volume={"orientation": "LPI"}
        )
    save(example, example["image"].astype(int), tmp_path / "out.nii")
    saved = nibabel.load(tmp_path / "out.nii")
    np.testing.assert_allclose(saved.affine, sheared, atol=1e-6)
    np.testing.assert_array_equal(saved.dataobj, ramp())
    assert needs("SimpleITK").ReadImage(tmp_path / "out.nii").GetSize() == ramp().shape


def test_a_label_of_a_scan_without_a_position_has_none_either(tmp_path):
    sitk = needs("SimpleITK")
    scan = nibabel.Nifti1Image(ramp(), None)
    scan.header.set_zooms((1, 2, 3))
    nibabel.save(scan, tmp_path / "a.nii")
    (example,) = build(tmp_path / "a.nii", tmp_path / "out")
    save(example, example["image"].astype(int), tmp_path / "out.nii")
    np.testing.assert_array_equal(nibabel.load(tmp_path / "out.nii").affine, nibabel.load(tmp_path / "a.nii").affine)
    ours, scan = (sitk.ReadImage(tmp_path / name) for name in ("out.nii", "a.nii"))
    for facts in ("GetSpacing", "GetOrigin", "GetDirection"):
        assert getattr(ours, facts)() == getattr(scan, facts)()


def test_a_label_of_a_downsampled_scan_comes_back_where_it_was(tmp_path):
    distances = np.linalg.norm(
        world(OBLIQUE, np.moveaxis(np.indices(SHAPE), 0, -1)) - world(OBLIQUE, [14, 11, 4]), axis=-1
    )
    scan = write_nifti(tmp_path / "a.nii", distances.astype(np.float32), OBLIQUE)
    (example,) = build(scan, tmp_path / "out", volume={"orientation": "RAS", "spacing": [2, 2, 2]})
    save(example, example["image"] < 8, tmp_path / "out.nii")
    ball = np.asarray(nibabel.load(tmp_path / "out.nii").dataobj)
    assert ball[distances < 6].all()
    assert not ball[distances > 10].any()


@pytest.mark.parametrize(
    ("axes", "unlike"), [([-1, 1, 1], "the orientation LAS"), ([1, 1, 3], r"voxels of \[1.0, 1.0, 3.0")]
)
def test_a_new_scan_on_another_grid_draws_a_warning(tmp_path, axes, unlike):
    build(write_nifti(tmp_path / "old.nii", affine=np.eye(4)), tmp_path / "out")
    with pytest.warns(feedline.FeedlineWarning, match=unlike):
        builder_for(tmp_path / "out").for_scans(
            write_nifti(tmp_path / "new.nii", affine=np.diag([*axes, 1])), workers=0
        )


def test_a_label_of_a_dicom_series_lies_where_simpleitk_puts_the_series(real_data, tmp_path):
    sitk = needs("SimpleITK")
    folder = next(path.parent for path in (real_data / "dicom/generic-anatomical").rglob("*") if path.is_file())
    (example,) = build(folder, tmp_path / "out", volume={"orientation": "RAS"})
    save(example, example["image"], tmp_path / "out.nii")
    series = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)), sitk.sitkFloat32)
    saved = sitk.ReadImage(tmp_path / "out.nii")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(saved), sitk.GetArrayFromImage(series))
    for geometry in ("GetOrigin", "GetSpacing", "GetDirection"):
        np.testing.assert_allclose(getattr(saved, geometry)(), getattr(series, geometry)(), atol=1e-4)


def test_what_cannot_be_saved_is_explained(scans, tmp_path):
    example = feedline.Dataset.open(scans())[0]
    label, path = example["label"], tmp_path / "out.nii"
    for arguments, cause in [
        ((example, label[None], path), r"has the shape \[1, .* channels last"),
        ((example, label[1:], path), "the stored volume"),
        ((example, label.astype(complex), path), "cannot write these complex128 values"),
        ((example, label.astype(int) << 40, path), "32-bit integers"),
        ((example, label, tmp_path / "out.nrrd"), "ends in .nii.gz or .nii"),
        (({"image": label}, label, path), "give an example of a volume dataset"),
    ]:
        with pytest.raises(feedline.ConfigError, match=cause):
            save(*arguments)
    with pytest.raises(feedline.SetupError, match=r"cannot write .*file/out.nii"):
        save(example, label, write_text(tmp_path / "file", "") / "out.nii")
    assert not path.exists()


def doubled(example):
    return example | {"image": 2 * example["image"]}


@pytest.fixture
def trained_on(tmp_path):
    source = write_scans(tmp_path / "in", dtype=np.float32)
    volume = {"orientation": "LPS", "spacing": "median", "centroids": [9], "label_map": dict.fromkeys([1, 2, 3], 9)}
    preprocess = {"source": source, "volume": volume | {"compress": True}, "transforms": [doubled]}
    pipeline = {"patch": {"size": 8}, "normalize": "ct", "fold": {"index": 0, "count": 2}}
    builder = feedline.DatasetBuilder({"dataset": tmp_path / "out", "preprocess": preprocess, "pipeline": pipeline})
    builder.prepare(workers=0)
    return builder


@pytest.mark.filterwarnings("error::feedline.FeedlineWarning")
def test_a_new_scan_is_prepared_as_if_it_were_in_the_dataset(trained_on, tmp_path):
    example, expected = next(stitch(trained_on.pipeline("validation"), identity))
    scans = trained_on.for_scans(tmp_path / f"in/images/{example['id']}.nii", workers=0)
    assert scans.prepare(update=True).splits == {"test": 1}
    pipeline, folder = scans.pipeline("test"), Path(scans.config["dataset"])
    del scans
    gc.collect()
    ((new, scores),) = stitch(pipeline, identity)
    np.testing.assert_array_equal(scores, expected)
    np.testing.assert_array_equal(new["affine"], example["affine"])
    assert "label" not in new
    del pipeline
    gc.collect()
    assert not folder.exists()


def test_new_scans_that_do_not_fit_are_explained(trained_on, tmp_path, stored):
    with pytest.raises(feedline.ConfigError, match=r"'two' has 2 channels, and those of .* have 1"):
        trained_on.for_scans(write_nifti(tmp_path / "two.nii", ramp((4, 5, 6, 2))), workers=0)
    with pytest.raises(feedline.DataError, match=r"1 scan cannot be read:\n .*bad.nii: is damaged"):
        trained_on.for_scans([tmp_path / "in/images/s0.nii", write_text(tmp_path / "bad.nii", "?" * 999)], workers=0)
    with pytest.raises(feedline.ConfigError, match=r"absent.nii does not exist"):
        trained_on.for_scans(tmp_path / "absent.nii")
    with pytest.raises(feedline.ConfigError, match=r"other `preprocess.transforms`"):
        builder_for(tmp_path / "out").for_scans(tmp_path / "in/images/s0.nii")
    with pytest.raises(feedline.ConfigError, match="holds speech data"):
        builder_for(stored()).for_scans(tmp_path / "in/images/s0.nii")


def test_play_gives_a_landmarks_voxel_and_mm_in_an_unlabelled_scan(tmp_path):
    needs("keras")
    from feedline.models import find_landmarks

    # The brightest voxel is the landmark, and this agent always climbs.
    peak = np.array([27, 9, 3])
    distances = np.linalg.norm(world(OBLIQUE, np.moveaxis(np.indices(SHAPE), 0, -1)) - world(OBLIQUE, peak), axis=-1)
    scan = write_nifti(tmp_path / "new.nii", np.exp(-distances / 25).astype(np.float32), OBLIQUE)
    volume = {"orientation": "RAS", "spacing": 1, "dtype": "uint8", "compress": True}
    build(write_scans(tmp_path / "in"), tmp_path / "out", volume=volume | {"intensity": {"percentiles": [0, 100]}})
    environment = {"agents": 2, "crop": 3, "history": 1, "scales": [[1, 1]]}
    scans = feedline.DatasetBuilder({"dataset": tmp_path / "out", "environment": environment}).for_scans(scan)
    with pytest.raises(feedline.ConfigError, match="pass play=True"):
        scans.environment("test")

    def climb(frames):
        return np.column_stack([frames[:, 0, *(1 + move)] for move in np.kron(np.eye(3, dtype=int), [[1], [-1]])])

    agents = scans.environment("test", play=True)
    ((name, voxel, mm),) = find_landmarks(climb, agents, repeats=3)
    assert name == "new"
    assert np.linalg.norm(mm - world(OBLIQUE, peak)) < 2
    np.testing.assert_allclose(world(OBLIQUE, voxel), mm, atol=1e-4)
    assert agents.step([0, 0])[1].tolist() == [0, 0]
