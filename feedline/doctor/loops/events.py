"""Reports each gradient and each update of weights that a script asks of torch, TensorFlow or JAX."""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import wrapt

from feedline.doctor.patching import patch, wrapped


class Event(NamedTuple):
    framework: str
    is_update: bool = False
    """An optimizer's step, or a call of a compiled function that has one. Otherwise there is only a gradient."""
    compiled: bool = False
    traced: bool = False
    """The compiled function was traced in this call."""
    xla: bool = False
    result: Any = None
    """What a compiled function returned."""


Listener = Callable[[Event], None]


class Events:
    """Code that is being traced reports nothing itself. The outermost compiled function does, in each of its calls."""

    def __init__(self) -> None:
        self.has_torch_optimizer = False
        self.has_gradient = False
        """Whether the script has computed any so far."""
        self._listener: Listener | None = None
        self._thread: int | None = None
        self._compiled_calls: dict[int, list[Event]] = {}
        """For each thread that is in a compiled function, the events that have been traced in it."""
        self._traced: dict[int, tuple[Any, list[Event]]] = {}
        """The same for each function that has any, by its id. The function is kept, so that the id stays its own."""

    def install(self) -> None:
        """Imports nothing, since the script may yet set what a framework reads when it is imported."""
        hooks = {"torch": self._hook_torch, "tensorflow": self._hook_tensorflow, "jax": self._hook_jax}
        for module, hook in (hooks | {"keras": self._hook_keras}).items():
            wrapt.register_post_import_hook(hook, module)

    def listen(self, listener: Listener | None) -> None:
        self._listener = listener

    @contextlib.contextmanager
    def sent_to(self, listener: Listener) -> Iterator[None]:
        before = self._listener
        self._listener = listener
        try:
            yield
        finally:
            self._listener = before

    def only_from_this_thread(self) -> None:
        self._thread = threading.get_ident()

    def _send(self, event: Event) -> None:
        self.has_gradient = True
        if (traced := self._being_traced()) is not None:
            traced.append(event)
        elif self._listener and self._thread in (None, threading.get_ident()):
            self._listener(event)

    def _being_traced(self) -> list[Event] | None:
        # A strategy of TensorFlow's traces each replica on a thread of its own, while the caller waits.
        is_replica = "Replica" in type(threading.current_thread()).__name__
        own = self._compiled_calls.get(threading.get_ident())
        return next(iter(self._compiled_calls.values()), None) if own is None and is_replica else own

    def _reporting(self, event: Event, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        result = function(*arguments, **named)
        self._send(event)
        return result

    def _call_compiled(self, event: Event, function: Any, call: Callable[[], Any]) -> Any:
        _, earlier = self._traced.get(id(function), (None, []))
        if (outer := self._being_traced()) is not None:
            outer += earlier
            return call()
        traced: list[Event] = []
        self._compiled_calls[threading.get_ident()] = traced
        try:
            result = call()
        finally:
            del self._compiled_calls[threading.get_ident()]
        if traced:
            self._traced[id(function)] = (function, traced)
        if inside := traced or earlier:
            is_update = any(each.is_update for each in inside)
            self._send(event._replace(is_update=is_update, traced=bool(traced), result=result))
        return result

    def _hook_torch(self, torch: Any) -> None:
        def constructing(original: Any, *arguments: Any, **named: Any) -> None:
            self.has_torch_optimizer = True
            original(*arguments, **named)

        from torch.optim.optimizer import register_optimizer_step_post_hook

        for name in ("backward", "grad"):
            patch(torch.autograd, name, functools.partial(self._reporting, Event("torch")))
        patch(torch.optim.Optimizer, "__init__", constructing)
        register_optimizer_step_post_hook(lambda *call: self._send(Event("torch", is_update=True)))

    def _hook_tensorflow(self, tf: Any) -> None:
        def gradient(original: Any, tape: Any, target: Any, sources: Any, *others: Any, **named: Any) -> Any:
            result = original(tape, target, sources, *others, **named)
            # A gradient of the input alone, as for a saliency map, trains nothing.
            if any(hasattr(source, "assign") for source in tf.nest.flatten(sources)):
                self._send(Event("tensorflow"))
            return result

        def calling(original: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:
            call = functools.partial(original, function, *arguments, **named)
            if tf.config.functions_run_eagerly():
                return call()
            return self._call_compiled(Event("tensorflow", compiled=True, xla=uses_xla(function)), function, call)

        from feedline.compat.tensorflow import uses_xla

        patch(tf.GradientTape, "gradient", gradient)
        patch(type(tf.function(lambda: None)), "__call__", calling)

    def _hook_keras(self, keras: Any) -> None:
        event = Event(keras.backend.backend(), is_update=True)
        patch(keras.optimizers.Optimizer, "apply", functools.partial(self._reporting, event))

    def _hook_jax(self, jax: Any) -> None:
        reporting = functools.partial(self._reporting, Event("jax"))

        def differentiating(original: Any, *arguments: Any, **named: Any) -> Any:
            return wrapped(original(*arguments, **named), reporting)

        def calling(function: Any, instance: Any, arguments: Any, named: Any) -> Any:
            call = functools.partial(function, *arguments, **named)
            event = Event("jax", compiled=True, xla=True)
            return self._call_compiled(event, getattr(function, "__func__", function), call)

        def compiling(original: Any, *arguments: Any, **named: Any) -> Any:
            if not arguments:  # A decorator with options.
                return lambda function: compiling(original, function, **named)
            return _JittedFunction(original(*arguments, **named), calling)

        for name in ("grad", "value_and_grad"):
            patch(jax, name, differentiating)
        patch(jax, "vjp", reporting)
        for name in ("jit", "pmap"):
            patch(jax, name, compiling)


class _JittedFunction(wrapt.FunctionWrapper):  # type: ignore[misc]
    """It has the attributes of JAX's own, such as `lower`, and can be copied and pickled as that can."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self.__wrapped__,)
