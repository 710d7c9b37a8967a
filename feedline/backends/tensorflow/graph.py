"""Batches from TFRecord shards in a graph with no Python in it. They have the plan's buckets, but not its order."""

from typing import Any

import numpy as np
import tensorflow as tf

from feedline.backends.tensorflow.ops import TensorFlowOps
from feedline.batch import ArraySpec, Collator, GraphDecoder
from feedline.errors import ConfigError
from feedline.kind import kind_of
from feedline.plan.order import STEP_ORDER, epoch_key
from feedline.plan.plan import Plan
from feedline.runtime.fields import FieldsCollator
from feedline.runtime.loader import Loader
from feedline.store.checksums import BLOCK_BYTES

_SHUFFLE_BYTES = 256_000_000
_SHARDS_AT_ONCE = 4
_READ_BUFFER_BYTES = 4 << 20


def graph_batches(loader: Loader) -> Any:
    """Every rank reads all shards in one order and decodes only its own rows, so ranks agree on steps and shapes."""
    collator = loader.collator
    if not loader.steps:
        raise ConfigError("a replay changes as it is filled, so it cannot run in a graph. Leave in_graph out.")
    order_keys = ("mix", "shuffle_window", "shard_groups", "balance", "shortest_first")
    orders = loader.settings.changed(*order_keys) if loader.resumable else []
    last = [f"batch.last: {loader.settings.batch.last}"] if loader.settings.batch.changed("last") else []
    if refused := [*orders, *last, *collator.not_in_graph]:
        raise ConfigError(
            f"in_graph=True cannot do `{refused[0]}`. Remove that from the config, or leave in_graph out."
        )
    fields = {}
    if isinstance(collator, FieldsCollator):
        fields = {name: tf.constant(column) for name, column in collator.columns.items()}
        collator = collator.inner
    decoder = kind_of(collator.store).graph_decoder(collator, TensorFlowOps())
    epoch = loader.position // loader.steps
    if collator.store.manifest.format != "tfrecord":
        raise ConfigError(
            f"{collator.store.folder} has Arrow shards, which TensorFlow's graph cannot read. "
            "Preprocess with `format: tfrecord`, or leave in_graph out."
        )
    reader = _RecordReader(
        collator, decoder, seed=int(epoch_key(collator.plan.order.seed, epoch, STEP_ORDER)) % (2**31 - 1)
    )
    batcher = _Batcher(collator.plan, decoder, fields, loader.specs)

    @tf.function(autograph=False)  # type: ignore[untyped-decorator]
    def build() -> Any:
        # A global seed would enter the shuffles, and differs among ranks in many scripts.
        tf.compat.v1.get_default_graph().seed = None
        return batcher.batches(reader.items(), reader.buckets)

    return build()


