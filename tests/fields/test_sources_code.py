"""Fields from `id_pattern`, Python sources and offline transforms, and Python sources of volumes and series."""

import nibabel
import numpy as np
import pytest

import feedline
from feedline import kind
from tests.kind.point_clouds import PointKind
from tests.support import build, builder_for, manifest_of, needs, noise, rejections, write_audio

pytestmark = pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
KINDS = ["speech", "volume", "series", "points"]
NAMES = ["no/c", "yes/a", "yes/b"]


@pytest.fixture(autouse=True)
def _with_point_clouds(monkeypatch):
    monkeypatch.setattr(kind, "_registered", {"points": PointKind()})


def class_folders(root, name, pattern="{word}/*"):
    for number, stem in enumerate(NAMES):
        path = root / "in" / stem
        path.parent.mkdir(parents=True, exist_ok=True)
        if name == "speech":
            write_audio(path.with_suffix(".wav"), noise(800, number))
        elif name == "points":
            np.savetxt(path.with_suffix(".xyz"), noise(4, number, [3]))
        else:
            np.save(path, noise(4, number, [3, 2] if name == "volume" else [2]))
    return {"path": root / "in", "id_pattern": pattern}


@pytest.mark.parametrize("name", KINDS)
def test_a_class_folder_is_a_field(tmp_path, name):
    dataset = build(class_folders(tmp_path, name, "{word}/{subject}"), tmp_path / "out", 0)
    assert [f"{example['word']}/{example['subject']}" for example in dataset] == NAMES
    assert builder_for(tmp_path / "out").classes("word") == ["no", "yes"]


@pytest.mark.parametrize(
    ("name", "key"), [("speech", "audio"), ("speech", "split"), ("volume", "image"), ("series", "values")]
)
def test_a_pattern_cannot_take_a_reserved_name(tmp_path, name, key):
    with pytest.raises(feedline.ConfigError, match=f"{{{key}}} cannot name a field, since feedline uses that name"):
        build(class_folders(tmp_path, name, f"{{{key}}}/*"), tmp_path / "out", 0)


def edit_fields(example):
    del example["file"]
    score = 1 if example["word"] == "no" else 0.5
    return example | {"word": example["word"].upper(), "score": score, "pair": np.array([1, 2], "i2")}


@pytest.mark.parametrize("name", KINDS)
def test_a_transform_adds_changes_and_removes_fields(tmp_path, name):
    source = class_folders(tmp_path, name, "{word}/{file}")
    for workers in (1, 0):  # The second job has only the receipts to go by.
        dataset = build(source, tmp_path / "out", workers, transforms=[edit_fields], shard_size="1kB")
        assert repr([(each["word"], each["score"]) for each in dataset]) == "[('NO', 1.0), ('YES', 0.5), ('YES', 0.5)]"
        assert "file" not in dataset[0]
        np.testing.assert_array_equal(dataset[0]["pair"], np.array([1, 2], "i2"), strict=True)
    assert len(manifest_of(tmp_path / "out")["shards"]) == 3


def test_a_transform_that_returns_a_new_dict_keeps_the_fields(tmp_path):
    def fresh(example):
        return {"image": example["image"], "label": int(example["subject"] == "a"), "keys": " ".join(sorted(example))}

    dataset = build(class_folders(tmp_path, "volume", "{word}/{subject}"), tmp_path / "out", 0, transforms=[fresh])
    assert [(each["word"], each["label"]) for each in dataset] == [("no", 0), ("yes", 1), ("yes", 0)]
    assert dataset[0]["keys"] == "affine id image word"


def clips(**further):
    return [{"audio": noise(800), "sample_rate": 16000, **{k: v[n] for k, v in further.items()}} for n in range(2)]


def test_a_speech_sources_keys_are_stored(tmp_path):
    given = {"label": [np.int8(3), 4], "speaker": [7, "x"], "ok": [True, None], "word": [b"a", "b"], "v": np.eye(2)}
    first, second = build({"examples": clips(**given)}, tmp_path / "out", 0, kind="speech")
    assert repr([first[key] for key in ("label", "speaker", "ok", "word")]) == "[3, '7', True, 'a']"
    assert (second["speaker"], second["v"].tolist(), "ok" in second) == ("x", [0, 1], False)


