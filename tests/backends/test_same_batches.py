"""The NumPy iterator, which the tests of each kind of data check against references, is the reference here."""

import itertools

import numpy as np
import pytest

import feedline
from feedline.runtime import loader
from tests.backends.routes import DEVICES, MODULES, assert_same, filled_replay, through, widen_on_the_cpu
from tests.support import as_bytes, build, epoch_of, needs, on_host, pipeline_for

MASKED = {"augment": [{"spec_augment": {"time_width": 9}}, "spec_augment"]}
SPEECH = [
    ("logmel", {}),
    ("logmel", {"dtype": "float16"}),
    ("logmel", MASKED | {"dtype": "float16"}),
    ("logmel", MASKED | {"normalize": "corpus", "batch": {"seconds": 4, "buckets": 3}}),
    ("pcm", {"output": "audio"}),
    ("pcm", {"normalize": "corpus"}),
    ("flac", MASKED),
    ("flac", {"output": "audio", "split": "validation"}),
]
TONED = ["flip", "quarter_turn", "intensity_scale", "intensity_shift"]
VOLUMES = [
    ("uint8", 1, {}),
    ("uint8", 1, {"dtype": "uint8", "patch": {"size": 8, "foreground": 0.5}}),
    ("uint8", 2, {"patch": {"size": [14, 14, 12], "per_volume": 3}, "augment": TONED, "normalize": "corpus"}),
    ("uint16", 1, {"patch": {"size": 12}, "normalize": "corpus", "split": "validation"}),
    ("float16", 1, {"patch": {"size": 8}, "dtype": "float16", "augment": ["intensity_scale"]}),
    ("int16", 1, {"patch": {"size": 8}, "augment": ["affine", "gaussian_noise"]}),
]
FORMATS = ["arrow", "tfrecord"]


@pytest.fixture(params=[*MODULES, "keras widening", "torch widening", "jax widening"])
def backend(request, monkeypatch):
    name, *widening = request.param.split()
    if widening:
        widen_on_the_cpu(monkeypatch)
    return name


def two_epochs(batches):
    return itertools.chain(batches, batches)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shard_format", FORMATS)
def test_speech(stored, backend, device, shard_format):
    for store, options in SPEECH:
        pipeline = pipeline_for(stored(store, shard_format), **options)
        computed = backend == "dali" and store != "logmel"
        batches, expected = through(backend, pipeline, device), pipeline_for(stored(store), **options)
        assert len(batches) == len(pipeline)
        assert_same(two_epochs(batches), two_epochs(expected), 1e-3 if computed else 0, backend == "jax")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shard_format", FORMATS)
def test_volumes(scans, backend, device, shard_format):
    for dtype, channels, options in VOLUMES:
        options = options | {"batch": {"size": 5}}
        batches = through(backend, pipeline_for(scans(dtype, channels, shard_format), **options), device)
        expected = pipeline_for(scans(dtype, channels), **options)
        # A fused multiply-add rounds once where two operations round twice.
        last_place = 0.25 if dtype == "float16" else 2e-6 if "normalize" in options else 0
        assert_same(two_epochs(batches), two_epochs(expected), last_place, backend == "jax")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shard_format", FORMATS)
@pytest.mark.parametrize("backend", MODULES)
def test_a_replay(scans, backend, device, shard_format):
    def learn(replay, batches):
        for step, batch in enumerate(batches):
            # tf.data draws on its own thread, so there the priorities would arrive at no fixed time.
            if backend != "tf":
                replay.update_priorities(on_host(batch)["transition"], np.arange(6) + step)
            yield batch

    replay, reference = filled_replay(scans(shard_format=shard_format)), filled_replay(scans())
    assert replay.due > 8
    batches = through(backend, replay, device)
    assert_same(learn(replay, batches), learn(reference, reference), narrowed=backend == "jax")
    assert replay.due == 0


@pytest.fixture
def sent(monkeypatch):
    """The host's batches, as they go to a backend that takes the path of an accelerator."""
    widen_on_the_cpu(monkeypatch)
    batches, transfer = [], loader._transfer

    class Watched:
        def __init__(self, backend):
            self.transfer = lambda batch, stage: batches.append(batch) or backend.transfer(batch, stage)

    monkeypatch.setattr(loader, "_transfer", lambda host, backend, *rest: transfer(host, Watched(backend), *rest))
    return batches


def reverse_tokens(values):
    return {"tokens": values["tokens"][..., ::-1], "width": np.sum(values["tokens"] > 0, axis=-1, dtype=np.int32)}


@pytest.mark.parametrize("per", ["example", "batch"])
@pytest.mark.parametrize("backend", ["torch", "jax", "keras", "dali"])
def test_the_device_stage_follows_a_transform_of_other_keys(stored, sent, backend, per):
    options = MASKED | {"normalize": "corpus"}
    transform = {"function": reverse_tokens, "inputs": "tokens", "per": per}
    if per == "batch":
        transform["function"] = lambda batch: batch | reverse_tokens(batch)
    expected = list(pipeline_for(stored(), **options))
    for batch in expected:
        batch["width"] = (batch["tokens"] > 0).sum(axis=1, dtype=np.int32)
        for tokens, length in zip(batch["tokens"], batch["token_lengths"], strict=True):
            part = tokens[:length] if per == "example" else tokens
            part[:] = part[::-1]
    assert_same(pipeline_for(stored(), transforms=transform, **options), expected)
    batches = through(backend, pipeline_for(stored(), transforms=transform, **options))
    assert_same(batches, expected, 1e-5, narrowed=backend == "jax")
    assert {batch["features"].dtype for batch in sent} == {np.dtype(np.float16)}


