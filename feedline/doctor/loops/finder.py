"""Decides which of a running script's loops is the training loop, and stops the script between two of its steps."""

import ast
import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from feedline.doctor.loops.events import Event, Events
from feedline.doctor.loops.syntax import LoopSyntax, calls_next, loops_around, loops_in, names_assigned
from feedline.doctor.tensors import arrays
from feedline.doctor.user_code import callers, is_users, users_line
from feedline.errors import ConfigError, FeedlineError

# So many gradients with no optimizer's step are not being accumulated.
_MAX_ACCUMULATED = 256
# So many steps, with no loop of the script's coming round, are those of a library's own loop.
_MAX_HIDDEN_STEPS = 300
# Likewise with no loop of the script's around them. A few may only warm up.
_MAX_STEPS_OUTSIDE_LOOPS = 24
_MAX_WARM_UP_STEPS = 5
_MAX_PARTS = 16

HOW_TO_MARK = (
    "Mark its training loop with `feedline doctor --loop LINE SCRIPT`, or call feedline.diagnose(step, data) in it, "
    "with a function that takes one batch."
)


class RunningLoop(NamedTuple):
    frame: FrameType
    syntax: LoopSyntax
    is_repeated: bool
    """Whether another loop is around it, as one over epochs is."""


class LoopFinder:
    """The training loop is the innermost one, in the user's own files, that holds both a gradient and its update."""

    def __init__(
        self,
        events: Events,
        *,
        training: Callable[[], None],
        found: Callable[[], None],
        between_steps: Callable[[RunningLoop], NoReturn],
        fail: Callable[[FeedlineError], NoReturn],
    ) -> None:
        """`training` is called at any step, `found` in the loop's first, and `between_steps` after that one."""
        self._training = training
        self._events = events
        self._found = found
        self._between_steps = between_steps
        self._fail = fail
        self._around_gradient: list[RunningLoop] = []
        self._gradients = 0
        self._steps = 0
        self._chosen = False

    def watch(self) -> None:
        self._events.listen(self._on_event)

    def watch_for(self, marked: LoopSyntax) -> None:
        """Takes that loop, whatever it does. Only the frames that may hold it are traced line by line."""
        body = range(marked.node.body[0].lineno, marked.lines.stop)

        def on_call(frame: FrameType, event: str, argument: Any) -> Any:
            code = frame.f_code
            may_hold = os.path.abspath(code.co_filename) == marked.filename and any(
                line in body for *_, line in code.co_lines()
            )
            return on_line if may_hold else None

        def on_line(frame: FrameType, event: str, argument: Any) -> Any:
            if event != "line" or frame.f_lineno not in body:
                return on_line
            self._choose(RunningLoop(frame, marked, is_repeated=len(_running_loops()) > 1))
            return frame.f_trace

        sys.settrace(on_call)

    def _on_event(self, event: Event) -> None:
        self._gradients = 0 if event.is_update else self._gradients + 1
        if 0 < self._gradients < _MAX_ACCUMULATED and self._expects_update(event):
            self._around_gradient = [] if self._chosen else _running_loops()
            if self._around_gradient and self._events.has_torch_optimizer:
                self._training()  # A loop that accumulates gradients may save before its first update.
            return
        self._gradients = 0
        loops = [] if self._chosen else _training_loops(_running_loops())
        # A Keras script may try a gradient, and then write its data, before its `fit`.
        if not self._chosen and (event.is_update or "keras" not in sys.modules):
            self._training()
        if loops:
            self._choose(next((loop for loop in loops if loop in self._around_gradient), loops[0]))
            return
        self._steps += 1
        if self._steps > (_MAX_HIDDEN_STEPS if self._chosen else _MAX_STEPS_OUTSIDE_LOOPS):
            cause = f"{users_line()} trains in a loop that the doctor cannot reach, such as that of a library"
            self._fail(ConfigError(f"{cause}, and was stopped after {self._steps} steps. {HOW_TO_MARK}"))

    def _expects_update(self, event: Event) -> bool:
        """Then a gradient alone is no step. A Keras script may compute some before its `fit`, as for saliency maps."""
        keras = sys.modules.get("keras")
        if keras and event.framework != "tensorflow" and keras.backend.backend() == event.framework:
            return True
        return event.framework == "torch" and self._events.has_torch_optimizer

    def _choose(self, loop: RunningLoop) -> None:
        instruction = loop.frame.f_lasti

        def on_line(frame: FrameType, event: str, argument: Any) -> Any:
            has_come_round = event == "line" and frame.f_lasti <= instruction
            has_left = event == "return" or (event == "line" and frame.f_lineno not in loop.syntax.lines)
            if has_come_round or has_left:
                sys.settrace(None)
                self._events.listen(None)
                sys.call_tracing(self._between_steps, (loop,))
            return on_line

        self._chosen = True
        self._events.only_from_this_thread()
        self._found()
        loop.frame.f_trace = on_line
        sys.settrace(lambda *call: None)  # A frame's own function is called only while there is a global one.


