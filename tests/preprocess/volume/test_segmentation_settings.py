"""`label_map`, `ignore_label`, `size`, the median spacing, and the sources of targets."""

import json
import types

import numpy as np
import pytest

import feedline
from feedline.config.load import load_config
from feedline.preprocess.job import Job
from tests.support import build, manifest_of, needs, pipeline_for, rejections
from tests.volumes import LAS, only_example, ramp, reasons, world, write_nifti, write_text

LABEL = np.zeros((6, 7, 5), np.uint8)
LABEL[0], LABEL[2, 2, 2], LABEL[3, 3, 3], LABEL[4, 4, 4] = 4, 1, 2, 255


def write_case(root, label=LABEL, image=None):
    write_nifti(root / "imagesTr/a_0000.nii", image)
    write_nifti(root / "labelsTr/a.nii", label)
    return root


def centres(dataset):
    return {
        int(value)
        for batch in pipeline_for(dataset, patch={"size": 1, "foreground": 1, "per_volume": 200})
        for value in batch["label"].ravel()
    }


def test_the_interfaces_example_runs_as_written(tmp_path):
    label = np.zeros((24, 24, 15), np.uint8)
    label[4:9, 4:9, 4:9], label[12:15, 12:15, 9:12] = 4, 2
    for name, voxels in {"t1": ramp(label.shape), "t2": -ramp(label.shape), "seg": label}.items():
        write_nifti(tmp_path / f"BraTS/p1/p1_{name}.nii.gz", voxels)
    config = """
dataset: shards
preprocess:
  source: {path: BraTS, images: ["{id}/*_t1.nii.gz", "{id}/*_t2.nii.gz"], labels: "{id}/*_seg.nii.gz"}
  volume: {compress: true, label_map: {4: 3}, ignore_label: 9, size: [160, 192, 160]}
pipeline:
  channels: first
  patch: {size: 128, foreground: 0.33, classes: even, fill: minimum}
  augment: [nnunet]
"""
    builder = feedline.DatasetBuilder(write_text(tmp_path / "config.yaml", config), overrides=["pipeline.batch.size=1"])
    builder.prepare()
    assert feedline.DatasetBuilder(builder.config).config == builder.config
    pipeline = builder.pipeline()
    assert next(iter(pipeline))["image"].shape == (1, 2, 128, 128, 128)
    for example, scores in feedline.volume.stitch(
        pipeline, lambda batch: batch["label"][:, None] == np.arange(4).reshape(4, 1, 1, 1)
    ):
        feedline.volume.save(example, scores.argmax(-1), tmp_path / "out.nii.gz")
    np.testing.assert_array_equal(
        needs("nibabel").load(tmp_path / "out.nii.gz").dataobj, np.where(label == 4, 3, label)
    )


def test_labels_are_renumbered_all_at_once(tmp_path):
    example = only_example(write_case(tmp_path / "in"), tmp_path / "out", label_map={1: 2, 2: 1, 255: -1, 0: 300})
    np.testing.assert_array_equal(
        example["label"], np.select([old == LABEL for old in (1, 2, 255, 0)], [2, 1, -1, 300], LABEL.astype(int))
    )
    assert manifest_of(tmp_path / "out")["notes"]["label maps in which 255 became -1"] == 1


def test_labels_are_renumbered_before_they_must_fit_and_a_value_that_none_has_is_named(tmp_path):
    source = write_case(tmp_path / "in", LABEL.astype(np.int16) * 100)
    with pytest.warns(feedline.FeedlineWarning, match="that no label map has: 7"):
        example = only_example(source, tmp_path / "out", label_map={400: 4, 25500: 5, 7: 1}, label_dtype="uint8")
    assert set(example["label"].ravel()) == {0, 4, 5, 100, 200}


@pytest.mark.parametrize(
    ("labels", "volume", "ignored", "foreground"),
    [
        ({"background": 0, "a": 1, "both": [1, 2], "ignore": 4}, {}, 4, {1, 2, 255}),
        ({"background": 0, "Ignore": "4"}, {"label_map": {4: 9}}, 9, {1, 2, 255}),
        ({"ignore": 4}, {"ignore_label": 255}, 255, {1, 2, 4}),
        ({"0": "background", "4": "lesion"}, {}, None, {1, 2, 4, 255}),
    ],
)
def test_the_ignore_label_of_dataset_json_is_kept_and_is_no_foreground(tmp_path, labels, volume, ignored, foreground):
    write_text(write_case(tmp_path / "in") / "dataset.json", json.dumps({"labels": labels}))
    example = only_example(tmp_path / "in", tmp_path / "out", **volume)
    assert example.get("ignore_label") == ignored
    assert example["label"][0].all()
    assert centres(tmp_path / "out") == foreground