UNFIT = [
    ({"v": np.zeros((2, 1025))}, "'v',? (which )?does not have 1 to 1,024 values"),
    ({"weight": [1, 2]}, "'weight',? (which )?cannot name a field"),
    ({"v": [[1], [1, 2]]}, r"'v'.* an array \[.\].* and an array \[.\]"),
    ({"v": [1, "a"]}, "'v'.*one type and shape"),
]


@pytest.mark.parametrize(("further", "message"), [*UNFIT, ({"v": [{}, {}]}, "'v' is a dict; a field is text")])
def test_what_cannot_be_a_field_is_refused(tmp_path, further, message):
    volumes = [{"image": np.ones((2, 2, 2)), **{key: each[n] for key, each in further.items()}} for n in range(2)]
    with pytest.raises(feedline.DataError, match=message):
        build({"examples": volumes}, tmp_path / "out", 0, kind="volume")


@pytest.mark.parametrize(
    ("further", "message"), [*UNFIT, ({"index": ["a", "b"]}, "'index'"), ({"text": [7, 8]}, "'text'")]
)
def test_a_speech_source_that_the_first_release_took_still_builds_and_says_what_is_lost(tmp_path, further, message):
    with pytest.warns(feedline.FeedlineWarning, match=f"lost: values of the key {message}"):
        dataset = build({"examples": clips(label=[0, 1], **further)}, tmp_path / "out", 0, kind="speech")
    assert [sorted(example) for example in dataset] == [["features", "id", "label", "split"]] * 2


def test_a_transform_changes_and_removes_speakers(tmp_path):
    def rename(example):
        return example | {"speaker": {"7": "ann", "bo": None}[example["speaker"]]}

    source = {"examples": clips(speaker=[7, "bo"], text=[b"hi", "ho"])}
    dataset = build(source, tmp_path / "out", 0, kind="speech", transforms=[rename])
    assert [(example.get("speaker"), example["text"]) for example in dataset] == [("ann", "hi"), (None, "ho")]


def test_texts_and_numbers_of_plain_arrays_are_fields_too(tmp_path):
    examples = [{"id": f"g{n % 2}/{n}", "x": np.ones(3), "y": n, "word": "ab"[n % 2], "old": 1} for n in range(4)]

    def double(example):
        return {"x": example["x"], "y": example["y"] * 2, "word": example["word"] + example["group"]}

    source = {"examples": examples, "id_pattern": "{group}/*"}
    build(source, tmp_path / "plain", 0)
    (batch,) = builder_for(tmp_path / "plain", where={"y": {"min": 1}, "word": "a"}).pipeline()
    assert batch["y"][batch["weight"] > 0].tolist() == [2]
    dataset = build(source, tmp_path / "out", 0, transforms=[double])
    (batch,) = builder_for(tmp_path / "out", where={"y": 6}, fields=["word", "group"]).pipeline()
    assert (batch["y"][0], batch["word"][0], batch["group"][0]) == (6, 1, 1)
    assert dataset[3].keys() == {"id", "split", "x", "y", "word", "group"}
    assert manifest_of(tmp_path / "out")["fitted"]["texts"] == ["word"]


def stored_in(container, folder, arrays):
    """Opens `arrays` again from a real file."""
    if container == "npz":
        np.savez(folder / "all.npz", **arrays)
        return np.load(folder / "all.npz")
    h5py = needs("h5py")
    with h5py.File(folder / "all.h5", "w") as file:
        file.update(arrays)
    return h5py.File(folder / "all.h5")


def assert_same_examples(found, expected):
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for key in ours:
            np.testing.assert_array_equal(ours[key], theirs[key], err_msg=key, strict=True)


