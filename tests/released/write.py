"""Keeps what today's code stores, for each format version that has no folder yet: `python -m tests.released.write`.

Each folder has the settings and the values that its tests need, so this script is free to change.
"""

import argparse
import contextlib
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

import feedline
from tests.released import sources
from tests.released.versions import CONSTANTS, KEPT, current, kept, short_name
from tests.support import manifest_of

HELD_OUT = {"validation": ["e1"]}
SPEECH = {"sample_rate": sources.RATE, "mels": 8}
OWN_IDS = {"tokens": ["<pad>", "<blk>", "<unk>", *" 'ABÉ"], "ids": "keep"}
DATASETS = {
    **{
        f"speech-{store}": {"speech": SPEECH | {"store": store}, "splits": HELD_OUT}
        for store in ("logmel", "pcm", "flac")
    },
    "speech-pairs": {"speech": SPEECH | {"store": "pcm", "fft_size": 256, "vocabulary": OWN_IDS}, "splits": HELD_OUT},
    "volume": {"volume": {"dtype": "uint8"}, "splits": HELD_OUT},
    **{
        f"volume-tiles-{dtype}": {"volume": {"dtype": dtype, "compress": {"tile": [3, 4, 8]}}, "splits": HELD_OUT}
        for dtype in ("float32", "int16")
    },
    "series": {"splits": {"validation": f"2020-01-01T{sources.FIRST_HELD_OUT_HOUR}:00"}},
    "arrays": {},
}
PAIRS = {"batch": {"size": 2, "buckets": 2}, "seed": 3}
MASKS = {"spec_augment": {"frequency_width": 2, "time_share": "40%"}}
WINDOWS = {"window": {"length": 2, "horizon": 1, "targets": ["heat"]}, "normalize": "corpus"}
PIPELINES = {
    "logmel": ("speech-logmel", PAIRS | {"batch": {"seconds": 0.2}, "normalize": "corpus", "augment": [MASKS]}),
    "pcm": ("speech-pcm", PAIRS | {"output": "audio", "augment": ["gain"]}),
    "flac": ("speech-flac", PAIRS),
    "volume": ("volume", PAIRS | {"patch": {"size": 3, "per_volume": 3, "foreground": 0.5}, "augment": ["flip"]}),
    "series": ("series", PAIRS | WINDOWS | {"batch": {"size": 4}}),
    "arrays": ("arrays", PAIRS),
    "shuffle-window": ("arrays", PAIRS | {"shuffle_window": 1}),
    "mix": ("speech-logmel", PAIRS | {"mix": [{"dataset": "speech-logmel-tfrecord", "weight": 2}]}),
}
ENVIRONMENT = {"agents": 2, "crop": 3, "history": 2, "channel": 1, "scales": [[2, 2], [1, 1]], "max_steps": 5}
REPLAY = {"capacity": 16, "batch_size": 3, "warmup": 4, "steps_per_update": 2}
REPLAYS = {"uniform": REPLAY, "prioritized": REPLAY | {"prioritized": True, "n_step": 2}}


def save_json(path, content):
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def save_batches(path, batches):
    np.savez_compressed(path, **{f"{n}/{key}": batch[key] for n, batch in enumerate(batches) for key in batch})


def builder_of(dataset, folder=None, **config):
    """Saves the config in `folder`, with paths that start at KEPT."""
    datasets = short_name(kept("dataset", f"{dataset}-arrow")[-1].parent)
    config = json.loads(json.dumps({"dataset": f"{datasets}/{dataset}-arrow", **config}))
    for entry in config.get("pipeline", {}).get("mix", ()):
        entry["dataset"] = f"{datasets}/{entry['dataset']}"
    if folder:
        folder.mkdir(exist_ok=True)
        save_json(folder / "config.json", config)
    with contextlib.chdir(KEPT):
        return feedline.DatasetBuilder(config)