class _RecordReader:
    def __init__(self, collator: Collator, decoder: GraphDecoder, seed: int) -> None:
        self._plan = collator.plan
        self._decoder = decoder
        self._seed = seed
        store = collator.store
        buckets = np.full(len(store.index), -1)  # Stays -1 for the examples that the plan leaves out.
        for number, bucket in enumerate(collator.plan.buckets):
            buckets[collator.dataset_rows(bucket.members)] = number
        places = store.index.byte_ranges(next(iter(store.manifest.arrays)))
        in_file_order = np.lexsort((places.offset, places.shard))
        used = np.unique(places.shard[buckets >= 0])
        store.keep_cached(np.flatnonzero(np.isin(store.index.numbers("shard"), used)))
        self._paths = [str(store.local_paths[shard]) for shard in used]
        self._firsts = np.searchsorted(places.shard[in_file_order], used)
        self._counts = np.array([store.manifest.shards[shard].examples for shard in used], np.int64)
        # TensorFlow checks each record against its own CRC, which a sound file in another's place would pass.
        for row in in_file_order[self._firsts].tolist():
            for array in store.manifest.arrays:
                size = min(store.index.value(f"{array}_bytes", row), BLOCK_BYTES)
                store.read_bytes(np.empty(size, np.uint8), array, row, 0)
        self._rows = tf.constant(in_file_order)
        self.buckets = tf.constant(buckets)

    def items(self) -> Any:
        """(item, row of the dataset)"""
        shards = tf.data.Dataset.from_tensor_slices((self._paths, self._firsts, self._counts))
        if not self._plan.order.shuffle:
            return shards.flat_map(self._read)
        shards = shards.shuffle(len(self._paths), self._seed)
        items = shards.interleave(self._read, _SHARDS_AT_ONCE, num_parallel_calls=_SHARDS_AT_ONCE, deterministic=True)
        return items.shuffle(
            min(_SHUFFLE_BYTES // max(self._decoder.item_bytes, 1) + 1, self._plan.count), self._seed + 1
        )

    def _read(self, path: Any, first: Any, count: Any) -> Any:
        def items(place: Any, record: Any) -> Any:
            row = self._rows[place]
            return self._decoder.items(record, row).map(lambda item: (item, row))

        records = tf.data.TFRecordDataset(path, buffer_size=_READ_BUFFER_BYTES)
        # A file that was cut short between two records would end without a word.
        records = records.apply(tf.data.experimental.assert_cardinality(count)).enumerate(first)
        return records.filter(lambda place, _: self.buckets[self._rows[place]] >= 0).flat_map(items)


class _Batcher:
    def __init__(
        self, plan: Plan, decoder: GraphDecoder, fields: dict[str, Any], specs: list[dict[str, ArraySpec]]
    ) -> None:
        self._rank = plan.rank
        self._fields = fields
        self._decoder = decoder
        self._specs = specs[0]
        self._global_rows = tf.constant([bucket.global_rows for bucket in plan.buckets], tf.int64)
        keys = specs[0].keys() - {"global_weight"}
        self._shapes = {key: tf.constant([each[key].shape for each in specs], tf.int64) for key in sorted(keys)}

    def batches(self, items: Any, buckets: Any) -> Any:
        # Under a tf.data service, group_by_window hides a worker's share of the shards from the shuffles before it, so
        # that every worker reads them all. A zip holds on to that share.
        groups = tf.data.Dataset.zip(items).group_by_window(
            lambda item, row: buckets[row],
            lambda bucket, window: window.batch(self._global_rows[bucket]),
            window_size_func=lambda bucket: self._global_rows[bucket],
        )
        return groups.interleave(
            lambda items, rows: self._batch(items, rows, buckets[rows[0]]),
            num_parallel_calls=tf.data.AUTOTUNE,
            deterministic=True,
        )

    def _batch(self, items: Any, rows: Any, bucket: Any) -> Any:
        def decode(item: Any, row: Any) -> dict[str, Any]:
            fields = {name: column[row] for name, column in self._fields.items()}
            return self._decoder.decode(item, row) | fields | {"index": row, "weight": tf.constant(1.0)}

        mine = tf.data.Dataset.from_tensor_slices((items, rows)).shard(self._rank.world_size, self._rank.number)
        shapes = {key: each[bucket] for key, each in self._shapes.items()}
        count = shapes["index"][0]
        filled = mine.map(decode).concatenate(tf.data.Dataset.from_tensors(self._filler()).repeat()).take(count)
        batch = filled.padded_batch(count, {key: shape[1:] for key, shape in shapes.items()})
        return batch.map(lambda arrays: arrays | {"global_weight": tf.cast(tf.size(rows), tf.float32)})

    def _filler(self) -> dict[str, Any]:
        """Arrays are empty, and padding fills them with zeros."""
        given = self._decoder.filler | {"index": -1}
        return {
            key: np.asarray(given.get(key, np.zeros([0] * (len(self._specs[key].shape) - 1))), self._specs[key].dtype)
            for key in self._shapes
        }
