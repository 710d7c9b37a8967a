"""Reads loops out of a script's source, and compiles their statements so that they can be run one by one."""

import ast
import copy
import functools
import inspect
import linecache
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from feedline.doctor.user_code import place

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp)
# A call inside one of these does not run exactly once.
_CONDITIONAL = (*_SCOPES, *_COMPREHENSIONS, ast.DictComp, ast.SetComp, ast.IfExp, ast.BoolOp)
COMPREHENSION_FRAMES = ("<listcomp>", "<genexpr>", "<setcomp>", "<dictcomp>")

Position = tuple[int, int]
"""A line and a column."""


class SkipBatch(BaseException):
    """The loop's input went on to the next batch. It is no `Exception`, so that the script does not catch it."""


class EndPass(BaseException):
    """The loop's input has ended."""


HELPERS = {"__skip_batch__": SkipBatch, "__end_pass__": EndPass}
"""The names that compiled statements need beside the script's own."""


@dataclass(frozen=True)
class LoopSyntax:
    filename: str
    node: ast.For | ast.While
    """A comprehension is given as the `for` statement that it stands for."""
    scope: ast.AST
    """The function or module that it is in."""
    is_comprehension: bool = False

    @property
    def where(self) -> str:
        return place(self.filename, self.node.lineno)

    @property
    def lines(self) -> range:
        return range(self.node.lineno, (self.node.body[-1].end_lineno or 0) + 1)

    def repeats(self, variables: dict[str, Any]) -> int | None:
        """The count of a `for` over `range(count)`."""
        match self.node:
            case ast.For(iter=ast.Call(ast.Name("range"), [count])):
                value = count.value if isinstance(count, ast.Constant) else value_of(ast.unparse(count), variables)
                return value if isinstance(value, int) else None
        return None

    def assignment_of(self, path: str) -> ast.Assign | None:
        """The statement before the loop that made the value of that name or attribute, if it can be run again."""
        earlier = [
            node
            for node in _walk_scope(self.scope)
            if isinstance(node, ast.Assign) and node.lineno < self.node.lineno and ast.unparse(node.targets[0]) == path
        ]
        if not earlier:
            return None
        last = max(earlier, key=_start)
        branches = [node for node in _walk_scope(self.scope) if isinstance(node, ast.If | ast.Try | ast.Match)]
        holds_only_it = [each for each in branches if _holds([each], _start(last)) > _holds([each], _start(self.node))]
        may_not_have_run = len(earlier) > 1 and holds_only_it
        is_call = isinstance(last.value, ast.Call | ast.GeneratorExp)
        return last if is_call and not may_not_have_run and path not in paths_read([last.value]) else None


def loops_around(frame: FrameType) -> list[LoopSyntax]:
    """The loops of a frame whose body it is running, the innermost first."""
    here = end_of_call(frame)
    loops = [loop for loop in loops_in(frame.f_code.co_filename) if _holds(loop.node.body, here)]
    if frame.f_code.co_name in COMPREHENSION_FRAMES:
        loops = [loop for loop in loops if loop.is_comprehension]  # The others are those of the calling frame.
    # A function that is defined inside a loop does not run that loop.
    scope = max(_scopes_around(frame.f_code.co_filename, here), key=_start)
    return sorted((loop for loop in loops if loop.scope is scope), key=lambda loop: _start(loop.node), reverse=True)


def end_of_call(frame: FrameType) -> Position:
    """Where the expression ends that the frame is evaluating."""
    positions = inspect.getframeinfo(frame, context=0).positions
    assert positions
    return positions.end_lineno or frame.f_lineno, positions.end_col_offset or 0


@functools.cache
def loops_in(filename: str) -> list[LoopSyntax]:
    loops = []
    for scope in _scopes(filename):
        for node in _walk_scope(scope):
            if isinstance(node, ast.For | ast.While):
                loops.append(LoopSyntax(filename, node, scope))
            elif isinstance(node, _COMPREHENSIONS) and len(node.generators) == 1:
                loops.append(LoopSyntax(filename, _as_statement(node), scope, is_comprehension=True))
    return loops


