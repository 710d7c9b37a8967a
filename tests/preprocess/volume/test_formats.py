import gzip
import struct

import nibabel
import numpy as np
import pyarrow as pa
import pytest

import feedline
from tests.support import build, flip_byte, needs, python, shards_of
from tests.volumes import LAS, assert_same_in_world, only_example, ramp, reasons, write_nifti, write_scans

LPS = np.diag([-1, -1, 1, 1])


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
@pytest.mark.parametrize("shard_format", ["arrow", "tfrecord"])
def test_real_files_read_as_nibabel_and_pynrrd_read_them(real_data, tmp_path, shard_format):
    nrrd, folder = needs("nrrd"), real_data / "volume-formats"
    dataset = build(folder, tmp_path / "out", format=shard_format)
    files = [path for path in folder.iterdir() if path.suffix != ".raw"]
    assert len(dataset) == len(files) == 11
    for path in files:
        example = dataset[path.name if path.name in dataset else path.name.split(".")[0]]
        if path.suffix in (".nrrd", ".nhdr"):
            voxels, header = nrrd.read(str(path))
            steps = np.diag([-1, -1, 1]) @ header["space directions"].T if voxels.ndim == 3 else None
            affine = np.diag([*header["spacings"], 1, 1]) if steps is None else nibabel.affines.from_matvec(steps)
        else:
            voxels, affine = nibabel.load(path).get_fdata(), nibabel.load(path).affine
        assert example["image"].shape == (*voxels.shape, 1, 1)[:4]
        np.testing.assert_array_equal(example["image"].reshape(voxels.shape), voxels.astype(np.float32))
        np.testing.assert_array_equal(example["affine"], affine)


def test_the_hippocampus_reads_as_nibabel_reads_it(real_data, tmp_path):
    dataset = build(real_data / "hippocampus", tmp_path / "out")
    assert len(dataset) == 100
    for example in dataset:
        for key in ("image", "label"):
            (path,) = (real_data / f"hippocampus/{key}s").glob(f"{example['id']}.*")
            np.testing.assert_array_equal(example[key].squeeze(), nibabel.load(path).get_fdata())


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("Nifti1Image", "a.nii"),
        ("Nifti2Image", "a.nii.gz"),
        ("Nifti1Pair", "a.img"),
        ("MGHImage", "a.mgz"),
        ("Nifti1Image", "a.NII"),
        ("Spm2AnalyzeImage", "a.img"),
    ],
)
def test_the_formats_of_nibabel(tmp_path, kind, name):
    (tmp_path / "in").mkdir()
    getattr(nibabel, kind)(ramp(), LAS).to_filename(tmp_path / "in" / name)
    example = only_example(tmp_path / "in", tmp_path / "out")
    assert example.keys() - {"source_has_position"} == {
        "id",
        "split",
        "image",
        "affine",
        "source_affine",
        "source_shape",
    }
    assert example["id"] == "a"
    np.testing.assert_array_equal(example["image"][..., 0], ramp())
    np.testing.assert_allclose(example["affine"], LAS, atol=1e-5)


@pytest.mark.parametrize("name", ["a.mha", "a.mhd", "a.nrrd", "a.nhdr"])
@pytest.mark.parametrize("channels", [1, 2])
def test_oblique_files_that_itk_wrote(tmp_path, name, channels):
    sitk, voxels = needs("SimpleITK"), ramp((6, 7, 5, channels))
    image = sitk.GetImageFromArray(voxels.transpose(2, 1, 0, 3).squeeze(), isVector=channels > 1)
    image.SetSpacing((1, 2, 3))
    image.SetOrigin((4, -5, 6))
    image.SetDirection((0.6, -0.8, 0, 0.8, 0.6, 0, 0, 0, 1))
    sitk.WriteImage(image, tmp_path / name, useCompression=True)
    example = only_example(tmp_path / name, tmp_path / "out")
    np.testing.assert_array_equal(example["image"], voxels)
    np.testing.assert_allclose(
        (LPS @ example["affine"] @ [1, 2, 3, 1])[:3], image.TransformIndexToPhysicalPoint((1, 2, 3))
    )


