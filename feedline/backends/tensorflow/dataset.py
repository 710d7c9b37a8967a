"""A loader as a `tf.data.Dataset`. Large arrays become tensors without a copy.

This is the one way to a device that is not a `Backend`: tf.data accepts only host memory from Python, so the copy has
to be its own.
"""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from feedline.backends.selection import Selector
from feedline.backends.tensorflow.devices import HOST, distribute
from feedline.backends.tensorflow.graph import graph_batches
from feedline.backends.tensorflow.threads import calls, guard_iterators
from feedline.compat.tensorflow import map_inline, set_cardinality
from feedline.runtime.backend import Backend
from feedline.runtime.loader import Loader


def to_dataset(
    loader: Loader, selector: Selector, device: Any, *, in_graph: bool = False, backend: Backend | None = None
) -> Any:
    """`device` is what `devices.resolve` gave. A `backend` must deliver NumPy arrays."""
    specs = _tensor_specs(loader)
    distributed = isinstance(device, tf.distribute.Strategy)
    options = tf.data.Options()
    # The plan has already split the batch among ranks.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF

    def finish(batches: Any) -> Any:
        batches = map_inline(batches, selector.arrange) if selector.selects else batches
        return (batches.prefetch(loader.settings.prefetch) if in_graph else batches).with_options(options)

    with tf.device(HOST):
        if in_graph:
            batches = graph_batches(loader)
            batches = batches.map(lambda batch: {key: tf.ensure_shape(batch[key], specs[key].shape) for key in specs})
        else:
            batches = _from_loader(loader, specs, backend, hidden=device is not None)
            # Either would read ahead of the consumer on a thread of its own, so that an abandoned iterator could end
            # the epoch, and the garbage collector could free an iterator from the thread that its destructor waits for.
            options.experimental_optimization.inject_prefetch = False
            options.experimental_optimization.map_parallelization = False
            options.autotune.enabled = False
        if not distributed:
            dataset = finish(batches)
    if distributed:
        dataset = distribute(batches, finish, device, loader.rank, loader.settings.device_prefetch)
        set_cardinality(dataset, loader.steps)  # Else it counts each replica's slices.
        guard_iterators(dataset)
        return dataset
    if device is not None:
        # Anything after this, even options, would bring the batches back to the host.
        dataset = dataset.apply(tf.data.experimental.prefetch_to_device(device, loader.settings.device_prefetch))
        guard_iterators(dataset)
    if loader.steps:
        # Those stages lose the count, and without one Keras cuts every epoch to the length of a resumed first one.
        dataset.cardinality = functools.partial(tf.constant, loader.steps, tf.int64)
    return dataset


def _from_loader(loader: Loader, specs: dict[str, Any], backend: Backend | None, *, hidden: bool) -> Any:
    def fetch(step_and_start: Any) -> list[Any]:
        with calls:
            step, start = step_and_start.tolist()
            try:
                batch = loader.take_ahead(step, start, backend, hidden)
            except Exception as error:
                if calls.exiting:  # Nobody will see this batch of weight 0, but TensorFlow would log an error.
                    return [np.zeros(*loader.specs[0][key]) for key in specs]
                loader.failure = error
                raise
            return [batch[key] for key in specs]

    def to_batch(step_and_start: Any) -> dict[str, Any]:
        tensors = tf.numpy_function(fetch, [step_and_start], [spec.dtype for spec in specs.values()])
        for spec, tensor in zip(specs.values(), tensors, strict=True):
            tensor.set_shape(spec.shape)
        return dict(zip(specs, tensors, strict=True))

    return map_inline(_steps(loader), to_batch)


def _steps(loader: Loader) -> Any:
    """[step, first step of the loop], from wherever the loader stands when an iterator starts."""

    def begin() -> Any:
        with calls:
            loop = loader.next_loop()
            return np.stack([np.arange(loop.start, loop.stop), np.full(len(loop), loop.start)], axis=1)

    def whole_loop(_: Any) -> Any:
        steps = tf.numpy_function(begin, [], tf.int64)
        # This declared shape gives the dataset its cardinality, though a resumed epoch ends sooner.
        steps.set_shape([loader.steps, 2])
        return steps

    return tf.data.Dataset.range(1).map(whole_loop).unbatch()


def _tensor_specs(loader: Loader) -> dict[str, Any]:
    """A dimension is None where batches differ, so that one traced function serves them all."""
    specs = {}
    for key, first in loader.specs[0].items():
        sizes = zip(*(bucket[key].shape for bucket in loader.specs), strict=True)
        shape = [size[0] if len(set(size)) == 1 else None for size in sizes]
        if shape and loader.collator.plan.limit.last == "short":
            shape[0] = None
        specs[key] = tf.TensorSpec(shape, first.dtype)
    return specs
