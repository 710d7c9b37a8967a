"""Runs the statements of a script's own loop, as an input and a step."""

import ast
import contextlib
import itertools
import os
import statistics
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from types import CellType, FrameType, FunctionType
from typing import Any, NamedTuple, cast

from feedline.doctor import inputs
from feedline.doctor.loops import body, syntax
from feedline.doctor.loops.events import Event, Events
from feedline.doctor.loops.finder import RunningLoop
from feedline.doctor.loops.iterators import LoopIterators
from feedline.doctor.loops.saving import WriteGuard
from feedline.doctor.loops.script_loop import ScriptLoop
from feedline.doctor.tensors import HOST, device_of
from feedline.doctor.user_code import callers, is_users, place
from feedline.errors import ConfigError

Batch = dict[str, Any]
"""The value of each name that the loop's input assigns."""

# Enough batches to see an update, when gradients are accumulated or some batches are skipped.
_MAX_PROBE_STEPS = 64
_MAX_COUNTER_VALUES = 3000


class CallSite(NamedTuple):
    """Where in the loop's body a gradient or an update happened."""

    event: Event
    statement: ast.stmt
    """The statement of the body itself, which may hold many lines."""
    line: int
    call_end: syntax.Position
    is_inline: bool
    """The statement calls the framework itself, and not through a function of the user's."""


