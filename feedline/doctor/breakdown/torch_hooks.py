"""Puts torch's modules, autograd nodes, optimisers and loose operations on a timeline."""

import bisect
import contextlib
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from feedline.compat import profilers
from feedline.doctor.breakdown import names
from feedline.doctor.breakdown.timeline import (
    GRADIENTS,
    OUTSIDE,
    OVERHEAD,
    UNNAMED,
    UPDATE,
    Activity,
    Timeline,
    gradient_of,
)
from feedline.doctor.user_code import callers

# The number of the nodes that add a gradient to its weight. Each runs right after the node that gave the gradient.
_UNNUMBERED = 2**64 - 1
_NOT_OPERATIONS = ("backward", "grad", "__get__")


class TorchHooks:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._thread = threading.get_ident()
        self._modules: dict[int, Any] = {}
        self._outermost: dict[int, tuple[Any, str | None]] = {}
        self._entered: list[Any] = []
        self._backward_passes = 0
        # Each activity in `_makers` made the autograd nodes whose numbers are below the one beside it.
        self._numbers: list[int] = []
        self._makers: list[Activity] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self._timeline.before_change.append(self._end_activity)
        with contextlib.ExitStack() as stack:
            # Compiled code calls no hooks, or is compiled again for them.
            if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(register_module_forward_pre_hook(self._enter_module))
            stack.enter_context(register_module_forward_hook(self._leave_module, always_call=True))
            stack.enter_context(register_optimizer_step_pre_hook(self._enter_optimizer))
            stack.enter_context(register_optimizer_step_post_hook(self._leave_optimizer))
            stack.enter_context(profilers.around_torch_backward(self._backward))
            stack.enter_context(_LooseOperations(self._timeline))
            yield

    def module_names(self) -> dict[int, str]:
        """The name of each module that ran, by its `id`."""
        inner = {id(each) for root, _ in self._outermost.values() for each in list(root.modules())[1:]}
        roots = [(root, variable) for root, variable in self._outermost.values() if id(root) not in inner]
        several = sum(any(True for _ in root.children()) for root, _ in roots) > 1
        paths: dict[int, str] = {}
        for root, variable in roots:
            own = variable or type(root).__name__.lower()
            for path, module in root.named_modules(prefix=own if several else ""):
                paths.setdefault(id(module), profilers.without_compile_wrapper(path) or own)
        return {
            key: names.layer_name(paths.get(key, type(module).__name__.lower()), module)
            for key, module in self._modules.items()
        }

    def _end_activity(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        if threading.get_ident() == self._thread:
            self._numbers.append(profilers.next_autograd_number())
            self._makers.append(self._timeline.changes[-1][1])

    def _in_step(self) -> bool:
        """Other threads may be loading data. But on a GPU, the backward pass has a thread of its own."""
        return threading.get_ident() == self._thread or self._backward_passes > 0

    def _enter_module(self, module: Any, inputs: Any) -> None:
        keras = sys.modules.get("keras")
        if not self._in_step() or (keras and isinstance(module, keras.Layer)):
            return
        current = self._timeline.current
        if isinstance(current.owner, int) and current.owner not in self._modules:
            return  # It is inside a Keras layer.
        if not self._entered and id(module) not in self._modules:
            self._timeline.enter(OVERHEAD)
            self._note_outermost(module)
            self._timeline.leave()
        self._modules[id(module)] = module
        self._entered.append(module)
        self._timeline.enter(Activity(id(module), current.backward))

    def _leave_module(self, module: Any, inputs: Any, outputs: Any) -> None:
        if self._entered and self._entered[-1] is module and self._in_step():
            self._entered.pop()
            self._timeline.leave()

    def _note_outermost(self, module: Any) -> None:
        """The module that holds this one may never be called itself, as when Lightning calls its `training_step`."""
        selves = [frame.f_locals.get(frame.f_code.co_varnames[0]) for frame in callers() if frame.f_code.co_argcount]
        for each in [module, *selves]:
            if issubclass(type(each), torch.nn.Module) and id(each) not in self._outermost:
                self._outermost[id(each)] = (each, names.variable_holding(each))

    def _enter_optimizer(self, optimizer: Any, arguments: Any, options: Any) -> Any:
        if not self._in_step():
            return None
        self._timeline.enter(UPDATE)
        # Lightning and L-BFGS run the rest of the step in a closure, which is not the optimiser's work.
        if callable(options.get("closure")):
            return arguments, options | {"closure": self._outside(options["closure"])}
        if len(arguments) == 2 and callable(arguments[1]):
            return (arguments[0], self._outside(arguments[1])), options
        return None

    def _leave_optimizer(self, optimizer: Any, arguments: Any, options: Any) -> None:
        if self._in_step():
            self._timeline.leave()

    def _outside(self, closure: Any) -> Any:
        def run() -> Any:
            with self._timeline.during(OUTSIDE):
                return closure()

        return run

    @contextlib.contextmanager
    def _backward(self, outputs: Any) -> Iterator[None]:
        if not self._in_step():
            yield
            return
        with self._timeline.during(OVERHEAD), contextlib.ExitStack() as hooks:
            for node in _nodes_behind(outputs):
                if (number := profilers.autograd_number(node)) != _UNNUMBERED:
                    hooks.enter_context(node.register_prehook(self._switch_to(self._gradient_of(number))))
            self._backward_passes += 1
            try:
                with self._timeline.during(GRADIENTS):
                    yield
            finally:
                self._backward_passes -= 1

    def _gradient_of(self, number: int) -> Activity:
        index = bisect.bisect_right(self._numbers, number)
        return gradient_of(self._makers[index]) if index < len(self._makers) else GRADIENTS

    def _switch_to(self, activity: Activity) -> Any:
        return lambda gradients: self._timeline.switch(activity)


class _LooseOperations(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Gives each operation outside all modules to the user's line that asked for it."""

    def __init__(self, timeline: Timeline) -> None:
        super().__init__()
        self._timeline = timeline

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._timeline.current != OUTSIDE or getattr(func, "__name__", None) in _NOT_OPERATIONS:
            return func(*args, **kwargs or {})
        line = names.users_line(names.running_frames())
        with self._timeline.during(Activity(line) if line else UNNAMED):
            return func(*args, **kwargs or {})


def _nodes_behind(outputs: Any) -> set[Any]:
    waiting = [getattr(output, "grad_fn", None) for output in outputs]
    nodes = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return nodes
