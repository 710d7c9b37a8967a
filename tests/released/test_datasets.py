import shutil
import warnings

import nibabel
import numpy as np
import pytest

import feedline
from feedline.config.load import load_config
from feedline.preprocess.job import Job
from feedline.series import Scaler
from feedline.speech import LogMel, Vocabulary
from tests.released import sources
from tests.released.reading import command, read_json
from tests.released.versions import kept, short_name
from tests.support import epoch_of, manifest_of, pipeline_for, shards_of

# Room for float16's rounding, and for kernels that round differently.
LOG_MEL_TOLERANCE = 0.01


def each_dataset(pattern="*"):
    folders = [path.parent for path in kept("dataset", f"{pattern}/manifest.json")]
    return pytest.mark.parametrize("folder", folders, ids=short_name)


def kind_of(folder):
    return folder.name.split("-")[0]


def log_mels(folder):
    with np.load(folder.parent / "logmels.npz") as arrays:
        return {name: values.astype(np.float32) for name, values in arrays.items()}


def expected(folder, added=0):
    examples = sources.examples(kind_of(folder), sources.COUNTS[kind_of(folder)] + added)
    if "tiles" in folder.name:
        examples = [each | {"image": each["image"].astype(folder.name.split("-")[2])} for each in examples]
    if "pairs" in folder.name:
        examples = [each | {"target_audio": each["audio"][::-1]} for each in examples]
    if "logmel" in folder.name:
        features = log_mels(folder)
        for example in examples:
            del example["audio"]
            example |= {"features": features[example["id"]]} if example["id"] in features else {}
    return examples


def assert_holds(dataset, examples, *, recomputed=False):
    assert [example["id"] for example in dataset] == [example["id"] for example in examples]
    for example in examples:
        found = dataset[example["id"]]
        for key, values in example.items():
            if recomputed and key == "features":
                np.testing.assert_allclose(found[key], values, atol=LOG_MEL_TOLERANCE)
            else:
                np.testing.assert_array_equal(found[key], values, err_msg=key, strict=True)


def served(folder, **settings):
    """Each real row of each split's batches, with the example that it comes from."""
    examples, rows = expected(folder), []
    for split in ("train", "validation"):
        with pipeline_for(folder, split, **settings) as pipeline:
            for batch in pipeline:
                for row in np.flatnonzero(batch["weight"]):
                    example = examples[batch["index"][row]]
                    assert example["split"] == split
                    rows.append(({key: values[row] for key, values in batch.items() if values.ndim}, example))
    assert {example["id"] for _, example in rows} == {example["id"] for example in examples}
    return rows


def config_with_source(folder, copy, added=0):
    kind = kind_of(folder)
    source = sources.write_source(kind, copy.with_name("source"), sources.COUNTS[kind] + added)
    source = sources.with_targets(source) if "pairs" in folder.name else source
    return {
        "dataset": copy,
        "preprocess": read_json(folder.parent / "preprocess.json")[folder.name] | {"source": source},
    }


@each_dataset()
def test_it_opens_with_every_value_exact(folder, either_way_of_reading):
    assert_holds(feedline.Dataset.open(folder), expected(folder))


@each_dataset()
def test_it_verifies_and_can_be_inspected(folder, copy_of):
    copy = copy_of(folder)
    checked = [path for path in folder.iterdir() if path.name.startswith(("index-", "train-", "validation-"))]
    verdict = command("verify", copy)
    assert (verdict["ok"], verdict["files"]) == (True, len(checked))
    assert command("inspect", copy)["kind"] == kind_of(folder)


@each_dataset("speech-*")
def test_speech_is_served(folder):
    features, characters = log_mels(folder), read_json(folder.parent / "inference.json")["Vocabulary"]["characters"]
    for row, example in served(folder):
        tolerance = 0 if "logmel" in folder.name else LOG_MEL_TOLERANCE
        frames, tokens = row["features"][: row["feature_lengths"]], row["tokens"][: row["token_lengths"]]
        np.testing.assert_allclose(frames, features[example["id"]], rtol=0, atol=tolerance)
        assert "".join(characters[token - 3] for token in tokens) == example["text"]


@each_dataset("volume-*")
def test_patches_are_served(folder):
    for row, example in served(folder, patch={"size": 3, "foreground": 0.5, "per_volume": 4}):
        box = tuple(slice(start, start + 3) for start in row["origin"])
        np.testing.assert_array_equal(row["image"], example["image"][box])
        np.testing.assert_array_equal(row["label"], example["label"][box])
        np.testing.assert_array_equal(row["landmarks"], example["landmarks"] - row["origin"])


