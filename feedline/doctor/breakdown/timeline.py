"""Records which part of a step is running at each moment."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

REST = "other Python"
"""The part for the time outside all layers, gradients, optimisers and operations of a framework."""
BACKWARD = "backward pass"
OPTIMIZER = "optimizer"


class Activity(NamedTuple):
    owner: str | int
    """The name of a part, or the `id` of a layer, which is named afterwards."""
    backward: bool = False


class ActivitySpan(NamedTuple):
    """Its times are those of `time.perf_counter`."""

    start: float
    end: float
    activity: Activity


OUTSIDE = Activity(REST)
GRADIENTS = Activity(BACKWARD, backward=True)
UPDATE = Activity(OPTIMIZER)
LOSS = Activity("loss")
UNNAMED = Activity("other operations")
GRAPH = Activity("TensorFlow graph")
"""A call of a `tf.function`, whose time goes to its operations as far as the profiler shows them."""
OVERHEAD = Activity("measuring")
"""The doctor's own work, which is left out of the step."""


def gradient_of(forward: Activity) -> Activity:
    """The backward pass of what that activity computed."""
    has_owner = forward not in (OUTSIDE, OVERHEAD, UPDATE, UNNAMED, GRAPH)
    return Activity(forward.owner, backward=True) if has_owner else GRADIENTS


class Timeline:
    """A stack of activities. Time counts only for the innermost."""

    def __init__(self) -> None:
        self.stack = [OUTSIDE]
        self.changes = [(time.perf_counter(), OUTSIDE)]
        self.before_change: list[Callable[[], None]] = []

    @property
    def current(self) -> Activity:
        return self.stack[-1]

    def enter(self, activity: Activity) -> None:
        self.stack.append(activity)
        self._note()

    def leave(self) -> None:
        # A trainer may pause between steps inside a call that began before the recording did.
        if len(self.stack) > 1:
            self.stack.pop()
            self._note()

    @contextlib.contextmanager
    def during(self, activity: Activity) -> Iterator[None]:
        self.enter(activity)
        try:
            yield
        finally:
            self.leave()

    def switch(self, activity: Activity) -> None:
        self.stack[-1] = activity
        self._note()

    def spans(self) -> Iterator[ActivitySpan]:
        for (start, activity), (end, _) in zip(self.changes, self.changes[1:], strict=False):
            yield ActivitySpan(start, end, activity)

    def _note(self) -> None:
        if self.current != self.changes[-1][1]:
            for callback in self.before_change:
                callback()
            self.changes.append((time.perf_counter(), self.current))
