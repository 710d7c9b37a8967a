import shutil
from collections import Counter

import numpy as np
import pytest
from scipy import ndimage, stats

import feedline
from tests.support import as_bytes, build, builder_for, epoch_of, needs, pipeline_for, shards_of
from tests.volumes import patches, ramp, sliced, world, write_nifti

EVERYTHING = [
    "flip",
    "quarter_turn",
    {"affine": {"probability": 0.5}},
    "intensity_scale",
    "intensity_shift",
    "gaussian_noise",
]


@pytest.mark.usefixtures("either_way_of_reading")
@pytest.mark.parametrize(
    ("stored", "wanted", "channels"),
    [
        ("uint8", "uint8", 1),
        ("uint8", "float32", 3),
        ("float32", "float32", 1),
        ("float16", "float32", 1),
        ("uint16", "float32", 1),
        ("uint16", "float16", 1),
        ("float16", "float16", 1),
    ],
)
def test_patches_equal_numpy_slices(scans, stored, wanted, channels):
    size = (8, 12, 16)
    rows = patches(scans(stored, channels), patch={"size": size, "per_volume": 5}, dtype=wanted)
    assert Counter(example["id"] for example, _ in rows) == dict.fromkeys(("s0", "s1", "s2", "s3"), 5)
    for example, row in rows:
        assert row["image"].dtype == wanted
        assert (row["origin"] <= np.maximum(row["volume_shape"] - size, 0)).all()
        np.testing.assert_array_equal(row["image"], sliced(example["image"], row["origin"], size))
        np.testing.assert_array_equal(row["label"], sliced(example["label"], row["origin"], size))
        np.testing.assert_allclose(
            row["landmarks"][row["landmark_mask"]], example["landmarks"] - row["origin"], atol=1e-5
        )


@pytest.mark.usefixtures("either_way_of_reading")
def test_rows_of_whole_cache_lines_equal_numpy_slices(tmp_path):
    for folder in ("images", "labels"):
        write_nifti(tmp_path / f"in/{folder}/a.nii", ramp((9, 8, 70)))
    build(tmp_path / "in", tmp_path / "out")
    flip = {"flip": {"axes": [0], "probability": 1}}
    for _, row in patches(tmp_path / "out", patch={"size": (4, 5, 32), "per_volume": 9}, augment=[flip]):
        expected = sliced(ramp((9, 8, 70)), row["origin"], (4, 5, 32))[::-1]
        np.testing.assert_array_equal(row["image"][..., 0], expected)
        np.testing.assert_array_equal(row["label"], expected)


def test_random_corners_are_even_over_all_that_fit(scans):
    rows = patches(scans(), patch={"size": 7, "per_volume": 500})
    corners = np.array([row["origin"] for example, row in rows if example["id"] == "s0"])
    for axis, length in enumerate(feedline.Dataset.open(scans())["s0"]["label"].shape):
        counts = np.bincount(corners[:, axis])
        assert len(counts) == length - 6
        assert stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("share", [0.33, 1])
def test_that_share_of_patches_is_centred_on_the_label(scans, share):
    hits = [
        row["label"].any() for _, row in patches(scans(), patch={"size": 1, "per_volume": 300, "foreground": share})
    ]
    assert np.mean(hits) == pytest.approx(share, abs=0.04 if share < 1 else 0)


@pytest.mark.parametrize(
    ("split", "patch"), [("train", {"sampling": "grid"}), ("validation", {"foreground": 1, "overlap": "50%"})]
)
def test_a_grid_covers_every_voxel_with_the_fewest_patches(scans, split, patch):
    size, covers, counts = np.array([6, 8, 30]), {}, Counter()
    for example, row in patches(
        scans(), split, patch={"size": size.tolist(), **patch}, augment=[] if split == "train" else EVERYTHING[:1]
    ):
        cover = covers.setdefault(example["id"], np.zeros_like(example["image"]))
        part = cover[tuple(map(slice, row["origin"], row["origin"] + size))]
        part[:] = row["image"][tuple(map(slice, part.shape))]
        counts[example["id"]] += 1
    dataset, step = feedline.Dataset.open(scans()), size // (2 if "overlap" in patch else 1)
    assert len(covers) == dataset.splits[split]
    for name, cover in covers.items():
        np.testing.assert_array_equal(cover, dataset[name]["image"])
        assert counts[name] == np.prod(np.ceil(np.maximum(cover.shape[:3] - size, 0) / step) + 1)


def test_whole_volumes_share_one_shape_and_filler_rows_are_blank(scans):
    dataset = feedline.Dataset.open(scans())
    size = np.max([example["label"].shape for example in dataset], axis=0)
    (batch,) = pipeline_for(scans(), "validation")
    assert batch["index"].tolist() == [4, 5, -1, -1]
    np.testing.assert_array_equal(batch["image"][1], sliced(dataset[5]["image"], (0, 0, 0), size))
    assert not any(batch[key][2:].any() for key in ("image", "label", "weight", "landmarks", "landmark_mask"))
    assert batch["landmark_mask"][:2].tolist() == [[True, False], [True, True]]


