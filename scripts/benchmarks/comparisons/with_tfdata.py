"""tf.data, with the settings of TensorFlow's performance guide, on records in the form that suits it best."""

import functools
import io
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from comparisons.definitions import Variants
from comparisons.inputs import MELS, Inputs

Step = Callable[[Any], Any]

_FILES = 8
_SHUFFLE_BUFFER = 256
_SCHEMA = {
    "features": tf.io.FixedLenFeature([], tf.string),
    "tokens": tf.io.FixedLenFeature([], tf.string),
    "feature_lengths": tf.io.FixedLenFeature([], tf.int64),
    "token_lengths": tf.io.FixedLenFeature([], tf.int64),
}
_CALLS = {"1 call": None, "2 calls": 2, "AUTOTUNE": tf.data.AUTOTUNE}
_READERS = {"1 reader": {}, "1 reader with 1 MiB": {"buffer_size": 1 << 20}, "2 readers": {"num_parallel_reads": 2}}


def stored_features(inputs: Inputs, masked: bool = False) -> Variants:
    paths = _records(inputs, "features")
    buckets = inputs.buckets()
    mean = inputs.cached("mean.npy", lambda path: np.save(path, np.concatenate(_sample(inputs)).mean(0, np.float32)))
    mask = functools.partial(_masked, np.load(mean)) if masked else None

    def start(batch: Callable[..., Any], reader: dict[str, int], calls: int | None) -> Any:
        records = tf.data.TFRecordDataset(paths, **reader).repeat().shuffle(_SHUFFLE_BUFFER)
        batches = batch(records, buckets, calls)
        return (_map(batches, mask, calls) if mask else batches).prefetch(tf.data.AUTOTUNE)

    orders: dict[str, Callable[..., Any]] = {
        "bucket_by_sequence_length": functools.partial(_bucketed, _stored),
        "decode after batching": _batched_raw,
    }
    return {
        f"{order}, {reader}, {calls}": functools.partial(start, orders[order], _READERS[reader], _CALLS[calls])
        for order, reader, calls in itertools.product(orders, _READERS, _CALLS)
    }


def flac(inputs: Inputs) -> Variants:
    """TensorFlow has no FLAC decoder, and that of tensorflow-io is several times slower than soundfile."""
    import soundfile

    paths = _records(inputs, "flac")
    filters = np.load(inputs.cached("filters.npy", _save_filters))

    def log_mels(encoded: Any) -> Any:
        audio = tf.numpy_function(
            lambda data: soundfile.read(io.BytesIO(data), dtype="float32")[0], [encoded], tf.float32, stateful=False
        )
        spectra = tf.signal.stft(tf.pad(tf.reshape(audio, [-1]), [[200, 200]]), 400, 160, 512)
        power = tf.math.real(spectra) ** 2 + tf.math.imag(spectra) ** 2
        return tf.cast(tf.math.log(tf.maximum(power @ filters, 1e-10)), tf.float16)

    def start(calls: int | None) -> Any:
        records = tf.data.TFRecordDataset(paths).repeat().shuffle(_SHUFFLE_BUFFER)
        return _bucketed(log_mels, records, inputs.buckets(), calls).prefetch(tf.data.AUTOTUNE)

    return {f"soundfile and tf.signal, {name}": functools.partial(start, calls) for name, calls in _CALLS.items()}


def _sample(inputs: Inputs) -> list[Any]:
    return [features for features, _ in itertools.islice(inputs.utterances(), 100)]


def _save_filters(path: Path) -> None:
    from feedline.speech.config import FeatureSettings
    from feedline.speech.features.mel import mel_filters

    np.save(path, mel_filters(FeatureSettings()).T)


