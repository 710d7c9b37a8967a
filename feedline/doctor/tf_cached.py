"""A tf.data dataset that repeats a few batches, to time a step without its input."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from feedline.doctor.tensors import arrays


def cached_dataset(model: Any, batches: Sequence[Any], like: Any) -> Any:
    """Those batches without end, typed and placed as those of the dataset `like`, so that the same graph runs."""
    strategy = model.distribute_strategy
    if isinstance(like, tf.distribute.DistributedDataset):
        parts = [part for batch in batches for part in strategy.experimental_local_results(batch)]
        return strategy.distribute_datasets_from_function(lambda context: _cycle(parts))
    dataset = tf.data.experimental.from_variant(tf.data.experimental.to_variant(_cycle(batches)), like.element_spec)
    options = tf.data.Options()
    options.autotune.enabled = False  # Freeing an iterator would wait for the tuning thread, which sleeps for seconds.
    dataset = dataset.with_options(options)
    devices = {getattr(array, "backing_device", "CPU:0") for array in arrays(batches[0])}
    device = next((name for name in devices if not name.endswith("CPU:0")), None)
    return dataset.apply(tf.data.experimental.prefetch_to_device(device, 2)) if device else dataset


def _cycle(batches: Sequence[Any]) -> Any:
    with tf.device("CPU:0"):
        singles = map(tf.data.Dataset.from_tensors, batches)
        return functools.reduce(tf.data.Dataset.concatenate, singles).repeat()