@pytest.mark.usefixtures("either_way_of_reading")
@pytest.mark.parametrize("channels", [1, 3])
def test_flips_and_turns_only_rearrange_voxels(scans, channels):
    settings = {
        "patch": {"size": (12, 7, 12), "per_volume": 60},
        "augment": ["flip", {"quarter_turn": {"axes": [0, 2]}}],
    }
    seen = set()
    for example, row in patches(scans(channels=channels), **settings):
        plain = {key: sliced(example[key], row["origin"], (12, 7, 12)) for key in ("image", "label")}
        ways = [(axes, turns) for axes in ((), (0,), (1,), (0, 1)) for turns in range(4)]
        (way,) = (
            way
            for way in ways
            if np.array_equal(np.rot90(np.flip(plain["image"], way[0]), way[1], (0, 2)), row["image"])
        )
        np.testing.assert_array_equal(np.rot90(np.flip(plain["label"], way[0]), way[1], (0, 2)), row["label"])
        seen.add(way)
    assert len(seen) == 16


@pytest.mark.usefixtures("either_way_of_reading")
@pytest.mark.parametrize(
    ("stored", "wanted", "channels"),
    [("float32", "float32", 1), ("uint8", "float32", 3), ("float16", "float32", 1), ("uint8", "uint8", 1)],
)
def test_a_warp_equals_scipys(scans, stored, wanted, channels):
    augment = ["flip", {"affine": {"degrees": 180, "scale": "40%", "translate_mm": 12}}]
    for example, row in patches(
        scans(stored, channels), patch={"size": (8, 9, 10), "per_volume": 15}, augment=augment, dtype=wanted
    ):
        places = world(row["transform"].astype(float), np.moveaxis(np.indices((8, 9, 10)), 0, -1))
        inside = ((places > -0.5) & (places < row["volume_shape"] - 0.5)).all(axis=-1)
        clear = (np.abs(places % 1 - 0.5) > 1e-3).all(axis=-1)  # The batch's float32 matrix cannot settle ties.
        places = np.moveaxis(places, -1, 0)
        for channel in range(channels):
            expected = ndimage.map_coordinates(
                example["image"][..., channel].astype(float), places, order=1, mode="nearest"
            )
            np.testing.assert_allclose(
                row["image"][..., channel][clear], (expected * inside)[clear], atol=0.51 if wanted == "uint8" else 0.01
            )
        expected = ndimage.map_coordinates(example["label"], places, order=0, mode="nearest")
        np.testing.assert_array_equal(row["label"][clear], (expected * inside)[clear])


def test_a_rotation_is_rigid_in_millimetres_and_within_its_limits(scans):
    angles = []
    for example, row in patches(
        scans(), patch={"size": 5, "per_volume": 50}, augment=[{"affine": {"degrees": [0, 0, 20], "scale": "0%"}}]
    ):
        steps = example["affine"][:3, :3]
        turn = steps @ row["transform"][:3, :3] @ np.linalg.inv(steps)
        np.testing.assert_allclose(turn @ turn.T, np.eye(3), atol=1e-6)
        np.testing.assert_allclose(world(row["transform"], [2, 2, 2]), row["origin"] + 2, atol=1e-5)
        angles.append(np.degrees(np.arctan2(turn[1, 0], turn[0, 0])))
    assert stats.kstest(angles, stats.uniform(-20, 40).cdf).pvalue > 0.001


@pytest.mark.parametrize("normalize", ["none", "corpus"])
def test_scale_shift_and_noise_have_their_stated_sizes_and_spare_the_padding(scans, normalize):
    train = np.concatenate(
        [each["image"].ravel() for each in feedline.Dataset.open(scans()) if each["split"] == "train"]
    )
    unit = 1 if normalize == "corpus" else train.std()

    def pairs(step):
        for example, row in patches(scans(), epochs=25, augment=[step], normalize=normalize):
            plain = (example["image"] - train.mean()) / train.std() if normalize == "corpus" else example["image"]
            seen = row["image"][tuple(map(slice, plain.shape))].copy()
            row["image"][tuple(map(slice, plain.shape))] = 0
            assert not row["image"].any()
            yield plain.ravel().astype(float), seen.ravel()

    gains, offsets = np.transpose([np.polyfit(*pair, 1) for pair in pairs({"intensity_scale": {"by": "30%"}})])
    assert stats.kstest(gains, stats.uniform(0.7, 0.6).cdf).pvalue > 0.001
    np.testing.assert_allclose(offsets, 0, atol=1e-3)
    gains, offsets = np.transpose([np.polyfit(*pair, 1) for pair in pairs({"intensity_shift": {"by": 0.5}})])
    assert stats.kstest(offsets / unit, stats.uniform(-0.5, 1).cdf).pvalue > 0.001
    np.testing.assert_allclose(gains, 1, atol=1e-4)
    noises = [(seen - plain) / unit for plain, seen in pairs({"gaussian_noise": {"std": 0.2, "probability": 0.5}})]
    noise = np.concatenate([each for each in noises if each.std() > 0.01])
    assert 0.35 < len(noise) / sum(map(len, noises)) < 0.65
    assert stats.kstest(noise[:20000], stats.norm(0, 0.2).cdf).pvalue > 0.001
    assert max(abs(np.corrcoef(noise[lag:], noise[:-lag])[0, 1]) for lag in range(1, 500, 3)) < 0.015


