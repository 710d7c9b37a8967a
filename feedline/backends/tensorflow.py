"""A stream as a `tf.data.Dataset`. Large arrays become tensors without a copy."""

import atexit
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from feedline.errors import ConfigError
from feedline.runtime.prefetch import stop_all
from feedline.runtime.stream import Stream
from feedline.wording import nearest

Selection = str | Sequence[str] | Mapping[str, str]

_QUIET_SECONDS = 0.05
_EXIT_SECONDS = 5.0


class _Calls:
    """Counts tf.data's calls into Python. One that is in flight when the interpreter shuts down hangs the exit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_flight = 0
        self._last = 0.0

    def __enter__(self) -> None:
        with self._lock:
            self._in_flight += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._in_flight -= 1
            self._last = time.monotonic()

    def drain(self) -> None:
        """Make every call fail at once, then wait until tf.data has filled its buffers with those failures."""
        stop_all()
        deadline = time.monotonic() + _EXIT_SECONDS
        while (now := time.monotonic()) < deadline and (self._in_flight or now < self._last + _QUIET_SECONDS):
            time.sleep(_QUIET_SECONDS / 10)


_calls = _Calls()
atexit.register(_calls.drain)


def to_dataset(stream: Stream, x: Selection | None, y: Selection | None) -> Any:
    specs = _tensor_specs(stream)
    layout = _layout(list(specs), x, y)
    keys = list(dict.fromkeys(tf.nest.flatten(layout)))

    def fetch(step_and_start: Any) -> list[Any]:
        with _calls:
            batch = _take(stream, *step_and_start.tolist())
            return [batch[key] for key in keys]

    def to_element(step_and_start: Any) -> Any:
        tensors = tf.numpy_function(fetch, [step_and_start], [specs[key].dtype for key in keys])
        for key, tensor in zip(keys, tensors, strict=True):
            tensor.set_shape(specs[key].shape)
        return tf.nest.map_structure(dict(zip(keys, tensors, strict=True)).__getitem__, layout)

    options = tf.data.Options()
    # The plan has already split the batch among ranks.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    # Either would read ahead of the consumer on a thread of its own, so that an abandoned iterator could end the
    # epoch, and the garbage collector could free an iterator from the very thread that its destructor waits for.
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    options.autotune.enabled = False
    return _steps(stream).map(to_element).with_options(options)


def _steps(stream: Stream) -> Any:
    """[step, first step of the loop], from wherever the stream stands when an iterator starts."""

    def begin() -> Any:
        with _calls:
            loop = stream.next_loop()
            return np.stack([np.arange(loop.start, loop.stop), np.full(len(loop), loop.start)], axis=1)

    def whole_loop(_: Any) -> Any:
        steps = tf.numpy_function(begin, [], tf.int64)
        # This declared shape gives the dataset its cardinality, though a resumed epoch ends sooner. With an unknown
        # cardinality, Keras would cut every later epoch to the length of that first one.
        steps.set_shape([stream.steps, 2])
        return steps

    return tf.data.Dataset.range(1).map(whole_loop).unbatch()


def _take(stream: Stream, step: int, start: int) -> Mapping[str, Any]:
    try:
        return stream.hand_over(step, start)
    except Exception as error:
        stream.failure = error
        raise


def _tensor_specs(stream: Stream) -> dict[str, Any]:
    """A dimension is None where buckets differ, so that one traced function serves them all."""
    specs = {}
    for key, first in stream.specs[0].items():
        sizes = zip(*(bucket[key].shape for bucket in stream.specs), strict=True)
        specs[key] = tf.TensorSpec([size[0] if len(set(size)) == 1 else None for size in sizes], first.dtype)
    return specs


def _layout(keys: list[str], x: Selection | None, y: Selection | None) -> Any:
    """The element's structure, with a key of the batch in the place of each tensor."""
    if x is None:
        if y is not None:
            raise ConfigError("as_tf: y needs x; say which keys of the batch are the model's input")
        return {key: key for key in keys}
    parts = [_structure(selection) for selection in (x, y) if selection is not None]
    for key in tf.nest.flatten(parts):
        if key not in keys:
            hint = f" Did you mean {match!r}?" if (match := nearest(str(key), keys)) else ""
            raise ConfigError(f"as_tf: batches have no key {key!r}; they have {', '.join(keys)}.{hint}")
    # The weight keeps filler rows out of the loss.
    return tuple(parts) if y is None else (*parts, "weight")


def _structure(selection: Selection) -> Any:
    if isinstance(selection, str):
        return selection
    return dict(selection) if isinstance(selection, Mapping) else tuple(selection)