def test_npy_has_unit_voxels_and_says_so_when_geometry_is_asked_for(tmp_path):
    np.save(tmp_path / "a.npy", ramp((4, 5, 6, 2), ">f4"))
    example = only_example(tmp_path / "a.npy", tmp_path / "out")
    np.testing.assert_array_equal(example["image"], ramp((4, 5, 6, 2)))
    np.testing.assert_array_equal(example["affine"], np.eye(4))
    with pytest.warns(feedline.FeedlineWarning, match="do not say how they lie.*such as 'a'"):
        only_example(tmp_path / "a.npy", tmp_path / "out", spacing=2)


def test_a_trailing_axis_with_only_a_qform_is_an_ordinary_volume(tmp_path):
    image = nibabel.Nifti1Image(ramp((6, 7, 5, 1)), None)
    image.set_qform(LAS, 1)
    image.set_sform(None, 0)
    image.to_filename(tmp_path / "a.nii.gz")
    example = only_example(tmp_path / "a.nii.gz", tmp_path / "out", orientation="RAS")
    np.testing.assert_array_equal(example["image"], ramp((6, 7, 5, 1))[::-1])
    assert_same_in_world(example, ramp(), LAS)


@pytest.mark.parametrize(
    ("shape", "stored"), [((4, 5, 6, 3), (4, 5, 6, 3)), ((4, 5, 6, 1, 3), (4, 5, 6, 3)), ((4, 5), (4, 5, 1, 1))]
)
def test_a_further_axis_becomes_channels(tmp_path, shape, stored):
    example = only_example(write_nifti(tmp_path / "a.nii", ramp(shape)), tmp_path / "out")
    np.testing.assert_array_equal(example["image"], ramp(stored))


def test_rgb_becomes_three_channels(tmp_path):
    colours = ramp((3, 4, 5, 3), np.uint8)
    path = write_nifti(tmp_path / "a.nii", colours.view([(name, "u1") for name in "RGB"])[..., 0])
    np.testing.assert_array_equal(only_example(path, tmp_path / "out")["image"], colours)


@pytest.mark.parametrize(("slope", "expected"), [(300.5, ramp() * 300.5 - 7), (0, ramp()), (np.nan, ramp())])
def test_big_endian_data_is_scaled_in_float(tmp_path, slope, expected):
    nibabel.Nifti1Image(ramp(), LAS, nibabel.Nifti1Header(endianness=">"), dtype=">i2").to_filename(tmp_path / "a.nii")
    with open(tmp_path / "a.nii", "r+b") as file:
        file.seek(112)
        file.write(struct.pack(">ff", slope, -7))
    image = only_example(tmp_path / "a.nii", tmp_path / "out")["image"]
    assert image.dtype == np.dtype("=f4")
    np.testing.assert_array_equal(image[..., 0], expected)


def test_the_sform_wins_over_the_qform_with_a_warning(tmp_path):
    image = nibabel.Nifti1Image(ramp(), LAS)
    image.header.set_qform(np.diag([2, 1.5, 3, 1]), 1)
    image.to_filename(tmp_path / "a.nii")
    with pytest.warns(feedline.FeedlineWarning, match="qform and sform disagree.*such as 'a'"):
        np.testing.assert_array_equal(only_example(tmp_path / "a.nii", tmp_path / "out")["affine"], LAS)


def test_skew_is_kept_with_a_warning(tmp_path):
    skewed = LAS + np.eye(4, k=1) * 0.125
    with pytest.warns(feedline.FeedlineWarning, match="not at right angles"):
        example = only_example(write_nifti(tmp_path / "a.nii", affine=skewed), tmp_path / "out", orientation="PIR")
    assert_same_in_world(example, ramp(), skewed)


def test_metres_become_millimetres(tmp_path):
    image = nibabel.Nifti1Image(ramp(), np.diag([1e-3, 1e-3, 1e-3, 1]) @ LAS)
    image.header.set_xyzt_units("meter")
    image.to_filename(tmp_path / "a.nii")
    with pytest.warns(feedline.FeedlineWarning, match="converted to mm"):
        np.testing.assert_allclose(only_example(tmp_path / "a.nii", tmp_path / "out")["affine"], LAS, rtol=1e-6)