def marked_loop(script: Path, mark: str) -> LoopSyntax:
    """The innermost loop on the line that `--loop` names."""
    name, _, line = mark.rpartition(":")
    if not line.isdecimal():
        raise ConfigError(f"--loop is {mark!r}. Give the line of the loop's `for` or `while`, as LINE or FILE:LINE.")
    candidates = [Path(name), script.parent / name] if name else [script]
    path = next((path for path in candidates if path.is_file()), None)
    if path is None:
        raise ConfigError(f"--loop names {name}, which does not exist. Give the path of the file that holds the loop.")
    try:
        loops = loops_in(os.path.abspath(path))
    except SyntaxError as error:
        raise ConfigError(f"--loop names {path}, which is not valid Python at line {error.lineno}. Fix that.") from None
    around = [loop for loop in loops if int(line) in loop.lines]
    if not around:
        lines = ", ".join(map(str, sorted({loop.node.lineno for loop in loops})))
        choice = f"Its loops start at lines {lines}." if loops else "Name the file that holds it, as FILE:LINE."
        raise ConfigError(f"--loop: line {line} of {path} is in no loop. {choice}")
    return max(around, key=lambda loop: loop.node.lineno)


def _training_loops(running: list[RunningLoop]) -> list[RunningLoop]:
    """Not those that warm up, or that only repeat a part of a step."""
    pairs = itertools.zip_longest(running, running[1:])
    return [loop for loop, outer in pairs if not (_warms_up(loop) or (outer and _is_part_of_step(loop, outer)))]


def _warms_up(loop: RunningLoop) -> bool:
    """As `for _ in range(3)` does before the real loop."""
    syntax = loop.syntax
    is_followed = any(other.node.lineno >= syntax.lines.stop for other in loops_in(syntax.filename))
    count = syntax.repeats({})
    return is_followed and not loop.is_repeated and "_" in _targets(loop) and 0 < (count or 0) <= _MAX_WARM_UP_STEPS


def _is_part_of_step(loop: RunningLoop, outer: RunningLoop) -> bool:
    """As a loop over several optimizers is, or one that takes a few steps of a GAN's critic on each batch."""
    if any(parent.__name__ == "Optimizer" for value in _targets(loop).values() for parent in type(value).__mro__):
        return True
    count = loop.syntax.repeats(loop.frame.f_globals | dict(loop.frame.f_locals)) or 0
    # An array of one dimension may be the rows of a fold.
    has_batch = any(len(array.shape) > 1 for array in arrays(_targets(outer)))
    return has_batch and 0 < count <= _MAX_PARTS and not calls_next(loop.syntax.node)


def _targets(loop: RunningLoop) -> dict[str, Any]:
    node = loop.syntax.node
    names = names_assigned([node.target]) if isinstance(node, ast.For) else set()
    return {name: loop.frame.f_locals.get(name) for name in names}


def _running_loops() -> list[RunningLoop]:
    """The innermost first."""
    frames = [frame for frame in callers() if is_users(frame.f_code.co_filename)]
    loops = [(frame, syntax) for frame in frames for syntax in loops_around(frame)]
    return [RunningLoop(frame, syntax, number < len(loops)) for number, (frame, syntax) in enumerate(loops, 1)]