def test_an_ignore_label_that_is_declared_later_makes_the_dataset_stale(tmp_path):
    builder = feedline.DatasetBuilder(
        {"dataset": tmp_path / "out", "preprocess": {"source": write_case(tmp_path / "in")}}
    )
    builder.prepare()
    write_text(tmp_path / "in/dataset.json", '{"labels": {"ignore": 4}}')
    with pytest.warns(feedline.FeedlineWarning, match="stale"):
        builder.prepare()
    builder.prepare(update=True)
    assert 4 not in centres(tmp_path / "out")


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"labels": {"ignore": 4,}}', "not valid JSON"), ('{"labels": {"ignore": [4]}}', "whole number")],
)
def test_a_dataset_json_that_cannot_be_read_draws_a_warning(tmp_path, text, cause):
    write_text(write_case(tmp_path / "in") / "dataset.json", text)
    with pytest.warns(feedline.FeedlineWarning, match=f"dataset.json was not read: .*{cause}"):
        only_example(tmp_path / "in", tmp_path / "out")


def test_sources_must_agree_on_the_ignore_label(tmp_path):
    for name, value in {"a": 4, "b": 255}.items():
        write_text(write_case(tmp_path / name) / "dataset.json", json.dumps({"labels": {"ignore": value}}))
    sources = [{"path": tmp_path / name, "name": name} for name in "ab"]
    with pytest.warns(feedline.FeedlineWarning, match=r"ignore labels differ.* 255 for .*, and 4 for"):
        feedline.DatasetBuilder({"dataset": tmp_path / "out", "preprocess": {"source": sources}}).prepare()


def test_a_class_does_not_become_the_ignore_label_unasked(tmp_path):
    write_text(write_case(tmp_path / "a") / "dataset.json", '{"labels": {"ignore": 4}}')
    assert (
        "has a class 1, which"
        in reasons(tmp_path / "a", tmp_path / "mapped", volume={"label_map": {4: 1}})["a_0000.nii"]
    )
    sources = [{"path": tmp_path / "a", "name": "a"}, {"path": write_case(tmp_path / "b"), "name": "b"}]
    config = {"dataset": tmp_path / "out", "preprocess": {"source": sources}}
    with pytest.warns(feedline.FeedlineWarning, match=r"ignore labels differ.* none for"):
        assert "ignore_label" not in feedline.DatasetBuilder(config).prepare()[1]
    named = feedline.DatasetBuilder(config, overrides=["preprocess.volume.ignore_label=4"])
    assert named.prepare(update=True)[1]["ignore_label"] == 4


def test_an_ignore_label_that_patterns_pass_over_is_named(tmp_path):
    write_text(write_case(tmp_path / "in") / "dataset.json", '{"labels": {"ignore": 4}}')
    source = {"path": tmp_path / "in", "images": "imagesTr/{id}_0000.nii", "labels": "labelsTr/{id}.nii"}
    with pytest.warns(feedline.FeedlineWarning, match="gives 4 as the ignore label"):
        build(source, tmp_path / "out")


def test_renumbering_covers_joined_masks_and_the_padding_of_a_cut_label(tmp_path):
    write_nifti(tmp_path / "in/a/ct.nii")
    write_nifti(tmp_path / "in/a/liver.nii", LABEL[:2] * 0 + 1, LAS @ (np.eye(4) + np.eye(4, k=3)))
    volume = {"label_map": {0: 255, 1: 300}, "compress": True}
    for name, labels in {"masks": "{id}/{organ}.nii", "map": "{id}/liver.nii"}.items():
        source = {"path": tmp_path / "in", "images": "{id}/ct.nii", "labels": labels}
        label = only_example(source, tmp_path / name, **volume)["label"]
        assert (label.dtype, label[:, 0, 0].tolist()) == (np.int16, [255, 300, 300, 255, 255, 255])


def test_a_target_is_padded_with_zeros(tmp_path):
    cases = [{"image": ramp() + 5, "target": ramp() - 999}]
    (example,) = build({"examples": cases}, tmp_path / "out", kind="volume", volume={"spacing": 1, "size": 12})
    assert (example["image"][0, 0, 0], example["target"][0, 0, 0]) == (ramp().min() + 5, 0)


