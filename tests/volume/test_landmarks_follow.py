"""A bright voxel at a landmark is still at that landmark, whatever is done to the volume."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

import feedline
from feedline.volume import to_source
from tests.volumes import world, write_nifti, write_text

ORIENTATIONS = [
    "".join(each) for pairs in itertools.permutations(("RL", "AP", "SI")) for each in itertools.product(*pairs)
]
SHAPE = (26, 28, 24)


def triples(low, high):
    return st.tuples(*[st.floats(low, high)] * 3)


STEPS = st.one_of(
    st.just({"flip": {}}),
    st.sampled_from([{"quarter_turn": {"axes": axes}} for axes in ((0, 1), (2, 0), (1, 2))]),
    st.just({"affine": {"degrees": 180, "scale": "10%", "translate_mm": 1}}),
    st.just({"intensity_scale": {"by": "50%"}}),
    st.just({"intensity_shift": {}}),
    st.just({"gaussian_noise": {"std": 0.001}}),
)
PREPROCESSING = st.fixed_dictionaries(
    {},
    optional={
        "orientation": st.sampled_from(ORIENTATIONS),
        "spacing": triples(0.8, 1.6),
        "crop_foreground": st.just({"margin_mm": 7}),
        "intensity": st.sampled_from(["zscore", {"percentiles": [0, 100]}, {"window": [0, 1000]}]),
        "dtype": st.sampled_from(["float32", "float16"]),
    },
)


def brightest_place(image):
    """The centre of the glow that interpolation has spread the voxel into."""
    glow = image - image.max() / 4
    return np.array(ndimage.center_of_mass(np.maximum(glow, 0)))


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
@settings(max_examples=120)
@given(
    spot=st.tuples(*[st.integers(7, 16)] * 3),
    angles=triples(-180, 180),
    spacing=triples(1, 1.5),
    mirrored=st.booleans(),
    space=st.sampled_from(["voxel", "ras", "lps"]),
    volume=PREPROCESSING,
    augment=st.lists(STEPS, max_size=4),
    seed=st.integers(0, 1000),
)
def test_through_any_chain(tmp_path_factory, spot, angles, spacing, mirrored, space, volume, augment, seed):
    root, affine = tmp_path_factory.mktemp("chain"), np.eye(4)
    affine[:3, :3] = (
        Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * spacing * [-1 if mirrored else 1, 1, 1]
    )
    affine[:3, 3] = 40, -25, 7
    image, label = np.zeros(SHAPE, np.float32), np.zeros(SHAPE, np.uint8)
    image[spot] = 1000
    label[tuple(slice(place - 3, place + 4) for place in spot)] = 1
    write_nifti(root / "in/images/a.nii", image, affine)
    write_nifti(root / "in/labels/a.nii", label, affine)
    point = {"voxel": spot, "ras": world(affine, spot), "lps": world(affine, spot) * [-1, -1, 1]}[space]
    write_text(root / "in/landmarks/a.txt", ",".join(map(str, point)))
    builder = feedline.DatasetBuilder(
        {
            "dataset": root / "out",
            "preprocess": {"source": {"path": root / "in", "landmark_space": space}, "volume": volume},
            "pipeline": {
                "seed": seed,
                "batch": {"size": 3},
                "patch": {"size": 56, "per_volume": 3, "foreground": 1},
                "augment": augment,
            },
        }
    )
    (example,) = builder.prepare()
    assert np.abs(brightest_place(example["image"][..., 0]) - example["landmarks"][0]).max() < 0.55

    (batch,) = builder.pipeline()
    for image, label, (landmark,), transform in zip(
        *(batch[key] for key in ("image", "label", "landmarks", "transform")), strict=True
    ):
        back = to_source(example, landmark, transform=transform)
        np.testing.assert_allclose(back.voxel, spot, atol=1e-3)
        np.testing.assert_allclose(back.mm, world(affine, spot), atol=1e-3)
        if ((landmark > 3) & (landmark < 52)).all():  # A turn about the patch's middle can take it out of view.
            assert (
                np.linalg.norm(to_source(example, brightest_place(image[..., 0]), transform=transform).voxel - spot) < 1
            )
            assert label[tuple(np.rint(landmark).astype(int))] == 1
