"""Keeps tf.data's threads, which call into Python, from hanging the process."""

import atexit
import threading
import time
import weakref
from collections import deque
from typing import Any

import tensorflow as tf

from feedline.runtime.prefetch import stop_all

_QUIET_SECONDS = 0.05
_EXIT_SECONDS = 5.0


class _Calls:
    """Counts tf.data's calls into Python. One that is in flight when the interpreter shuts down hangs the exit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_flight = 0
        self._last = 0.0
        self.exiting = False

    def __enter__(self) -> None:
        with self._lock:
            self._in_flight += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._in_flight -= 1
            self._last = time.monotonic()

    def drain(self) -> None:
        """Make every call return at once, then wait until tf.data has filled its buffers."""
        self.exiting = True
        stop_all()
        self._last = time.monotonic()  # A call that still waits for the GIL has not been counted yet.
        deadline = self._last + _EXIT_SECONDS
        while (now := time.monotonic()) < deadline and (self._in_flight or now < self._last + _QUIET_SECONDS):
            time.sleep(_QUIET_SECONDS / 10)


calls = _Calls()
atexit.register(calls.drain)


_resources: dict[int, tuple[weakref.ref[Any], dict[str, Any]]] = {}
_abandoned = deque[weakref.ref[Any]]()


def guard_iterators(dataset: Any) -> None:
    """For a dataset that reads ahead: free an abandoned iterator when the next is made, and never in a collection.

    Its destructor waits for its thread, which waits for a prefetch thread, and the collector may be running on either.
    """

    class Guarded(type(dataset)):  # type: ignore[misc]
        def __iter__(self) -> Any:
            while _abandoned:
                del _resources[id(_abandoned.pop())]
            iterator = super().__iter__()
            if tf.executing_eagerly():
                watch = weakref.ref(iterator, _abandoned.append)
                _resources[id(watch)] = watch, dict(vars(iterator))
            return iterator

    dataset.__class__ = Guarded