AUGMENTED = {"patch": {"size": 8, "per_volume": 3, "foreground": 0.5}, "augment": EVERYTHING, "batch": {"size": 5}}


def test_batches_depend_on_neither_format_threads_nor_a_restart(scans):
    pipeline = pipeline_for(scans(), **AUGMENTED)
    first, second = epoch_of(pipeline), epoch_of(pipeline)
    assert first[0]["image"] != second[0]["image"]
    assert epoch_of(pipeline_for(scans(shard_format="tfrecord"), threads=3, **AUGMENTED)) == first
    restored = pipeline_for(scans(), **AUGMENTED)
    restored.load_state_dict(pipeline.state_dict(step=4))
    assert epoch_of(restored) == second[1:]


def test_ranks_share_the_same_patches(scans):
    def real_rows(batch):
        return [image.tobytes() for image, weight in zip(batch["image"], batch["weight"], strict=True) if weight]

    ranks = [pipeline_for(scans(), rank=rank, world_size=2, **AUGMENTED) for rank in range(2)]
    for whole, *parts in zip(pipeline_for(scans(), **AUGMENTED), *ranks, strict=True):
        assert sorted(real_rows(whole)) == sorted(real_rows(parts[0]) + real_rows(parts[1]))


def test_tensorflow_gets_the_same_batches(scans):
    needs("tensorflow")
    assert epoch_of(pipeline_for(scans(), **AUGMENTED).as_tf()) == epoch_of(pipeline_for(scans(), **AUGMENTED))


def test_a_kept_batch_is_never_overwritten(scans):
    pipeline = pipeline_for(scans(), **AUGMENTED)
    kept = [(batch, as_bytes(batch)) for _ in range(8) for batch in pipeline]
    assert all(as_bytes(batch) == copy for batch, copy in kept)


@pytest.mark.parametrize("foreground", [0, 1])
def test_a_shard_truncated_in_mid_run_is_an_error(scans, tmp_path, foreground):
    copy = shutil.copytree(scans(), tmp_path / "copy")
    pipeline = pipeline_for(copy, patch={"size": 8, "foreground": foreground})
    shards_of(copy)[0].write_bytes(b"")
    with pytest.raises(feedline.DataError, match="truncated"):
        list(pipeline)


@pytest.mark.parametrize(
    ("pipeline", "cause"),
    [
        ({"batch": {"seconds": 10}}, "`batch.seconds` is for speech"),
        ({"augment": ["spec_augment"]}, "`spec_augment` is for speech"),
        ({"dtype": "int16"}, "stores uint8"),
        ({"dtype": "uint8", "augment": ["gaussian_noise"]}, "gives fractions"),
        ({"patch": {"size": [4, 5, 6]}, "augment": ["quarter_turn"]}, "would change the shape"),
        ({"patch": {"size": 4, "sampling": "grid", "foreground": 0.5}}, "remove foreground"),
        ({"augment": ["flips"]}, "Did you mean `flip`"),
    ],
)
def test_settings_that_cannot_work_are_explained(scans, pipeline, cause):
    with pytest.raises(feedline.ConfigError, match=cause):
        pipeline_for(scans(), **pipeline)


def test_each_kind_refuses_the_others_calls(scans, stored):
    with pytest.raises(feedline.ConfigError, match="`patch` is for volume data"):
        pipeline_for(stored(), patch={"size": 4})
    with pytest.raises(feedline.ConfigError, match="holds volume data"):
        builder_for(scans()).vocabulary()
    with pytest.raises(feedline.ConfigError, match="holds speech data"):
        builder_for(stored()).environment()


def test_volumes_that_cannot_share_a_batch_are_named(tmp_path):
    write_nifti(tmp_path / "in/a.nii", ramp(dtype=np.int32) * 1000)
    write_nifti(tmp_path / "in/b.nii", ramp((3, 3, 3, 2)))
    build(tmp_path / "in", tmp_path / "out")
    with pytest.raises(feedline.ConfigError, match="'a' has 1 channels and 'b' has 2"):
        pipeline_for(tmp_path / "out")
    with pytest.raises(feedline.ConfigError, match="'a' holds values up to 210,000"):
        pipeline_for(tmp_path / "out", dtype="float16")


def test_a_config_survives_the_trip_through_its_dict(scans):
    builder = builder_for(scans(), **AUGMENTED)
    assert feedline.DatasetBuilder(builder.config).config == builder.config