def test_a_transform_may_return_a_key_that_the_device_stage_has_too(scans, sent):
    transform = {"function": lambda patch: patch | {"gain": np.float32(7)}, "inputs": "origin"}
    options = {"transforms": transform, "normalize": "corpus", "batch": {"size": 2}}
    assert_same(through("torch", pipeline_for(scans(), **options)), pipeline_for(scans(), **options))
    assert sent[-1]["gain"].tolist() == [7, 7]


@pytest.mark.parametrize("per", ["example", "batch"])
def test_what_a_transform_returns_is_sent_from_the_backends_own_memory(stored, sent, monkeypatch, per):
    """That is pinned memory on a GPU."""
    buffers = []

    def new_memory(backend, size):
        buffers.append(np.empty(size, np.uint8))
        return memoryview(buffers[-1])

    monkeypatch.setattr(loader.Backend, "new_memory", new_memory)
    transform = {"function": lambda values: values | {"features": values["features"] * 2}, "per": per}
    expected = [batch | {"features": batch["features"] * 2} for batch in pipeline_for(stored(), normalize=True)]
    assert_same(through("torch", pipeline_for(stored(), transforms=transform, normalize=True)), expected)
    assert len(sent) >= len(expected)
    assert all(any(np.shares_memory(batch["features"], buffer) for buffer in buffers) for batch in sent)


@pytest.mark.parametrize(
    ("inputs", "message"), [("token", "name 'token', which batches lack"), ("tokens", "returned 'features'.*`inputs`")]
)
def test_a_transform_keeps_to_its_inputs(stored, inputs, message):
    with pytest.raises(feedline.FeedlineError, match=message):
        pipeline_for(stored(), transforms={"function": lambda example: {"features": 1}, "inputs": inputs})


@pytest.mark.parametrize("backend", ["torch", "jax", "keras", "dali"])
def test_stored_types_cross_the_bus(stored, scans, sent, backend):
    for dataset, options, key, dtype in [
        (stored(), MASKED | {"normalize": "corpus"}, "features", np.float16),
        (stored("flac"), {"output": "audio"}, "audio", np.int16),
        (stored("pcm"), {}, "features", np.int16 if backend == "dali" else np.float32),
        (scans(), {"normalize": "corpus", "batch": {"size": 2}}, "image", np.uint8),
    ]:
        with pipeline_for(dataset, **options) as pipeline:
            batch = on_host(next(iter(through(backend, pipeline))))
        assert (sent[-1][key].dtype, batch[key].dtype) == (dtype, np.float32)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "speech", [{}, {"sample_rate": 22050, "mels": 64, "min_hz": 50, "max_hz": 7600}], ids=["default", "odd window"]
)
def test_dali_log_mels_of_real_speech(real_data, tmp_path, device, speech):
    build(real_data / "librispeech", tmp_path / "pcm", speech={"store": "pcm", **speech})
    batches = through("dali", pipeline_for(tmp_path / "pcm"), device)
    assert_same(batches, pipeline_for(tmp_path / "pcm"), 0.01)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("to", ["tf", "torch", "jax", "numpy"])
def test_dali_hands_its_tensors_to_each_framework(stored, scans, device, to):
    framework = needs(MODULES.get(to, to))
    kind = getattr(framework, {"jax": "Array", "numpy": "ndarray"}.get(to, "Tensor"))
    for dataset, options in ((stored(), MASKED), (scans(), {"batch": {"size": 3}})):
        batches = list(through("dali", pipeline_for(dataset, **options), device, to=to))
        assert all(isinstance(tensor, kind) for tensor in batches[0].values())
        assert_same(batches, pipeline_for(dataset, **options), narrowed=to == "jax")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"dtype": "float16"}])
def test_kept_tensors_are_never_overwritten(stored, backend, device, options):
    pipeline = pipeline_for(stored(), **options)
    batches = through(backend, pipeline, device)
    kept = list(batches)
    for _ in range(5):
        assert sum(1 for _ in batches) == len(kept)
    pipeline.close()
    del batches, pipeline
    assert_same(kept, pipeline_for(stored(), **options), narrowed=backend == "jax")


def test_one_pipeline_may_change_its_backend_at_any_step(stored):
    expected, pipeline = pipeline_for(stored(), **MASKED), pipeline_for(stored(), **MASKED)
    routes = itertools.cycle([through(backend, pipeline) for backend in ("torch", "numpy", "dali", "keras")])
    steps = 2 * len(pipeline)
    assert_same([next(iter(route)) for route in itertools.islice(routes, steps)], two_epochs(expected))
    assert pipeline.stats().steps == steps


def test_dali_reads_our_shards_with_our_index_files(stored):
    dali, folder = needs("nvidia.dali"), stored("logmel", "tfrecord")
    tfrecord, dataset = needs("nvidia.dali.tfrecord"), feedline.Dataset.open(folder)
    shards = sorted(map(str, folder.glob("*.tfrecord")))
    features = {name: tfrecord.FixedLenFeature((), tfrecord.string, "") for name in ("id", "features")}
    features["features_shape"] = tfrecord.FixedLenFeature([2], tfrecord.int64, 0)
    seen = {}
    for part in range(5):  # Starting in the middle of a file works only by the index.
        with dali.Pipeline(7, 1, None) as reader:
            record = dali.fn.readers.tfrecord(
                path=shards,
                index_path=[f"{shard}.idx" for shard in shards],
                features=features,
                shard_id=part,
                num_shards=5,
            )
            reader.set_outputs(*(record[name] for name in features))
        for name, raw, shape in zip(*([np.array(each) for each in output] for output in reader.run()), strict=True):
            seen[name.tobytes().decode()] = as_bytes({"features": raw.view(np.float16).reshape(shape).astype("f4")})
    assert len(shards) > 1
    assert [seen[example["id"]] for example in dataset] == epoch_of({"features": each["features"]} for each in dataset)
