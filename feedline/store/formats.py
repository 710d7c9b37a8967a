"""The shard formats by name, which is also their file extension.

A writer takes a path and writes one shard, whose examples all have the same labels, arrays and dtypes. It has `size`,
the bytes so far, `add(example)` and `close()`. Its `finish()` closes the file too, and returns each array's byte
offsets and the content of any sidecar files by suffix.
"""

from feedline.store.arrow import ArrowWriter
from feedline.store.tfrecord import TFRecordWriter

WRITERS: dict[str, type[ArrowWriter | TFRecordWriter]] = {"arrow": ArrowWriter, "tfrecord": TFRecordWriter}
