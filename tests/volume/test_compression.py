import json
import shutil

import nibabel
import numpy as np
import pyarrow as pa
import pytest

import feedline
from feedline.store.reader import Store
from tests.support import (
    build,
    builder_for,
    cli_in_process,
    epoch_of,
    flip_byte,
    manifest_of,
    needs,
    pipeline_for,
    shards_of,
)
from tests.volumes import write_nifti, write_scans

RANDOM = np.random.default_rng(0)
SHAPE = (41, 70, 33)


@pytest.mark.parametrize(
    ("dtype", "voxels"),
    [
        ("float32", RANDOM.normal(size=SHAPE)),
        ("float32", RANDOM.choice([-0.0, 0.0, 1.5], (*SHAPE, 3))),
        *(("float32", np.arange(np.prod(SHAPE)).reshape(SHAPE) % count / 3) for count in (256, 257, 65536, 65537)),
        ("float16", RANDOM.normal(size=(*SHAPE, 2))),
        ("int16", RANDOM.integers(-(2**15), 2**15, SHAPE)),
        ("uint8", RANDOM.integers(0, 256, (5, 1, 9))),
    ],
    ids=["distinct", "three values", "256", "257", "65536", "65537", "float16", "int16", "tiny"],
)
def test_every_bit_comes_back(tmp_path, dtype, voxels):
    voxels = voxels.astype(dtype).reshape(*voxels.shape[:3], -1)
    label = np.random.default_rng(0).integers(-5, 70_000, voxels.shape[:3], np.int32) // 1000 * 1000
    source = {"examples": [{"id": "a", "image": voxels, "label": label}]}
    (example,) = build(source, tmp_path / "out", 0, volume={"dtype": dtype, "label_dtype": "int32", "compress": True})
    assert (example["image"].shape, example["image"].tobytes()) == (voxels.shape, voxels.tobytes())
    np.testing.assert_array_equal(example["label"], label, strict=True)


@pytest.fixture(scope="module")
def compressed(tmp_path_factory):
    """The fixture `scans`, in tiles."""
    root = tmp_path_factory.mktemp("compressed")
    source = write_scans(root / "in", channels=2)
    for shard_format in ("arrow", "tfrecord"):
        options = {"format": shard_format, "splits": {"validation": "s[45]"}}
        build(source, root / shard_format, volume={"compress": {"tile": [4, 5, 4]}}, **options)
    return root


@pytest.mark.parametrize("shard_format", ["arrow", "tfrecord"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"patch": {"size": [7, 9], "per_volume": 20}, "augment": ["nnunet"]},
        {"patch": {"size": 7, "per_volume": 50, "foreground": 0.5, "classes": "even"}, "augment": ["nnunet"]},
        {"patch": {"size": [3, 14, 9], "per_volume": 50}, "augment": [{"affine": {"degrees": 180, "scale": [0.5, 2]}}]},
        {"patch": {"size": 9, "per_volume": 30}, "augment": ["affine", {"elastic": {"points": 4, "probability": 1}}]},
    ],
    ids=["whole", "slices", "recipe", "any angle", "elastic"],
)
def test_batches_equal_those_of_plain_shards(scans, compressed, shard_format, settings):
    plain = pipeline_for(scans("float32", 2), **settings)
    pipeline = pipeline_for(compressed / shard_format, **settings)
    pipeline.load_state_dict(plain.state_dict())
    assert epoch_of(pipeline) == epoch_of(plain)


def test_a_box_larger_than_a_threads_room_gets_memory_of_its_own(scans, compressed, monkeypatch):
    monkeypatch.setattr("feedline.volume.stored._MOST_ROOM", 64)
    assert epoch_of(pipeline_for(compressed / "arrow")) == epoch_of(pipeline_for(scans("float32", 2)))


def test_other_readers_open_the_shards(compressed):
    tf = needs("tensorflow")
    (table,) = (pa.ipc.open_file(path).read_all() for path in compressed.glob("arrow/validation-*"))
    records = tf.data.TFRecordDataset(list(map(str, compressed.glob("tfrecord/validation-*.tfrecord"))))
    tiles = [
        tf.train.Example.FromString(each.numpy()).features.feature["image_tiles"].bytes_list.value[0]
        for each in records
    ]
    assert tiles == table["image_tiles"].to_pylist()
    assert len(tiles) == 2