def test_finishing_parts_says_that_it_keeps_the_median_spacing(tmp_path):
    build(write_case(tmp_path / "in"), tmp_path / "out", volume={"spacing": "median"})
    config = {"dataset": tmp_path / "out", "preprocess": {"source": tmp_path / "in", "volume": {"spacing": "median"}}}
    summary = Job(load_config(config), workers=0, refit=True).run(only_publish=True)
    assert "run --refit alone" in "".join(summary.warnings())


def test_cropping_does_not_keep_ignored_voxels(tmp_path):
    source = write_case(tmp_path / "in", image=ramp() * (LABEL == 1))
    assert only_example(source, tmp_path / "out", crop_foreground=True, ignore_label=4)["label"].shape == (3, 3, 3)


def test_size_alone_resamples_the_whole_volume(tmp_path):
    places = world(LAS, np.moveaxis(np.indices((12, 7, 9)), 0, -1))
    example = only_example(
        write_nifti(tmp_path / "a.nii", (places @ [1, 2, 3]).astype("f4")), tmp_path / "out", size=[8, 14, 9]
    )
    assert example["image"].shape == (8, 14, 9, 1)
    for ours, theirs in [([-0.5] * 3, [-0.5] * 3), ([7.5, 13.5, 8.5], [11.5, 6.5, 8.5])]:
        np.testing.assert_allclose(world(example["affine"], ours), world(LAS, theirs), atol=1e-6)
    expected = world(example["affine"], np.moveaxis(np.indices((8, 14, 9)), 0, -1)) @ [1, 2, 3]
    np.testing.assert_allclose(example["image"][1:-1, 1:-1, :, 0], expected[1:-1, 1:-1], atol=1e-4)


@pytest.mark.parametrize(("intensity", "padding"), [(None, 1), ("zscore", 0)])
def test_size_with_a_spacing_crops_and_pads_and_says_what_it_cut(tmp_path, intensity, padding):
    volume = {"spacing": [2, 1.5, 3], "size": [4, 11, 5], "intensity": intensity}
    with pytest.warns(feedline.FeedlineWarning, match="`size` cut labelled voxels"):
        example = only_example(
            write_case(tmp_path / "in", image=np.maximum(ramp() - 40, 1)), tmp_path / "out", **volume
        )
    np.testing.assert_array_equal(example["label"], np.pad(LABEL[1:5], [(0, 0), (2, 2), (0, 0)]))
    np.testing.assert_allclose(world(example["affine"], [0, 2, 0]), world(LAS, [1, 0, 0]))
    assert set(example["image"][:, [0, 1, 9, 10]].ravel()) == {padding}


@pytest.mark.parametrize(
    ("shape", "spacings"),
    [
        ((8, 8, 8), [(1, 1, 1), (0.5, 0.75, 2), (0.75, 0.5, 1.5), (2, 2, 2)]),
        ((16, 16, 4), [(1, 1, 5), (1, 1, 8), (1.25, 1.25, 10), (1.5, 1.5, 10), (1, 1, 10)]),
        ((16, 16, 9), [(1, 1, 5), (1, 1, 8), (1, 1, 10)]),
    ],
    ids=["even", "few thick slices", "many thick slices"],
)
def test_the_median_spacing_equals_nnunets(tmp_path, shape, spacings):
    planner = needs("nnunetv2.experiment_planning.experiment_planners.default_experiment_planner").ExperimentPlanner
    fingerprint = {"spacings": spacings, "shapes_after_crop": [shape] * len(spacings)}
    facts = types.SimpleNamespace(
        overwrite_target_spacing=None, dataset_fingerprint=fingerprint, anisotropy_threshold=3
    )
    for number, spacing in enumerate(spacings):
        write_nifti(tmp_path / f"in/train/{number}.nii", ramp(shape), np.diag([*spacing, 1]))
    write_nifti(tmp_path / "in/test/other.nii", ramp(shape), np.diag([9, 9, 9, 1]))
    for example in build(tmp_path / "in", tmp_path / "out", 0, volume={"spacing": "median", "orientation": "SRA"}):
        expected = planner.determine_fullres_target_spacing(facts)[[2, 0, 1]]
        np.testing.assert_allclose(np.linalg.norm(example["affine"][:3, :3], axis=0), expected, rtol=1e-6)


