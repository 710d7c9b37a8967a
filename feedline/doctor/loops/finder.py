"""Decides which of a running script's loops is the training loop, and stops the script between two of its steps."""

import ast
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from feedline.doctor.loops.events import Event, Events
from feedline.doctor.loops.syntax import LoopSyntax, loops_around, loops_in, names_assigned
from feedline.doctor.user_code import callers, is_users, users_line
from feedline.errors import ConfigError, FeedlineError

# So many gradients with no optimizer's step are not being accumulated.
_MAX_ACCUMULATED = 256
# So many steps, with no loop of the script's coming round, are those of a library's own loop.
_MAX_HIDDEN_STEPS = 300
# Likewise with no loop of the script's around them. A few may only warm up.
_MAX_STEPS_OUTSIDE_LOOPS = 12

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
        found: Callable[[], None],
        between_steps: Callable[[RunningLoop], NoReturn],
        fail: Callable[[FeedlineError], NoReturn],
    ) -> None:
        """`found` is called in the loop's first step, and `between_steps` at the end of that step."""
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
        waits_for_update = event.framework == "torch" and self._events.has_torch_optimizer and not event.is_update
        self._gradients = self._gradients + 1 if waits_for_update else 0
        if waits_for_update and self._gradients < _MAX_ACCUMULATED:
            self._around_gradient = [] if self._chosen else _running_loops()
            return
        running = [] if self._chosen else _running_loops()
        self._steps += self._chosen or not running
        if self._steps > (_MAX_HIDDEN_STEPS if self._chosen else _MAX_STEPS_OUTSIDE_LOOPS):
            cause = f"{users_line()} trains in a loop that the doctor cannot reach, such as that of a library"
            self._fail(ConfigError(f"{cause}, and was stopped after {self._steps} steps. {HOW_TO_MARK}"))
        loops = list(filter(_may_be_training_loop, running))
        around_both = [loop for loop in loops if loop in self._around_gradient]
        if loops := around_both or loops:
            self._choose(loops[0])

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


def _may_be_training_loop(loop: RunningLoop) -> bool:
    """Not one that warms up, repeats a part of a step, or goes through several optimizers."""
    syntax = loop.syntax
    is_followed = any(other.node.lineno >= syntax.lines.stop for other in loops_in(syntax.filename))
    if syntax.only_repeats_a_few_times and (loop.is_repeated or is_followed):
        return False
    targets = names_assigned([syntax.node.target]) if isinstance(syntax.node, ast.For) else set()
    classes = [parent for name in targets for parent in type(loop.frame.f_locals.get(name)).__mro__]
    return not any(each.__name__ == "Optimizer" for each in classes)


def _running_loops() -> list[RunningLoop]:
    """The innermost first."""
    frames = [frame for frame in callers() if is_users(frame.f_code.co_filename)]
    loops = [(frame, syntax) for frame in frames for syntax in loops_around(frame)]
    return [RunningLoop(frame, syntax, number < len(loops)) for number, (frame, syntax) in enumerate(loops, 1)]
