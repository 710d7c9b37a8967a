"""Makes the iterators that a loop reads again, as its next epoch would, since the doctor needs many passes."""

import ast
import time
from collections.abc import Iterator
from typing import Any

from feedline.doctor.loops import syntax

# An iterator that takes longer to make is made again only when it has run out.
_QUICK_SECONDS = 1.0


class LoopIterators:
    def __init__(self, loop: syntax.LoopSyntax, variables: dict[str, Any]) -> None:
        self.can_restart = True
        """False if one of them was made where the doctor cannot see, so that its batches are used up for good."""
        reading: list[ast.AST] = [node for node in ast.walk(loop.node) if syntax.is_next(node)]
        if isinstance(loop.node, ast.For):
            reading.append(loop.node.iter)
        statements = {}
        waiting = syntax.paths_read(reading)
        seen = set(waiting)
        while waiting:
            path = waiting.pop()
            if not _is_one_pass(syntax.value_of(path, variables)):
                continue
            if (statement := loop.assignment_of(path)) is None:
                self.can_restart = False
                continue
            statements[path] = statement
            waiting |= syntax.paths_read([statement]) - seen
            seen |= waiting
        in_order = sorted(statements.values(), key=lambda statement: statement.lineno)
        self._assignments = [syntax.compile_statements([statement], loop.filename) for statement in in_order]
        self._are_quick = True

    def before_pass(self, variables: dict[str, Any]) -> None:
        if self._are_quick:
            self._make(variables)

    def after_pass(self, variables: dict[str, Any]) -> None:
        if not self._are_quick:
            self._make(variables)

    def _make(self, variables: dict[str, Any]) -> None:
        started = time.perf_counter()
        for code in self._assignments:
            exec(code, variables)
        self._are_quick &= time.perf_counter() - started < _QUICK_SECONDS


def _is_one_pass(value: Any) -> bool:
    """An iterator, or a progress bar around one."""
    return isinstance(value, Iterator) or isinstance(getattr(value, "__dict__", {}).get("iterable"), Iterator)
