"""DALI's CPU operators. It has no buckets, so each gets a file and a pipeline of its own."""

import functools
import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from nvidia import dali
from nvidia.dali import fn, tfrecord

from comparisons.definitions import Variants
from comparisons.inputs import MELS, Inputs


def stored_features(inputs: Inputs) -> Variants:
    folder = inputs.cached("dali", functools.partial(_write, inputs))
    readers = {"readers.tfrecord": _from_records, "readers.numpy": _from_arrays}

    def start(reader: str, threads: int) -> Iterator[Any]:
        pipelines = []
        steps = []
        for number, (rows, _) in enumerate(inputs.buckets()):
            with dali.Pipeline(rows, threads, device_id=None, exec_dynamic=False) as pipeline:
                features, tokens = readers[reader](folder / str(number))
                pipeline.set_outputs(fn.pad(features), features.shape()[0], fn.pad(tokens), tokens.shape()[0])
            pipelines.append(pipeline)
            steps.append(np.count_nonzero(inputs.bucket_ids() == number) / rows)
        while True:
            features, *small = (output.as_tensor() for output in random.choices(pipelines, steps)[0].run())
            arrays = map(np.asarray, (features, *small))
            yield dict(zip(("features", "feature_lengths", "tokens", "token_lengths"), arrays, strict=True))

    return {
        f"{reader}, {threads} threads": functools.partial(start, reader, threads)
        for reader, threads in itertools.product(readers, (1, 2))
    }


def _from_records(folder: Path) -> tuple[Any, Any]:
    schema = {key: tfrecord.FixedLenFeature((), tfrecord.string, "") for key in ("features", "tokens")}
    record = fn.readers.tfrecord(
        path=str(folder / "records"),
        index_path=str(folder / "index"),
        features=schema,
        random_shuffle=True,
        initial_fill=16,
    )
    features = fn.reinterpret(record["features"], dtype=dali.types.FLOAT16, shape=[-1, MELS])
    return features, fn.reinterpret(record["tokens"], dtype=dali.types.INT32)


def _from_arrays(folder: Path) -> tuple[Any, Any]:
    read = functools.partial(fn.readers.numpy, file_root=str(folder), shuffle_after_epoch=True, seed=0)
    return read(file_filter="*.features.npy"), read(file_filter="*.tokens.npy")


def _write(inputs: Inputs, folder: Path) -> None:
    import tensorflow as tf

    bucket_ids = inputs.bucket_ids()
    writers = []
    for number in range(bucket_ids.max() + 1):
        (folder / str(number)).mkdir(parents=True)
        writers.append(tf.io.TFRecordWriter(str(folder / str(number) / "records")))
    offsets = [0] * len(writers)
    for row, (bucket, (features, tokens)) in enumerate(zip(bucket_ids, inputs.utterances(), strict=True)):
        message = tf.train.Example()
        arrays: dict[str, Any] = {"features": features, "tokens": tokens}
        for key, array in arrays.items():
            np.save(folder / str(bucket) / f"{row}.{key}.npy", array)
            message.features.feature[key].bytes_list.value.append(array.tobytes())
        writers[bucket].write(record := message.SerializeToString())
        size = len(record) + 16  # With its length and two checksums.
        with (folder / str(bucket) / "index").open("a") as index:
            print(offsets[bucket], size, file=index)
        offsets[bucket] += size
    for writer in writers:
        writer.close()
