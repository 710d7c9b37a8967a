"""Cuts a loop's body into the statements that get a batch and those that train on it."""

import ast
import inspect
import sys
from typing import Any

from feedline.doctor.loops import syntax
from feedline.doctor.tensors import arrays, is_array
from feedline.doctor.user_code import is_users

# The methods of a model that a loop may call before it gets its batch.
_NOT_RUNNING = ("train", "eval", "zero_grad", "parameters", "requires_grad_")


def with_input_calls_apart(body: list[ast.stmt], variables: dict[str, Any]) -> list[ast.stmt]:
    """Rewrites `step(next(batches))` or `step(get_batch())` as two statements, so that the first can be input."""

    def may_be_input(call: ast.Call) -> bool:
        function = syntax.value_of(ast.unparse(call.func), variables)
        is_plain = inspect.isfunction(function) or inspect.ismethod(function)
        code = getattr(inspect.unwrap(function), "__code__", None) if is_plain else None
        return syntax.is_next(call) or bool(code and is_users(code.co_filename))

    return syntax.with_calls_hoisted(body, may_be_input)


def runs_model(statement: ast.stmt, variables: dict[str, Any]) -> bool:
    """Whether a statement that has just run gave a tensor with a gradient, or called a model, even a frozen one."""
    values = [variables.get(name) for name in syntax.names_assigned([statement])]
    if any(getattr(array, "grad_fn", None) is not None for array in arrays(values)):
        return True
    calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
    return any(_has_weights(syntax.value_of(ast.unparse(call.func), variables)) for call in calls)


def input_statements(
    body: list[ast.stmt], of_model: set[ast.stmt], targets: set[str], variables: dict[str, Any]
) -> list[ast.stmt]:
    """Those before the model runs that make the data it gets, with the statements that they need.

    `of_model` are the statements that ran the model or its gradient, and `targets` the names that the `for` assigns.
    """
    # A model that runs only now and then, as for an evaluation, does not end the input.
    ends = [each in of_model and not isinstance(each, ast.If) for each in body]
    first = ends.index(True) if any(ends) else next((n for n, each in enumerate(body) if each in of_model), len(body))
    changed = {name for name in syntax.names_assigned(body[first:]) if holds_arrays(variables.get(name))}
    known = set(targets)
    candidates = []
    for statement in body[:first]:
        if isinstance(statement, ast.With) or syntax.names_read([statement]) & (changed - known):
            break  # It needs the previous step's result.
        known |= syntax.names_assigned([statement])
        if statement not in of_model:
            candidates.append(statement)
    # With no gradient to show where the model starts, only `next` is surely input.
    wanted = {name for name in syntax.names_read(body[first:]) if of_model and holds_arrays(variables.get(name))}
    chosen: list[ast.stmt] = []
    for statement in reversed(candidates):
        if syntax.calls_next(statement) or _is_needed(statement, wanted, variables, guards_input=bool(chosen)):
            chosen.insert(0, statement)
            wanted |= syntax.names_read([statement])
    return chosen


def first_array(value: Any) -> Any:
    if is_array(value):
        return value
    jax = sys.modules.get("jax")
    parts = jax.tree.leaves(value) if jax else value  # It also opens objects such as Flax's TrainState.
    return next(iter(arrays(parts[:4] if isinstance(parts, list) else parts)), None)


def holds_arrays(value: Any) -> bool:
    return first_array(value) is not None


def _is_needed(statement: ast.stmt, wanted: set[str], variables: dict[str, Any], *, guards_input: bool) -> bool:
    if syntax.names_assigned([statement]) & wanted:
        return True
    if isinstance(statement, ast.If):  # As in `if batch is None: continue`.
        return guards_input and isinstance(statement.body[-1], ast.Continue | ast.Break | ast.Return)
    # It may change the data in place, as `shuffle(order)` or `batch["x"] = ...` does.
    return any(holds_arrays(variables.get(name)) for name in syntax.names_read([statement]) & wanted)


def _has_weights(value: Any) -> bool:
    value = value.__self__ if inspect.ismethod(value) and value.__name__ not in _NOT_RUNNING else value
    torch = sys.modules.get("torch")
    keras = sys.modules.get("keras")
    if keras and issubclass(type(value), keras.Layer):
        return bool(value.trainable_weights) or issubclass(type(value), keras.Model)
    return bool(torch and issubclass(type(value), torch.nn.Module) and next(value.parameters(), None) is not None)