def truncate(path, keep):
    path.write_bytes(path.read_bytes()[:keep])


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
def test_each_bad_file_is_named_and_the_good_one_is_written(tmp_path):
    sitk, folder = needs("SimpleITK"), tmp_path / "in"
    write_nifti(folder / "good.nii")
    truncate(write_nifti(folder / "short.nii"), -10)
    truncate(write_nifti(folder / "short-packed.nii.gz"), -30)
    (folder / "flipped.nii.gz").write_bytes(gzip.compress(nibabel.Nifti1Image(ramp((30, 30, 30)), LAS).to_bytes(), 0))
    flip_byte(folder / "flipped.nii.gz", 500)
    (folder / "empty.nii").touch()
    (folder / "prose.nrrd").write_text("not a volume")
    header = nibabel.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    (folder / "huge.nii").write_bytes(header.binaryblock + bytes(100))
    write_nifti(folder / "complex.nii", ramp(dtype=np.complex64))
    write_nifti(folder / "five.nii", ramp((2, 2, 2, 2, 2)))
    flat = nibabel.Nifti1Image(ramp(), None)
    flat.header.set_sform(np.diag([1, 1, 0, 1]), 1)
    flat.to_filename(folder / "flat.nii")
    np.save(folder / "pickled.npy", np.array([[{}]], object))
    for name in ("lone-header", "lone-data"):
        nibabel.Nifti1Pair(ramp(), LAS).to_filename(folder / f"{name}.img")
    (folder / "lone-header.img").unlink()
    (folder / "lone-data.hdr").unlink()
    noise = sitk.GetImageFromArray(np.random.default_rng(0).random((9, 9, 9)))
    for name, packed in (("cut.mha", False), ("cut-packed.mha", True), ("cut-too.nrrd", False), ("cut-gz.nrrd", True)):
        sitk.WriteImage(noise, folder / name, useCompression=packed)
        truncate(folder / name, -200)
    sitk.WriteImage(noise, folder / "flipped-too.mha", useCompression=True)
    flip_byte(folder / "flipped-too.mha", 3000)
    (folder / "other.mnc").touch()

    expected = {
        "short.nii": "cut short",
        "flipped.nii.gz": "CRC",
        "huge.nii": "more than 2,147,483,648",
        "complex.nii": "complex64",
        "five.nii": "two axes beyond space",
        "flat.nii": "no usable geometry",
        "pickled.npy": "pickled",
        "lone-header.hdr": "lone-header.img is missing",
        "lone-data.img": "lone-data.hdr is missing",
        "other.mnc": "not a supported format",
        **dict.fromkeys(("short-packed.nii.gz", "empty.nii", "prose.nrrd", "cut.mha", "cut-packed.mha"), "damaged"),
        **dict.fromkeys(("cut-too.nrrd", "cut-gz.nrrd", "flipped-too.mha"), "damaged"),
    }
    found = reasons(folder, tmp_path / "out")
    assert {name: cause for name, cause in expected.items() if cause in found.get(name, "")} == expected
    assert [example["id"] for example in feedline.Dataset.open(tmp_path / "out")] == ["good"]


def test_a_missing_extra_is_named(tmp_path):
    (tmp_path / "a.nrrd").touch()
    script = "import sys; sys.modules['nrrd'] = None; from feedline.cli import main; main()"
    result = python("-c", script, "preprocess", "--source", tmp_path / "a.nrrd", "--out", tmp_path / "out")
    assert result.returncode == 3
    assert "pip install 'feedline[medical]'" in result.stderr


def test_plain_pyarrow_and_tensorflow_read_the_shards(scans):
    tf, expected = needs("tensorflow"), feedline.Dataset.open(scans())["s0"]["image"]
    table = pa.ipc.open_file(shards_of(scans())[0]).read_all()
    np.testing.assert_array_equal(
        table["image"][0].values.to_numpy().reshape(table["image_shape"][0].as_py()), expected
    )
    record = next(iter(tf.data.TFRecordDataset(shards_of(scans(shard_format="tfrecord"))[0])))
    example = tf.io.parse_single_example(record, {"image": tf.io.FixedLenFeature([], tf.string)})
    np.testing.assert_array_equal(tf.io.decode_raw(example["image"], tf.uint8), expected.ravel())


def test_two_workers_write_the_same_bytes_as_one(tmp_path):
    source = write_scans(tmp_path / "in", count=70)
    for workers in (1, 2):
        config = {"dataset": tmp_path / str(workers), "preprocess": {"source": source, "volume": {"spacing": 2}}}
        feedline.DatasetBuilder(config).prepare(workers=workers)
    assert (tmp_path / "1/manifest.json").read_text() == (tmp_path / "2/manifest.json").read_text()