def test_an_update_keeps_the_median_spacing_until_a_refit(tmp_path):
    config = {
        "dataset": tmp_path / "out",
        "preprocess": {"source": tmp_path / "in", "volume": {"spacing": "Median"}, "max_rejected": "50%"},
    }

    def spacing(**options):
        summary = Job(load_config(config), **options).run()
        return summary.manifest.fitted["median_spacing"], summary.converted

    write_nifti(tmp_path / "in/a.nii", affine=np.eye(4))
    write_text(tmp_path / "in/damaged.nii", "?" * 999)
    assert spacing() == ([1, 1, 1], 1)
    assert list(rejections(tmp_path / "out")) == ["damaged.nii"]
    write_nifti(tmp_path / "in/b.nii", affine=np.diag([2, 2, 2, 1]))
    assert spacing() == ([1, 1, 1], 1)
    assert spacing(refit=True) == ([1.5, 1.5, 1.5], 2)


def test_a_tables_target_is_a_volume_or_a_field(tmp_path):
    write_nifti(tmp_path / "mr.nii")
    write_nifti(tmp_path / "ct.nii", -ramp())
    table = write_text(tmp_path / "volumes.csv", "image,target\nmr.nii,ct.nii\n")
    example = only_example({"path": table, "target": "Target"}, tmp_path / "a", intensity="zscore", dtype="float16")
    np.testing.assert_array_equal(example["target"], -ramp(dtype=np.float32)[..., None], strict=True)
    with pytest.warns(feedline.FeedlineWarning, match=r"name the column in `preprocess.source.target`"):
        assert "target" not in build(table, tmp_path / "unasked")[0]
    assert [manifest_of(tmp_path / name)["format_version"] for name in ("a", "unasked")] == [2, 1]
    with pytest.raises(feedline.ConfigError, match="no column 'dose'"):
        build({"path": table, "target": "dose"}, tmp_path / "absent")
    (example,) = build({"path": write_text(table, "image,target\nmr.nii,0.5\n"), "fields": "all"}, tmp_path / "b")
    assert example["target"] == 0.5


def test_a_python_source_and_a_transform_can_give_a_target(tmp_path):
    def halved(example):
        return example | {"target": example.get("target", example["image"]) / 2}

    for name, more in {"source": {"target": 4 * ramp()}, "transform": {}}.items():
        (example,) = build(
            {"examples": [{"image": ramp(), **more}]}, tmp_path / name, 0, kind="volume", transforms=[halved]
        )
        np.testing.assert_array_equal(example["target"][..., 0], ramp() * (2 if more else 0.5))


def test_a_list_of_examples_with_a_target_is_not_taken_for_a_list_of_sources(tmp_path):
    config = {
        "dataset": tmp_path / "out",
        "preprocess": {"source": [{"id": "a", "target": 1}, {"id": "b", "target": 2}]},
    }
    assert [example["target"] for example in feedline.DatasetBuilder(config).prepare()] == [1, 2]


def test_targets_that_do_not_fit_are_rejected_and_a_test_split_needs_none(tmp_path):
    for case in ("train/good", "train/absent", "train/shifted", "test/new"):
        write_nifti(tmp_path / f"in/{case}/mr.nii")
    write_nifti(tmp_path / "in/train/good/ct.nii")
    write_nifti(tmp_path / "in/train/shifted/ct.nii", affine=LAS + np.eye(4, k=3))
    source = {"path": tmp_path / "in", "images": "{split}/{id}/mr.nii", "target": "{split}/{id}/ct.nii"}
    with pytest.warns(feedline.FeedlineWarning, match="2 rejected") as caught:
        found = reasons(source, tmp_path / "out")
    assert type(caught[0].message.args[0]) is str  # Else pytest-xdist crashes on this warning.
    assert "has no target, unlike other volumes" in found["mr.nii"]
    assert "its geometry differs" in found["ct.nii"]
    assert "target" in next(iter(pipeline_for(tmp_path / "out", "train")))
    assert "target" not in next(iter(pipeline_for(tmp_path / "out", "test")))


@pytest.mark.parametrize(
    ("volume", "cause"),
    [
        ({"spacing": "mean"}, "write mm, or median"),
        ({"ignore_label": 0}, "0 is the background"),
        ({"label_map": {1: 300}, "label_dtype": "uint8"}, "300 does not fit uint8"),
        ({"label_map": {"liver": 1}}, "valid integer"),
        ({"compress": "zstd"}, "`key: value` pairs"),
        ({"compress": {"tile": 1}}, "a tile needs from"),
        ({"size": [160, 192]}, "one for each of the three axes"),
    ],
)
def test_settings_that_cannot_work_are_explained(volume, cause):
    with pytest.raises(feedline.ConfigError, match=cause):
        feedline.DatasetBuilder({"dataset": "out", "preprocess": {"volume": volume}})
