"""Tiny volumes in the formats that people have, and ways to compare them."""

import nibabel
import numpy as np

import feedline
from tests.support import build, needs, pipeline_for, rejections

LAS = np.array([[-2.0, 0, 0, 30], [0, 1.5, 0, -20], [0, 0, 3, 5], [0, 0, 0, 1]])


def ramp(shape=(6, 7, 5), dtype=np.int16):
    """Every voxel differs, so that any flip or swap of axes shows."""
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


def write_nifti(path, voxels=None, affine=LAS):
    path.parent.mkdir(parents=True, exist_ok=True)
    voxels = ramp() if voxels is None else voxels
    nibabel.save(nibabel.Nifti1Image(voxels, affine, dtype=voxels.dtype), path)
    return path


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def only_example(source, out, **volume):
    (example,) = build(source, out, volume=volume)
    return example


def reasons(source, out, **preprocess):
    """{file name: reason}, whether or not anything was left to publish."""
    try:
        build(source, out, max_rejected="100%", **preprocess)
    except feedline.DataError as error:
        if "no example could be used" not in str(error):
            raise
    return rejections(out)


def world(affine, points):
    return nibabel.affines.apply_affine(affine, points)


def assert_same_in_world(example, voxels, affine, tolerance=0.0):
    """Every voxel lies where the reference has a voxel of that value, whatever the order of the axes."""
    image = example["image"]
    places = world(np.linalg.inv(affine) @ example["affine"], np.moveaxis(np.indices(image.shape[:3]), 0, -1))
    np.testing.assert_allclose(places, np.rint(places), atol=0.02)
    assert places.min() > -0.5
    assert image.size == voxels.size
    expected = voxels.reshape(*voxels.shape[:3], -1)[tuple(np.moveaxis(np.rint(places).astype(int), -1, 0))]
    np.testing.assert_allclose(image, expected, rtol=1e-6, atol=tolerance)


def write_slice(path, pixels, position, series="1.2.3", **tags):
    """One axial CT slice of [rows, columns], with 0.5 mm between columns and 0.8 between rows."""
    pydicom = needs("pydicom")
    header = pydicom.Dataset()
    header.file_meta = pydicom.dataset.FileMetaDataset()
    header.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    header.set_pixel_data(pixels.astype(np.int16), "MONOCHROME2", 16)
    defaults = {
        "SOPClassUID": pydicom.uid.CTImageStorage,
        "SeriesInstanceUID": series,
        "ImagePositionPatient": list(map(float, position)),
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [0.8, 0.5],
        "InstanceNumber": 1,
    }
    for keyword, value in (defaults | tags).items():
        setattr(header, keyword, value)
    path.parent.mkdir(parents=True, exist_ok=True)
    header.save_as(path, enforce_file_format=True)
    return path


def write_scans(root, count=6, channels=1, seed=0, dtype=np.uint8):
    """Noise of differing shapes and spacings, in images/, labels/ and landmarks/. No image voxel is zero."""
    random = np.random.default_rng(seed)
    for number in range(count):
        shape = random.integers(9, 22, 3)
        affine = np.diag([*random.choice([1, 1.5, 2], 3), 1])
        write_nifti(root / f"images/s{number}.nii", random.integers(1, 256, (*shape, channels)).astype(dtype), affine)
        label = np.zeros(shape, np.uint8)
        label[tuple(slice(start, start + 2) for start in random.integers(0, shape - 1))] = random.integers(
            1, 4, (2, 2, 2)
        )
        write_nifti(root / f"labels/s{number}.nii", label, affine)
        points = random.uniform(0, shape - 1, (1 + number % 2, 3))
        write_text(root / f"landmarks/s{number}.txt", "\n".join(",".join(map(str, point)) for point in points))
    return {"path": root, "landmark_space": "voxel"}


def patches(dataset, split="train", epochs=1, **pipeline):
    """(example, its row of the batch) for every real row."""
    examples, batches = list(feedline.Dataset.open(dataset)), pipeline_for(dataset, split, **pipeline)
    return [
        (examples[row], {key: values[slot] for key, values in batch.items() if values.ndim})
        for _ in range(epochs)
        for batch in batches
        for slot, row in enumerate(batch["index"])
        if row >= 0
    ]


def sliced(voxels, origin, size):
    padded = np.pad(voxels, [(0, extent) for extent in size] + [(0, 0)] * (voxels.ndim - 3))
    return padded[tuple(slice(start, start + extent) for start, extent in zip(origin, size, strict=True))]
