"""Speech rows from TFRecords, with TensorFlow's own operations."""

from typing import Any

import tensorflow as tf

from feedline.batch import Ops
from feedline.errors import SetupError, require_extra
from feedline.speech.collator import SpeechCollator

_FIRST_TENSORFLOW_WITHOUT_IO = (2, 18)


class SpeechGraphDecoder:
    """A `GraphDecoder` whose items are whole records."""

    def __init__(self, collator: SpeechCollator, ops: Ops) -> None:
        self._collator = collator
        self._ops = ops
        self._tfio = _import_tfio(collator.store.folder) if collator.speech.stored_as == "flac" else None
        self.item_bytes = int(collator.store.index.byte_ranges(collator.speech.array).size.mean())
        self.filler = {collator.length_key: 1}
        if collator.tokens:
            # Shards hold only text, so the tokens travel inside the graph.
            self._tokens = tf.constant(collator.tokens.values)
            self._bounds = tf.constant(collator.tokens.bounds)

    def items(self, record: Any, row: Any) -> Any:
        return tf.data.Dataset.from_tensors(record)

    def decode(self, item: Any, row: Any) -> dict[str, Any]:
        collator = self._collator
        array = collator.speech.array
        raw = tf.io.parse_single_example(item, {array: tf.io.FixedLenFeature([], tf.string)})[array]
        values = collator.on_device.unmasked(self._ops, self._stored_values(raw))
        length = tf.shape(values)[0]
        fill = collator.on_device.mask_fill
        for step in collator.spec_augments:
            widest = tf.minimum(step.time_width, tf.cast(step.time_share * tf.cast(length, tf.float64), tf.int32))
            spans = _masked(step.time_masks, length, widest)
            bands = _masked(step.frequency_masks, len(fill), step.frequency_width)
            values = tf.where(spans[:, None] | bands, fill, values)
        decoded = {collator.key: tf.cast(values, collator.specs[0][collator.key].dtype), collator.length_key: length}
        if collator.tokens:
            tokens = tf.cast(self._tokens[self._bounds[row] : self._bounds[row + 1]], tf.int32)
            decoded |= {"tokens": tokens, "token_lengths": tf.size(tokens)}
        return decoded

    def _stored_values(self, raw: Any) -> Any:
        if self._collator.speech.stored_as == "logmel":
            return tf.reshape(tf.io.decode_raw(raw, tf.float16), [-1, self._collator.speech.feature_settings.width])
        pcm = self._tfio.audio.decode_flac(raw, dtype=tf.int16) if self._tfio else tf.io.decode_raw(raw, tf.int16)
        return tf.reshape(pcm, [-1])


def _masked(count: int, extent: Any, widest: Any) -> Any:
    """Which of `extent` places lie in one of `count` random spans."""
    widths = tf.random.uniform([count, 1], 0, tf.minimum(widest, extent) + 1, tf.int32)
    starts = tf.random.uniform([count, 1], 0, tf.int32.max, tf.int32) % (extent - widths + 1)
    return tf.reduce_any((tf.range(extent) >= starts) & (tf.range(extent) < starts + widths), axis=0)


def _import_tfio(folder: object) -> Any:
    purpose = f"{folder} stores FLAC, and decoding that with in_graph=True"
    if tuple(map(int, tf.__version__.split(".")[:2])) >= _FIRST_TENSORFLOW_WITHOUT_IO:
        raise SetupError(
            f"{purpose} needs tensorflow-io, whose last release does not load beside TensorFlow {tf.__version__}. "
            "Preprocess with `store: pcm` or `store: logmel`, or run pip install 'feedline[tfio]' in an environment "
            "of its own, which brings TensorFlow 2.16."
        )
    require_extra("tfio", "tensorflow_io", purpose)
    import tensorflow_io

    return tensorflow_io