def _records(inputs: Inputs, content: str) -> list[str]:
    """Raw float16 or the FLAC files, and ready-made tokens."""

    def write(folder: Path) -> None:
        folder.mkdir()
        writers = [tf.io.TFRecordWriter(str(folder / f"{number}.tfrecord")) for number in range(_FILES)]
        files = sorted(inputs.corpus().glob("*.flac"))
        for (features, tokens), file, writer in zip(inputs.utterances(), files, itertools.cycle(writers)):
            message = tf.train.Example()
            fields = message.features.feature
            fields["features"].bytes_list.value.append(file.read_bytes() if content == "flac" else features.tobytes())
            fields["tokens"].bytes_list.value.append(tokens.tobytes())
            fields["feature_lengths"].int64_list.value.append(len(features))
            fields["token_lengths"].int64_list.value.append(len(tokens))
            writer.write(message.SerializeToString())
        for writer in writers:
            writer.close()

    return sorted(map(str, inputs.cached(f"tfdata-{content}", write).iterdir()))


def _map(dataset: Any, function: Step, calls: int | None) -> Any:
    return dataset.map(function, num_parallel_calls=calls, deterministic=False if calls else None)


def _stored(raw: Any) -> Any:
    return tf.reshape(tf.io.decode_raw(raw, tf.float16), [-1, MELS])


def _bucketed(features_of: Step, records: Any, buckets: list[tuple[int, int]], calls: int | None) -> Any:
    """As the guide has it. It pads only to each batch's longest row, which is less work than fixed shapes."""

    def decode(record: Any) -> Any:
        example = tf.io.parse_single_example(record, _SCHEMA)
        tokens = tf.io.decode_raw(example["tokens"], tf.int32)
        return example | {"features": features_of(example["features"]), "tokens": tokens}

    return _map(records, decode, calls).bucket_by_sequence_length(
        lambda example: tf.cast(example["feature_lengths"], tf.int32),
        [frames + 1 for _, frames in buckets[:-1]],
        [rows for rows, _ in buckets],
    )


def _batched_raw(records: Any, buckets: list[tuple[int, int]], calls: int | None) -> Any:
    """Not in the guide: batch the undecoded strings, and let decode_raw do the padding."""
    rows = tf.constant([count for count, _ in buckets], tf.int64)
    edges = tf.constant([frames for _, frames in buckets], tf.int64)

    def bucket_of(example: Any) -> Any:
        return tf.reduce_sum(tf.cast(example["feature_lengths"] > edges, tf.int64))

    def decode(batch: Any) -> Any:
        frames = tf.cast(tf.reduce_max(batch["feature_lengths"]), tf.int32)
        tokens = tf.cast(tf.reduce_max(batch["token_lengths"]), tf.int32)
        flat = tf.io.decode_raw(batch["features"], tf.uint16, fixed_length=frames * MELS * 2)
        return batch | {
            "features": tf.reshape(tf.bitcast(flat, tf.float16), [-1, frames, MELS]),
            "tokens": tf.io.decode_raw(batch["tokens"], tf.int32, fixed_length=tokens * 4),
        }

    examples = _map(records, lambda record: tf.io.parse_single_example(record, _SCHEMA), calls)
    batches = examples.group_by_window(
        bucket_of, lambda bucket, window: window.batch(rows[bucket]), window_size_func=lambda bucket: rows[bucket]
    )
    return _map(batches, decode, calls)


def _masked(mean: Any, batch: Any) -> Any:
    """SpecAugment with feedline's defaults, for a whole batch at once. Its bands run on through the padding."""
    features = tf.cast(batch["features"], tf.float32)
    lengths = tf.cast(batch["feature_lengths"], tf.float32)[:, None]

    def two_masks(size: Any, extent: Any, widest: Any) -> Any:
        draws = tf.random.uniform([2, tf.shape(lengths)[0], 2])
        widths = tf.floor(draws[0] * (widest + 1))
        past = tf.range(size, dtype=tf.float32) - tf.floor(draws[1] * (extent - widths + 1))[..., None]
        return tf.reduce_any((past >= 0) & (past < widths[..., None]), axis=1)

    spans = two_masks(tf.shape(features)[1], lengths, tf.minimum(100.0, tf.floor(0.2 * lengths)))
    return batch | {"features": tf.where(spans[:, :, None] | two_masks(MELS, MELS, 27)[:, None], mean, features)}