class OwnLoop(ScriptLoop):
    """It runs the loop's statements in the loop's variables, while the script's own frame waits for good."""

    def __init__(self, loop: RunningLoop, events: Events, guard: WriteGuard) -> None:
        super().__init__(loop.syntax.where, events, guard)
        self.is_repeated = loop.is_repeated
        self.filename = loop.syntax.filename
        self.variables = variables_of(loop.frame)
        self.variables.update(syntax.HELPERS)
        self.module_variables = loop.frame.f_globals
        self.sites: list[CallSite] = []
        self.traced_seconds: list[float] = []
        """The time of each step in which the compiled step was traced again."""
        self._untraced_seconds: list[float] = []
        self._node = loop.syntax.node
        self._cells = _closure_cells(loop.frame)
        self._position: Batch = {}
        """For a loop such as `while start < len(data)`, the first value of `start`, which the step advances."""
        self._counters: list[Batch] = []
        self._cached_steps = 0
        self._iterators = LoopIterators(loop.syntax, self.variables)
        if not self._iterators.can_restart:
            self.input_kind = inputs.GENERATOR
        statements = body.with_input_calls_apart(self._node.body, self.variables)
        first = dict(self.variables)
        self._set_input([])
        of_input = body.input_statements(statements, self._probe(statements), self._input_names, self.variables)
        self._set_input(of_input)
        self.step_statements = [statement for statement in statements if statement not in of_input]
        self.step_code = syntax.compile_statements(self.step_statements, self.filename)
        self._results = syntax.names_assigned(self.step_statements)
        if isinstance(self._node, ast.While):
            names = syntax.names_read([self._node.test]) & syntax.names_read(of_input) & self._results
            self._position = {name: first[name] for name in names - self._input_names if type(first.get(name)) is int}
        if self.sites:
            self.framework = self.sites[0].event.framework
        self.device = next((device for device in map(device_of, self._result_arrays([])) if device != HOST), HOST)

    @property
    def step_call(self) -> str:
        """The loop's line that computes the gradient."""
        return place(self.filename, self.sites[0].line) if self.sites else self.where

    @property
    def untraced_seconds(self) -> float | None:
        return statistics.median(self._untraced_seconds) if self._untraced_seconds else None

    def batches(self) -> Generator[Batch, None, None]:
        records_counters = len(self._counters) < 2
        for batch in self._batches(self.variables):
            if records_counters and len(self._counters) < _MAX_COUNTER_VALUES:
                self._counters.append({name: value for name, value in batch.items() if type(value) is int})
            yield batch

    def gives_data(self, batch: Batch) -> bool:
        return any(map(_is_data, batch.values()))

    def batches_for_a_thread(self) -> Iterator[Batch]:
        return self._batches(dict(self.variables))

    def take_step(self, batch: Batch) -> Any:
        self.variables.update(batch)
        for name in self._cells.keys() & batch.keys():
            self._cells[name].cell_contents = batch[name]
        events: list[Event] = []
        started = time.perf_counter()
        with self.events.sent_to(events.append), contextlib.suppress(SystemExit), self._guard.missing_files_ignored():
            exec(self.step_code, self.variables)
        times = self.traced_seconds if any(event.traced for event in events) else self._untraced_seconds
        times.append(time.perf_counter() - started)
        return self._result_arrays(events)

    def _result_arrays(self, events: list[Event]) -> list[Any]:
        values = [*(event.result for event in events[-1:]), *map(self.variables.get, self._results)]
        return [array for value in values if (array := body.first_array(value)) is not None]

    def _repeating(self, batches: Sequence[Batch]) -> Iterator[Batch]:
        """Counters such as the step's number go on, or `if step % 100 == 0` would hold in every step."""
        for batch in itertools.cycle(batches):
            self._cached_steps += 1
            values = self._counters[self._cached_steps % len(self._counters)]
            yield batch | {name: value for name, value in values.items() if self._is_counter(name)}

    def _is_counter(self, name: str) -> bool:
        """Not a batch's length or its number of rows, which must stay with its arrays."""
        strides = {later.get(name, 0) - each.get(name, 0) for each, later in itertools.pairwise(self._counters[:5])}
        return len(strides) == 1 and 0 not in strides

    def _set_input(self, statements: list[ast.stmt]) -> None:
        if isinstance(self._node, ast.For):
            statements = [syntax.assignment(self._node.target, "__item__", self._node), *statements]
        self._input_names = syntax.names_assigned(statements)
        # A loader may fill a cache on disk. The loop's other statements may not write.
        self._input_code = [
            (syntax.compile_statements([each], self.filename, is_input=True), not syntax.calls_next(each))
            for each in statements
        ]

    def _batches(self, variables: dict[str, Any]) -> Generator[Batch, None, None]:
        self._iterators.before_pass(variables)
        for item in self._items(variables):
            variables["__item__"] = item
            try:
                for code, is_guarded in self._input_code:
                    with self._guard.active(is_guarded):
                        exec(code, variables)
            except syntax.SkipBatch:
                continue
            except (syntax.EndPass, StopIteration):
                break
            yield {name: variables[name] for name in sorted(self._input_names) if name in variables}
        self._iterators.after_pass(variables)

    def _items(self, variables: dict[str, Any]) -> Iterable[Any]:
        """What the loop's own line gives in one pass. A `while` that only limits the steps is endless."""
        node = self._node
        code = compile(ast.Expression(node.iter if isinstance(node, ast.For) else node.test), self.filename, "eval")
        if isinstance(node, ast.For):
            return cast(Iterable[Any], eval(code, variables))
        variables.update(self._position)
        return iter(lambda: not self._position or bool(eval(code, variables)), False)

    def _probe(self, statements: list[ast.stmt]) -> set[ast.stmt]:
        """Runs a step one statement at a time, and returns those that run the model or its gradient."""
        of_model = set[ast.stmt]()
        stepped = False
        passes = itertools.chain.from_iterable(self._batches(self.variables) for _ in range(2))
        for _ in itertools.islice(passes, _MAX_PROBE_STEPS):
            stepped = True
            ends = (syntax.SkipBatch, syntax.EndPass, StopIteration, SystemExit)
            with contextlib.suppress(*ends), self._guard.missing_files_ignored():
                for statement in statements:
                    self._probe_statement(statement)
                    if body.runs_model(statement, self.variables):
                        of_model.add(statement)
            wants_update = self.events.has_torch_optimizer and not any(site.event.is_update for site in self.sites)
            if (self.sites or not self.events.has_gradient) and not wants_update:
                break
        if not stepped:
            cause = f"the loop at {self.where} gives no batch when it is started again"
            raise ConfigError(f"{cause}. Give it more than one, or call feedline.diagnose(step, data) in the script.")
        return of_model | {site.statement for site in self.sites}

    def _probe_statement(self, statement: ast.stmt) -> None:
        def record(event: Event) -> None:
            users = [frame for frame in callers() if is_users(frame.f_code.co_filename)]
            depth = next(number for number, frame in enumerate(users) if frame.f_code is code)
            frame = users[depth]
            end = syntax.end_of_call(frame)
            self.sites.append(CallSite(event._replace(result=None), statement, frame.f_lineno, end, not depth))

        code = syntax.compile_statements([statement], self.filename, is_input=True)
        only_reads = isinstance(statement, ast.Assign) and syntax.is_next(statement.value)
        with self.events.sent_to(record), self._guard.active(not only_reads):
            exec(code, self.variables)


def variables_of(frame: FrameType) -> dict[str, Any]:
    if frame.f_code.co_name in syntax.COMPREHENSION_FRAMES and frame.f_back:
        return variables_of(frame.f_back) | dict(frame.f_locals)
    # One dict for both, so that a lambda or a comprehension in the loop sees the function's variables.
    return frame.f_globals if frame.f_locals is frame.f_globals else frame.f_globals | dict(frame.f_locals)


def _closure_cells(frame: FrameType) -> dict[str, CellType]:
    """Where the functions that are defined beside the loop read its variables."""
    functions = [value for value in frame.f_locals.values() if type(value) is FunctionType]
    cells = [pair for each in functions for pair in zip(each.__code__.co_freevars, each.__closure__ or (), strict=True)]
    return {name: cell for name, cell in cells if name in frame.f_code.co_cellvars}


def _is_data(value: Any) -> bool:
    """Not a number, the name of a file or a random key of JAX's."""
    dtype = str(getattr(value, "dtype", ""))
    is_key = dtype.startswith("key<") or (dtype == "uint32" and value.shape[-1:] == (2,))
    return not (value is None or is_key or isinstance(value, int | float | str | os.PathLike))
