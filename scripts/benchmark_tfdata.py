"""The tf.data side of the speech benchmark: TFRecord pipelines that give feedline's batches, in several tunings."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import feedline
from feedline.speech import Vocabulary

_FILES = 8
_SHUFFLE_BUFFER = 256
_READ_BUFFER = 1 << 20
_SCHEMA = {
    "features": tf.io.FixedLenFeature([], tf.string),
    "tokens": tf.io.FixedLenFeature([], tf.string),
    "feature_lengths": tf.io.FixedLenFeature([], tf.int64),
    "token_lengths": tf.io.FixedLenFeature([], tf.int64),
}


def write_records(dataset: feedline.Dataset, vocabulary: Vocabulary, folder: Path) -> list[str]:
    """Records of its own, in the form that suits tf.data best: raw float16 and ready-made tokens."""
    paths = [str(folder / f"tfdata-{number}.tfrecord") for number in range(_FILES)]
    for number, path in enumerate(paths):
        with tf.io.TFRecordWriter(path) as writer:
            for row in range(number, len(dataset), _FILES):
                example, message = dataset[row], tf.train.Example()
                arrays = {
                    "feature": example["features"].astype(np.float16),
                    "token": vocabulary.encode(example["text"]),
                }
                for name, array in arrays.items():
                    message.features.feature[f"{name}s"].bytes_list.value.append(array.tobytes())
                    message.features.feature[f"{name}_lengths"].int64_list.value.append(len(array))
                writer.write(message.SerializeToString())
    return paths


def tunings(paths: list[str], shapes: list[tuple[int, int, int]]) -> Iterator[tuple[str, str, Any]]:
    """(family, tuning, dataset) for buckets of these (rows, frames, mels), ascending in frames."""
    for readers in (None, 2):
        for buffer in (None, _READ_BUFFER):
            for calls in (None, 2, tf.data.AUTOTUNE):
                parallel = "AUTOTUNE" if calls == tf.data.AUTOTUNE else calls or 1
                tuning = f"{readers or 1} readers, {'1 MiB' if buffer else 'default'} buffer, {parallel} map calls"
                for family, batch in (
                    ("bucket_by_sequence_length", _bucketed),
                    ("decode after batching", _batched_raw),
                ):
                    records = tf.data.TFRecordDataset(paths, buffer_size=buffer, num_parallel_reads=readers)
                    dataset = batch(records.shuffle(_SHUFFLE_BUFFER), shapes, calls)
                    yield family, tuning, dataset.prefetch(tf.data.AUTOTUNE)


def _map(dataset: Any, function: Any, calls: int | None) -> Any:
    return dataset.map(function, num_parallel_calls=calls, deterministic=False if calls else None)


def _bucketed(records: Any, shapes: list[tuple[int, int, int]], calls: int | None) -> Any:
    """As TensorFlow's guide has it. It pads only to each batch's longest row, which is less work than fixed shapes."""

    def decode(record: Any) -> Any:
        example = tf.io.parse_single_example(record, _SCHEMA)
        example["features"] = tf.reshape(tf.io.decode_raw(example["features"], tf.float16), [-1, shapes[0][2]])
        example["tokens"] = tf.io.decode_raw(example["tokens"], tf.int32)
        return example

    return _map(records, decode, calls).bucket_by_sequence_length(
        lambda example: tf.cast(example["feature_lengths"], tf.int32),
        [frames + 1 for _, frames, _ in shapes[:-1]],
        [rows for rows, _, _ in shapes],
    )


def _batched_raw(records: Any, shapes: list[tuple[int, int, int]], calls: int | None) -> Any:
    """Off the beaten track: batch the undecoded strings, and let decode_raw do the padding."""
    rows, edges = (tf.constant([shape[axis] for shape in shapes], tf.int64) for axis in (0, 1))
    mels = shapes[0][2]

    def bucket_of(example: Any) -> Any:
        return tf.reduce_sum(tf.cast(example["feature_lengths"] > edges, tf.int64))

    def decode(batch: Any) -> Any:
        frames, tokens = (tf.cast(tf.reduce_max(batch[key]), tf.int32) for key in ("feature_lengths", "token_lengths"))
        flat = tf.io.decode_raw(batch["features"], tf.uint16, fixed_length=frames * mels * 2)
        batch["features"] = tf.reshape(tf.bitcast(flat, tf.float16), [-1, frames, mels])
        batch["tokens"] = tf.io.decode_raw(batch["tokens"], tf.int32, fixed_length=tokens * 4)
        return batch

    examples = _map(records, lambda record: tf.io.parse_single_example(record, _SCHEMA), calls)
    batches = examples.group_by_window(
        bucket_of, lambda bucket, window: window.batch(rows[bucket]), window_size_func=lambda bucket: rows[bucket]
    )
    return _map(batches, decode, calls)
