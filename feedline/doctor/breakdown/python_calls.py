"""Puts the layers, gradients and optimisers of Keras, TensorFlow and JAX on a timeline, as Python calls them.

These frameworks have no hooks. A trace function sees the same calls, and changes no object of theirs or the user's.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any

from feedline.compat import jax as jax_compat
from feedline.compat import profilers
from feedline.doctor.breakdown import names
from feedline.doctor.breakdown.owners import Owners, is_optimizer_library
from feedline.doctor.breakdown.timeline import (
    GRADIENTS,
    GRAPH,
    LOSS,
    OUTSIDE,
    OVERHEAD,
    UPDATE,
    Activity,
    Timeline,
    gradient_of,
)
from feedline.doctor.user_code import is_users

_FRAMEWORKS = {"tensorflow", "keras", "jax", "flax", "haiku", "equinox", "optax"}

_Handler = Callable[[FrameType], Activity | None]


class PythonCalls:
    def __init__(self, timeline: Timeline, owners: Owners) -> None:
        self.graphs: dict[int, Any] = {}
        """The TensorFlow graphs that were called."""
        self._timeline = timeline
        self._owners = owners
        self._earlier_trace = sys.gettrace()
        self._seen_any = False
        # By `id`, since hashing a code object is slow. Keeping the object keeps its id from being used again.
        self._handlers: dict[int, tuple[_Handler | None, CodeType]] = {}
        self._undecided = {OUTSIDE}
        """The activities that a more exact one may interrupt."""
        self._operations: dict[int, tuple[Activity, Any]] = {}
        self._custom_gradients: dict[Any, Activity] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if "jax" in sys.modules and jax_compat.has_started():
                self._timeline.before_change.append(self._wait_for_jax)
            if "tensorflow" in sys.modules:
                stack.enter_context(profilers.after_tensorflow_operations(self._note_operation))
            if _FRAMEWORKS & sys.modules.keys():
                sys.settrace(self._on_call)
                stack.callback(sys.settrace, self._earlier_trace)
            yield

    def stop_if_idle(self) -> None:
        """Tracing slows Python down, so it ends if a whole step has called none of these frameworks."""
        if not self._seen_any:
            sys.settrace(self._earlier_trace)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        try:
            handler, _ = self._handlers[id(code)]
        except KeyError:
            handler = self._handler_for(code)
            self._handlers[id(code)] = (handler, code)
        if handler is None or (activity := handler(frame)) is None:
            return None
        self._seen_any = True
        self._timeline.enter(activity)
        frame.f_trace_lines = False
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "return":
            self._timeline.leave()
            frame.f_trace = None  # A generator's frame is called again, and need not be entered then.

    def _handler_for(self, code: CodeType) -> _Handler | None:
        by_role: dict[str | None, _Handler] = {
            "backward": lambda frame: self._timeline.current if self._timeline.current.backward else GRADIENTS,
            "optimizer": lambda frame: UPDATE,
            "tf_gradient": self._tensorflow_gradient,
            "tf_record": self._note_custom_gradient,
            "tf_custom_gradient": lambda frame: self._custom_gradients.pop(profilers.custom_gradient_in(frame), None),
            "tf_graph": self._graph,
            "jax_equation": self._jax_equation,
        }
        if handler := by_role.get(profilers.role_of(code)):
            return handler
        if code.co_name == "__call__" and code.co_argcount:
            return lambda frame: self._layer(frame) or (self._line(frame) if _in_framework(code.co_filename) else None)
        if is_optimizer_library(code.co_filename) and "optax" in code.co_filename:
            return lambda frame: UPDATE if self._timeline.current in self._undecided else None
        return self._line if _in_framework(code.co_filename) else None

    def _layer(self, frame: FrameType) -> Activity | None:
        current = self._timeline.current
        if self._owners.is_whole(current):
            return None
        called = frame.f_locals.get(frame.f_code.co_varnames[0])
        keras = sys.modules.get("keras")
        tf = sys.modules.get("tensorflow")
        if (keras and issubclass(type(called), keras.Layer)) or (tf and issubclass(type(called), tf.Module)):
            return self._owners.of_layer(called)._replace(backward=current.backward)
        return LOSS if keras and issubclass(type(called), keras.Loss) else None

    def _line(self, frame: FrameType) -> Activity | None:
        """The user's line, if that has called the framework outside all layers."""
        if self._timeline.stack[-1] not in self._undecided:
            return None
        caller = frame.f_back
        if not caller or not is_users(caller.f_code.co_filename):
            return None
        line = Activity(str(names.users_line([(caller.f_code.co_name, caller.f_code.co_filename, caller.f_lineno)])))
        self._undecided.add(line)
        return line

    def _graph(self, frame: FrameType) -> Activity | None:
        current = self._timeline.current
        if self._owners.is_whole(current) or current == UPDATE:
            return None
        graph = profilers.called_graph(frame)
        self.graphs[id(graph)] = graph
        return GRAPH

    def _note_operation(self, attributes: Any) -> None:
        if not self._timeline.current.backward:
            self._operations[id(attributes)] = (self._timeline.current, attributes)

    def _tensorflow_gradient(self, frame: FrameType) -> Activity | None:
        noted = self._operations.pop(id(profilers.forward_attributes(frame)), None)
        return gradient_of(noted[0]) if noted else None

    def _note_custom_gradient(self, frame: FrameType) -> None:
        if function := profilers.custom_gradient_in(frame.f_back):
            self._custom_gradients[function] = gradient_of(self._timeline.current)

    def _jax_equation(self, frame: FrameType) -> None:
        # The equations of a loop's body have lost the scopes around the loop.
        if self._timeline.current.backward and not self._timeline.stack[-2].backward:
            with self._timeline.during(OVERHEAD):
                path, frames = profilers.equation_source(frame)
                activity = gradient_of(self._owners.of_jax(f"{path}/", frames))
            self._timeline.switch(activity)

    def _wait_for_jax(self) -> None:
        """JAX returns before an operation has run, which would then count for whatever comes next."""
        if self._seen_any:
            for array in sys.modules["jax"].live_arrays():
                if not array.is_deleted():
                    array.block_until_ready()


@functools.cache
def _in_framework(filename: str) -> bool:
    return bool(_FRAMEWORKS & set(PurePath(filename).parts)) and not is_users(filename)