@each_dataset("series-*")
def test_windows_are_served(folder):
    rows = served(folder, window={"length": 2, "horizon": 1})
    for row, example in rows:
        window = np.concatenate([row["inputs"], row["targets"]])
        np.testing.assert_array_equal(window, example["values"][row["start"] :][:3])
    spans = [part["values"][start:][:3] for part in expected(folder) for start in range(len(part["values"]) - 2)]
    assert len(rows) == sum(np.isfinite(span).all() for span in spans)


@each_dataset("arrays-*")
def test_plain_arrays_are_served(folder):
    for row, example in served(folder):
        row["steps"] = row["steps"][: row["steps_lengths"]]
        for key in ("steps", "mask", "label"):
            np.testing.assert_array_equal(row[key], example[key], strict=True)


@each_dataset()
def test_it_is_not_stale_beside_its_own_source(folder, copy_of):
    with warnings.catch_warnings(action="error", category=feedline.FeedlineWarning):
        dataset = feedline.DatasetBuilder(config_with_source(folder, copy_of(folder))).prepare()
    assert len(dataset) == len(expected(folder))


@each_dataset()
@pytest.mark.parametrize("receipts", [True, False], ids=["receipts", "no receipts"])
def test_an_update_adds_to_it_and_keeps_what_was_fitted(folder, receipts, copy_of):
    copy = copy_of(folder)
    if not receipts:
        shutil.rmtree(copy / ".feedline")
    summary = Job(load_config(config_with_source(folder, copy, added=1)), workers=0).run()

    assert summary.to_dict()["reused"] == (len(expected(folder)) if receipts else 0)
    assert_holds(feedline.Dataset.open(copy), expected(folder, added=1), recomputed=not receipts)
    assert manifest_of(folder)["fitted"].items() <= manifest_of(copy)["fitted"].items()
    assert all((copy / shard.name).read_bytes() == shard.read_bytes() for shard in shards_of(folder))


@pytest.mark.parametrize("folder", kept("dataset"), ids=short_name)
def test_what_was_saved_beside_a_model_still_works(folder):
    saved = read_json(folder / "inference.json")
    features = LogMel(**saved["LogMel"])(sources.samples(0))
    np.testing.assert_allclose(features, np.load(folder / "inference.npy"), atol=1e-3)
    characters = saved["Vocabulary"]["characters"]
    assert list(Vocabulary(**saved["Vocabulary"]).encode("BÉ")) == [3 + characters.index(each) for each in "BÉ"]
    parts = sources.examples("series", sources.COUNTS["series"])
    heat = np.concatenate([part["values"][:, 1] for part in parts if part["split"] == "train"])
    unscaled = Scaler(**saved["Scaler"]).unscale([0, 1])
    np.testing.assert_allclose(unscaled, [np.nanmean(heat), np.nanmean(heat) + np.nanstd(heat)])


@each_dataset("volume-[at][rf]*")
def test_volumes_from_before_the_summaries_serve_what_they_can_and_a_refit_adds_the_rest(folder, copy_of, tmp_path):
    copy = copy_of(folder)
    config = config_with_source(folder, copy, added=1)
    Job(load_config(config), workers=0).run()  # Old and new shards side by side.
    patch = {"size": [1, 1, 6], "foreground": 1, "classes": "even", "fill": "minimum", "per_volume": 9}
    before = epoch_of(pipeline_for(copy, patch=patch))
    with pytest.raises(feedline.ConfigError, match=r"'e0' was stored by a release .* `feedline preprocess --refit`"):
        feedline.volume.save(feedline.Dataset.open(copy)["e0"], np.zeros((5, 6, 4)), tmp_path / "out.nii")
    with pytest.raises(feedline.ConfigError, match=r"no statistics of the foreground.* `feedline preprocess --refit`"):
        pipeline_for(copy, normalize="ct")

    Job(load_config(config), workers=0, refit=True).run()
    assert epoch_of(pipeline_for(copy, patch=patch)) == before
    example = feedline.Dataset.open(copy)["e0"]
    feedline.volume.save(example, example["label"], tmp_path / "out.nii")
    np.testing.assert_array_equal(nibabel.load(tmp_path / "out.nii").dataobj, sources.volume(0)["label"])
    assert next(iter(pipeline_for(copy, normalize="ct")))["image"].min() < 0
