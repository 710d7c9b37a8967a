"""Datasets of every kind whose arrays span several blocks, and every way of reading them."""

import numpy as np

import feedline
from feedline.agent.crops import Cropper
from feedline.config.agent import EnvironmentSettings
from feedline.store.reader import Store
from tests.support import as_bytes, build, flip_byte, noise, write_audio
from tests.volumes import write_nifti, write_text

COUNT = 4
PREPROCESS = {
    "logmel": {"speech": {"store": "logmel"}},
    "pcm": {"speech": {"store": "pcm"}},
    "flac": {"speech": {"store": "flac"}},
    "volume": {"volume": {"dtype": "uint8"}},
    "tiles": {"volume": {"dtype": "uint8", "compress": {"tile": 16}}},
    "series": {},
    "arrays": {},
}
MAIN_ARRAY = {"logmel": "features", "volume": "image", "tiles": "image_tiles", "series": "values", "arrays": "steps"}


def plain_arrays():
    for number in range(COUNT):
        yield {"id": f"e{number}", "steps": np.random.default_rng(number).random((9000, 3), np.float32)}


def write_dataset(root, kind, shard_format):
    """One example a shard. Unless they are compressed, the shards are all of one size."""
    source = root / f"{kind}-{shard_format}.source"
    for number in range(COUNT):
        random = np.random.default_rng(number)
        if "speech" in PREPROCESS[kind]:
            write_audio(source / f"e{number}.wav", noise(160_000, number))
        elif "volume" in PREPROCESS[kind]:
            write_nifti(source / f"images/e{number}.nii", random.integers(1, 256, (60, 50, 50), np.uint8))
            write_nifti(source / f"labels/e{number}.nii", (random.random((60, 50, 50)) < 0.5).astype(np.uint8))
        elif kind == "series":
            write_text(source / f"e{number}.csv", "a,b\n" + "".join(f"{a},{b}\n" for a, b in random.random((9000, 2))))
    source = {"examples": plain_arrays} if kind == "arrays" else source
    out = root / f"{kind}-{shard_format}"
    build(source, out, workers=0, format=shard_format, shard_size="100kB", **PREPROCESS[kind])
    return out


def batches(builder):
    with builder.pipeline() as pipeline:
        yield from map(as_bytes, pipeline)


def examples(builder):
    return (as_bytes(example) for example in feedline.Dataset(builder._store()))


def agent_frames(builder):
    cropper = Cropper(builder._volumes(), EnvironmentSettings(crop=[45, 45, 45]))
    for row in range(COUNT):
        yield cropper.cut(np.array([[row, 30, 25, 25, 1]]), np.empty((1, 45, 45, 45), np.uint8)).tobytes()


PATCH = {"patch": {"size": 40, "per_volume": 2, "foreground": 0.5}}
# name: (kind, what reads it, the pipeline's settings). Each reads the middle of every example.
READERS = {
    "features": ("logmel", batches, {}),
    "features as stored": ("logmel", batches, {"dtype": "float16", "normalize": "none"}),
    "cropped features": ("logmel", batches, {"crop": 6}),
    "samples": ("pcm", batches, {"output": "audio"}),
    "cropped samples": ("pcm", batches, {"output": "audio", "crop": 6}),
    "flac": ("flac", batches, {"output": "audio"}),
    "patches": ("volume", batches, PATCH),
    "patches of tiles": ("tiles", batches, {"patch": {"size": 50, "per_volume": 1, "foreground": 0.5}}),
    "frames": ("volume", agent_frames, {}),
    "frames of tiles": ("tiles", agent_frames, {}),
    "windows": ("series", batches, {"window": {"length": 900, "horizon": 100, "stride": 1000}, "batch": {"size": 9}}),
    "arrays": ("arrays", batches, {}),
    **{f"{kind} examples": (kind, examples, {}) for kind in PREPROCESS},
}


def builder_of(dataset, settings=None, **storage):
    pipeline = {"batch": {"size": 2}, **(settings or {})}
    return feedline.DatasetBuilder({"dataset": dataset, "pipeline": pipeline, "storage": storage})


def middle_of(dataset, kind, row=1):
    """The shard of a row, and the position in it of the middle of the row's main array."""
    store, array = Store(dataset), MAIN_ARRAY.get(kind, kind)
    return store.shard_path(row), store.index.value(f"{array}_offset", row) + store.index.value(
        f"{array}_bytes", row
    ) // 2


def damage_middle(dataset, kind):
    shard, position = middle_of(dataset, kind)
    flip_byte(shard, position)
    return shard


def swap(first, second):
    """In place, as two copies to the wrong names would."""
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])