def names_read(nodes: Iterable[ast.AST]) -> set[str]:
    found = [each for node in nodes for each in ast.walk(node)]
    updated = {
        each.target.id for each in found if isinstance(each, ast.AugAssign) and isinstance(each.target, ast.Name)
    }
    return updated | {each.id for each in found if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)}


def names_assigned(nodes: Iterable[ast.AST]) -> set[str]:
    found = [each for node in nodes for each in (node, *_walk_scope(node, skip=(*_SCOPES, ast.comprehension)))]
    return {each.id for each in found if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}


def calls_next(node: ast.AST) -> bool:
    return any(map(is_next, ast.walk(node)))


def paths_read(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that are read, and their attributes, as in `self.loader`."""
    found = [each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name | ast.Attribute)]
    return {ast.unparse(each) for each in found if isinstance(each.ctx, ast.Load)}


def value_of(path: str, variables: dict[str, Any]) -> Any:
    """None unless `path` is a variable, or an attribute of one."""
    name, *attributes = path.split(".")
    value = variables.get(name)
    try:
        return functools.reduce(getattr, attributes, value)
    except Exception:  # A property may fail in any way.
        return None


def with_calls_hoisted(body: Sequence[ast.stmt], is_wanted: Callable[[ast.Call], bool]) -> list[ast.stmt]:
    """Gives each wanted call inside a simple statement a statement of its own, before that one."""
    statements: list[ast.stmt] = []
    for statement in copy.deepcopy(list(body)):
        if isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr) and not isinstance(
            statement.value, _CONDITIONAL
        ):
            _CallHoister(statements, is_wanted).generic_visit(statement.value)
        statements.append(statement)
    return statements


def compile_statements(statements: Sequence[ast.stmt], filename: str, *, is_input: bool = False) -> CodeType:
    """Statements of a loop's body, to `exec` once for each step. Tracebacks and profiles show their own lines.

    In the step, `continue` skips the rest of them, and `break` and `return` do nothing: they end a loop at its last
    step, and the doctor needs more. In the input, `continue` raises `SkipBatch` and the other two raise `EndPass`,
    unless they too only limit the steps.
    """
    body = [_ExitRewriter(is_input).visit(copy.deepcopy(statement)) for statement in statements]
    once = ast.For(
        ast.Name("__once__", ast.Store()), ast.Tuple([ast.Constant(None)], ast.Load()), body or [ast.Pass()], []
    )
    module = ast.Module([ast.copy_location(once, statements[0]) if statements else once], [])
    return compile(ast.fix_missing_locations(module), filename, "exec", dont_inherit=True)


def assignment(target: ast.expr | str, value: ast.expr | str, like: ast.AST) -> ast.stmt:
    """`target = value` on the line of `like`. A string stands for a name."""
    target = ast.Name(target, ast.Store()) if isinstance(target, str) else target
    value = ast.Name(value, ast.Load()) if isinstance(value, str) else value
    return ast.fix_missing_locations(ast.copy_location(ast.Assign([target], value), like))


class _Standalone(ast.NodeTransformer):
    """Makes statements mean the same outside their function and class."""

    def __init__(self) -> None:
        self._class = ""

    def visit(self, node: ast.AST) -> Any:
        outer = self._class
        self._class = node.name.lstrip("_") if isinstance(node, ast.ClassDef) else outer
        node = self.generic_visit(node)
        self._class = outer
        match node:
            case ast.Attribute(attr=name) if outer and name.startswith("__") and not name.endswith("__"):
                node.attr = f"_{outer}{name}"
            case ast.AnnAssign(target, _, value):  # Only outside a function would the annotation be evaluated.
                return ast.copy_location(ast.Assign([target], value) if value else ast.Pass(), node)
        return node


class _CallHoister(ast.NodeTransformer):
    def __init__(self, statements: list[ast.stmt], is_wanted: Callable[[ast.Call], bool]) -> None:
        self._statements = statements
        self._is_wanted = is_wanted
        self._has_passed_a_call = False

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _CONDITIONAL):
            return node
        node = self.generic_visit(node)
        if not isinstance(node, ast.Call):
            return node
        # A later call may depend on what this one does, so it cannot go first. An iterator's next batch does not.
        self._has_passed_a_call |= not self._is_wanted(node)
        reads_iterator = is_next(node) and not any(isinstance(argument, ast.Call) for argument in node.args)
        if self._has_passed_a_call and not reads_iterator:
            return node
        name = f"__value_{len(self._statements)}__"
        self._statements.append(assignment(name, node, node))
        return ast.copy_location(ast.Name(name, ast.Load()), node)


class _ExitRewriter(ast.NodeTransformer):
    def __init__(self, is_input: bool) -> None:
        self._is_input = is_input
        self._inner_loops = 0

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _SCOPES):
            return node
        if isinstance(node, ast.Yield):  # The loop is in a generator, which reports each step to its caller.
            return node.value or ast.copy_location(ast.Constant(None), node)
        if isinstance(node, ast.Return) or (isinstance(node, ast.Break) and not self._inner_loops):
            return self._raising("__end_pass__" if self._is_input else None, node)
        if isinstance(node, ast.Continue) and self._is_input and not self._inner_loops:
            return self._raising("__skip_batch__", node)
        if isinstance(node, ast.Global | ast.Nonlocal):
            return self._raising(None, node)
        match node:
            case ast.If(test, [*_, ast.Break() | ast.Return() as end]) if _is_limit(test) and not self._inner_loops:
                node.body = [self._raising(None, end)]  # With whatever it does after the last step.
        is_loop = isinstance(node, ast.For | ast.While)
        self._inner_loops += is_loop
        node = self.generic_visit(node)
        self._inner_loops -= is_loop
        return node

    def _raising(self, name: str | None, like: ast.AST) -> ast.stmt:
        return ast.copy_location(ast.Raise(ast.Name(name, ast.Load())) if name else ast.Pass(), like)


def _is_limit(test: ast.expr) -> bool:
    """As in `step >= max_steps`, and unlike `batch is None` or `len(batch) < 32`, which say that the data has ended."""
    operators = [operator for node in ast.walk(test) if isinstance(node, ast.Compare) for operator in node.ops]
    compares = any(isinstance(operator, ast.Gt | ast.GtE | ast.Lt | ast.LtE | ast.Eq) for operator in operators)
    return compares and not re.search(r"\b(len|shape|size)\b", ast.unparse(test))


def is_next(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "next"


def _as_statement(node: ast.ListComp | ast.GeneratorExp) -> ast.For:
    (generator,) = node.generators
    body = assignment("__element__", node.elt, node.elt)
    for condition in generator.ifs:
        body = ast.copy_location(ast.If(condition, [body], []), node.elt)
    return ast.copy_location(ast.For(generator.target, generator.iter, [body], []), node)


@functools.cache
def _scopes(filename: str) -> list[ast.AST]:
    module = _Standalone().visit(ast.parse("".join(linecache.getlines(filename)), filename))
    return [module, *(node for node in ast.walk(module) if isinstance(node, _SCOPES))]


def _scopes_around(filename: str, here: Position) -> list[ast.AST]:
    module, *others = _scopes(filename)
    bodies = {scope: [scope.body] if isinstance(scope, ast.Lambda) else vars(scope)["body"] for scope in others}
    return [module, *(scope for scope, body in bodies.items() if _holds(body, here))]


def _walk_scope(scope: ast.AST, skip: tuple[type, ...] = _SCOPES) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(scope):
        if not isinstance(child, skip):
            yield child
            yield from _walk_scope(child, skip)


def _start(node: ast.AST) -> Position:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def _holds(body: Sequence[ast.stmt | ast.expr], here: Position) -> bool:
    return _start(body[0]) <= here <= (body[-1].end_lineno or 0, body[-1].end_col_offset or 0)