def write_datasets(out, scratch):
    settings, builders = {}, {}
    for name, preprocess in DATASETS.items():
        kind = name.split("-")[0]
        source = sources.write_source(kind, scratch / name, sources.COUNTS[kind])
        source = sources.with_targets(source) if "pairs" in name else source
        for shard_format in ("arrow", "tfrecord"):
            folder = out / f"{name}-{shard_format}"
            settings[folder.name] = preprocess | {"format": shard_format}
            config = {"dataset": folder, "preprocess": settings[folder.name] | {"source": source}}
            pipeline = {"speech": {"normalize": "corpus", "deltas": 1, "stack": 2}, "series": WINDOWS}.get(kind)
            builders[name] = feedline.DatasetBuilder(config | {"pipeline": pipeline})
            builders[name].prepare(workers=0)
            for path in (folder / ".feedline").rglob("*"):
                if path.is_file() and path.suffix != ".receipt":  # Only receipts outlive a job.
                    path.unlink()
    np.savez_compressed(out / "logmels.npz", **checked_log_mels(out / "speech-logmel-arrow"))
    speech, series = builders["speech-logmel"], builders["series"]
    beside_a_model = {
        "LogMel": speech.feature_extractor(),
        "Vocabulary": speech.vocabulary(),
        "Scaler": series.scaler(),
    }
    save_json(out / "inference.json", {name: each.to_dict() for name, each in beside_a_model.items()})
    np.save(out / "inference.npy", beside_a_model["LogMel"](sources.samples(0)))
    # A dataset is written in the oldest version that can hold it, and is kept in that version's folder.
    for name in list(settings):
        if f"dataset-{manifest_of(out / name)['format_version']}" != current("dataset").name:
            shutil.rmtree(out / name)
            del settings[name]
    save_json(out / "preprocess.json", settings)


def checked_log_mels(dataset):
    """As plain pyarrow reads them, and as librosa confirms them."""
    import librosa

    found = {}
    for shard in sorted(dataset.glob("*.arrow")):
        for row in pa.ipc.open_file(shard).read_all().to_pylist():
            found[row["id"]] = np.array(row["features"], np.float16).reshape(row["features_shape"])
    for example in sources.examples("speech", sources.COUNTS["speech"]):
        power = librosa.feature.melspectrogram(
            y=example["audio"], sr=sources.RATE, n_fft=256, win_length=200, hop_length=80, n_mels=SPEECH["mels"]
        )
        np.testing.assert_allclose(found[example["id"]], np.log(power).T, atol=5e-3, rtol=0)
    return found


def write_states(out, scratch):
    for name, (dataset, settings) in PIPELINES.items():
        with builder_of(dataset, out / name, pipeline=settings).pipeline(rank=0, world_size=1) as pipeline:
            list(pipeline)
            batches = iter(pipeline)
            next(batches)
            save_json(out / name / "state.json", pipeline.state_dict())
            save_batches(out / name / "next.npz", [*batches, next(iter(pipeline))])


def write_replays(out, scratch):
    for name, settings in REPLAYS.items():
        builder = builder_of("volume", out / name, environment=ENVIRONMENT, replay=settings)
        environment, replay = builder.environment(rank=0, world_size=1), builder.replay(rank=0, world_size=1)
        environment.reset()
        # Enough to go round the ring.
        for actions in sources.scrambled((15, ENVIRONMENT["agents"]), 0, 6):
            replay.add(environment.step(actions)[-1])
            for batch in replay:
                replay.update_priorities(batch["transition"], 1 + batch["transition"] % 5)
        replay.save(out / name / "replay.npz")
        # More than were drawn ahead and saved.
        save_batches(out / name / "next.npz", [replay.sample() for _ in range(8)])
        replay.close()


def slowly(example):
    time.sleep(0.02)
    return example


def write_run(out, scratch):
    # Only a run that waits names examples.
    settings = PAIRS | {"transforms": ["tests.released.write:slowly"]}
    with builder_of("speech-logmel", pipeline=settings).pipeline(rank=0, world_size=1) as pipeline:
        pipeline.record(scratch)
        for _ in range(7):
            list(pipeline)
    shutil.copy(scratch / "train.jsonl", out)


def write_checkpoint(out, scratch):
    import keras

    from feedline.callbacks import Checkpoint

    model = keras.Sequential([keras.layers.Dropout(0.5), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    dataset, settings = PIPELINES["series"]
    with builder_of(dataset, out, pipeline=settings).pipeline(rank=0, world_size=1) as pipeline:
        batches = pipeline.as_keras(x="inputs", y="targets")
        model.fit(batches, epochs=2, callbacks=[Checkpoint(out, pipeline)], shuffle=False, verbose=0)
        np.savez_compressed(out / "weights.npz", *model.get_weights())
        save_batches(out / "next.npz", [next(iter(pipeline))])


WRITERS = {
    "dataset": write_datasets,
    "state": write_states,
    "replay": write_replays,
    "run": write_run,
    "checkpoint": write_checkpoint,
}


def main(arguments=None):
    argparse.ArgumentParser(description=__doc__).parse_args(arguments)
    missing = [what for what in CONSTANTS if not current(what).exists()]
    if not missing:
        sys.exit("Every format version is kept already, and none is ever written again. Raise its constant first.")
    for what in missing:
        with tempfile.TemporaryDirectory() as out, tempfile.TemporaryDirectory() as scratch:
            WRITERS[what](Path(out), Path(scratch))
            shutil.copytree(out, current(what))
        print(f"Wrote {current(what).name}")


if __name__ == "__main__":
    main()
