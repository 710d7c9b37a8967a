"""A loader as a `tf.data.Dataset`. Large arrays become tensors without a copy.

This is the one way to a device that is not a `Backend`: tf.data accepts only host memory from Python, so the copy has
to be its own.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from feedline.backends.selection import Selector
from feedline.backends.tensorflow.devices import HOST, distribute
from feedline.backends.tensorflow.graph import graph_batches
from feedline.backends.tensorflow.iterators import Stages, watch
from feedline.backends.tensorflow.loops import Loops
from feedline.backends.tensorflow.pinned import PinnedHost, cuda_number
from feedline.backends.tensorflow.threads import calls
from feedline.compat.tensorflow import map_inline, set_cardinality
from feedline.runtime.backend import Backend
from feedline.runtime.loader import Loader


def to_dataset(
    loader: Loader, selector: Selector, device: Any, *, in_graph: bool = False, backend: Backend | None = None
) -> Any:
    """`device` is what `devices.resolve` gave. A `backend` must deliver NumPy arrays."""
    specs = _tensor_specs(loader)
    distributed = isinstance(device, tf.distribute.Strategy)
    if backend is None and (gpu := cuda_number(device)) is not None:
        backend = PinnedHost(gpu)
    loops = Loops(loader, backend, hidden=device is not None)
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
            batches = _from_loader(loops, specs)
            # Either would read ahead of the consumer on a thread of its own, so that an abandoned iterator could end
            # the epoch, and the garbage collector could free an iterator from the thread that its destructor waits for.
            options.experimental_optimization.inject_prefetch = False
            options.experimental_optimization.map_parallelization = False
        if not distributed:
            dataset = finish(batches)
    if distributed:
        dataset = distribute(batches, finish, device, loader.rank, loader.settings.device_prefetch)
        set_cardinality(dataset, loader.steps)  # Else it counts each replica's slices.
    elif device is not None:
        # Anything after this, even options, would bring the batches back to the host.
        dataset = dataset.apply(tf.data.experimental.prefetch_to_device(device, loader.settings.device_prefetch))
    if loader.steps and not distributed:
        # Those stages lose the count, and without one Keras cuts every epoch to the length of a resumed first one.
        dataset.cardinality = functools.partial(tf.constant, loader.steps, tf.int64)
    return dataset if in_graph else watch(dataset, loops, Stages(reads_ahead=device is not None))


def _from_loader(loops: Loops, specs: dict[str, Any]) -> Any:
    # Before 2.22 TensorFlow keeps these functions for ever, so it is the dataset that keeps the loader alive. One that
    # is made inside a tf.function is gone by the time it runs.
    find: Callable[[], Any] = weakref.ref(loops) if tf.executing_eagerly() else lambda: loops
    filler = [loops.loader.specs[0][key] for key in specs]

    def begin() -> Any:
        with calls:
            number, steps = find().begin()
            return np.stack([np.arange(steps.start, steps.stop), np.full(len(steps), number)], axis=1)

    def fetch(step_and_loop: Any) -> list[Any]:
        with calls:
            try:
                batch = find().take(*step_and_loop.tolist())
            except Exception:
                if calls.exiting:  # Nobody will see this batch of weight 0, but TensorFlow would log an error.
                    return [np.zeros(*spec) for spec in filler]
                raise
            return [batch[key] for key in specs]

    def to_batch(step_and_loop: Any) -> dict[str, Any]:
        tensors = tf.numpy_function(fetch, [step_and_loop], [spec.dtype for spec in specs.values()])
        for spec, tensor in zip(specs.values(), tensors, strict=True):
            tensor.set_shape(spec.shape)
        return dict(zip(specs, tensors, strict=True))

    return map_inline(_steps(begin, loops.loader.steps), to_batch)


def _steps(begin: Callable[[], Any], count: int | None) -> Any:
    """[step, number of the loop], from wherever the loader stands when an iterator starts."""

    def whole_loop(_: Any) -> Any:
        steps = tf.numpy_function(begin, [], tf.int64)
        # This declared shape gives the dataset its cardinality, though a resumed epoch ends sooner.
        steps.set_shape([count, 2])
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
        if key in loader.collator.trimmed:
            shape[1] = None
        specs[key] = tf.TensorSpec(shape, first.dtype)
    return specs
