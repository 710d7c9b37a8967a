"""Speech rows from TFRecords, with TensorFlow's own operations."""

from typing import Any

import numpy as np
import tensorflow as tf

from feedline.compiled.floats import PCM_SCALE
from feedline.errors import ConfigError, SetupError, require_extra
from feedline.speech.collator import SpeechFeed
from feedline.speech.features.mel import POWER_FLOOR, hann_window, mel_filters

_FIRST_TENSORFLOW_WITHOUT_IO = (2, 18)


class SpeechGraph:
    """A `feedline.batch.GraphSource` whose items are whole records."""

    def __init__(self, feed: SpeechFeed) -> None:
        self._feed = feed
        self.store = feed.speech.store
        self.plan = feed.plan
        if self.plan.order.shortest_first:
            raise ConfigError(
                "in_graph=True reads shards from start to end, so it cannot do `shortest_first`. Remove it."
            )
        if feed.host_only:
            raise ConfigError(f"in_graph=True has no `{feed.host_only[0]}`. Remove that, or leave in_graph out.")
        self._tfio = _import_tfio(self.store.folder) if feed.speech.stored_as == "flac" else None
        self.buckets = np.full(len(self.store.index), -1)
        for number, bucket in enumerate(self.plan.buckets):
            self.buckets[bucket.members] = number
        self.item_bytes = int(feed.places.size.mean())
        self.filler = {feed.length_key: 1}
        if feed.tokens:
            # Shards hold only text, so the tokens travel inside the graph.
            self._tokens = tf.constant(feed.tokens.values)
            self._bounds = tf.constant(feed.tokens.bounds)

    def items(self, record: Any, row: Any) -> Any:
        return tf.data.Dataset.from_tensors(record)

    def decode(self, item: Any, row: Any) -> dict[str, Any]:
        feed = self._feed
        array = self._feed.speech.array
        values = self._values(tf.io.parse_single_example(item, {array: tf.io.FixedLenFeature([], tf.string)})[array])
        if len(feed.mean):
            values = (values - feed.mean) * feed.scale
        length = tf.shape(values)[0]
        for step in feed.augments:
            widest = tf.minimum(step.time_width, tf.cast(step.time_share * tf.cast(length, tf.float64), tf.int32))
            spans = _masked(step.time_masks, length, widest)
            bands = _masked(step.frequency_masks, len(feed.mask_fill), step.frequency_width)
            values = tf.where(spans[:, None] | bands, feed.mask_fill, values)
        decoded = {feed.key: tf.cast(values, feed.specs[0][feed.key].dtype), feed.length_key: length}
        if feed.tokens:
            tokens = tf.cast(self._tokens[self._bounds[row] : self._bounds[row + 1]], tf.int32)
            decoded |= {"tokens": tokens, "token_lengths": tf.size(tokens)}
        return decoded

    def _values(self, raw: Any) -> Any:
        settings = self._feed.speech.feature_settings
        if self._feed.speech.stored_as == "logmel":
            return tf.cast(tf.reshape(tf.io.decode_raw(raw, tf.float16), [-1, settings.width]), tf.float32)
        pcm = self._tfio.audio.decode_flac(raw, dtype=tf.int16) if self._tfio else tf.io.decode_raw(raw, tf.int16)
        audio = tf.cast(tf.reshape(pcm, [-1]), tf.float32) / PCM_SCALE
        if self._feed.waveform:
            return audio
        centred = tf.pad(audio, [[(settings.window + 1) // 2, settings.window // 2]])
        frames = tf.signal.frame(centred, settings.window, settings.hop) * hann_window(settings)
        spectra = tf.signal.rfft(frames, [settings.fft_size])
        power = tf.math.real(spectra) ** 2 + tf.math.imag(spectra) ** 2
        return tf.math.log(tf.maximum(power @ mel_filters(settings).T, POWER_FLOOR))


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
