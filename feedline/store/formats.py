"""The shard formats by name, which is also their file extension."""

from feedline.store.arrow import ArrowWriter
from feedline.store.example import ShardWriter
from feedline.store.tfrecord import TFRecordWriter

WRITERS: dict[str, type[ShardWriter]] = {"arrow": ArrowWriter, "tfrecord": TFRecordWriter}
