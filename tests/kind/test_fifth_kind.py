"""The kind in point_clouds.py gets all that the built-in kinds have, by being registered and nothing else."""

import itertools
import json

import numpy as np
import pytest
from typer.testing import CliRunner

import feedline
from feedline import kind
from feedline.cli import app
from tests.backends.routes import MODULES, assert_same, through
from tests.kind.point_clouds import PointKind
from tests.support import build, builder_for, epoch_of, pipeline_for, rejections

SHAPES = ["ball", "cube", "torus"]


@pytest.fixture(scope="module", autouse=True)
def _registered():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "_registered", {})
        kind.register(PointKind())
        yield


@pytest.fixture(scope="module")
def clouds():
    random = np.random.default_rng(0)
    return {f"{SHAPES[n % 5 % 3]}/{n:02}": random.integers(-9, 9, (4 + n, 3)) for n in range(30)}


@pytest.fixture(scope="module")
def datasets(_registered, clouds, tmp_path_factory):
    root = tmp_path_factory.mktemp("points")
    for name, points in (clouds | {"cube/bad": np.zeros((2, 2))}).items():
        (root / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        np.savetxt(root / f"in/{name}.xyz", points)
    source = {"path": root / "in", "id_pattern": "{shape}/*"}
    for name in ("arrow", "tfrecord"):
        build(source, root / name, workers=1, format=name, shard_size="10kB", max_rejected="5%")
    return root


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
@pytest.mark.parametrize("shard_format", ["arrow", "tfrecord"])
def test_it_is_detected_preprocessed_and_served_with_its_fields(datasets, clouds, shard_format):
    builder = builder_for(datasets / shard_format, fields="shape")
    dataset, classes = builder.prepare(), builder.classes("shape")
    assert rejections(datasets / shard_format) == {"bad.xyz": "needs three numbers on each line; correct it"}
    assert len(list((datasets / shard_format).glob(f"*.{shard_format}"))) > 1
    assert {example["id"]: example["points"].tolist() for example in dataset} == {
        name: points.tolist() for name, points in clouds.items()
    }
    served = {}
    for batch in builder.pipeline():
        for slot in np.flatnonzero(batch["weight"]):
            name = dataset[batch["index"][slot]]["id"]
            served[name] = batch["points"][slot, : batch["point_lengths"][slot]].tolist()
            assert classes[batch["shape"][slot]] == name.partition("/")[0]
    assert served == {name: points.tolist() for name, points in clouds.items()}


@pytest.mark.parametrize("backend", MODULES)
def test_every_backend_gives_its_batches(datasets, backend):
    options = {"fields": "shape", "shift": 0.5}
    batches = through(backend, pipeline_for(datasets / "tfrecord", **options))
    assert_same(batches, pipeline_for(datasets / "arrow", **options), narrowed=backend == "jax")


def test_it_resumes_exactly(datasets):
    options = {"fields": "shape", "shift": 0.5, "balance": "shape", "fold": {"count": 3, "stratify": "shape"}}
    original, restored = pipeline_for(datasets / "arrow", **options), pipeline_for(datasets / "tfrecord", **options)
    list(itertools.islice(original, 3))
    restored.load_state_dict(json.loads(json.dumps(original.state_dict())))
    rest = epoch_of(itertools.chain(original, original))
    assert len(rest) == 2 * len(original) - 3
    assert epoch_of(itertools.chain(restored, restored)) == rest


def test_its_config_keys_are_checked_like_any_others(datasets, stored, tmp_path):
    with pytest.warns(feedline.FeedlineWarning, match="1 rejected"):
        centred = build(datasets / "in", tmp_path / "centred", workers=0, points={"centre": True}, max_rejected="5%")
    assert max(abs(example["points"].mean(axis=0)).max() for example in centred) < 1e-5
    with pytest.raises(feedline.ConfigError, match="Did you mean `centre`"):
        build(datasets / "in", tmp_path / "out", points={"center": True})
    with pytest.raises(feedline.ConfigError, match="holds speech data, and `shift` is for points data"):
        pipeline_for(stored(), shift=1)
    with pytest.raises(feedline.ConfigError, match="holds points data, and `deltas` is for speech data"):
        pipeline_for(datasets / "arrow", deltas=1)


def test_inspect_describes_it(datasets, clouds):
    facts = json.loads(CliRunner().invoke(app, ["inspect", str(datasets / "arrow"), "--json"]).stdout)
    assert facts["points"] == {"points": sum(map(len, clouds.values()))}
    assert facts["fields"]["shape"]["classes"] == {"ball": 12, "cube": 12, "torus": 6}