@pytest.fixture
def cube(tmp_path):
    """Four tiles along each axis, and a function that damages the image's tile at a position."""
    label = np.zeros((32, 32, 32), np.uint8)
    label[16, 16, 16] = 1
    write_nifti(tmp_path / "in/images/a.nii", np.random.default_rng(0).normal(size=label.shape).astype("f4"), np.eye(4))
    write_nifti(tmp_path / "in/labels/a.nii", label, np.eye(4))
    build(tmp_path / "in", tmp_path / "out", volume={"compress": {"tile": 8}})
    store = Store(tmp_path / "out")
    bounds = store.index.value("image_tiles_offset", 0) + store.read("image_bounds", 0)

    def damage(*tile):
        number = 1 + np.ravel_multi_index(tile, (4, 4, 4))
        flip_byte(shards_of(tmp_path / "out")[0], int(bounds[number] + bounds[number + 1]) // 2)

    return tmp_path / "out", damage


def test_a_patch_decompresses_only_the_tiles_that_it_touches(cube):
    dataset, damage = cube
    # A thin patch along the diagonal, whose bounding box holds the corners that it does not come near.
    slanted = {
        "patch": {"size": [30, 1, 1], "foreground": 1},
        "augment": [{"affine": {"degrees": [45, 45], "scale": "0%"}}],
    }
    middle = {"patch": {"size": 16, "foreground": 1}}
    expected = [epoch_of(pipeline_for(dataset, **settings)) for settings in (slanted, middle)]
    (batch,) = pipeline_for(dataset, **slanted)
    line = nibabel.affines.apply_affine(batch["transform"][0], np.arange(30)[:, None] * [1, 0, 0])
    far = np.array([(2, 0, 2), (1, 3, 1)])
    assert ((line.min(axis=0) // 8 <= far) & (far <= line.max(axis=0) // 8)).all()
    for tile in [(3, 0, 0), *far]:
        damage(*tile)

    def unchecked(settings):  # A block with a checksum holds many of these small tiles.
        config = builder_for(dataset, **settings).config | {"storage": {"checksums": False}}
        return feedline.DatasetBuilder(config).pipeline()

    assert [epoch_of(unchecked(settings)) for settings in (slanted, middle)] == expected
    damage(2, 2, 2)
    for pipeline in (unchecked(middle), pipeline_for(dataset, **middle)):
        with pytest.raises(feedline.DataError, match=r"train-\w+.arrow is damaged: a tile of 'a' .* `feedline verify`"):
            list(pipeline)


def test_a_damaged_sample_of_the_foreground_is_named(cube):
    folder, _ = cube
    index = Store(folder).index
    flip_byte(
        shards_of(folder)[0], index.value("foreground_frame_offset", 0) + index.value("foreground_frame_bytes", 0) - 6
    )
    with pytest.raises(feedline.DataError, match="is damaged"):
        list(pipeline_for(folder, patch={"size": 4, "foreground": 1}))


def test_no_flipped_byte_of_a_tile_or_its_bounds_gives_wrong_voxels(cube):
    folder, _ = cube
    dataset, index = feedline.Dataset.open(folder), Store(folder).index
    expected, random, raised = dataset[0], np.random.default_rng(0), 0
    for name in ["image_tiles", "image_bounds", "label_tiles", "label_bounds"] * 60:
        position = index.value(f"{name}_offset", 0) + int(random.integers(index.value(f"{name}_bytes", 0)))
        flip_byte(shards_of(folder)[0], position)
        try:
            assert all(np.array_equal(dataset[0][key], expected[key]) for key in ("image", "label"))
        except feedline.DataError:
            raised += 1
        flip_byte(shards_of(folder)[0], position)
    assert raised > 220


def test_the_damage_is_mended_as_the_error_says(cube, tmp_path):
    dataset, damage = cube
    expected = feedline.Dataset.open(dataset)[0]["image"]
    damage(0, 0, 0)
    cli_in_process("verify", dataset, status=1)
    np.testing.assert_array_equal(
        build(tmp_path / "in", dataset, volume={"compress": {"tile": 8}})[0]["image"], expected
    )


def test_a_shard_cut_short_in_mid_run_is_named_as_such(cube):
    pipeline = pipeline_for(cube[0], patch={"size": 8, "foreground": 1})
    shards_of(cube[0])[0].write_bytes(b"")
    with pytest.raises(feedline.DataError, match="truncated"):
        list(pipeline)


def test_only_compressed_datasets_need_the_newer_format(scans, compressed):
    assert [manifest_of(each)["format_version"] for each in (scans(), compressed / "arrow")] == [1, 2]


def test_datasets_with_other_tiles_cannot_be_mixed(compressed, cube):
    assert len(pipeline_for(compressed / "arrow", mix=[compressed / "tfrecord"])) == 2
    with pytest.raises(feedline.ConfigError, match=r"differ in their volume settings, .*\[8, 8, 8\]"):
        pipeline_for(compressed / "arrow", mix=[cube[0]])


def test_the_summary_suggests_compression_which_beats_nnunets_files(real_data, tmp_path):
    storage = needs("nnunetv2.training.dataloading.nnunet_dataset")
    for kind in ("images", "labels"):
        (tmp_path / "in" / kind).mkdir(parents=True)
        for path in sorted((real_data / "hippocampus" / kind).iterdir())[:10]:
            shutil.copy(path, tmp_path / "in" / kind)
    command = (
        "preprocess",
        "--source",
        tmp_path / "in",
        "--out",
        tmp_path / "out",
        "--set=preprocess.volume.intensity=zscore",
    )
    assert "times the size of the source; `preprocess.volume.compress: true`" in cli_in_process(*command).stdout
    statistics = manifest_of(tmp_path / "out")["fitted"]
    summary = json.loads(cli_in_process(*command, "--set=preprocess.volume.compress=true", "--json").stdout)
    assert (summary["advice"], manifest_of(tmp_path / "out")["fitted"]) == (None, statistics)

    for example in feedline.Dataset.open(tmp_path / "out"):
        arrays = (np.moveaxis(example["image"], 3, 0), example["label"][None])
        image, label = (storage.comp_blosc2_params(each.shape, (40, 56, 40), each.itemsize)[::-1] for each in arrays)
        storage.nnUNetDatasetBlosc2.save_case(*arrays, {}, str(tmp_path / example["id"]), *image, *label)
    assert summary["bytes"] < sum(path.stat().st_size for path in tmp_path.glob("*.b2nd"))