@pytest.mark.parametrize("container", ["npz", "hdf5"])
def test_volumes_from_python_are_those_from_files(tmp_path, container):
    affine = np.array([[0, -2.0, 0, 5], [1.5, 0, 0, -3], [0, 0, 3, 1], [0, 0, 0, 1]])
    images = noise(2, 0, [6, 7, 5])
    labels = (images > 0).astype(np.uint8)
    lines = ["id,image,label,x,y,z,subject,age"]
    for n in range(2):
        nibabel.save(nibabel.Nifti1Image(images[n], affine), tmp_path / f"{n}.nii")
        nibabel.save(nibabel.Nifti1Image(labels[n], affine), tmp_path / f"{n}_seg.nii")
        lines.append(f"v{n},{n}.nii,{n}_seg.nii,1,2,{n},{n},{30 + n}")
    (tmp_path / "t.csv").write_text("\n".join(lines))
    steps = {"volume": {"orientation": "RAS", "spacing": 1, "intensity": "zscore", "centroids": [1]}}
    table = {"path": tmp_path / "t.csv", "fields": "age", "landmark_space": "voxel"}
    expected = build(table, tmp_path / "files", 0, **steps)

    with stored_in(container, tmp_path, {"image": images, "label": labels, "age": [30, 31]}) as file:
        given = [
            {"id": f"v{n}", "affine": affine, "landmarks": [[1, 2, n]], "subject": n}
            | {key: file[key][n] for key in file}
            for n in range(2)
        ]
        assert_same_examples(build({"examples": given}, tmp_path / "out", 1, **steps), expected)


def test_a_python_volume_may_have_a_spacing_and_a_class(tmp_path):
    examples = [{"image": noise(4, n, [4, 4, 2]), "spacing": (1, 2, 3), "label": n} for n in range(2)]
    dataset = build({"examples": examples}, tmp_path / "out", 0, kind="volume")
    assert [example["label"] for example in dataset] == [0, 1]
    np.testing.assert_array_equal(dataset[1]["affine"], np.diag([1, 2, 3, 1]))
    np.testing.assert_array_equal(dataset[1]["image"], examples[1]["image"])


@pytest.mark.parametrize("container", ["npz", "hdf5"])
def test_series_from_python_are_those_from_files(tmp_path, container):
    values = noise(2, 0, [10, 2]) / 4
    values[0, 3, 1] = np.nan
    days = [f"2024-01-{day:02}" for day in (2, 1, *range(3, 11))]
    lines = [f"{day},s{n},{n + 5},{a},{b}" for n in range(2) for day, (a, b) in zip(days, values[n], strict=True)]
    (tmp_path / "t.csv").write_text("\n".join(["date,item_id,size,a,b", *lines]))
    steps = {"series": {"missing": "forward"}, "splits": {"test": "20%"}}
    expected = build({"path": tmp_path / "t.csv", "fields": "size"}, tmp_path / "files", 0, **steps)

    with stored_in(
        container, tmp_path, {"values": values, "columns": [b"a", b"b"], "days": np.array(days, "S")}
    ) as file:
        times = [file["days"], np.array(days, "M8[D]")]
        given = [
            {"id": f"s{n}", "values": file["values"][n], "columns": file["columns"], "times": times[n], "size": n + 5}
            for n in range(2)
        ]
        assert_same_examples(build({"examples": given}, tmp_path / "out", 0, **steps), expected)


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("volume", {"image": None}, "has no `image`"),
        ("volume", {"image": "a.nii"}, "has text under 'image'"),
        ("volume", {"image": np.ones((2, 2))}, "unusable 'image' of shape [2, 2]"),
        ("volume", {"affine": np.zeros((4, 4))}, "no usable geometry"),
        ("volume", {"affine": np.eye(4), "spacing": 1}, "both `affine` and `spacing`"),
        ("volume", {"spacing": [1, 0, 1]}, "unusable 'spacing'"),
        ("volume", {"label": np.ones((3, 3, 3))}, "its geometry differs"),
        ("volume", {"landmarks": [[9, 9, 9]]}, "outside the volume"),
        ("series", {"values": np.ones((2, 2, 2))}, "needs numbers under `values`"),
        ("series", {"columns": ["a", "a"]}, "a distinct name for each"),
        ("series", {"times": [1, 2]}, "has 4 rows of `values`"),
        ("series", {"times": [1, 2, 2, 3]}, "have the same time"),
    ],
)
def test_a_bad_volume_or_series_is_rejected(tmp_path, name, change, reason):
    good = {"image": noise(2, 0, [2, 2])} if name == "volume" else {"values": noise(4, 0, [2])}
    examples = [good, good | change | {"split": "test"}]
    assert len(build({"examples": examples}, tmp_path / "out", 0, kind=name, max_rejected="50%")) == 1
    ((where, found),) = rejections(tmp_path / "out").items()
    assert where.startswith("example 1 of")
    assert reason in found
