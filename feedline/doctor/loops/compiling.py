"""Runs a script's own loop with its step compiled, as the user would by adding `tf.function` or `jax.jit`."""

import ast
import builtins
import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any

from feedline.doctor.findings import CheckSkipped, first_line
from feedline.doctor.loops import syntax
from feedline.doctor.loops.own_loop import OwnLoop
from feedline.doctor.patching import replaced
from feedline.doctor.snapshot import attributes_set
from feedline.doctor.tensors import is_array
from feedline.doctor.timing import Stopwatch

_READ_BACKS = ("float", "item", "numpy", "print", "tolist", "append")


class CompiledStep:
    """Compiles the function that the loop calls for its step, or else the loop's statements that make up the step.

    Arrays become the arguments. All else keeps its first value, so that a Python number does not cause a new trace.
    """

    def __init__(self, loop: OwnLoop, *, xla: bool) -> None:
        self._loop = loop
        self._xla = xla
        self._compiled: Any = None
        self._latest_arrays: dict[Any, Any] = {}
        statements = loop.step_statements
        first = statements.index(loop.sites[0].statement)
        self._span: list[ast.stmt] = []
        call = _call_of_step(loop)
        if call:
            self.subject = f"`{ast.unparse(call.func)}`"
            self._statements = [
                *statements[:first],
                _with_call_wrapped(statements[first], call),
                *statements[first + 1 :],
            ]
        else:
            span = _span_of_step(loop)
            self.subject = f"lines {statements[span[0]].lineno} to {statements[span[-1]].end_lineno}, as a function,"
            self._span = statements[span.start : span.stop]
            marker = ast.copy_location(ast.parse("__run_compiled__()").body[0], self._span[0])
            self._statements = [*statements[: span.start], marker, *statements[span.stop :]]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        loop = self._loop
        loop.variables.update(__call_compiled__=self._call, __run_compiled__=self._run_span)
        code = syntax.compile_statements(self._statements, loop.filename)
        with attributes_set(loop, step_code=code, traced_seconds=[]), contextlib.ExitStack() as stack:
            if (tf := sys.modules.get("tensorflow")) and tf.config.functions_run_eagerly():
                tf.config.run_functions_eagerly(False)
                stack.callback(tf.config.run_functions_eagerly, True)
            yield

    def concrete_function(self) -> Any:
        """On TensorFlow, after a step has run."""
        return self._compiled.get_concrete_function(self._latest_arrays)

    def _call(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        def step(values: dict[str, Any]) -> Any:
            return function(*(values[str(number)] for number in range(len(arguments))), **{k: values[k] for k in named})

        return self._run(step, {str(number): value for number, value in enumerate(arguments)} | named)

    def _run_span(self) -> None:
        variables = self._loop.variables
        assigned = syntax.names_assigned(self._span)

        def step(values: dict[str, Any]) -> dict[str, Any]:
            scope = variables | values
            exec(syntax.compile_statements(self._span, self._loop.filename), scope)
            return {name: scope[name] for name in assigned if self._are_arrays(scope.get(name))}

        inputs = {name: variables[name] for name in syntax.names_read(self._span) if name in variables}
        variables.update(self._run(step, inputs))

    def _run(self, step: Callable[[dict[str, Any]], Any], values: dict[str, Any]) -> Any:
        if self._compiled is not None:
            self._latest_arrays = {name: values[name] for name in self._latest_arrays}
            return self._compiled(self._latest_arrays)
        self._latest_arrays = {name: value for name, value in values.items() if self._are_arrays(value)}

        def traced(arrays: dict[str, Any]) -> Any:
            with _read_backs_deferred(self._loop):
                return step(values | arrays)

        if self._loop.framework == "tensorflow":
            # AutoGraph reads a function's source, and the loop's statements are no function.
            self._compiled = sys.modules["tensorflow"].function(traced, jit_compile=self._xla, autograph=not self._span)
            return self._compiled(self._latest_arrays)
        self._compiled = sys.modules["jax"].jit(traced)
        # A step that stores its new weights, instead of returning them, would seem fast for doing nothing.
        with sys.modules["jax"].checking_leaks():
            return self._compiled(self._latest_arrays)

    def _are_arrays(self, value: Any) -> bool:
        if self._loop.framework == "tensorflow":
            leaves = sys.modules["tensorflow"].nest.flatten(value)
        else:
            leaves = sys.modules["jax"].tree.leaves(value)
        return bool(leaves) and all(is_array(leaf) and not hasattr(leaf, "assign") for leaf in leaves)


@contextlib.contextmanager
def _read_backs_deferred(loop: OwnLoop) -> Iterator[None]:
    """A step that ends in `float(loss)` or `loss.numpy()` cannot be traced. By hand, one moves that out of it."""
    tf = sys.modules["tensorflow"] if loop.framework == "tensorflow" else None
    traced = tf.__internal__.SymbolicTensor if tf else sys.modules["jax"].core.Tracer
    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(traced, "numpy" if tf else "item", lambda tensor: tensor))
        # Only the loop's own file sees this `float`. A module's globals come before the built-in names.
        names = loop.module_variables
        if "float" not in names:
            names["float"] = lambda value: value if isinstance(value, traced) else builtins.float(value)
            stack.callback(names.pop, "float")
        yield


def _call_of_step(loop: OwnLoop) -> ast.Call | None:
    """The one call in the loop that does all the work, if there is one."""
    site = loop.sites[0]
    if any(other.call_end != site.call_end for other in loop.sites) or (site.is_inline and not site.event.compiled):
        return None
    calls = [node for node in ast.walk(site.statement) if isinstance(node, ast.Call)]
    return next((call for call in calls if (call.end_lineno, call.end_col_offset) == site.call_end), None)


def _span_of_step(loop: OwnLoop) -> range:
    """From the gradient's tape to the update. JAX has no update to see, so the assignments that follow count."""
    statements = loop.step_statements
    numbers = [statements.index(site.statement) for site in loop.sites]
    tapes = [number for number, each in enumerate(statements) if "GradientTape" in ast.unparse(each)]
    start = min(numbers + tapes)
    stop = max(numbers) + 1
    if not any(site.event.is_update for site in loop.sites):
        while stop < len(statements) and _may_update(statements[stop]):
            stop += 1
    return range(start, stop)


def _may_update(statement: ast.stmt) -> bool:
    functions = [node.func for node in ast.walk(statement) if isinstance(node, ast.Call)]
    names = {ast.unparse(function).rpartition(".")[2] for function in functions}
    return not isinstance(statement, ast.If | ast.AugAssign) and not names & {*_READ_BACKS, "sleep"}


def _with_call_wrapped(statement: ast.stmt, call: ast.Call) -> ast.stmt:
    """`step(x)` becomes `__call_compiled__(step, x)`."""
    statement, call = copy.deepcopy((statement, call))
    call.args.insert(0, call.func)
    call.func = ast.copy_location(ast.Name("__call_compiled__", ast.Load()), call)
    return statement


def traced_step(loop: OwnLoop) -> Any:
    """The step of a TensorFlow loop as a ConcreteFunction."""
    step = CompiledStep(loop, xla=False)
    try:
        with step.in_use():
            loop.run_with_input(Stopwatch(0, min_steps=1, max_seconds=0))
        return step.concrete_function()
    except Exception as error:
        raise CheckSkipped(f"the step cannot be traced: {first_line(error)}") from None
